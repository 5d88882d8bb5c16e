//! Chooses a model among the GGUF files of a folder or a repository, by its quantization's name.

use std::collections::BTreeMap;

use super::part_names::PartName;

/// Words that mark a file as no model: an image encoder, or the statistics for quantizing.
const COMPANION_WORDS: [&str; 2] = ["mmproj", "imatrix"];
/// The starts of the names of files that hold only layers for drafting.
const DRAFT_PREFIXES: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];
/// The starts of a quantization's name, each of which a digit follows.
const QUANTIZATION_PREFIXES: [&str; 8] = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"];
const SEPARATORS: [char; 3] = ['-', '.', '/'];

struct Candidate {
    /// The path of the model's first file.
    first: String,
    /// The words of that path in capitals, without the part's numbers and the extension.
    words: Vec<String>,
}

fn words(text: &str) -> Vec<String> {
    text.split(SEPARATORS).map(str::to_ascii_uppercase).collect()
}

fn is_quantization(word: &str) -> bool {
    let mut rests = QUANTIZATION_PREFIXES.iter().filter_map(|prefix| word.strip_prefix(prefix));
    rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

impl Candidate {
    /// Returns the quantization's name, such as `Q4_K_M` or `UD-Q4_K_XL`, if the path has one.
    fn quantization(&self) -> Option<String> {
        let at = self.words.iter().rposition(|word| is_quantization(word))?;
        let is_dynamic = self.words[..at].last().is_some_and(|word| word == "UD");
        Some(self.words[at - usize::from(is_dynamic)..=at].join("-"))
    }

    fn file_name(&self) -> &str {
        self.first.rsplit('/').next().unwrap_or_default()
    }

    /// Returns whether the file goes with a model. Some models have `imatrix` in their names too,
    /// but those also name their quantization, which an image encoder does as well.
    fn is_companion(&self) -> bool {
        let name = self.file_name().to_ascii_lowercase();
        let [encoder, statistics] = COMPANION_WORDS.map(|word| name.contains(word));
        encoder
            || (statistics && self.quantization().is_none())
            || DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }
}

/// Returns the models among these files. Any part stands for its model, so that a missing first
/// part is reported as missing.
fn candidates(names: &[String]) -> Vec<Candidate> {
    let parts = names.iter().filter_map(|name| PartName::parse(name));
    let models: BTreeMap<_, _> = parts.map(|name| (name.part(1), name.stem)).collect();
    let models = models.into_iter().map(|(first, stem)| Candidate { first, words: words(stem) });
    models.filter(|model| !model.is_companion()).collect()
}

/// Lists models by their quantizations, or by their paths where those do not tell them apart.
fn listed(models: &[&Candidate]) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    models.iter().for_each(|model| *counts.entry(model.quantization()).or_default() += 1);
    let label = |model: &&Candidate| {
        let own = Some(model.quantization()).filter(|it| counts[it] == 1).flatten();
        own.unwrap_or_else(|| model.first.escape_debug().to_string())
    };
    let mut labels: Vec<_> = models.iter().map(label).collect();
    labels.sort();
    labels
}

pub(crate) fn has_model(names: &[String]) -> bool {
    !candidates(names).is_empty()
}

/// Returns the first file of the model that `tag` means, among the files of `place`. A tag is a
/// quantization or a file's path. Without one, there must be only one model.
pub(crate) fn choose(names: &[String], place: &str, tag: Option<&str>) -> Result<String, String> {
    if let Some(name) = names.iter().find(|name| Some(name.as_str()) == tag) {
        return Ok(name.clone());
    }
    let all = candidates(names);
    let all: Vec<_> = all.iter().collect();
    let mut meant = all.clone();
    if let Some(tag) = tag {
        let tag_words = words(tag);
        let rules: [&dyn Fn(&Candidate) -> bool; 3] = [
            &|model| model.file_name().eq_ignore_ascii_case(tag),
            &|model| model.quantization().is_some_and(|it| it.eq_ignore_ascii_case(tag)),
            &|model| model.words.windows(tag_words.len()).any(|it| it == tag_words),
        ];
        let matches = rules.map(|rule| all.iter().copied().filter(|it| rule(it)).collect());
        meant = matches.into_iter().find(|it: &Vec<_>| !it.is_empty()).unwrap_or_default();
    }
    let (problem, offered) = match (&meant[..], tag) {
        ([only], _) => return Ok(only.first.clone()),
        _ if all.is_empty() => return Err("it has no GGUF model".into()),
        ([], Some(tag)) => (format!("it has no {tag}, but it has"), listed(&all)),
        _ => ("it has several GGUF models:".into(), listed(&meant)),
    };
    let example = offered.iter().find(|it| *it == "Q4_K_M").unwrap_or(&offered[0]);
    Err(format!("{problem} {}; choose one, as in --model {place}:{example}", offered.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 14] = [
        "BF16/Q3-30B-BF16-00001-of-00002.gguf",
        "BF16/Q3-30B-BF16-00002-of-00002.gguf",
        "Q3-30B.f16.gguf",
        "Q3-30B-Q2_K.gguf",
        "Q3-30B-Q2_K_L.gguf",
        "Q3-30B-UD-Q2_K.gguf",
        "Q3-30B-UD-Q4_K_XL.gguf",
        "Q3-30B-IQ4_XS-imatrix.gguf",
        "a/Q3-30B-Q8_0.gguf",
        "b/Q3-30B-Q8_0.gguf",
        "mmproj-F16.gguf",
        "mtp-Q3-30B-Q2_K.gguf",
        "imatrix_unsloth.gguf",
        "README.md",
    ];

    fn chosen(files: &[&str], tag: Option<&str>) -> Result<String, String> {
        choose(&files.iter().map(|it| it.to_string()).collect::<Vec<_>>(), "a/b", tag)
    }

    #[test]
    fn a_tag_means_whole_words_in_any_case() {
        for (tag, at) in [
            ("bf16", 0),
            ("F16", 2),
            ("q2_k", 3),
            ("ud-q2_k", 5),
            ("Q4_K_XL", 6),
            ("IQ4_XS", 7),
            ("b/Q3-30B-Q8_0.gguf", 9),
            ("q3-30b-q2_k_l.gguf", 4),
        ] {
            assert_eq!(chosen(&FILES, Some(tag)).unwrap(), FILES[at], "{tag}");
        }
    }

    #[test]
    fn what_is_offered_can_be_chosen() {
        let offered = "BF16, F16, IQ4_XS, Q2_K, Q2_K_L, UD-Q2_K, UD-Q4_K_XL, a/Q3-30B-Q8_0.gguf, \
                       b/Q3-30B-Q8_0.gguf";
        for tag in [None, Some("Q4_K"), Some("")] {
            let refusal = chosen(&FILES, tag).unwrap_err();
            assert!(refusal.contains(&format!(" {offered}; ")), "{refusal}");
        }
        assert!(offered.split(", ").all(|tag| chosen(&FILES, Some(tag)).is_ok()));
        assert!(chosen(&FILES, Some("Q8_0")).unwrap_err().contains(": a/Q3-30B-Q8_0.gguf, b/"));
    }

    #[test]
    fn one_model_needs_no_tag_even_if_its_first_part_is_missing() {
        assert_eq!(chosen(&[FILES[1], FILES[10], FILES[12]], None).unwrap(), FILES[0]);
        assert_eq!(chosen(&FILES[10..], None).unwrap_err(), "it has no GGUF model");
    }
}
