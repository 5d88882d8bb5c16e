//! The fields that ask for structured output: OpenAI's, and vLLM's newer and older ones.

use serde_json::{Value, json};

use super::fields::{Field, Object};
use super::unsupported::{self, Table};
use crate::constraint::{OutputFormat, RequestedFormat};
use crate::error::ApiError;

const MAX_CHOICES: usize = 4096;
const IN_STRUCTURED_OUTPUTS: Table = &[
    ("disable_additional_properties", &["false"]),
    ("disable_any_whitespace", &["false"]),
    ("grammar", &[]),
    ("structural_tag", &[]),
    ("whitespace_pattern", &[]),
];

fn any_object(param: &str) -> RequestedFormat<'static> {
    RequestedFormat { param: param.into(), format: OutputFormat::Json(json!({"type": "object"})) }
}

/// Reads a JSON schema, which vLLM also takes as a string.
fn schema(field: Field) -> Result<RequestedFormat, ApiError> {
    let path = field.path.clone();
    let schema = match field.value.as_str() {
        Some(text) => text
            .parse()
            .ok()
            .filter(Value::is_object)
            .ok_or_else(|| field.must_be("a JSON schema"))?,
        None => field.object()?.value().clone(),
    };
    Ok(RequestedFormat { param: path, format: OutputFormat::Json(schema) })
}

fn choice(field: Field) -> Result<RequestedFormat, ApiError> {
    let texts =
        field.list(MAX_CHOICES)?.map(|item| item.string()).collect::<Result<Vec<_>, _>>()?;
    if texts.is_empty() || texts.contains(&"") {
        return Err(field.must_be("a list of strings, with neither it nor one of them empty"));
    }
    Ok(RequestedFormat { param: field.path, format: OutputFormat::Choice(texts) })
}

fn vllm_formats<'a>(
    object: &Object<'a>,
    prefix: &str,
) -> Result<Vec<RequestedFormat<'a>>, ApiError> {
    let regex = |field: Field<'a>| {
        Ok(RequestedFormat {
            param: field.path.clone(),
            format: OutputFormat::Regex(field.string()?),
        })
    };
    let [json, pattern, choices] =
        ["json", "regex", "choice"].map(|it| object.get(&format!("{prefix}{it}")));
    [json.map(schema), pattern.map(regex), choices.map(choice)].into_iter().flatten().collect()
}

pub fn read<'a>(body: &Object<'a>) -> Result<Option<RequestedFormat<'a>>, ApiError> {
    let mut formats = vllm_formats(body, "guided_")?;
    if let Some(outputs) = body.object("structured_outputs")? {
        unsupported::refuse(&outputs, IN_STRUCTURED_OUTPUTS)?;
        formats.extend(vllm_formats(&outputs, "")?);
        let wants_object = outputs.flag("json_object")? == Some(true);
        formats.extend(wants_object.then(|| any_object("structured_outputs.json_object")));
    }
    if let Some(format) = body.object("response_format")? {
        match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
            "json_object" => formats.push(any_object(format.path())),
            "json_schema" => {
                let given = format.require("json_schema")?.object()?.require("schema")?;
                formats.push(schema(given)?);
            }
            _ => {}
        }
    }
    match &formats[..] {
        [first, second, ..] => {
            Err(ApiError::invalid(&second.param, format!("cannot go with `{}`", first.param)))
        }
        _ => Ok(formats.pop()),
    }
}
