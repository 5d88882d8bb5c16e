//! Reads string literals from Python source.

const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

/// Appends the literal at the start of `source` to `text`, and returns the source after it.
fn literal<'a>(source: &'a str, text: &mut String) -> Option<&'a str> {
    let quote = QUOTES.into_iter().find(|quote| source.starts_with(quote))?;
    let mut characters = source[quote.len()..].chars();
    while !characters.as_str().starts_with(quote) {
        match characters.next()? {
            '\\' => match characters.next()? {
                '\n' => {}
                'n' => text.push('\n'),
                't' => text.push('\t'),
                same @ ('\\' | '"' | '\'') => text.push(same),
                _ => return None,
            },
            plain => text.push(plain),
        }
    }
    characters.as_str().strip_prefix(quote)
}

/// Returns the string that follows the first `mark`: one literal, or several in parentheses.
/// Returns `None` for any other expression, and for an escape that is not known.
pub fn string_after(source: &str, mark: &str) -> Option<String> {
    let source = source.split_once(mark)?.1.replace("\r\n", "\n");
    let (source, mut text) = (source.trim_start(), String::new());
    let Some(mut rest) = source.strip_prefix('(') else {
        return literal(source, &mut text).map(|_| text);
    };
    while !rest.trim_start().starts_with(')') {
        rest = literal(rest.trim_start(), &mut text)?;
    }
    Some(text)
}
