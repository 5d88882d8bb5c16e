//! Compiles a `.cu` file with NVRTC, and keeps the result on disk.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};

use super::driver::{Gpu, Kernel, c_string};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct SourceFile {
    pub name: &'static str,
    pub text: &'static str,
}

/// Embeds a file of `kernels/` as a [`SourceFile`].
macro_rules! source {
    ($name:literal) => {
        $crate::cuda::compile::SourceFile {
            name: $name,
            text: include_str!(concat!("kernels/", $name)),
        }
    };
}
pub(super) use source;

const HEADERS: [SourceFile; 9] = [
    source!("intrinsics.cuh"),
    source!("common.cuh"),
    source!("row_view.cuh"),
    source!("cached_rows.cuh"),
    source!("streams.cuh"),
    source!("operand.cuh"),
    source!("weights.cuh"),
    source!("readers.cuh"),
    source!("experts.cuh"),
];

/// The macros that a program is compiled with, and their values.
pub(super) type Constants = Vec<(&'static str, usize)>;

/// A file, the kernels in it, and the constants that it is compiled with.
pub(super) struct Program<const N: usize> {
    pub source: SourceFile,
    pub kernels: [&'static str; N],
    pub threads: usize,
    pub shared_bytes: usize,
    pub constants: Constants,
}

impl<const N: usize> Program<N> {
    fn options(&self, architecture: u32) -> Vec<String> {
        let sizes = [("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes)];
        let constants = sizes.iter().chain(&self.constants);
        // Left to itself, the compiler could fuse a product and a sum in one tile and not another.
        let fixed = ["--std=c++17", "--fmad=false", "--ptxas-options=--verbose"].map(String::from);
        let defines = constants.map(|(name, value)| format!("-D{name}={value}"));
        defines.chain(fixed).chain([format!("--gpu-architecture=sm_{architecture}")]).collect()
    }
}

pub(super) struct Compiler {
    pub version: (i32, i32),
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(cache: Option<PathBuf>) -> Result<Self> {
        // SAFETY: this loads NVIDIA's library, and gives it two integers to fill.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Device(
                "no NVRTC: libnvrtc.so.13 or .12 cannot be loaded; add its folder to LD_LIBRARY_PATH"
                    .into(),
            ));
        }
        let (mut major, mut minor) = (0, 0);
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failure)?;
        if major < 12 {
            return Err(Error::Device(format!("NVRTC is too old: {major}.{minor}, not 12")));
        }
        Ok(Self { version: (major, minor), cache })
    }

    /// Returns a program's machine code and the compiler's report.
    pub fn compile<const N: usize>(
        &self,
        program: &Program<N>,
        architecture: u32,
    ) -> Result<(Vec<u8>, String)> {
        let (name, source) = (c_string(program.source.name), c_string(program.source.text));
        let headers = [HEADERS.map(|h| c_string(h.name)), HEADERS.map(|h| c_string(h.text))];
        let [names, texts]: [[*const c_char; HEADERS.len()]; 2] =
            headers.each_ref().map(|strings| strings.each_ref().map(|s: &CString| s.as_ptr()));
        let mut unit = Unit(std::ptr::null_mut());
        // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC named.
        unsafe {
            let (count, texts, names) = (HEADERS.len() as i32, texts.as_ptr(), names.as_ptr());
            sys::nvrtcCreateProgram(
                &mut unit.0,
                source.as_ptr(),
                name.as_ptr(),
                count,
                texts,
                names,
            )
            .result()
            .map_err(failure)?;
            let compiled = result::compile_program(unit.0, &program.options(architecture));
            let report = result::get_program_log(unit.0).map_err(failure)?;
            let report = CStr::from_ptr(report.as_ptr()).to_string_lossy().into_owned();
            if let Err(error) = compiled {
                tracing::debug!("{report}");
                let cause = report.lines().find(|line| line.contains("error")).unwrap_or_default();
                let (file, (major, minor)) = (program.source.name, self.version);
                return Err(Error::Device(format!(
                    "NVRTC {major}.{minor} cannot compile {file} for sm_{architecture} ({:?}): {cause}",
                    error.0
                )));
            }
            let mut bytes = 0;
            sys::nvrtcGetCUBINSize(unit.0, &mut bytes).result().map_err(failure)?;
            let mut cubin = vec![0_u8; bytes];
            sys::nvrtcGetCUBIN(unit.0, cubin.as_mut_ptr().cast()).result().map_err(failure)?;
            Ok((cubin, report))
        }
    }

    /// Loads a program's kernels, and compiles it first unless the cache on disk has it.
    pub fn load<const N: usize>(&self, gpu: &Gpu, program: &Program<N>) -> Result<[Kernel; N]> {
        let inputs = (self.version, program.options(gpu.architecture), program.source, HEADERS);
        let name = format!("{:x}.cubin", Sha256::digest(format!("{inputs:?}")));
        let path = self.cache.as_ref().map(|folder| folder.join(name));
        let cubin = match path.as_deref().and_then(read_cached) {
            Some(cubin) => cubin,
            None => {
                tracing::info!("compiling {} for sm_{}", program.source.name, gpu.architecture);
                let (cubin, _) = self.compile(program, gpu.architecture)?;
                if let Some(path) = path
                    && let Err(cause) = write_cached(&path, &cubin)
                {
                    tracing::warn!("cannot keep {} for the next start: {cause}", path.display());
                }
                cubin
            }
        };
        gpu.load(&cubin, program.kernels, program.threads, program.shared_bytes)
    }
}

fn failure(error: result::NvrtcError) -> Error {
    Error::Device(format!("NVRTC failed: {:?}", error.0))
}

struct Unit(sys::nvrtcProgram);

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: NVRTC refuses a null program, and this is the last use of any other.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

/// Reads a cached file, which is the code followed by its digest. The driver takes no length, so it
/// cannot check the code itself.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = std::fs::read(path).ok()?;
    let digest = cubin.split_off(cubin.len().checked_sub(Sha256::output_size())?);
    (Sha256::digest(&cubin)[..] == digest).then_some(cubin)
}

fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &Sha256::digest(cubin)].concat())?;
    Ok(file.persist(path).map(drop)?)
}
