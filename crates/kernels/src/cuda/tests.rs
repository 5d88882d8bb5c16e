//! Tests that need NVRTC but no GPU. `doctor` checks the kernels' results.

use super::compile::{Compiler, Program};
use super::programs;
use super::tiles::Tile;
use crate::{AttentionShape, DeltaShape, WeightFormat};

fn compile<const N: usize>(architecture: u32, program: Program<N>) {
    let (cubin, report) = Compiler::new(None).unwrap().compile(&program, architecture).unwrap();
    let context = format!("{} with {:?}:\n{report}", program.source.name, program.constants);
    assert!(cubin.starts_with(b"\x7fELF") && !report.contains("warning"), "{context}");
    for kernel in program.kernels {
        let entry = format!("entry function '{kernel}' for 'sm_{architecture}'");
        assert!(report.contains(&entry), "{context}");
    }
    // An array that is indexed at run time, or a spill, would put a hot loop's values in memory.
    // Only the widest heads have more of them than a thread has registers.
    let may_spill = [256, 576].map(|width| program.constants.contains(&("ROW_WIDTH", width)));
    let may_spill = usize::from(may_spill.contains(&true));
    assert!(report.matches(" 0 bytes stack frame").count() + may_spill >= N, "{context}");
}

fn compile_everything(architecture: u32) {
    compile(architecture, programs::rows());
    compile(architecture, programs::pack());
    compile(architecture, programs::group());
    compile(architecture, programs::sample());
    compile(architecture, programs::low_rank());
    for (width, latent_width) in
        [(16, None), (64, None), (128, None), (256, None), (576, Some(512))]
    {
        let shape = AttentionShape { latent_width, ..AttentionShape::new(1, 1, width, 1.0) };
        compile(architecture, programs::attention(&shape).unwrap());
    }
    let shape =
        DeltaShape { key_heads: 16, key_width: 128, value_heads: 32, value_width: 128, taps: 4 };
    compile(architecture, programs::recurrence(&shape).unwrap());
    for format in WeightFormat::ALL {
        Tile::for_format(format)
            .iter()
            .for_each(|tile| compile(architecture, tile.program(format)));
    }
}

#[test]
fn every_kernel_compiles_for_sm_80() {
    compile_everything(80);
}

#[test]
fn every_kernel_compiles_for_sm_89() {
    compile_everything(89);
}

#[test]
fn every_kernel_compiles_for_sm_90() {
    compile_everything(90);
}

#[test]
fn affine_formats_are_refused_with_the_flag_that_helps() {
    for format in crate::Affine::ALL.map(WeightFormat::Affine) {
        let refusal = super::tiles::check_format(format).unwrap_err().to_string();
        assert!(refusal.contains(format.name()) && refusal.contains("--weights"), "{refusal}");
    }
}
