//! Opens full-size checkpoints whose tensors are holes in a file. Their names and shapes are those
//! that `tests/fixtures/make_published.py` has from transformers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::FAMILIES;
use crate::{Checkpoint, Fetch, Model, Result};

/// The first and the last index of each run.
type Runs = Vec<[usize; 2]>;

#[derive(Deserialize)]
struct Published {
    config: Value,
    /// Each tensor's name with a star for each index, its type, its shape, and the indices.
    tensors: Vec<(String, String, Vec<u64>, Vec<Runs>)>,
}

fn all() -> impl Iterator<Item = Published> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/published");
    let files = fs::read_dir(folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    files.map(|bytes| serde_json::from_slice(&bytes).unwrap())
}

fn names(pattern: &str, indices: &[Runs]) -> Vec<String> {
    let Some((first, rest)) = indices.split_first() else { return vec![pattern.into()] };
    let own = first.iter().flat_map(|&[first, last]| first..=last);
    own.flat_map(|index| names(&pattern.replacen('*', &index.to_string(), 1), rest)).collect()
}

async fn open(mut published: Published) -> Result<Model> {
    let (mut header, mut end) = (Map::new(), 0);
    for (pattern, dtype, shape, indices) in &published.tensors {
        let bytes = shape.iter().product::<u64>() * if dtype == "I64" { 8 } else { 2 };
        for name in names(pattern, indices) {
            let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]});
            header.insert(name, entry);
            end += bytes;
        }
    }
    let (folder, header) = (tempfile::tempdir().unwrap(), Value::from(header).to_string());
    let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    // transformers makes floats, even where the maker's files are quantized.
    for part in ["", "/text_config"] {
        let settings = published.config.pointer_mut(part).and_then(Value::as_object_mut);
        settings.into_iter().for_each(|it| drop(it.shift_remove("quantization_config")));
    }
    fs::write(folder.path().join("config.json"), published.config.to_string()).unwrap();
    let checkpoint = Checkpoint::find(folder.path().to_str().unwrap(), None, None).await?;
    checkpoint.weights(Fetch::WholeFiles).await
}

#[tokio::test]
async fn every_family_finds_its_tensors_at_full_size_and_leaves_none_unused() {
    let mut opened = BTreeSet::new();
    for published in all() {
        let family = published.config["model_type"].as_str().unwrap().to_owned();
        open(published).await.unwrap_or_else(|error| panic!("{family}: {error}"));
        opened.insert(family);
    }
    let names = FAMILIES.iter().map(|(name, _)| name.trim_end_matches("_text"));
    let others: Vec<_> = names.filter(|name| !opened.contains(*name)).collect();
    // The first has run on its published weights, and Apple has published none.
    assert_eq!(others, ["idefics3", "AFMParallelTrackMoEConfig", "AFMTextV7Config"]);
}

#[tokio::test]
async fn a_tensor_of_another_shape_would_be_noticed() {
    let mut published = all().find(|it| it.config["model_type"] == "qwen4_exp").unwrap();
    let shards = published.tensors.iter_mut().find(|it| it.0.contains("shard_")).unwrap();
    shards.2[0] += 1;
    assert!(open(published).await.err().unwrap().to_string().contains("shard_0"));
}
