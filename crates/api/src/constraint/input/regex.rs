//! Writes a regex as Lark, for its text as it is or as it stands in a JSON string.

use std::collections::HashMap;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use trackyard_grammar::MAX_GRAMMAR_BYTES;

use crate::calls::escaped;
use crate::constraint::lark::{either, quoted};

/// The limit on one regex, whose parsing takes up to 4 KiB of memory for each byte.
const MAX_REGEX_BYTES: usize = 8 << 10;
/// The limit on classes that ignore case, since folding a large class takes milliseconds.
const MAX_FOLDED_CLASSES: usize = 128;

#[derive(Default)]
pub struct RegexWriter {
    pub is_in_json: bool,
    /// Whether the expressions go into rules, in which each class is a lexeme of its own.
    pub is_for_rules: bool,
    /// The definitions of the terminals that the expressions use.
    pub terminals: String,
    names: HashMap<String, String>,
    /// The bytes of the request's classes so far, repeated ones included.
    pub class_bytes: usize,
    /// Whether a class so far has had a character that JSON escapes.
    pub has_escapes: bool,
}

/// Parses a regex within the limits. `folded_classes` counts the classes that a request has had in
/// regexes that ignore case.
pub fn parse(regex: &str, folded_classes: &mut usize) -> Result<Hir, String> {
    let sets_i =
        |rest: &str| rest.chars().take_while(char::is_ascii_alphabetic).any(|it| it == 'i');
    if regex.split("(?").skip(1).any(sets_i) {
        *folded_classes += regex.matches(['[', '\\']).count();
    }
    if regex.len() > MAX_REGEX_BYTES || *folded_classes > MAX_FOLDED_CLASSES {
        return Err(format!(
            "a regex may have {MAX_REGEX_BYTES} bytes, and those that ignore case \
             {MAX_FOLDED_CLASSES} classes in all"
        ));
    }
    regex_syntax::parse(regex).map_err(|cause| cause.to_string())
}

impl RegexWriter {
    fn terminal(&mut self, body: String) -> String {
        let number = self.names.len();
        let define = |body: &String| {
            self.terminals += &format!("C{number}: {body}\n");
            format!("C{number}")
        };
        self.names.entry(body).or_insert_with_key(define).clone()
    }

    /// Writes a class as terminals. With `is_run`, one lexeme takes many characters, which spares
    /// the parser a step for each.
    fn class(&mut self, class: &Class, is_run: bool) -> Result<String, String> {
        let mut plain = match class {
            Class::Unicode(class) => Some(class.clone()),
            Class::Bytes(class) => class.to_unicode_class(),
        }
        .ok_or("a class matches bytes that are no text")?;
        let ranges =
            [('\0', '\x1F'), ('"', '"'), ('\\', '\\')].into_iter().filter(|_| self.is_in_json);
        let mut special =
            ClassUnicode::new(ranges.map(|(from, to)| ClassUnicodeRange::new(from, to)));
        special.intersect(&plain);
        plain.difference(&special);
        let code = |character: char| format!("\\x{{{:X}}}", u32::from(character));
        let ranges: String =
            plain.iter().map(|it| format!("{}-{}", code(it.start()), code(it.end()))).collect();
        self.class_bytes += ranges.len();
        if self.class_bytes > MAX_GRAMMAR_BYTES {
            return Err(format!(
                "its classes expand to over {MAX_GRAMMAR_BYTES} bytes; list the characters in place of \\w"
            ));
        }
        let escapes: Vec<_> = (special.iter().flat_map(|range| range.start()..=range.end()))
            .map(|character| quoted(&escaped(&character.to_string())))
            .collect();
        self.has_escapes |= !escapes.is_empty();
        let bodies = [
            (!ranges.is_empty()).then(|| format!("/[{ranges}]{}/", if is_run { "+" } else { "" })),
            (!escapes.is_empty()).then(|| escapes.join(" | ")),
        ];
        let names: Vec<_> = bodies.into_iter().flatten().map(|body| self.terminal(body)).collect();
        if names.is_empty() { Err("a class matches nothing".into()) } else { Ok(either(names)) }
    }

    pub fn write(&mut self, regex: &Hir) -> Result<String, String> {
        let mut each =
            |all: &[Hir]| all.iter().map(|it| self.write(it)).collect::<Result<Vec<_>, _>>();
        Ok(match regex.kind() {
            // The regex matches the whole of a text anyway.
            HirKind::Empty | HirKind::Look(Look::Start | Look::End) => quoted(""),
            HirKind::Look(_) => return Err("word and line boundaries are not supported".into()),
            HirKind::Concat(parts) => format!("({})", each(parts)?.join(" ")),
            HirKind::Alternation(cases) => either(each(cases)?),
            HirKind::Literal(literal) => {
                let text = String::from_utf8_lossy(&literal.0);
                let text = if self.is_in_json { escaped(&text) } else { text.into() };
                // Lark's strings cannot hold this character as it is.
                quoted(&text).replace('\x7F', "\\u007f")
            }
            HirKind::Class(class) => self.class(class, false)?,
            HirKind::Capture(group) => self.write(&group.sub)?,
            HirKind::Repetition(repeated) => {
                let is_run = self.is_for_rules && repeated.min <= 1 && repeated.max.is_none();
                let body = match repeated.sub.kind() {
                    HirKind::Class(class) => self.class(class, is_run)?,
                    _ => self.write(&repeated.sub)?,
                };
                let most = repeated.max.map_or(String::new(), |most| most.to_string());
                format!("({body}{{{},{most}}})", repeated.min)
            }
        })
    }
}
