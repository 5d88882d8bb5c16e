//! Reads JSON that arrives in pieces, and that a grammar has kept well formed.

/// Finds the end of one JSON value.
#[derive(Clone, Copy, Default)]
pub struct JsonScan {
    has_begun: bool,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl JsonScan {
    /// Returns the offset in `text` at which the value ends: after its last bracket, or before the
    /// tag that follows a plain value.
    pub fn end(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth > 1 => self.depth -= 1,
                b'}' | b']' => return Some(at + 1),
                b'<' | b'\n' if self.depth == 0 && self.has_begun => return Some(at),
                _ => {}
            }
            self.has_begun |= !byte.is_ascii_whitespace();
        }
        None
    }
}

/// Returns `text` as it stands between the quotes of a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Reads the value of `{"KEY": "VALUE"}` as it arrives, where each character has one escape at
/// most.
#[derive(Default)]
pub struct StringReader {
    quotes: usize,
    /// The start of an escape whose end has not arrived.
    held: String,
}

impl StringReader {
    pub fn push(&mut self, json: &str) -> String {
        const BEFORE_VALUE: usize = 3;
        let mut text = String::new();
        for character in json.chars() {
            if character == '"' && self.held.is_empty() {
                self.quotes += 1;
            } else if self.quotes == BEFORE_VALUE && character != '\\' && self.held.is_empty() {
                text.push(character);
            } else if self.quotes == BEFORE_VALUE {
                self.held.push(character);
                if let Ok(unescaped) = serde_json::from_str::<String>(&format!("\"{}\"", self.held))
                {
                    text += &unescaped;
                    self.held.clear();
                }
            }
        }
        text
    }
}
