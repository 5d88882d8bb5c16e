//! Finds the answer in what a model says, and in a file's field.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use fancy_regex::Regex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Answer {
    Number(f64),
    Letter(char),
}

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

/// A sign, a whole part, and a fraction. A separator before exactly three digits groups thousands.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compiled(
        r"((?<![0-9)])[-−])?\$?([1-9][0-9]{0,2}(?:[,.'’ \u00a0\u202f][0-9]{3}(?![0-9]))+|[0-9]+)(?:[.,]([0-9]+))?",
    )
});
static MARK: LazyLock<Regex> =
    LazyLock::new(|| compiled(r"(?i)answer\**(?:\s*[:：]|\s+is\b)|####|\\boxed"));
/// Not the article at the start of a sentence.
static LETTER: LazyLock<Regex> = LazyLock::new(|| compiled(r"\b(?:[B-D]\b|A\b(?! (?!is\b)[a-z]))"));

/// Each with its text.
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

    /// What counts is the first after the last mark such as "Answer:". Without one, it is the last
    /// number or the first letter.
    pub fn is_given_by(self, reply: &str) -> bool {
        let marked =
            MARK.find_iter(reply).map_while(Result::ok).last().map(|mark| &reply[mark.end()..]);
        let letter = |text| LETTER.find(text).ok()??.as_str().parse().ok();
        let given = match self {
            Self::Number(_) => {
                let number =
                    marked.and_then(|rest| numbers(rest).next()).or_else(|| numbers(reply).last());
                number.map(|(number, _)| Self::Number(number))
            }
            Self::Letter(_) => marked.and_then(letter).or_else(|| letter(reply)).map(Self::Letter),
        };
        given == Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::{self, Letter, Number};

    #[test]
    fn a_reply_gives_one_answer() {
        for (reply, right, wrong) in [
            ("9 * 2 = 18 dollars.", Number(18.0), Number(9.0)),
            ("**Answer:** $70,000.00 after 3 years", Number(7e4), Number(3.0)),
            ("Der Gewinn ist 70.000 $.", Number(7e4), Number(70.0)),
            ("soit 2,5 litres", Number(2.5), Number(25.0)),
            ("It takes 5-3", Number(3.0), Number(-3.0)),
            ("\\boxed{-0.125} in 4 steps", Number(-0.125), Number(-125.0)),
            ("答えは12個です。", Number(12.0), Number(2.0)),
            ("A dog barks, so C.", Letter('C'), Letter('A')),
            ("B is wrong. The answer is (A)", Letter('A'), Letter('B')),
        ] {
            assert!(right.is_given_by(reply) && !wrong.is_given_by(reply), "{reply}");
        }
    }

    #[test]
    fn a_field_is_a_number_only_if_that_is_clear() {
        let read = ["2,125", "18.0", " -3 ", "1.234,5", "2.125", "18 eggs", ""]
            .map(|it| Answer::number(it).ok());
        let numbers = [2125.0, 18.0, -3.0, 1234.5].map(|it| Some(Number(it)));
        assert_eq!(read[..], [&numbers[..], &[None; 3]].concat());
    }
}
