//! Splits a client's Lark grammar into statements of tokens.

#[derive(Clone, PartialEq)]
pub enum Token<'a> {
    /// A rule's or a terminal's name, a path to import, or a directive with its `%`.
    Name(&'a str),
    /// A string, a range or a regex, as a regex with its flags.
    Pattern(String),
    /// Brackets, operators and counts, which mean the same to llguidance.
    Sign(&'a str),
}

/// Returns the length of the string or the regex at the start of `text`, without its flags.
fn delimited(text: &str, delimiter: char) -> Result<usize, String> {
    let mut is_escaped = true;
    let end = text.find(|character| {
        let ends = character == delimiter && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        ends
    });
    end.map(|end| end + 1).ok_or_else(|| format!("a {delimiter} is not closed"))
}

fn take<'a>(rest: &mut &'a str, bytes: usize) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(bytes);
    taken
}

fn take_while<'a>(rest: &mut &'a str, is_part: impl Fn(char) -> bool) -> &'a str {
    take(rest, rest.find(|character| !is_part(character)).unwrap_or(rest.len()))
}

fn string(rest: &mut &str) -> Result<String, String> {
    let quoted = take(rest, delimited(rest, '"')?);
    let text: String = serde_json::from_str(quoted)
        .map_err(|_| format!("the string {quoted} has an escape that JSON does not have"))?;
    Ok(regex_syntax::escape(&text))
}

fn pattern(rest: &mut &str) -> Result<String, String> {
    let mut regex = match rest.starts_with('"') {
        true => string(rest)?,
        false => {
            let slashed = take(rest, delimited(rest, '/')?);
            slashed[1..slashed.len() - 1].into()
        }
    };
    if let Some(last) = rest.trim_start().strip_prefix("..").map(str::trim_start) {
        *rest = last;
        if !last.starts_with('"') {
            return Err("a range ends in no string".into());
        }
        regex = format!("[{regex}-{}]", string(rest)?);
    }
    let flags = take_while(rest, |character| "imsux".contains(character));
    Ok(if flags.is_empty() { regex } else { format!("(?{flags}){regex}") })
}

/// Splits a grammar into statements. A statement ends with its line, unless a bracket is open or
/// the next line starts with `|`.
pub fn statements(mut rest: &str) -> Result<Vec<Vec<Token<'_>>>, String> {
    let (mut all, mut tokens, mut depth) = (Vec::<Vec<Token>>::new(), Vec::new(), 0_usize);
    while let Some(first) = rest.chars().next() {
        match first {
            '\n' if depth == 0 => {
                take(&mut rest, 1);
                all.extend((!tokens.is_empty()).then(|| std::mem::take(&mut tokens)));
            }
            _ if first.is_whitespace() => rest = &rest[first.len_utf8()..],
            _ if first == '#' || rest.starts_with("//") => {
                take_while(&mut rest, |it| it != '\n');
            }
            '"' | '/' => tokens.push(Token::Pattern(pattern(&mut rest)?)),
            '-' if rest.starts_with("->") => tokens.push(Token::Sign(take(&mut rest, 2))),
            '%' | '_' | 'a'..='z' | 'A'..='Z' => {
                let is_part = |it: char| it.is_ascii_alphanumeric() || "%_.".contains(it);
                tokens.push(Token::Name(take_while(&mut rest, is_part)));
            }
            '{' | '~' => {
                let is_part = |it: char| it.is_ascii_digit() || "{}~,. ".contains(it);
                tokens.push(Token::Sign(take_while(&mut rest, is_part)));
            }
            '(' | '[' | ')' | ']' | '|' | '?' | '*' | '+' | ':' | '!' | ',' => {
                depth = match first {
                    '(' | '[' => depth + 1,
                    ')' | ']' => depth.checked_sub(1).ok_or(format!("a {first} closes nothing"))?,
                    _ => depth,
                };
                if first == '|' && tokens.is_empty() {
                    tokens = all.pop().unwrap_or_default();
                }
                tokens.push(Token::Sign(take(&mut rest, 1)));
            }
            _ => return Err(format!("{first:?} is no part of the Lark that is supported")),
        }
    }
    all.extend((!tokens.is_empty()).then_some(tokens));
    if depth == 0 { Ok(all) } else { Err("a bracket is not closed".into()) }
}
