//! The formats in which safetensors checkpoints store tensors, one in each file.
//!
//! The format belongs to the tensor, not to the model: a `quantization_config` only says which
//! formats may occur, and where. To add a format, implement [`format::StoredFormat`] and
//! [`StoredTensor`] in a new file, and return it from its method's reader in `methods/`.

mod coded;
mod floats;
mod format;
mod fp8;
mod integers;
mod methods;
mod modules;
pub(crate) mod mxfp4;
mod nvfp4;
mod packing;
mod spelling;
#[cfg(test)]
mod tests;
pub(crate) mod whole_numbers;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;
use trackyard_kernels::WeightFormat;

pub(crate) use self::coded::CodedTensor;
pub(crate) use self::floats::{FloatTensor, float_type, to_floats};
pub(crate) use self::format::{ADVICE, StoredTensor};
use self::format::{Rule, StoredFormat, WEIGHT, module_of};
pub(crate) use self::spelling::Spelling;
use self::whole_numbers::WholeNumbers;
use crate::files::TensorIndex;
use crate::{ModelSpec, Result, Slice};

/// The quantized formats that a checkpoint's tensors may have. Any tensor may also be floats.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredFormats {
    rules: Arc<[Rule]>,
    pub spelling: Spelling,
}

impl StoredFormats {
    /// Reads the `quantization_config` of a config, which a checkpoint of floats does not have.
    pub fn declared_by(config: &Value) -> Result<Self, String> {
        let mut rules =
            methods::rules(config).map_err(|cause| format!("quantization_config: {cause}"))?;
        // Qwen4 declares the type of its n-gram table apart from all other weights.
        if config["ple_embedding_dtype"] == "float8_e4m3fn" {
            rules.push(Rule::new([], fp8::Fp8::new("_scale", None)?)?);
        }
        Ok(Self { rules: rules.into(), spelling: Spelling::default() })
    }

    /// Returns the rules that name a module, as either the spec or the files spell it.
    fn naming<'a>(&'a self, module: &str) -> impl Iterator<Item = &'a Rule> {
        let published = || self.spelling.published(&format!("{module}{WEIGHT}"));
        let published = (!self.spelling.is_plain() && !self.rules.is_empty()).then(published);
        self.rules.iter().filter(move |rule| {
            let names = [module].into_iter().chain(published.as_deref().map(module_of));
            names.into_iter().any(|name| rule.modules.contains(name))
        })
    }

    /// Returns whether any format has values that stay exact in memory.
    pub fn has_exact_formats(&self) -> bool {
        self.candidates("").any(|format| format.marker().is_some())
    }

    /// Returns all formats, and first those that the config gives this module. Tensors have the last
    /// word, since configs are often loose about where a format is used.
    fn candidates(&self, module: &str) -> impl Iterator<Item = &dyn StoredFormat> {
        self.naming(module).chain(&*self.rules).filter_map(|rule| rule.format.as_deref())
    }

    /// Returns the format with exact values that a module's tensors are in, judging by their names.
    fn marked(&self, module: &str, has: &dyn Fn(&str) -> bool) -> Option<&dyn StoredFormat> {
        let is_there = |marker| has(&format!("{module}.{marker}"));
        self.candidates(module).find(|format| format.marker().is_some_and(is_there))
    }

    /// Returns whether the files have a weight in one of these formats, under other names.
    pub fn has(&self, index: &TensorIndex, name: &str) -> bool {
        let module = name.strip_suffix(WEIGHT);
        module.and_then(|module| self.marked(module, &|name| index.has(name))).is_some()
    }

    /// Makes the spec's quantized matrices keep their values. Where `has` knows no tensors, the
    /// config has to say which matrices those are.
    pub fn keep_formats(
        &self,
        spec: &mut ModelSpec,
        has: &dyn Fn(&str) -> bool,
    ) -> Result<(), String> {
        // Quantizers leave these alone, and mostly without saying so.
        let gates = spec.experts.values().flat_map(|layer| {
            layer.shared.iter().flat_map(|shared| &shared.gate).chain([&layer.gate])
        });
        let spared = gates.chain([&spec.embedding]).flat_map(|matrix| &matrix.parts);
        let spared: BTreeSet<_> = spared.map(|it| it.tensor.clone()).collect();
        spec.keep_stored_formats(&|slice: &Slice| -> Result<Option<WeightFormat>, String> {
            let Some(module) = slice.tensor.strip_suffix(WEIGHT) else { return Ok(None) };
            let format = if has(&slice.tensor) {
                self.marked(module, has)
            } else if slice.shape.len() == 2 && !spared.contains(&slice.tensor) {
                let rule = self.naming(module).next();
                rule.and_then(|rule| rule.format.as_deref())
            } else {
                None
            };
            // No kernel multiplies across blocks, so a transposed slice has to be rounded again.
            let format = format.filter(|_| !slice.is_transposed());
            let exact = format.map_or(Ok(None), |it| it.exact_format(slice.stored_columns()));
            exact.map_err(|cause| format!("tensor {}: {cause}", slice.tensor))
        })
    }

    /// Recognises the format of the tensor that `slice` is cut from, and checks its type and shape.
    pub fn find<'a>(
        &self,
        index: &'a TensorIndex,
        slice: &Slice,
    ) -> Result<Box<dyn StoredTensor + 'a>> {
        if slice.number_limit.is_some() {
            return Ok(Box::new(WholeNumbers::open(index, &slice.tensor, slice)?));
        }
        let module = module_of(&slice.tensor);
        match self.candidates(module).find(|format| format.recognises(index, &slice.tensor)) {
            Some(format) => format.open(index, slice),
            None => Ok(Box::new(FloatTensor::open(index, slice)?)),
        }
    }
}
