//! The fields that ask for structured output: OpenAI's, and vLLM's newer and older ones.

use serde_json::{Value, json};

use super::ValidRequest;
use super::fields::{Field, Object};
use super::unsupported::{self, Table};
use crate::constraint::Form;
use crate::error::ApiError;

const MAX_CHOICES: usize = 4096;
const IN_STRUCTURED_OUTPUTS: Table = &[
    ("disable_additional_properties", &["false"]),
    ("disable_any_whitespace", &["false"]),
    ("grammar", &[]),
    ("structural_tag", &[]),
    ("whitespace_pattern", &[]),
];

type Named<'a> = (String, Form<'a>);

fn any_object(param: &str) -> Named<'static> {
    (param.into(), Form::Json(json!({"type": "object"})))
}

/// Reads a JSON schema, which vLLM also takes as a string.
fn schema(field: Field) -> Result<Named, ApiError> {
    let path = field.path.clone();
    let schema = match field.value.as_str() {
        Some(text) => text
            .parse()
            .ok()
            .filter(Value::is_object)
            .ok_or_else(|| field.must_be("a JSON schema"))?,
        None => field.object()?.value().clone(),
    };
    Ok((path, Form::Json(schema)))
}

fn choice(field: Field) -> Result<Named, ApiError> {
    let texts =
        field.list(MAX_CHOICES)?.map(|item| item.string()).collect::<Result<Vec<_>, _>>()?;
    if texts.is_empty() || texts.contains(&"") {
        return Err(field.must_be("a list of strings, with neither it nor one of them empty"));
    }
    Ok((field.path, Form::Choice(texts)))
}

fn vllm_forms<'a>(object: &Object<'a>, prefix: &str) -> Result<Vec<Named<'a>>, ApiError> {
    let regex = |field: Field<'a>| Ok((field.path.clone(), Form::Regex(field.string()?)));
    let [json, pattern, choices] =
        ["json", "regex", "choice"].map(|it| object.get(&format!("{prefix}{it}")));
    [json.map(schema), pattern.map(regex), choices.map(choice)].into_iter().flatten().collect()
}

pub fn read<'a>(body: &Object<'a>) -> Result<Option<Named<'a>>, ApiError> {
    let mut forms = vllm_forms(body, "guided_")?;
    if let Some(outputs) = body.object("structured_outputs")? {
        unsupported::refuse(&outputs, IN_STRUCTURED_OUTPUTS)?;
        forms.extend(vllm_forms(&outputs, "")?);
        let wants_object = outputs.flag("json_object")? == Some(true);
        forms.extend(wants_object.then(|| any_object("structured_outputs.json_object")));
    }
    if let Some(format) = body.object("response_format")? {
        match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
            "json_object" => forms.push(any_object(format.path())),
            "json_schema" => {
                let given = format.require("json_schema")?.object()?.require("schema")?;
                forms.push(schema(given)?);
            }
            _ => {}
        }
    }
    match &forms[..] {
        [(first, _), (second, _), ..] => {
            Err(ApiError::invalid(second, format!("cannot go with `{first}`")))
        }
        _ => Ok(forms.pop()),
    }
}

/// Gives the errors of a translated request, also its grammar's, the names that its client knows.
pub fn renamed(
    request: Result<ValidRequest, ApiError>,
    own_names: &'static [(&str, &str)],
) -> Result<ValidRequest, ApiError> {
    let mut request = request.map_err(|error| error.renamed(own_names))?;
    if let Some(trial) = &mut request.trial {
        trial.own_names = own_names;
    }
    Ok(request)
}
