//! The grammar of a custom tool's text, which the model writes as its function's only argument.
//!
//! Most models write that argument as a JSON string, and llguidance cannot quote a Lark grammar. So
//! each string and regex of the client's grammar is written again, with JSON's escapes.
//! llguidance's lexer never steps back, and cannot tell at a backslash whether a lexeme goes on. So
//! a grammar without recursion becomes one lexeme, and in any other each escape is a lexeme of its
//! own.

mod regex;
mod rules;
mod tokens;

use self::regex::RegexWriter;
use self::rules::{Piece, Rule, non_recursive};
use super::lark::{ANY_TEXT, JSON_SPACE, Lark, quoted};
use crate::calls::{Arguments, Tags};
use crate::error::ApiError;

/// The name of a custom tool's only argument.
pub const INPUT: &str = "input";
/// The limit on the grammars of all of a request's custom tools together.
pub const MAX_INPUT_GRAMMAR_BYTES: usize = 64 << 10;

/// The text that a custom tool accepts.
pub enum CustomInput {
    Text,
    Regex(String),
    Lark(String),
}

/// Returns the rules' definitions in Lark, and whether the first rule is a terminal. The first rule
/// is named `D0` if it is a terminal, and `d0` otherwise.
fn written(rules: &[Rule], is_in_json: bool, lark: &mut Lark) -> Result<(String, bool), String> {
    let mut is_terminal = non_recursive(rules, |_| true);
    let is_regular = is_terminal[0];
    let mut writer = RegexWriter::default();
    writer.is_in_json = is_in_json;
    writer.is_for_rules = !is_regular;
    writer.class_bytes = lark.class_bytes;
    let mut regexes = Vec::new();
    for rule in rules {
        let regex = match rule {
            Rule::Regex(regex) => writer.write(&regex::parse(regex, &mut lark.folded_classes)?)?,
            Rule::Expansion { .. } => String::new(),
        };
        regexes.push((regex, std::mem::take(&mut writer.has_escapes)));
    }
    lark.class_bytes = writer.class_bytes;
    if !is_regular {
        is_terminal = non_recursive(rules, |index| match rules[index] {
            Rule::Regex(_) => !regexes[index].1,
            Rule::Expansion { is_terminal, .. } => is_terminal,
        });
    }
    let name = |index: usize| format!("{}{index}", if is_terminal[index] { 'D' } else { 'd' });
    let mut text = writer.terminals;
    for (index, (rule, (mut body, _))) in rules.iter().zip(regexes).enumerate() {
        if let Rule::Expansion { pieces, .. } = rule {
            body.extend(pieces.iter().map(|piece| match piece {
                Piece::Sign(sign) => format!("{sign} "),
                Piece::Rule(other) => name(*other) + " ",
            }));
        }
        text += &format!("{}: {body}\n", name(index));
    }
    Ok((text, is_regular))
}

impl CustomInput {
    /// Returns the grammar of the call's arguments.
    pub(super) fn arguments(
        &self,
        lark: &mut Lark,
        param: &str,
        notation: Arguments,
    ) -> Result<String, ApiError> {
        let colon;
        let tags = match notation {
            Arguments::Json => None,
            Arguments::Tagged(Tags { key, value, close, after, .. }) => {
                Some([key, value, close, after])
            }
            Arguments::Delimited(delimiter) => {
                colon = format!(":{delimiter}");
                Some(["{", &colon, delimiter, "}"])
            }
        };
        let rules = match self {
            Self::Text => Ok(vec![Rule::Regex("(?s:.*)".into())]),
            Self::Regex(regex) => Ok(vec![Rule::Regex(regex.clone())]),
            Self::Lark(source) => rules::read(source),
        };
        let written = rules.and_then(|rules| written(&rules, tags.is_none(), lark));
        let (definitions, is_regular) =
            written.map_err(|cause| ApiError::unenforceable(param, cause))?;
        let Some([key, value, close, after]) = tags else {
            let (key, space) = (quoted(&format!("\"{INPUT}\":")), format!("/{JSON_SPACE}/?"));
            let value =
                if is_regular { r#"VALUE: "\"" D0 "\"""# } else { r#"value: "\"" d0 "\"""# };
            let name = if is_regular { "VALUE" } else { "value" };
            let start = format!(r#""{{" {space} {key} " "? {name} {space} "}}""#);
            return lark.nested(param, &format!("start: {start}\n{value}\n{definitions}"));
        };
        let start = match is_regular {
            true => {
                let spelt = quoted(close);
                let (ending, more) = match lark.split_at_special(close) {
                    Some((before, id, rest)) => (
                        format!(" | UNCLOSED <[{id}]> {}", lark.literal(rest)),
                        format!("UNCLOSED: TEXT {}\n", quoted(before)),
                    ),
                    None => Default::default(),
                };
                format!(
                    "start: CLOSED{ending}\n{more}CLOSED: TEXT {spelt}\n\
                     TEXT: D0 & ~({ANY_TEXT} {spelt} {ANY_TEXT})"
                )
            }
            false => format!("start: d0 {}", lark.literal(close)),
        };
        let text = lark.nested(param, &format!("{start}\n{definitions}"))?;
        let [key, value, after] = [key, value, after].map(|it| lark.literal(it));
        Ok(format!("{key} {} {value} {text} {after}", quoted(INPUT)))
    }
}
