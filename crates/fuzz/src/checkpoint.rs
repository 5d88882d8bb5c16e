//! Fuzzes the loading of the tests' checkpoints with another config and header, and of quantized
//! weights of any bytes.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Affine, Form, LoadWeights, MatrixShape, Palette, Tensor, WeightFormat};
use trackyard_model::{Checkpoint, Fetch};

use crate::Target;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests");
const PARENTS: [&str; 4] = ["fixtures", "fixtures/families", "fixtures/vision", "stored"];
/// The width of a coded row whose input gives it as zero.
const MAX_COLUMNS: usize = 256;

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|it| Ok(it?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// A checkpoint, of which the config and one file's header are written anew for each input.
struct CheckpointCopy {
    folder: TempDir,
    file: PathBuf,
    text: Vec<u8>,
    data: Vec<u8>,
}

impl CheckpointCopy {
    fn of(original: &Path) -> Result<Self> {
        let (folder, mut files) = (tempfile::tempdir()?, Vec::new());
        for path in entries(original)? {
            let copy = folder.path().join(path.file_name().context("no name")?);
            fs::copy(path, &copy)?;
            files.extend(copy.extension().is_some_and(|it| it == "safetensors").then_some(copy));
        }
        // In a compressed checkpoint, the middle file is a layer.
        let file = files.swap_remove(files.len() / 2);
        let bytes = fs::read(&file)?;
        let (length, rest) = bytes.split_first_chunk().context("no header")?;
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let text = [&fs::read(original.join("config.json"))?, header].join(&0);
        Ok(Self { folder, file, text, data: data.into() })
    }
}

/// The target for checkpoints. An input is the number of a checkpoint, its config, a zero, and its
/// header.
pub(crate) struct Checkpoints {
    copies: Vec<CheckpointCopy>,
    runtime: Runtime,
}

impl Checkpoints {
    pub fn new() -> Result<Self> {
        let mut copies = Vec::new();
        for parent in PARENTS {
            for folder in entries(&Path::new(TESTS).join(parent))? {
                copies.extend(
                    folder
                        .join("config.json")
                        .exists()
                        .then(|| CheckpointCopy::of(&folder))
                        .transpose()?,
                );
            }
        }
        Ok(Self { copies, runtime: Builder::new_current_thread().build()? })
    }
}

impl Target for Checkpoints {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self
            .copies
            .iter()
            .zip(0..)
            .map(|(copy, number)| [&[number], &copy.text[..]].concat())
            .collect())
    }

    fn feed(&self, input: &[u8]) -> Result<()> {
        let (&number, text) = input.split_first().context("no number")?;
        let copy = self.copies.get(usize::from(number)).context("no such checkpoint")?;
        let end = text.iter().position(|&byte| byte == 0).context("no header")?;
        let (folder, header) = (copy.folder.path(), &text[end + 1..]);
        fs::write(folder.join("config.json"), &text[..end])?;
        fs::write(&copy.file, [&(header.len() as u64).to_le_bytes(), header, &copy.data].concat())?;
        let model = self.runtime.block_on(async {
            let checkpoint = Checkpoint::find(&folder.to_string_lossy(), None, None).await?;
            // A router and `plan` go by the config alone.
            std::hint::black_box(checkpoint.spec.bytes_per_token());
            checkpoint.weights(Fetch::WholeFiles).await
        })?;
        for (slice, _) in model.spec.slices() {
            let tensor = model.read_weights(&[slice])?.remove(0);
            assert_eq!((tensor.rows(), tensor.columns()), (slice.outputs(), slice.inputs()));
        }
        Ok(())
    }
}

/// The target for quantized rows. An input is what a checkpoint with correct checksums may hold: a
/// format, a width, a palette, and a row.
pub(crate) struct CodedWeights;

impl Target for CodedWeights {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let row: Vec<_> = (0..100).map(|it| (it % 13 - 6) as f32).collect();
        let seed = |(format, number): (WeightFormat, u8)| {
            let rounded = Tensor::from_floats(&row, row.len()).ok()?.rounded(format).ok()?;
            let Form::Coded(_, Palette { levels, multipliers }) = rounded.form() else {
                return None;
            };
            let palette = levels.into_iter().chain(multipliers).map(i8::cast_unsigned);
            Some(
                [number, row.len() as u8]
                    .into_iter()
                    .chain(palette)
                    .chain(rounded.into_bytes())
                    .collect(),
            )
        };
        let formats = WeightFormat::ALL.into_iter().zip(0..);
        let coded = formats.filter(|(format, _)| *format != WeightFormat::Bf16);
        let affine =
            Affine::ALL.into_iter().zip(WeightFormat::ALL.len() as u8..).map(|(format, number)| {
                let mut seed = [&[number, 0][..], &[0; 32]].concat();
                format.write_row(MAX_COLUMNS, 1.0, &mut seed, &mut |_, _| {});
                Ok(seed)
            });
        coded.map(|it| seed(it).context("a format rounds no floats")).chain(affine).collect()
    }

    fn feed(&self, input: &[u8]) -> Result<()> {
        let (&[number, columns], rest) = input.split_first_chunk().context("no format")?;
        let (palette, row) = rest.split_first_chunk::<32>().context("no palette")?;
        let [levels, multipliers] =
            [0, 16].map(|at| std::array::from_fn(|it| palette[at + it].cast_signed()));
        let format = WeightFormat::every().nth(number.into()).context("no such format")?;
        let form = Form::Coded(format, Palette { levels, multipliers });
        let columns = if columns == 0 { MAX_COLUMNS } else { columns.into() };
        let tensor = Tensor::of_form(form, 1, columns, row.into())?;
        assert_eq!(tensor.to_floats()?.len(), columns);
        let cpu = Cpu::new(Isa::SCALAR, NonZeroUsize::MIN)?;
        let mut matrix =
            cpu.new_matrix(MatrixShape { rows: 1, columns, format, has_bias: false })?;
        Ok(cpu.write_rows(&mut matrix, 0, &[tensor])?)
    }
}
