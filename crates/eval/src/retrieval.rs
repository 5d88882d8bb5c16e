//! Problems that hide a number in a long text, among others like it.

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Task;
use crate::answers::Answer;
use crate::task::Problem;

/// The bytes per token of English text. No tokenizer is at hand, and the true count is reported.
const BYTES_PER_TOKEN: usize = 4;
const PLACES: [&str; 4] = ["lighthouse", "greenhouse", "observatory", "boathouse"];

impl Task {
    /// Creates `count` problems of about `tokens` tokens, with the wanted number at evenly spread
    /// depths.
    pub fn retrieval(text: &str, tokens: usize, count: usize) -> Result<Self> {
        let bytes = tokens * BYTES_PER_TOKEN;
        let mut generator = StdRng::seed_from_u64(tokens as u64);
        ensure!(
            bytes <= text.len(),
            "{tokens} tokens take about {bytes} bytes of text, and it has {}",
            text.len()
        );
        let problem = |index: usize| {
            let start = generator.random_range(0..=text.len() - bytes);
            let filler =
                &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + bytes)];
            let mut needles = PLACES.map(|place| {
                (
                    generator.random_range(0..bytes),
                    place,
                    generator.random_range(100_000..1_000_000),
                )
            });
            needles[index % PLACES.len()].0 = bytes * (2 * index + 1) / (2 * count);
            let (_, wanted, code) = needles[index % PLACES.len()];
            needles.sort_by(|a, b| b.cmp(a));
            let mut prompt = filler.to_owned();
            for (depth, place, code) in needles {
                let at = filler.floor_char_boundary(depth);
                let at = filler[..at]
                    .rfind(['.', '\n'])
                    .filter(|end| at - end < 200)
                    .map_or(at, |end| end + 1);
                prompt.insert_str(at, &format!(" The code for the {place} is {code}. "));
            }
            prompt +=
                &format!("\n\nWhat is the code for the {wanted}? Answer with the number alone.");
            Problem { prompt, answer: Answer::Number(code.into()) }
        };
        Ok(Self {
            name: format!("retrieval {tokens}"),
            problems: (0..count).map(problem).collect(),
        })
    }
}
