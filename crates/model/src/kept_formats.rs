//! Gives each matrix of a spec the format that holds its quantized checkpoint's values exactly.

use trackyard_kernels::WeightFormat;

use crate::{BodySpec, MatrixSpec, MlpSpec, ModelSpec, Slice};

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
    let [gate, up, down] = mlp.parts().map(format_of);
    let (gate, up, down) = (gate?, up?, down?);
    if gate != up {
        let (gate, up) = (&mlp.gate.tensor, &mlp.up.tensor);
        return Err(format!(
            "{gate} and {up} have different types, but are multiplied as one matrix; \
             pass --weights to round both again"
        ));
    }
    [mlp.gate.kept_format, mlp.up.kept_format, mlp.down.kept_format] = [gate, up, down];
    mlp.formats = [gate.unwrap_or(mlp.formats[0]), down.unwrap_or(mlp.formats[1])];
    Ok(())
}

impl ModelSpec {
    /// Makes every quantized tensor of the language model keep its values. Floats stay in the
    /// formats that the spec has for them.
    pub(crate) fn keep_stored_formats(&mut self, format_of: FormatOf) -> Result<(), String> {
        let mut matrices = vec![&mut self.embedding];
        let mut mlps = Vec::new();
        matrices.extend(&mut self.output);
        for layer in self.experts.values_mut() {
            matrices.push(&mut layer.gate);
            mlps.extend(&mut layer.experts);
            if let Some(shared) = &mut layer.shared {
                matrices.extend(&mut shared.gate);
                mlps.push(&mut shared.mlp);
            }
        }
        let tracks = self.blocks.iter_mut().flat_map(|block| &mut block.tracks);
        for part in tracks.flat_map(|track| &mut track.parts) {
            match &mut part.body {
                BodySpec::Attention(attention) => {
                    matrices.extend([&mut attention.qkv, &mut attention.output]);
                    matrices.extend(&mut attention.gate);
                    if let Some(latent) = &mut attention.latent {
                        matrices.extend([&mut latent.nope_queries, &mut latent.rope_queries]);
                        matrices.extend([&mut latent.absorb, &mut latent.expand]);
                        matrices.extend(latent.query_bottleneck.iter_mut().map(|it| &mut it.0));
                    }
                }
                BodySpec::Delta(delta) => {
                    matrices.extend([&mut delta.input, &mut delta.gate, &mut delta.output]);
                }
                BodySpec::Dense(mlp) => mlps.push(mlp),
                BodySpec::Experts(_) => {}
            }
        }
        matrices.into_iter().try_for_each(|matrix| keep_matrix(matrix, format_of))?;
        mlps.into_iter().try_for_each(|mlp| keep_mlp(mlp, format_of))
    }
}
