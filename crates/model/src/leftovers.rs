//! Refuses a config that does not account for what its checkpoint stores.
//!
//! A config with too few layers, or without a bias or a recovery adapter, still finds every tensor
//! that it names. Only the tensors that are left over show that it describes another model.

use std::collections::BTreeSet;

use crate::compressed::stored_names;
use crate::tensors::Tensors;
use crate::{Error, ModelSpec, Result};

/// Only a layer for multi-token prediction has this. Such layers are numbered after the model's own.
const PREDICTION_TENSOR: &str = "eh_proj.weight";

/// Splits `model.layers.7.mlp.up_proj.weight` into `model.layers.` and `7`.
fn layer_of(name: &str) -> Option<(&str, &str)> {
    let number = name.split('.').position(|part| part.parse::<u32>().is_ok())?;
    let (stack, rest) = name.split_at(name.split('.').take(number).map(|it| it.len() + 1).sum());
    Some((stack, rest.split_once('.')?.0))
}

/// Published checkpoints also hold buffers, copies of tied matrices, scales of activations and whole
/// other models. So only weights and biases among the model's own layers count.
fn unused_weight<'a>(spec: &ModelSpec, tensors: &'a Tensors) -> Option<&'a str> {
    let used: BTreeSet<_> = spec.slices().map(|(slice, _)| slice.tensor.as_str()).collect();
    let stacks: BTreeSet<_> = used.iter().filter_map(|name| Some(layer_of(name)?.0)).collect();
    tensors.names().filter(|name| !used.contains(name)).find(|name| {
        let is_own = |(stack, layer)| {
            stacks.contains(stack) && !tensors.has(&format!("{stack}{layer}.{PREDICTION_TENSOR}"))
        };
        (name.ends_with(".weight") || name.ends_with(".bias")) && layer_of(name).is_some_and(is_own)
    })
}

/// `spec` must not have been split for a group yet.
pub(crate) fn refuse_leftovers(spec: &ModelSpec, tensors: &Tensors) -> Result<()> {
    let unused =
        |name| Error::tensor(name, "the checkpoint has it, but its config has no use for it");
    if !spec.is_compressed() {
        return unused_weight(spec, tensors).map_or(Ok(()), |name| Err(unused(name)));
    }
    // A piece's name has its extent and its format, so equal names also rule out a misreading.
    let expected = stored_names(spec);
    if let Some(name) = tensors.names().find(|name| !expected.contains(*name)) {
        return Err(unused(name));
    }
    expected.iter().try_for_each(|name| tensors.find(name).map(drop))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::{Checkpoint, Fetch};

    fn open_all(folder: &Path, runtime: &tokio::runtime::Runtime) -> usize {
        if !folder.join("config.json").exists() {
            let entries = std::fs::read_dir(folder).into_iter().flatten();
            return entries.map(|entry| open_all(&entry.unwrap().path(), runtime)).sum();
        }
        let open = async {
            Checkpoint::find(folder.to_str().unwrap(), None, None)
                .await?
                .weights(Fetch::Ranges)
                .await
        };
        runtime.block_on(open).unwrap_or_else(|cause| panic!("{}: {cause}", folder.display()));
        1
    }

    #[test]
    fn no_checkpoint_as_its_maker_wrote_it_has_leftovers() {
        let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests");
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        assert!(open_all(&tests.join("fixtures"), &runtime) > 20);
        assert!(open_all(&tests.join("stored"), &runtime) > 1);
    }
}
