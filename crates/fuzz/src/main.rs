//! libFuzzer's entry. `FUZZ_TARGET` names the target, and its seeds are written to `FUZZ_CORPUS`.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use trackyard_fuzz::Target;

fn prepare() -> Result<Box<dyn Target>> {
    let target = trackyard_fuzz::target(&std::env::var("FUZZ_TARGET")?)?;
    let corpus = PathBuf::from(std::env::var("FUZZ_CORPUS")?);
    for (number, seed) in target.seeds()?.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed)?;
    }
    Ok(target)
}

static TARGET: LazyLock<Box<dyn Target>> = LazyLock::new(|| prepare().expect("a target"));

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |input: &[u8]| drop(TARGET.feed(input)));
