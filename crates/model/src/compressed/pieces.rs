//! The names of a compressed checkpoint's tensors.
//!
//! A piece is one slice of an original tensor, with a row for each output. Its tensors are called
//! `NAME[ROWS,COLUMNS]:KIND`, where the kind is a weight format's name or a constant of this file.

use std::collections::BTreeSet;

use trackyard_kernels::WeightFormat;

use crate::{ModelSpec, Slice};

pub(crate) const FLOATS: &str = "floats";
pub(crate) const PALETTE: &str = "palette";
pub(crate) const SHRINK: &str = "shrink";
pub(crate) const EXPAND: &str = "expand";

/// The shape of a tensor of the kind [`PALETTE`].
pub(crate) const PALETTE_SHAPE: [usize; 2] = [2, 16];

pub(crate) fn piece_name(slice: &Slice, kind: &str) -> String {
    format!("{}:{kind}", slice.name())
}

/// Returns the names of all the tensors that `compress` writes for this spec.
pub(crate) fn stored_names(spec: &ModelSpec) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (slice, format) in spec.slices() {
        let format = format.filter(|format| *format != WeightFormat::Bf16);
        names.insert(piece_name(slice, format.map_or(FLOATS, WeightFormat::name)));
        names.extend(
            format.filter(|format| format.is_palette()).map(|_| piece_name(slice, PALETTE)),
        );
    }
    for mlp in spec.feed_forwards().flatten().filter(|mlp| mlp.recovery_rank > 0) {
        for first in [&mlp.gate, &mlp.down] {
            names.extend([SHRINK, EXPAND].map(|kind| piece_name(first, kind)));
        }
    }
    names
}
