//! The section of a config that says how a GGUF file holds the model's tensors.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::WeightFormat;

use super::gather::Cut;
use super::place::{Place, Wanted};
use super::table::Architecture;
use super::types::TensorTypes;
use crate::config::parse;
use crate::{ModelSpec, Slice};

const KEY: &str = "trackyard_gguf";
const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Section {
    architecture: String,
    types: BTreeMap<String, String>,
}

/// What a config says of its GGUF file. It tells where each slice is, without the file.
pub(crate) struct GgufLayout {
    architecture: Architecture,
    pub(super) types: TensorTypes,
    config: Value,
}

impl GgufLayout {
    pub(super) fn add_to(config: &mut Value, architecture: Architecture, types: &TensorTypes) {
        let (name, types) = (architecture.name, types.to_runs());
        config[KEY] = json!({"version": VERSION, "architecture": name, "types": types});
    }

    /// Returns `None` for a config that was not made from a GGUF file.
    pub fn of(config: &Value) -> Result<Option<Self>, String> {
        let Some(section) = config.get(KEY) else { return Ok(None) };
        if section["version"] != VERSION {
            let found = &section["version"];
            return Err(format!("{KEY} has version {found}, and this release reads {VERSION}"));
        }
        let Section { architecture, types } = parse(section).map_err(|e| format!("{KEY}: {e}"))?;
        Ok(Some(Self {
            architecture: Architecture::named(&architecture)?,
            types: TensorTypes::from_runs(types)?,
            config: config.clone(),
        }))
    }

    pub(super) fn architecture_name(&self) -> &'static str {
        self.architecture.name
    }

    pub fn has_quantized_tensors(&self) -> bool {
        self.types.any_is_quantized()
    }

    pub(super) fn place(&self, slice: &Slice) -> Result<Place, String> {
        (self.architecture.place)(&Wanted::new(slice, &self.config, &self.types)).ok_or_else(|| {
            format!("the GGUF architecture {} has no {}", self.architecture.name, slice.tensor)
        })
    }

    fn kept_format(&self, slice: &Slice) -> Result<Option<WeightFormat>, String> {
        let place = self.place(slice)?;
        match self.types.get(&place.tensor) {
            None => Ok(None),
            Some(dtype) => Cut { slice, place: &place, dtype }
                .exact_format()
                .map_err(|cause| format!("tensor {}: {cause}", place.tensor)),
        }
    }

    /// Makes every quantized matrix of the spec keep the values that the file has.
    pub fn keep_formats(&self, spec: &mut ModelSpec) -> Result<(), String> {
        let format_of = |slice: &Slice| self.kept_format(slice);
        (self.architecture.follow_file_order)(spec, &format_of);
        spec.keep_stored_formats(&format_of)
    }
}
