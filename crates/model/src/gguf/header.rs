//! Joins the headers of a model's GGUF files, and checks that they belong together.

use std::sync::Arc;

use serde_json::Value;

pub(crate) use super::metadata::Metadata;
use super::part::{MAX_TENSORS, Part};
use super::part_names::part_suffix;
use crate::files::{Hash, TensorIndex, WeightsFile};
use crate::{Error, Result};

/// The headers of all parts of a model.
pub(crate) struct Header {
    pub metadata: Metadata,
    /// The tensors by their GGUF names. Shapes have the outermost dimension first, as in PyTorch.
    pub index: TensorIndex,
}

/// What a header is read for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To make a config or a tokenizer. The files may end after their headers.
    Description,
    /// To read tensors. The files must be whole, and the tokenizer's arrays are left out.
    Tensors,
}

/// Checks that a part says of itself what its file's name says: that it is `number` of `count`.
fn check_numbering(metadata: &Metadata, number: u64, count: u64) -> Result<(), String> {
    let value = |key| metadata.get(key).and_then(Value::as_u64).unwrap_or(0);
    // A file that was merged from parts has a count of zero.
    let (own, of) = (value("split.no").saturating_add(1), value("split.count").max(1));
    if (own, of) == (number, count) {
        Ok(())
    } else if count == 1 {
        Err(format!(
            "it is part {own} of {of} of a split model; give the first part, whose name must end \
             in {}",
            part_suffix(1, of)
        ))
    } else {
        Err(format!("it is named as part {number} of {count}, but it is part {own} of {of}"))
    }
}

impl Header {
    /// Reads the headers of a model's files, which must be in order. Returns their hash too.
    pub fn read(files: Vec<WeightsFile>, purpose: Purpose) -> Result<(Self, Hash)> {
        let mut header = Self { metadata: Metadata::new(), index: TensorIndex::default() };
        let (count, mut tensors, mut hasher) = (files.len() as u64, 0, blake3::Hasher::new());
        for (file, number) in files.into_iter().map(Arc::new).zip(1..) {
            let refusal = |cause: String| Error::file(&file.path, cause);
            let part = Part::read(&file, number == 1 && purpose == Purpose::Description)?;
            check_numbering(&part.metadata, number, count).map_err(refusal)?;
            let (found, needed) = (part.file_bytes, part.needed_bytes());
            if purpose == Purpose::Tensors && found < needed {
                return Err(refusal(format!(
                    "it is cut off: it has {found} bytes, but its header says {needed}; download \
                     it again"
                )));
            }
            hasher.update(&part.hash);
            if number == 1 {
                header.metadata = part.metadata;
            }
            tensors += part.tensors.len() as u64;
            if tensors > MAX_TENSORS {
                return Err(refusal(format!("the model has more than {MAX_TENSORS} tensors")));
            }
            for tensor in part.tensors {
                if header.index.get(&tensor.name).is_some() {
                    return Err(refusal(format!("the model has tensor {} twice", tensor.name)));
                }
                header.index.insert(tensor);
            }
            let declared = header.metadata.get("split.tensors.count").and_then(Value::as_u64);
            let declared = declared.filter(|&it| count > 1 && number == count && it != tensors);
            if let Some(declared) = declared {
                return Err(refusal(format!(
                    "the parts have {tensors} tensors, but the first says {declared}; they are \
                     not of one model"
                )));
            }
        }
        Ok((header, hasher.finalize().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/gguf/llama3.gguf");

    fn read(path: &std::path::Path, purpose: Purpose) -> Result<(Header, Hash)> {
        Header::read(vec![WeightsFile::new(path.into(), None)], purpose)
    }

    #[test]
    fn a_node_that_reads_tensors_keeps_no_vocabulary() {
        let [(whole, whole_hash), (lean, lean_hash)] =
            [Purpose::Description, Purpose::Tensors].map(|it| read(FIXTURE.as_ref(), it).unwrap());
        assert!(whole.metadata["tokenizer.ggml.tokens"].is_array());
        assert!(!lean.metadata.contains_key("tokenizer.ggml.tokens"));
        assert!(whole_hash == lean_hash && whole.index.names().eq(lean.index.names()));
    }

    #[test]
    fn a_file_that_ends_anywhere_is_cut_off() {
        let (bytes, file) =
            (std::fs::read(FIXTURE).unwrap(), tempfile::NamedTempFile::new().unwrap());
        for end in (0..40).chain((40..bytes.len() - 32).step_by(997)) {
            std::fs::write(&file, &bytes[..end]).unwrap();
            let refusal = read(file.path(), Purpose::Tensors).err().unwrap().to_string();
            assert!(refusal.contains("it is cut off"), "{end}: {refusal}");
        }
    }
}
