//! Reads the defaults for requests from a checkpoint's `generation_config.json`.

use serde_json::{Map, Value, json};

/// The sampling settings, which have the same names in a request.
const SAMPLING: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];

/// Returns the settings that would change the answer and are not implemented, with the value that
/// asks for nothing.
fn unsupported() -> Value {
    json!({
        "num_beams": 1, "penalty_alpha": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
        "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0, "guidance_scale": 1,
        "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "stop_strings": [],
        "sequence_bias": [], "top_h": null, "forced_bos_token_id": null, "forced_eos_token_id": null,
        "watermarking_config": null, "exponential_decay_length_penalty": null, "dola_layers": null,
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "force_words_ids": [],
    })
}

/// Returns the config's defaults as the fields of a request.
pub fn request_defaults(config: &Map<String, Value>) -> Result<Value, String> {
    for (name, neutral) in unsupported().as_object().into_iter().flatten() {
        let is_neutral = |value: &&Value| {
            value.is_null()
                || *value == neutral
                || value.as_f64().is_some_and(|n| Some(n) == neutral.as_f64())
        };
        if let Some(value) = config.get(name).filter(|value| !is_neutral(value)) {
            return Err(format!("{name} is {value}, which is not supported"));
        }
    }
    let given = |name: &str| config.get(name).cloned().unwrap_or_default();
    let mut defaults: Value = SAMPLING.iter().map(|&name| (name, given(name))).collect();
    defaults["max_tokens"] = given("max_new_tokens");
    if given("do_sample") == false {
        defaults["temperature"] = 0.into();
    }
    Ok(defaults)
}
