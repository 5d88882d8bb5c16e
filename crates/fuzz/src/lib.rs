//! Feeds damaged input to the parsers that this project wrote. `scripts/fuzz` does so with
//! libFuzzer, and the tests with seeded edits.
//!
//! Each parser is a [`Target`]. Start reading at [`target`], which lists them by name.

mod checkpoint;
mod envelope;
mod frames;
mod gguf;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};

pub trait Target: Send + Sync {
    /// Returns inputs that the parser accepts, for the fuzzer to start from.
    fn seeds(&self) -> Result<Vec<Vec<u8>>>;
    /// Parses one input. An error is a refusal, and a panic is a finding.
    fn feed(&self, input: &[u8]) -> Result<()>;
}

pub fn target(name: &str) -> Result<Box<dyn Target>> {
    Ok(match name {
        "frames" => Box::new(frames::Frames),
        "envelope" => Box::new(envelope::Envelope),
        "checkpoint" => Box::new(checkpoint::Checkpoints::new()?),
        "gguf" => Box::new(gguf::GgufFiles::new()?),
        "weights" => Box::new(checkpoint::CodedWeights),
        _ => bail!("there is no target {name}"),
    })
}
