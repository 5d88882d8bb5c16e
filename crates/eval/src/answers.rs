//! Finds the answer in what a model says, and in a file's field.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use fancy_regex::{Captures, Regex};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Answer {
    Number(f64),
    Letter(char),
}

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

/// Matches a sign, a whole part, and a fraction. A separator before exactly three digits groups
/// thousands.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compiled(
        r"((?<![0-9)])[-−])?\$?([1-9][0-9]{0,2}(?:[,.'’ \u00a0\u202f][0-9]{3}(?![0-9]))+|[0-9]+)(?:[.,]([0-9]+))?",
    )
});
/// Matches a mark such as "Answer:". `####` counts only before a number, since it also starts a
/// heading.
static MARK: LazyLock<Regex> = LazyLock::new(|| {
    compiled(r"(?i)answer\**(?:\s*[:：]|\s+is\b)|####(?=\s*\$?-?[0-9.,]+\s*$)|\\boxed")
});
/// Matches a choice's letter, but not the article "A" at the start of a sentence.
static LETTER: LazyLock<Regex> =
    LazyLock::new(|| compiled(r"(?<![A-Za-z])(?:[B-D]|A(?! (?!is\b|because\b)[a-z]))(?![A-Za-z])"));
static FIRST_LETTER: LazyLock<Regex> = LazyLock::new(|| compiled(r"^\W*\K[A-D](?![A-Za-z])"));
/// Matches TeX's ways to group digits, and a point that starts a number.
static SPELLING: LazyLock<Regex> =
    LazyLock::new(|| compiled(r"\\[,!]|\{,\}|(?<=[\s$])(\.)(?=[0-9])"));

/// Returns a reply without its reasoning, and with its numbers in one spelling.
fn plain(reply: &str) -> String {
    let digit =
        |c: char| u32::from(c).checked_sub('０'.into()).and_then(|it| char::from_digit(it, 10));
    let said = reply.rsplit("</think>").next().unwrap_or_default();
    let said: String = said.chars().map(|c| digit(c).unwrap_or(c)).collect();
    let respelled =
        SPELLING.try_replacen(&said, 0, |found: &Captures| found.get(1).map_or("", |_| "0."));
    respelled.map_or_else(|_| said.clone(), String::from)
}

/// Returns each number in `text`, with the text that spells it.
fn numbers(text: &str) -> impl Iterator<Item = (f64, &str)> {
    NUMBER.captures_iter(text).map_while(Result::ok).filter_map(|parts| {
        let whole: String = parts[2].chars().filter(char::is_ascii_digit).collect();
        let size: f64 =
            format!("{whole}.{}", parts.get(3).map_or("0", |it| it.as_str())).parse().ok()?;
        Some((if parts.get(1).is_some() { -size } else { size }, parts.get(0)?.as_str()))
    })
}

impl Answer {
    pub fn number(field: &str) -> Result<Self> {
        let field = field.trim();
        let Some((number, _)) = numbers(field).next().filter(|(_, text)| *text == field) else {
            bail!("the answer {field:?} is not a number");
        };
        let is_clear = field.parse().ok().is_none_or(|plain: f64| plain == number);
        ensure!(
            is_clear,
            "the answer {field:?} may have thousands or decimals; leave the point out, or add a zero"
        );
        Ok(Self::Number(number))
    }

    pub fn letter(field: &str) -> Result<Self> {
        match field.to_uppercase().parse() {
            Ok(letter @ 'A'..='D') => Ok(Self::Letter(letter)),
            _ => bail!("the answer {field:?} is not A, B, C or D"),
        }
    }

    /// Finds the answer of this kind in a reply: the first after the last mark such as "Answer:",
    /// or after the last `=` on that line. Without a mark, it is the last number or the first
    /// letter.
    pub fn given_in(self, reply: &str) -> Option<Self> {
        let reply = &plain(reply);
        let marked =
            MARK.find_iter(reply).map_while(Result::ok).last().map(|mark| &reply[mark.end()..]);
        if let Self::Letter(_) = self {
            let find = |pattern: &Regex, text: Option<&str>| {
                pattern.find(text?).ok()??.as_str().parse().ok()
            };
            let after_mark = find(&FIRST_LETTER, marked).or_else(|| find(&LETTER, marked));
            return after_mark.or_else(|| find(&LETTER, Some(reply))).map(Self::Letter);
        }
        let after_mark = marked.and_then(|rest| {
            let result = rest.lines().next()?.rfind('=').unwrap_or(0);
            numbers(&rest[result..]).next()
        });
        after_mark.or_else(|| numbers(reply).last()).map(|(number, _)| Self::Number(number))
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::{self, Letter, Number};

    #[test]
    fn a_reply_gives_one_answer() {
        for (reply, answer) in [
            ("9 * 2 = 18 dollars.", Number(18.0)),
            ("**Answer:** $70,000.00 after 3 years", Number(7e4)),
            ("Der Gewinn ist 70.000 $.", Number(7e4)),
            ("\\boxed{70{,}000} or 1", Number(7e4)),
            ("Answer: \\$70,\\!000", Number(7e4)),
            ("soit 2,5 litres", Number(2.5)),
            ("Answer: .5", Number(0.5)),
            ("It takes 5-3", Number(3.0)),
            ("\\boxed{-0.125} in 4 steps", Number(-0.125)),
            ("#### Step 2\nShe makes $18.", Number(18.0)),
            ("Answer: 9 * 2 = 18\nThat took 2 steps.", Number(18.0)),
            ("<think>The answer is 12? No.</think>18", Number(18.0)),
            ("答えは１２個です。", Number(12.0)),
            ("A dog barks, so C.", Letter('C')),
            ("B is wrong. The answer is (A)", Letter('A')),
            ("Answer: A since B is wrong", Letter('A')),
            ("答案是B", Letter('B')),
        ] {
            assert_eq!(answer.given_in(reply), Some(answer), "{reply}");
        }
        assert_eq!([Number(1.0), Letter('A')].map(|it| it.given_in("A pity.")), [None; 2]);
    }

    #[test]
    fn a_field_is_a_number_only_if_that_is_clear() {
        let read = ["2,125", "18.0", " -3 ", "1.234,5", "2.125", "18 eggs", ""]
            .map(|it| Answer::number(it).ok());
        let numbers = [2125.0, 18.0, -3.0, 1234.5].map(|it| Some(Number(it)));
        assert_eq!(read[..], [&numbers[..], &[None; 3]].concat());
    }
}
