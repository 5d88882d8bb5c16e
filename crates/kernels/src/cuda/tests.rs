//! Tests that need NVRTC but no GPU. `doctor` checks the kernels' results.

use super::compile::{Compiler, Program};
use super::programs;
use super::tiles::Tile;
use crate::{AttentionShape, Decay, DeltaShape, WeightFormat};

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
    let may_spill = [256, 512, 576].map(|width| program.constants.contains(&("ROW_WIDTH", width)));
    let may_spill = usize::from(may_spill.contains(&true));
    assert!(report.matches(" 0 bytes stack frame").count() + may_spill >= N, "{context}");
}

/// The architectures that share out the formats' tiles, which are too many to compile for each.
const ARCHITECTURES: [u32; 3] = [80, 89, 90];

fn compile_kernels(architecture: u32) {
    compile(architecture, programs::rows());
    compile(architecture, programs::activate());
    compile(architecture, programs::group());
    compile(architecture, programs::sample());
    compile(architecture, programs::low_rank());
    compile(architecture, programs::sparse());
    let dense = [(16, None), (64, None), (128, None), (256, None), (512, None), (576, Some(512))];
    let sparse = [(256, None), (576, Some(512))].map(|head| (head, true));
    for ((width, latent_width), is_sparse) in
        dense.map(|head| (head, false)).into_iter().chain(sparse)
    {
        let shape = AttentionShape { latent_width, ..AttentionShape::new(1, 1, width, 1.0) };
        compile(architecture, programs::attention(&shape, is_sparse).unwrap());
    }
    for decay in [Decay::ByHead, Decay::ByColumn] {
        let shape = DeltaShape {
            key_heads: 16,
            key_width: 128,
            value_heads: 32,
            value_width: 128,
            taps: 4,
            decay,
        };
        compile(architecture, programs::recurrence(&shape).unwrap());
    }
    let is_turn = |turn: usize| ARCHITECTURES[turn % ARCHITECTURES.len()] == architecture;
    for (index, format) in WeightFormat::every().enumerate() {
        let is_common = [WeightFormat::Bf16, WeightFormat::Q8].contains(&format);
        let embed = programs::embed(format).filter(|_| is_turn(index));
        embed.into_iter().for_each(|program| compile(architecture, program));
        for (turn, tile) in (index..).zip(Tile::for_format(format)) {
            if is_common || is_turn(turn) {
                compile(architecture, tile.program(format));
            }
        }
    }
}

#[test]
fn kernels_compile_for_sm_80() {
    compile_kernels(80);
}

#[test]
fn kernels_compile_for_sm_89() {
    compile_kernels(89);
}

#[test]
fn kernels_compile_for_sm_90() {
    compile_kernels(90);
}
