//! Corrects the flaws of clients' JSON that serde_json refuses.

const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
const ESCAPE_BYTES: usize = r"\u0000".len();

fn code_unit(json: &[u8]) -> Option<u16> {
    let digits = json.get(..ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Blanks a byte order mark, and turns each escape of half a surrogate pair into U+FFFD. JavaScript
/// writes those when it cuts a text within an emoji.
pub fn sanitize(json: &mut [u8]) {
    if json.starts_with(BYTE_ORDER_MARK) {
        json[..BYTE_ORDER_MARK.len()].fill(b' ');
    }
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|it| it.iter().position(|&it| it == b'\\')) {
        at += skipped;
        let next = || json.get(at + ESCAPE_BYTES..).and_then(code_unit);
        match code_unit(&json[at..]) {
            Some(0xD800..0xDC00) if matches!(next(), Some(0xDC00..0xE000)) => at += ESCAPE_BYTES,
            Some(0xD800..0xE000) => json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        at += 2;
    }
}

/// Returns a copy of `json` after [`sanitize`], for JSON that is nested in a string.
pub fn sanitized(json: &str) -> String {
    let mut bytes = json.as_bytes().to_vec();
    sanitize(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}
