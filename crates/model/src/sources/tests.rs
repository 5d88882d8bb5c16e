//! Tests of the sources and the stored formats, on local files.

use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype as Type;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use trackyard_kernels::{Dtype, Form, Tensor, WeightFormat};

use super::located::Located;
use super::*;
use crate::digest::HashingReader;
use crate::files::index_folder;
use crate::folder::SINGLE_FILE;
use crate::stored::StoredFormats;
use crate::{Checkpoint, Fetch, Model, PieceFile, Result, Slice};

/// Collects the tensors of a safetensors file.
#[derive(Default)]
struct File(Vec<(&'static str, Type, Vec<usize>, Vec<u8>)>);

impl File {
    fn bytes(mut self, name: &'static str, dtype: Type, shape: &[usize], bytes: &[u8]) -> Self {
        self.0.push((name, dtype, shape.into(), bytes.into()));
        self
    }

    fn floats(self, name: &'static str, shape: &[usize], values: &[f32]) -> Self {
        self.bytes(name, Type::F32, shape, bytemuck::cast_slice(values))
    }

    /// Opens the tensors under a `quantization_config`. The folder must outlive the source.
    fn open(self, quantization: Value) -> (PlainSource, TempDir) {
        let views = self.0.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let folder = tempfile::tempdir().unwrap();
        let bytes = safetensors::serialize(views, None).unwrap();
        std::fs::write(folder.path().join(SINGLE_FILE), bytes).unwrap();
        let index = index_folder(folder.path()).unwrap();
        (
            PlainSource {
                index,
                formats: StoredFormats::declared_by(&json!({"quantization_config": quantization}))
                    .unwrap(),
            },
            folder,
        )
    }
}

fn read(source: &dyn TensorSource, slices: &[&Slice]) -> Vec<Tensor> {
    read_slices(source, slices, &mut HashingReader::default()).unwrap()
}

fn values(source: &dyn TensorSource, slices: &[&Slice]) -> Vec<Vec<f32>> {
    read(source, slices).iter().map(|tensor| tensor.to_floats().unwrap()).collect()
}

/// Returns the byte ranges that reading these slices takes, as `TENSOR START..END`.
fn ranges(source: &dyn TensorSource, slices: &[&Slice]) -> Vec<String> {
    let located = source.locate(slices).unwrap();
    let extents = located.iter().flat_map(Located::extents);
    extents.map(|extent| format!("{} {:?}", extent.location.name, extent.bytes)).collect()
}

fn refusal(source: &dyn TensorSource, slice: &Slice) -> String {
    source.locate(&[slice]).map(drop).unwrap_err().to_string()
}

fn counting(range: Range<u8>) -> Vec<f32> {
    range.map(f32::from).collect()
}

#[test]
fn consecutive_slices_of_a_tensor_share_one_range() {
    let file = File::default().floats("a", &[6, 2], &counting(0..12)).floats("b", &[1], &[7.0]);
    let (source, _folder) = file.open(Value::Null);
    let (a, b) = (Slice::whole("a", &[6, 2]), Slice::whole("b", &[1]));
    let [even, odd] = a.with_outputs(2..6).alternating();
    let transposed = a.part(0, 2).transposed();
    let slices = [&even, &odd, &b, &transposed];
    assert_eq!(ranges(&source, &slices), ["a 16..48", "b 0..4", "a 0..16"]);
    assert_eq!(
        values(&source, &slices),
        [&[4.0, 5.0, 8.0, 9.0][..], &[6.0, 7.0, 10.0, 11.0], &[7.0], &[0.0, 2.0, 1.0, 3.0]]
    );
}

#[test]
fn each_tensor_has_its_own_format_and_only_its_rows_scales_are_read() {
    // 0x38 is 1.0 in E4M3. Each of the two matrices has three rows, and so two rows of blocks.
    let file = File::default()
        .bytes("w", Type::F8_E4M3, &[2, 3, 4], &[0x38; 24])
        .floats("w_scale_inv", &[2, 2, 2], &counting(1..9))
        .floats("norm", &[2], &[0.5, 1.5]);
    let (source, _folder) = file.open(json!({"quant_method": "fp8", "weight_block_size": [2, 2]}));
    let rows = Slice::whole("w", &[2, 3, 4]).with_outputs(2..4);
    let slices = [&rows, &Slice::whole("norm", &[2])];
    assert_eq!(ranges(&source, &slices), ["w 8..16", "w_scale_inv 8..24", "norm 0..8"]);
    assert_eq!(
        values(&source, &slices),
        [&[3.0, 3.0, 4.0, 4.0, 5.0, 5.0, 6.0, 6.0][..], &[0.5, 1.5]]
    );
}

#[test]
fn mxfp4_has_its_first_code_in_the_low_half_of_a_byte() {
    // The codes 0x3 and 0xf are 1.5 and -6, and the exponent 128 doubles them.
    let file = File::default().bytes("w_blocks", Type::U8, &[2, 1, 16], &[0xf3; 32]).bytes(
        "w_scales",
        Type::U8,
        &[2, 1],
        &[127, 128],
    );
    let (source, _folder) = file.open(json!({"quant_method": "mxfp4"}));
    let row = Slice::whole("w_blocks", &[2, 32]).with_outputs(1..2);
    assert_eq!(ranges(&source, &[&row]), ["w_blocks 16..32", "w_scales 1..2"]);
    assert_eq!(values(&source, &[&row]), [[3.0, -12.0].repeat(16)]);
}

#[test]
fn a_tensor_that_does_not_fit_is_refused_by_name_before_it_is_read() {
    let file = || {
        File::default()
            .floats("floats", &[2], &[0.0; 2])
            .bytes("integers", Type::I8, &[2], &[0; 2])
            .bytes("unscaled", Type::F8_E4M3, &[2], &[0; 2])
            .bytes("fp8", Type::F8_E4M3, &[2], &[0; 2])
            .floats("fp8_scale_inv", &[2], &[1.0; 2])
    };
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": null});
    for (quantization, name, width, expected) in [
        (&Value::Null, "absent", 2, "absent: it is missing from the checkpoint"),
        (&Value::Null, "floats", 3, "floats: its shape is [2], but the config says [3]"),
        (&fp8, "integers", 2, "integers: its type is I8, not BF16, F16, F32 or F8_E4M3"),
        (&Value::Null, "fp8", 2, "fp8: it is FP8, but no quantization_config says so"),
        (&fp8, "unscaled", 2, "unscaled_scale_inv: it is missing from the checkpoint"),
        (&fp8, "fp8", 2, "fp8_scale_inv: the config has no weight_block_size for it"),
    ] {
        let (source, _folder) = file().open(quantization.clone());
        assert_eq!(refusal(&source, &Slice::whole(name, &[width])), format!("tensor {expected}"));
    }
}

#[test]
fn whole_rows_of_a_piece_keep_their_codes() {
    let whole = Slice::whole("w", &[4, 64]);
    let coded = random_tensor(1, 4, 64).unwrap().rounded(WeightFormat::Q4).unwrap();
    let (form, floats) = (coded.form(), coded.to_floats().unwrap());
    let (folder, mut file) = (tempfile::tempdir().unwrap(), PieceFile::default());
    file.add(&whole, coded);
    file.save(&folder.path().join(SINGLE_FILE)).unwrap();
    let source = CompressedSource { index: index_folder(folder.path()).unwrap() };

    let (first, last) = (whole.with_outputs(0..1), whole.with_outputs(2..4));
    let columns = first.with_inputs(32..64);
    let slices = [&first, &last, &columns];
    let expected = ["w[0:4,0:64]:q4 0..36", "w[0:4,0:64]:q4 72..144", "w[0:4,0:64]:q4 0..36"];
    assert_eq!(ranges(&source, &slices), expected);
    assert_eq!(values(&source, &slices), [&floats[..64], &floats[128..], &floats[32..64]]);
    let forms: Vec<_> = read(&source, &slices).iter().map(Tensor::form).collect();
    assert!(forms == [form, form, Form::Floats(Dtype::F32)]);

    // Codes also survive where a source reads several slices in one range.
    let stored = source.locate(&[&whole]).unwrap().remove(0).stored;
    let together = Located { stored, slices: vec![first, last] };
    let mut bytes = HashingReader::default().read(&together.extents()).unwrap();
    let tensors = together.decode(&mut bytes).unwrap();
    assert!(tensors.iter().all(|tensor| tensor.form() == form));
    assert_eq!(tensors[1].to_floats().unwrap(), floats[128..]);
}

#[test]
fn random_weights_depend_on_the_slice_alone_and_read_nothing() {
    let stacked = Slice::whole("w", &[2, 3, 4]);
    let (first, second) = (stacked.part(0, 3), stacked.part(1, 3));
    assert!(ranges(&RandomSource { skew: 0.0 }, &[&first, &second]).is_empty());
    let both = values(&RandomSource { skew: 0.0 }, &[&first, &second]);
    assert_ne!(both[0], both[1]);
    assert_eq!(values(&RandomSource { skew: 0.0 }, &[&second]), both[1..]);
    let transposed = read(&RandomSource { skew: 0.0 }, &[&first.transposed()]).remove(0);
    assert_eq!((transposed.rows(), transposed.columns()), (4, 3));
}

fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests")
}

fn open_model(folder: &Path) -> Result<Model> {
    let open = async {
        Checkpoint::find(folder.to_str().unwrap(), None, None).await?.weights(Fetch::Ranges).await
    };
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(open)
}

/// Opens every checkpoint under a folder, and returns their number.
fn open_all(folder: &Path) -> usize {
    if !folder.join("config.json").exists() {
        let entries = std::fs::read_dir(folder).into_iter().flatten();
        return entries.map(|entry| open_all(&entry.unwrap().path())).sum();
    }
    // Such a folder has only a checkpoint's quantized tensors, and `test_quantized.py` adds the rest.
    if folder.with_file_name("floats").exists() && !folder.ends_with("floats") {
        return 0;
    }
    open_model(folder).unwrap_or_else(|cause| panic!("{}: {cause}", folder.display()));
    1
}

#[test]
fn no_checkpoint_as_its_maker_wrote_it_has_leftovers() {
    assert!(open_all(&tests_folder().join("fixtures")) > 20);
    assert!(open_all(&tests_folder().join("stored")) > 1);
}
