//! Takes queries into the space of a cached latent, and attention's results out of it.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device};
use trackyard_model::LatentSpec;

use super::products::Products;
use super::weights::{Linear, RmsNorm, WeightLoader};

/// The weights of a [`LatentSpec`] on a device.
pub(super) struct Latent<D: Device> {
    pub norm: RmsNorm<D>,
    query_bottleneck: Option<(Linear<D>, RmsNorm<D>)>,
    value_queries: Linear<D>,
    rope_queries: Option<Linear<D>>,
    absorb: Option<Linear<D>>,
    expand: Linear<D>,
    /// The number of outputs of each of `expand`'s matrices.
    expanded_width: usize,
}

impl<D: Device> Latent<D> {
    pub fn load(loader: &mut WeightLoader<D>, spec: &LatentSpec) -> Result<Self> {
        let query_bottleneck = match &spec.query_bottleneck {
            Some((matrix, norm)) => Some((loader.linear(matrix)?, loader.norm(norm)?)),
            None => None,
        };
        Ok(Self {
            norm: loader.norm(&spec.norm)?,
            query_bottleneck,
            value_queries: loader.linear(&spec.value_queries)?,
            rope_queries: loader.optional_linear(&spec.rope_queries)?,
            absorb: loader.optional_linear(&spec.absorb)?,
            expand: loader.linear(&spec.expand)?,
            expanded_width: spec.expand.parts[0].outputs(),
        })
    }

    /// Returns the rows that queries are made from: `input` itself, or its bottleneck in `out`.
    pub fn query_input<'a>(
        &self,
        device: &D,
        products: &mut Products<D>,
        input: &'a D::Rows,
        scratch: &mut D::Rows,
        out: &'a mut D::Rows,
    ) -> Result<&'a D::Rows> {
        let Some((matrix, norm)) = &self.query_bottleneck else { return Ok(input) };
        products.linear(matrix, input, scratch)?;
        norm.apply(device, scratch, out).map(|()| &*out)
    }

    /// Makes each head's query in the latent's space.
    pub fn queries(
        &self,
        device: &D,
        products: &mut Products<D>,
        shape: &AttentionShape,
        input: &D::Rows,
        scratch: &mut [D::Rows; 3],
        out: &mut D::Rows,
    ) -> Result<()> {
        let [plain, absorbed, rope] = scratch;
        let first = if self.rope_queries.is_some() { &mut *absorbed } else { &mut *out };
        if let Some(absorb) = &self.absorb {
            products.linear(&self.value_queries, input, plain)?;
            products.by_head(absorb, shape.value_width(), plain, first)?;
        } else {
            products.linear(&self.value_queries, input, first)?;
        }
        let Some(rope_queries) = &self.rope_queries else { return Ok(()) };
        products.linear(rope_queries, input, rope)?;
        Ok(device.join_heads([absorbed, rope], shape.heads, out)?)
    }

    pub fn expand(
        &self,
        products: &mut Products<D>,
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> Result<()> {
        products.by_head(&self.expand, self.expanded_width, input, out)
    }
}
