//! Finds damage in what a PDF's pages use. The library passes over a missing object, draws as much
//! of a broken stream as it can unpack, and ignores a wrong checksum.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io;

use flate2::bufread::{DeflateDecoder, ZlibDecoder};
use hayro::hayro_syntax::object::{Dict, FromBytes, MaybeRef, Name, Object, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{Filter, Pdf};

use crate::Refusal;
use crate::picture::jpeg;

/// The entries that lead to nothing that a page shows, or back to the whole document.
const UNSHOWN: [&str; 5] = ["Metadata", "PieceInfo", "Parent", "P", "PtData"];
/// The entries without whose objects a page loses content.
const ESSENTIAL: [&str; 3] = ["Contents", "Font", "XObject"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Text,
    WithImages,
}

fn inflates(packed: &[u8]) -> bool {
    // Some writers leave the checksum out, which loses nothing.
    let lacks_only_checksum = || {
        let mut decoder = DeflateDecoder::new(packed.get(2..).unwrap_or_default());
        io::copy(&mut decoder, &mut io::sink()).is_ok() && decoder.into_inner().len() < 4
    };
    io::copy(&mut ZlibDecoder::new(packed), &mut io::sink()).is_ok() || lacks_only_checksum()
}

/// Undoes the ASCII85 filter. The library runs only a stream's whole chain of filters, so this
/// makes a stream with just one.
fn without_ascii85(data: &[u8]) -> Option<Vec<u8>> {
    let head = format!("<</Filter/ASCII85Decode/Length {}>>stream\n", data.len());
    let object = [head.as_bytes(), data, b"\nendstream"].concat();
    Stream::from_bytes(&object)?.decoded().ok().map(Vec::from)
}

fn is_image(stream: &Stream) -> bool {
    stream.dict().get::<Name>("Subtype").is_some_and(|it| it.as_str() == "Image")
}

fn unpacks(stream: &Stream) -> bool {
    let (raw, filters) = (stream.raw_data(), stream.filters());
    let (packed, filters) = match &filters[..] {
        _ if raw.is_empty() => return true,
        [Filter::Ascii85Decode, rest @ ..] => (without_ascii85(&raw).map(Cow::from), rest),
        all => (Some(raw), all),
    };
    packed.is_some_and(|packed| match filters.first() {
        Some(Filter::FlateDecode) => inflates(&packed),
        Some(Filter::DctDecode) => {
            jpeg::is_whole(&packed, stream.dict().get("Height").unwrap_or(0))
        }
        // The renderer reports an image that its other decoders refuse.
        _ => is_image(stream) || stream.decoded().is_ok(),
    })
}

/// Returns each entry's value, and whether it is essential.
fn entries<'a>(dict: &Dict<'a>, are_essential: bool) -> Vec<(MaybeRef<Object<'a>>, bool)> {
    let shown = dict.entries().filter(|(key, _)| !UNSHOWN.contains(&key.as_str()));
    shown.map(|(key, value)| (value, are_essential || ESSENTIAL.contains(&key.as_str()))).collect()
}

/// Returns whether all that a page uses is intact. `seen` holds the numbers of the objects that
/// have been checked, which pages often share.
fn is_whole(page: &Page, scope: Scope, seen: &mut HashSet<u32>) -> bool {
    let resources = page.resources();
    let mut pending = Vec::from_iter(page.raw().get_raw("Contents").map(|it| (it, true)));
    pending.extend(
        [&resources.fonts, &resources.x_objects].into_iter().flat_map(|it| entries(it, true)),
    );
    pending.extend(
        [&resources.patterns, &resources.shadings].into_iter().flat_map(|it| entries(it, false)),
    );
    while let Some((entry, is_essential)) = pending.pop() {
        let object = match entry {
            MaybeRef::NotRef(object) => Some(object),
            MaybeRef::Ref(id) if seen.insert(id.obj_number) => page.xref().get(id.into()),
            MaybeRef::Ref(_) => continue,
        };
        match object {
            None if is_essential => return false,
            Some(Object::Array(array)) => {
                pending.extend(array.raw_iter().map(|it| (it, is_essential)));
            }
            Some(Object::Dict(dict)) => {
                // A dictionary without a type is a table of fonts or of XObjects.
                pending.extend(entries(&dict, is_essential && !dict.contains_key("Type")));
            }
            Some(Object::Stream(stream)) if scope == Scope::WithImages || !is_image(&stream) => {
                if !unpacks(&stream) {
                    return false;
                }
                pending.extend(entries(stream.dict(), false));
            }
            _ => {}
        }
    }
    true
}

pub(super) fn check(pdf: &Pdf, scope: Scope) -> Result<(), Refusal> {
    let mut seen = HashSet::new();
    let Some(index) = pdf.pages().iter().position(|page| !is_whole(page, scope, &mut seen)) else {
        return Ok(());
    };
    let page = index + 1;
    Err(format!("is a damaged PDF: a part of page {page} is missing or does not unpack").into())
}
