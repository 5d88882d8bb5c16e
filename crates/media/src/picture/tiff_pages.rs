//! The pages of a TIFF, such as a fax or a scan. The `image` crate reads only a file's first.

use std::io::Cursor;
use std::ops::Range;

use tiff::decoder::Decoder;
use tiff::tags::{ByteOrder, Tag};
use tiff::{TiffError, TiffResult};

use crate::refusal::{damaged_image, unsupported_image};
use crate::tiling::Size;
use crate::{MAX_PAGES, Refusal};

/// The bit of `NewSubfileType` that marks a thumbnail.
const REDUCED: u32 = 1;
/// The `FillOrder` of fax machines, which the library ignores.
const LOWEST_BIT_FIRST: u16 = 2;

pub(super) struct Page {
    pub size: Size,
    /// The offset of the page's directory, as a file's header holds it.
    directory: [u8; 4],
    /// The strips whose bytes have their bits in reverse order.
    reversed: Vec<Range<usize>>,
}

impl Page {
    /// Reads the decoder's current page, unless that is a thumbnail.
    fn current(decoder: &mut Decoder<Cursor<&[u8]>>) -> TiffResult<Option<Self>> {
        if decoder.find_tag_unsigned::<u32>(Tag::NewSubfileType)?.unwrap_or(0) & REDUCED != 0 {
            return Ok(None);
        }
        let offset = decoder.ifd_pointer().map_or(0, |pointer| pointer.0 as u32);
        let directory = match decoder.byte_order() {
            ByteOrder::LittleEndian => offset.to_le_bytes(),
            ByteOrder::BigEndian => offset.to_be_bytes(),
        };
        let mut reversed = Vec::new();
        if decoder.find_tag_unsigned(Tag::FillOrder)? == Some(LOWEST_BIT_FIRST) {
            let starts = decoder.get_tag_u32_vec(Tag::StripOffsets)?;
            let strips = starts.into_iter().zip(decoder.get_tag_u32_vec(Tag::StripByteCounts)?);
            reversed.extend(strips.map(|(at, bytes)| at as usize..at as usize + bytes as usize));
        }
        Ok(Some(Self { size: decoder.dimensions()?.into(), directory, reversed }))
    }

    /// Returns a copy of `file` that starts with this page.
    pub fn as_file(&self, file: &[u8]) -> Vec<u8> {
        let mut copy = file.to_vec();
        for strip in &self.reversed {
            let bytes = copy.get_mut(strip.clone()).unwrap_or_default();
            bytes.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        // The header is whole, since the pages were found through it.
        copy[4..8].copy_from_slice(&self.directory);
        copy
    }
}

pub(super) fn list(file: &[u8]) -> Result<Vec<Page>, Refusal> {
    let refusal = |cause| match cause {
        TiffError::UnsupportedError(_) => unsupported_image(format!("TIFF: {cause}")),
        _ => damaged_image(cause),
    };
    let (mut decoder, mut pages) = (Decoder::new(Cursor::new(file)).map_err(refusal)?, Vec::new());
    pages.extend(Page::current(&mut decoder).map_err(refusal)?);
    while decoder.more_images() && pages.len() <= MAX_PAGES {
        decoder.next_image().map_err(refusal)?;
        pages.extend(Page::current(&mut decoder).map_err(refusal)?);
    }
    match pages.len() {
        0 => Err(unsupported_image("this TIFF has only a thumbnail, as a camera's raw file does")),
        1..=MAX_PAGES => Ok(pages),
        _ => Err(format!("has more than {MAX_PAGES} pages").into()),
    }
}
