//! Gives each matrix of a spec the format that holds its quantized checkpoint's values exactly.

use trackyard_kernels::WeightFormat;

use crate::inventory::InventoryMut;
use crate::stored::ADVICE;
use crate::{Error, MatrixSpec, MlpSpec, ModelSpec, Slice};

/// Returns the format in memory for a slice's stored values, or `None` if they are floats. It fails
/// for values that no format holds exactly.
pub(crate) type FormatOf<'a> = &'a dyn Fn(&Slice) -> Result<Option<WeightFormat>, String>;

fn keep_matrix(matrix: &mut MatrixSpec, format_of: FormatOf) -> Result<(), String> {
    for part in &mut matrix.parts {
        part.kept_format = format_of(part)?;
    }
    Ok(())
}

fn keep_mlp(mlp: &mut MlpSpec, format_of: FormatOf) -> Result<(), String> {
    for (part, format) in
        [&mut mlp.gate, &mut mlp.up, &mut mlp.down].into_iter().zip(&mut mlp.formats)
    {
        part.kept_format = format_of(part)?;
        *format = part.kept_format.unwrap_or(*format);
    }
    Ok(())
}

impl ModelSpec {
    /// Refuses files whose routed experts have other formats than the config alone gave them in
    /// `guessed`. Nodes size and exchange shards by the config.
    pub(crate) fn check_expert_formats(&self, guessed: &[[WeightFormat; 3]]) -> crate::Result<()> {
        let parts = self.shards().flat_map(|(.., mlp)| mlp.parts().into_iter().zip(mlp.formats));
        match parts.zip(guessed.as_flattened()).find(|((_, found), guessed)| found != *guessed) {
            None => Ok(()),
            Some(((slice, _), _)) => {
                let is = if slice.kept_format.is_some() { "is" } else { "is not" };
                let cause = format!(
                    "it {is} quantized, but quantization_config says otherwise; correct its list of modules, or {ADVICE}"
                );
                Err(Error::tensor(&slice.tensor, cause))
            }
        }
    }

    /// Makes every quantized tensor of the language model keep its values. Floats stay in the
    /// formats that the spec has for them.
    pub(crate) fn keep_stored_formats(&mut self, format_of: FormatOf) -> Result<(), String> {
        let (mut all, mut routed) = (InventoryMut::default(), Vec::new());
        all.matrices.extend([&mut self.embedding].into_iter().chain(&mut self.output));
        self.merge.iter_mut().for_each(|merge| all.add_streams(merge));
        self.experts.values_mut().for_each(|layer| routed.extend(all.add_experts(layer)));
        let tracks = self.blocks.iter_mut().flat_map(|block| &mut block.tracks);
        tracks.flat_map(|track| &mut track.parts).for_each(|part| all.add_part(part));
        all.matrices.into_iter().try_for_each(|matrix| keep_matrix(matrix, format_of))?;
        routed.into_iter().chain(all.mlps).try_for_each(|mlp| keep_mlp(mlp, format_of))
    }
}
