//! Reads strings and catalog entries from a PDF's objects.

use hayro::hayro_syntax::Pdf;
use hayro::hayro_syntax::object::{self, Dict};

/// PDFDocEncoding from 0x80 to 0xa0, where it differs from Latin-1.
const DOC_ENCODING: &str = "•†‡…—–ƒ⁄‹›−‰„“”‘’‚™ﬁﬂŁŒŠŸŽıłœšž\u{fffd}€";

/// Decodes a PDF's text string: Unicode after a byte order mark, and otherwise PDFDocEncoding.
pub(super) fn text_string(bytes: &[u8]) -> String {
    let letter = |&byte: &u8| {
        let special = byte.checked_sub(0x80).and_then(|at| DOC_ENCODING.chars().nth(at.into()));
        special.unwrap_or(byte.into())
    };
    match encoding_rs::Encoding::for_bom(bytes) {
        Some((encoding, _)) => encoding.decode(bytes).0.into(),
        None => bytes.iter().map(letter).collect(),
    }
}

pub(super) fn text_at(dict: &Dict, key: &str) -> Option<String> {
    dict.get::<object::String>(key).map(|it| text_string(&it))
}

pub(super) fn catalog_entry<'a>(pdf: &'a Pdf, key: &str) -> Option<Dict<'a>> {
    pdf.xref().get::<Dict>(pdf.xref().root_id())?.get(key)
}
