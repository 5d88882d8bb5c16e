//! The body of `/v1/responses`, translated into a chat request.

mod items;
mod tools;

use serde_json::{Value, json};

use self::tools::Catalog;
use super::RequestContext;
use super::chat::{self, Overflow};
use super::fields::Object;
use super::history::entries;
use super::unsupported::{self, Table};
use super::valid::{ValidRequest, renamed};
use crate::error::ApiError;
use crate::text::EFFORTS;

const UNSUPPORTED: Table =
    &[("background", &["false"]), ("context_management", &["[]"]), ("top_logprobs", &["0"])];
/// The fields that refer to what a server has stored.
const STORED: [&str; 3] = ["conversation", "previous_response_id", "prompt"];
const OWN_NAMES: [(&str, &str); 2] =
    [("messages", "input"), ("response_format.json_schema", "text.format")];

pub fn validate(body: &Object, ctx: &RequestContext) -> Result<ValidRequest, ApiError> {
    unsupported::refuse(body, UNSUPPORTED)?;
    if let Some(field) =
        STORED.iter().find_map(|name| body.get_as(name, || unsupported::schema(&[])))
    {
        return Err(unsupported::nothing_is_kept(&field.path));
    }
    let overflow = match body.one_of("truncation", &["auto", "disabled"])? {
        Some("auto") => Overflow::Truncate,
        _ => Overflow::Refuse,
    };
    let mut catalog = Catalog::read(body)?;
    let translated = translate(body, &mut catalog)?;
    let request = chat::validate_with(&Object::root(&translated)?, &catalog.tools, overflow, ctx);
    let mut request = renamed(request, &OWN_NAMES)?;
    request.origins = catalog.origins;
    Ok(request)
}

fn response_format(format: &Object) -> Result<Value, ApiError> {
    Ok(match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
        "json_schema" => {
            let schema = format.require("schema")?.object()?.value();
            json!({"type": "json_schema", "json_schema": {"schema": schema}})
        }
        kind => json!({"type": kind}),
    })
}

fn translate(body: &Object, catalog: &mut Catalog) -> Result<Value, ApiError> {
    let instructions = body.string("instructions")?;
    let mut messages =
        Vec::from_iter(instructions.map(|it| json!({"role": "system", "content": it})));
    match body.require("input")? {
        text if text.value.is_string() => {
            messages.push(json!({"role": "user", "content": text.string()?}))
        }
        list => entries(&list)?.iter().try_for_each(|it| items::add(it, catalog, &mut messages))?,
    }
    let format = body.object("text")?.map(|text| text.object("format")).transpose()?.flatten();
    let effort = body.object("reasoning")?.map(|it| it.one_of("effort", &EFFORTS)).transpose()?;
    Ok(json!({
        "messages": messages,
        "tool_choice": catalog.choose(body)?,
        "parallel_tool_calls": body.flag("parallel_tool_calls")?,
        "response_format": format.as_ref().map(response_format).transpose()?,
        "reasoning_effort": effort,
        "max_tokens": body.integer("max_output_tokens", 1..=u32::MAX)?,
        "temperature": body.number("temperature", 0.0..=2.0)?,
        "top_p": body.number("top_p", 0.0..=1.0)?,
        "seed": body.integer("seed", i64::MIN..=i64::MAX)?,
        "stream": body.flag("stream")?,
    }))
}
