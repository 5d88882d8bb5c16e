//! Fields of OpenAI's and vLLM's APIs that would change the result and are not implemented.
//! Ignoring one would give a wrong answer that looks right, so only no-op values pass.

use serde_json::{Value, json};

use super::fields::{Field, Object, quote};
use crate::error::{ApiError, UNSUPPORTED};

/// Field names, each with the JSON of the values that ask for nothing.
pub type Table = &'static [(&'static str, &'static [&'static str])];

pub const IN_GENERATION: Table = &[
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("guided_grammar", &[]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("typical_p", &["1", "1.0"]),
    ("use_beam_search", &["false"]),
];

pub const IN_CHAT: Table = &[
    ("audio", &[]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("echo", &["false"]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("modalities", &[r#"["text"]"#]),
    ("suffix", &[r#""""#]),
    ("web_search_options", &[]),
];

pub const IN_MESSAGE: Table = &[("audio", &[]), ("function_call", &[])];

/// Returns the schema of a field that passes only with these values.
pub fn schema(no_ops: &[&str]) -> Value {
    let values = no_ops.iter().filter_map(|text| text.parse::<Value>().ok());
    let values: Vec<_> = values.chain([Value::Null]).collect();
    json!({"description": "Not supported: other values are refused.", "enum": values})
}

pub fn refuse(object: &Object, table: Table) -> Result<(), ApiError> {
    for (name, no_ops) in table {
        if let Some(field) = object.get_as(name, || schema(no_ops))
            && !no_ops.contains(&without_nulls(field.value).to_string().as_str())
        {
            return Err(error(&field, &no_ops.join(" or ")));
        }
    }
    Ok(())
}

/// Reads one of `words`. Any other value is reported as unsupported, since the API defines more.
pub fn unless_one_of<'a>(field: &Field<'a>, words: &[&str]) -> Result<&'a str, ApiError> {
    field.one_of(words).map_err(|_| {
        error(field, &words.iter().map(|word| format!("{word:?}")).collect::<Vec<_>>().join(" or "))
    })
}

/// Creates the error for an unsupported field. `supported` lists the values that would have passed,
/// if any.
pub fn error(field: &Field, supported: &str) -> ApiError {
    let given = quote(field.value);
    let complaint = match supported {
        "" => format!("is not supported, but is set to {given}"),
        _ => format!("is supported only as {supported}, but is {given}"),
    };
    ApiError::invalid(&field.path, complaint).with_code(UNSUPPORTED)
}

/// Creates the error for a field that refers to a stored response or conversation.
pub fn nothing_is_kept(param: &str) -> ApiError {
    let complaint = "is not supported, since this server keeps nothing; set `store` to false, and \
                     send the whole conversation as `input`: the earlier input, the items of each \
                     response's `output`, and what is new";
    ApiError::invalid(param, complaint).with_code(UNSUPPORTED)
}

fn without_nulls(value: &Value) -> Value {
    let mut value = value.clone();
    if let Some(members) = value.as_object_mut() {
        members.retain(|_, member| !member.is_null());
    }
    value
}
