//! What a request allows the model to write, as one grammar: reasoning, then text, JSON or calls.
//!
//! A request with tools always has one. Its text is free until a call opens, and from there on the
//! form and the names are right whatever the model.

mod arguments;
mod delimited;
mod input;
mod lark;
mod schema;
mod trial;

use std::collections::HashMap;

use serde_json::Value;
use trackyard_generation::Grammar;

pub use self::arguments::Tool;
pub use self::input::{CustomInput, INPUT, MAX_INPUT_GRAMMAR_BYTES};
use self::lark::{ANY_TEXT, Lark, either, quoted};
pub use self::trial::Trial;
use crate::calls::{Arguments, CallContext, CallFormat, HARMONY};
use crate::error::ApiError;
use crate::output::{ReasoningMarkup, ThinkTags};
use crate::text::TextModel;

/// The structured output that a request asks for.
pub enum OutputFormat<'a> {
    Json(Value),
    Regex(&'a str),
    Choice(Vec<&'a str>),
}

/// A structured output, with the request's parameter that asks for it.
pub struct RequestedFormat<'a> {
    pub param: String,
    pub format: OutputFormat<'a>,
}

/// The tools of a request, and how they may be called.
pub struct Tools<'a> {
    /// The tools that may be called. The list is empty if the model sees tools and must call none.
    pub callable: Vec<Tool<'a>>,
    pub is_required: bool,
    pub is_parallel: bool,
    pub earlier_calls: usize,
}

/// What a request demands of the model's answer.
#[derive(Default)]
pub struct Constraint<'a> {
    /// The format of the answer's text.
    pub output_format: Option<RequestedFormat<'a>>,
    pub tools: Option<Tools<'a>>,
}

/// A request's grammar, with the trial that it must pass and the context for parsing its calls.
#[derive(Default)]
pub struct Compiled {
    pub grammar: Option<Grammar>,
    pub trial: Option<Trial>,
    pub call_context: Option<CallContext>,
}

/// A callable tool's name, and the grammar of its arguments.
struct Function<'a> {
    name: &'a str,
    arguments: String,
}

/// Returns the rules for a turn's calls from the first name on: one for after an opener, and one
/// for after a shortcut. A model that has left the opener out may leave out the other tags around
/// its calls too.
fn calls(
    lark: &mut Lark,
    format: &CallFormat,
    functions: &[Function],
    is_parallel: bool,
) -> (String, Option<String>) {
    let number = if format.is_numbered { "/:[0-9]{1,5}/" } else { "" };
    let [middle, end, trailer, close] =
        [format.middle, format.end, format.trailer, format.close].map(|text| lark.literal(text));
    let each = functions.iter().map(|Function { name, arguments }| {
        format!("{} {number} {middle} {arguments}", quoted(name))
    });
    let call = lark.rule(&format!("{} {end}", either(each)));
    let next = format.next.filter(|_| is_parallel).map(|next| lark.literal(next));
    let mut turn = |trailer: &str, next: Option<String>| {
        let more = next.map_or(String::new(), |next| format!("({next} {call} {trailer})*"));
        lark.rule(&format!("{call} {trailer} {more} {close}"))
    };
    let loose = format.shortcut.map(|shortcut| {
        let next = next.clone().map(|next| either([next, quoted(&format!("\n{shortcut}"))]));
        turn(&format!("({trailer})?"), next)
    });
    (turn(&trailer, next), loose)
}

/// Returns the grammar of a turn in Harmony's messages. `answer` is `None` if a call is required.
fn harmony(lark: &mut Lark, answer: Option<&str>, functions: &[Function], is_free: bool) -> String {
    let text = lark.terminal(ANY_TEXT);
    let [channel, message, next] =
        ["<|channel|>", "<|message|>", "<|end|><|start|>assistant"].map(|it| lark.literal(it));
    let json = format!("(\" \" {}? \"json\")?", lark.rule(&lark.literal("<|constrain|>")));
    let calls = functions.iter().map(|Function { name, arguments }| {
        let to = quoted(&format!(" to=functions.{name}"));
        format!("({to} {channel} \"commentary\" | {channel} \"commentary\" {to}) {json} {message} {arguments}")
    });
    let last = answer.map(|answer| format!("{channel} \"final\" {json} {message} {answer}"));
    let aside = if is_free { r#"("analysis" | "commentary")"# } else { "\"analysis\"" };
    format!("({channel} {aside} {message} {text} {next})* {}", either(calls.chain(last)))
}

/// Returns the grammar of a think block, which the prompt has opened or the model may open.
fn think_block(lark: &mut Lark, [open, close]: ThinkTags, prompt: &str, is_free: bool) -> String {
    let prompt = prompt.trim_end();
    if prompt.ends_with(close) && !is_free {
        return String::new();
    }
    let text = lark.terminal(ANY_TEXT);
    let rest = lark.through(&text, &[close]) + if is_free { "" } else { r" /\n{1,2}/?" };
    if prompt.ends_with(open) {
        return rest;
    }
    // The tag and its white space are one terminal, since free text would take the white space.
    let spelt = lark.terminal(&format!(r"/\s{{0,4}}/ {}", quoted(open)));
    let opener = match lark.literal(open) {
        token if token != quoted(open) => format!(r"({spelt} | /\s{{1,4}}/? {token})"),
        _ => spelt,
    };
    format!("({opener} {rest})?")
}

impl Constraint<'_> {
    /// Returns the parameter that dictates how the answer starts, if one does.
    pub fn binding_param(&self) -> Option<&str> {
        let is_required = self.tools.as_ref().is_some_and(|tools| tools.is_required);
        self.output_format.as_ref().map(|it| &*it.param).or(is_required.then_some("tool_choice"))
    }

    pub fn compile(
        &self,
        model: &TextModel,
        markup: ReasoningMarkup,
        prompt: &str,
    ) -> Result<Compiled, ApiError> {
        let Some(param) = self
            .output_format
            .as_ref()
            .map(|it| &*it.param)
            .or(self.tools.as_ref().map(|_| "tools"))
        else {
            return Ok(Compiled::default());
        };
        let mut lark = Lark::new(model);
        let format = model.call_format;
        let mut call_context = format.zip(self.tools.as_ref()).map(|(format, tools)| CallContext {
            format,
            only_at_start: format.only_at_start || self.output_format.is_some(),
            value_encodings: HashMap::new(),
            earlier_calls: tools.earlier_calls,
        });
        let mut functions = Vec::new();
        for tool in self.tools.iter().flat_map(|tools| &tools.callable) {
            let complaint = "cannot be called: this model's form of calls is not known";
            let call_context =
                call_context.as_mut().ok_or_else(|| ApiError::invalid("tools", complaint))?;
            let note = |key: &str, encoding| {
                call_context.value_encodings.extend([((tool.name.into(), key.into()), encoding)])
            };
            let arguments = match (tool.input, call_context.format.arguments) {
                (Some(input), notation) => input.arguments(&mut lark, tool.param, notation)?,
                (None, Arguments::Json) => tool.object(&mut lark)?,
                (None, Arguments::Tagged(tags)) => tool.tagged(&mut lark, tags, note)?,
                (None, Arguments::Delimited(delimiter)) => tool.delimited(&mut lark, delimiter)?,
            };
            functions.push(Function { name: tool.name, arguments });
        }
        let is_required = self.tools.as_ref().is_some_and(|tools| tools.is_required);
        if self.output_format.is_some()
            && !is_required
            && !functions.is_empty()
            && format.is_some_and(|it| it.only_at_start)
        {
            return Err(ApiError::invalid(param, "cannot be told from a call of this model's"));
        }
        let structured = match self.output_format.as_ref().map(|it| &it.format) {
            _ if is_required => None,
            Some(OutputFormat::Json(schema)) => Some(lark.json(param, schema)?),
            Some(OutputFormat::Regex(regex)) => Some(lark.regex(param, regex)?),
            Some(OutputFormat::Choice(texts)) => Some(lark.choice(texts)),
            None => None,
        };
        let is_free = structured.is_none() && !is_required;
        let start = match markup {
            ReasoningMarkup::Harmony { .. } => {
                let answer = structured.or_else(|| is_free.then(|| lark.terminal(ANY_TEXT)));
                harmony(&mut lark, answer.as_deref(), &functions, is_free)
            }
            ReasoningMarkup::Think(tags) => {
                let reasoning = think_block(&mut lark, tags, prompt, is_free);
                format!(
                    "{reasoning} {}",
                    self.answer(&mut lark, format, Some(tags), structured, &functions)
                )
            }
            ReasoningMarkup::None => self.answer(&mut lark, format, None, structured, &functions),
        };
        let call_context = call_context.filter(|_| !functions.is_empty());
        let (grammar, trial) = lark.finish(&start, param)?;
        Ok(Compiled { grammar: Some(grammar), trial: Some(trial), call_context })
    }

    /// Returns the grammar of everything that follows the reasoning.
    fn answer(
        &self,
        lark: &mut Lark,
        format: Option<&CallFormat>,
        think_tags: Option<ThinkTags>,
        structured: Option<String>,
        functions: &[Function],
    ) -> String {
        let (Some(tools), Some(format)) = (&self.tools, format.filter(|it| **it != HARMONY)) else {
            return structured.unwrap_or_else(|| lark.terminal(ANY_TEXT));
        };
        let (calls, loose) = (!functions.is_empty())
            .then(|| calls(lark, format, functions, tools.is_parallel))
            .unzip();
        let calls = calls.map(|calls| format!("{} {calls}", lark.literal(format.lead)));
        let openers = either(format.openers.iter().map(|opener| lark.literal(opener)));
        let at_start = calls.as_ref().map(|calls| format!("{openers} {calls}"));
        let short = format.shortcut.zip(loose.flatten());
        if structured.is_some() || tools.is_required {
            // Where a call is required, the grammar supplies the opener.
            let short = short.filter(|_| !tools.is_required);
            let short = short.map(|(shortcut, calls)| format!("{} {calls}", quoted(shortcut)));
            return either(at_start.into_iter().chain(short).chain(structured));
        }
        let no_reasoning = think_tags
            .map_or(String::new(), |[open, _]| format!(r" & ~(/\s*/ {} {ANY_TEXT})", quoted(open)));
        let text = lark.terminal(&format!("{ANY_TEXT}{no_reasoning}"));
        // Newlines after a think block are dropped, so what follows them is still the start.
        let before = if format.only_at_start { r"/\n*/" } else { ANY_TEXT };
        let spelt = either(format.triggers().into_iter().map(quoted));
        let plain = lark.terminal(&format!("{text} & ~({before} {spelt} {ANY_TEXT})"));
        let called = match calls.filter(|_| !format.only_at_start) {
            Some(calls) => Some(format!("{} {calls}", lark.through(&text, format.openers))),
            None => at_start.map(|calls| {
                format!("{} {calls}", if think_tags.is_some() { r"/\n{1,2}/?" } else { "" })
            }),
        };
        let short = short.map(|(it, calls)| format!("{} {calls}", lark.through(&text, &[it])));
        either(called.into_iter().chain(short).chain([plain]))
    }
}
