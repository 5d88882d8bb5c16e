//! The layer parts that look a row's tokens up in a large table.

use trackyard_kernels::Filter;

use crate::{MatrixSpec, NormSpec, Slice};

/// The most tokens in an n-gram.
pub const MAX_NGRAM_TOKENS: usize = 8;

/// Rows that stay in their files, and are read when a token needs them.
#[derive(Clone, Debug)]
pub struct TableSpec {
    /// The runs of rows. All but the last are equally long.
    pub parts: Vec<Slice>,
}

/// Embeddings of the n-grams that end at each token, which a gate lets into each residual stream.
#[derive(Clone, Debug)]
pub struct NgramSpec {
    pub table: TableSpec,
    pub hash: NgramHash<Multipliers>,
    /// The projections from all heads' embeddings to a key for each stream, and to one value.
    pub key: MatrixSpec,
    pub value: MatrixSpec,
    /// The norms of the keys, of the streams that they are matched with, and of the gated values.
    pub key_norm: NormSpec,
    pub query_norm: NormSpec,
    pub value_norm: NormSpec,
    /// The convolution of the normalised values, whose SiLU is added to them.
    pub convolution: Filter<Slice>,
}

/// Finds an n-gram's rows in a table. Each length from two tokens on has as many heads.
#[derive(Clone, Debug)]
pub struct NgramHash<M> {
    /// The factor on each token of the longest n-gram, from the last token back.
    pub multipliers: M,
    /// The number of rows of each head. The heads follow each other in the table.
    pub head_rows: Vec<u64>,
    /// The token that ends a text. It stands in for every token before it.
    pub boundary: u32,
}

#[derive(Clone, Debug)]
pub enum Multipliers {
    Stored(Slice),
    Given(Vec<u64>),
}

/// An embedding of each token for one layer, which a gate on the residual stream lets in.
#[derive(Clone, Debug)]
pub struct LayerEmbeddingSpec {
    pub table: TableSpec,
    pub table_scale: f32,
    /// The projection from the model's own embedding of the token, which is added to the table's.
    pub projection: MatrixSpec,
    pub projection_norm: NormSpec,
    /// The projection whose GELU multiplies that sum.
    pub gate: MatrixSpec,
    pub output: MatrixSpec,
}

impl NgramHash<Vec<u64>> {
    /// Returns each head's row. `tokens` go from the last token back, and may end early.
    pub fn rows(&self, tokens: &[u32]) -> Vec<usize> {
        let earlier = tokens.iter().skip(1).take_while(|&&token| token != self.boundary);
        let padded = tokens.iter().take(1).chain(earlier).chain(std::iter::repeat(&self.boundary));
        let hashes = padded.zip(&self.multipliers).scan(0, |hash, (&token, multiplier)| {
            *hash ^= u64::from(token).wrapping_mul(*multiplier);
            Some(*hash)
        });
        let heads = self.head_rows.len() / (self.multipliers.len() - 1);
        let hashes = hashes.skip(1).flat_map(|hash| std::iter::repeat_n(hash, heads));
        let rows = hashes.zip(&self.head_rows).scan(0, |end, (hash, rows)| {
            Some((std::mem::replace(end, *end + rows) + hash % rows) as usize)
        });
        rows.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ngram_sees_nothing_before_the_end_of_a_text() {
        let hash =
            NgramHash { multipliers: vec![3, 5, 7], head_rows: vec![11, 13, 17, 19], boundary: 9 };
        let [two, three] = [(2 * 3) ^ (4 * 5), (2 * 3) ^ (4 * 5) ^ (6 * 7)];
        assert_eq!(
            hash.rows(&[2, 4, 6]),
            [two % 11, 11 + two % 13, 24 + three % 17, 41 + three % 19]
        );
        assert_eq!(hash.rows(&[2, 9, 6]), hash.rows(&[2]));
        assert_ne!(hash.rows(&[9, 4, 6]), hash.rows(&[9]));
    }
}
