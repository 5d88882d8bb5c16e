//! A client's Lark grammar as numbered rules.

use std::collections::HashMap;

use super::tokens::{Token, statements};

/// The limit on a grammar's rules, since the search for recursion takes quadratic time.
const MAX_RULES: usize = 4096;

/// The terminals that `%import common.NAME` gives. `#` stands for `[0-9]`.
const COMMON: [(&str, &str); 19] = [
    ("DIGIT", "#"),
    ("HEXDIGIT", "[[:xdigit:]]"),
    ("INT", "#+"),
    ("SIGNED_INT", "[-+]?#+"),
    ("DECIMAL", r"#+\.#*|\.#+"),
    ("FLOAT", r"#+[eE][-+]?#+|(#+\.#*|\.#+)([eE][-+]?#+)?"),
    ("SIGNED_FLOAT", r"[-+]?(#+[eE][-+]?#+|(#+\.#*|\.#+)([eE][-+]?#+)?)"),
    ("NUMBER", r"(#+(\.#*)?|\.#+)([eE][-+]?#+)?"),
    ("SIGNED_NUMBER", r"[-+]?(#+(\.#*)?|\.#+)([eE][-+]?#+)?"),
    ("ESCAPED_STRING", r#""([^"\\\n]|\\.)*""#),
    ("LCASE_LETTER", "[[:lower:]]"),
    ("UCASE_LETTER", "[[:upper:]]"),
    ("LETTER", "[[:alpha:]]"),
    ("WORD", "[[:alpha:]]+"),
    ("CNAME", "[[:alpha:]_][[:word:]]*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\n\f\r]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
];
const NEWLINE: (&str, &str) = ("NEWLINE", r"(\r?\n)+");
const IGNORE: &str = "%ignore";

pub enum Piece {
    Sign(String),
    Rule(usize),
}

pub enum Rule {
    Regex(String),
    Expansion {
        pieces: Vec<Piece>,
        /// Whether the client has written the rule as a terminal.
        is_terminal: bool,
    },
}

/// A rule or a terminal as the client has written it.
struct Definition<'a> {
    name: &'a str,
    body: Vec<Token<'a>>,
}

fn is_terminal(name: &str) -> bool {
    name == IGNORE || name.trim_start_matches('_').starts_with(|it: char| it.is_ascii_uppercase())
}

fn imported<'a>(path: &str, name: &'a str) -> Result<Definition<'a>, String> {
    let own = path.strip_prefix("common.");
    let found = COMMON.into_iter().chain([NEWLINE]).find(|(name, _)| Some(*name) == own);
    let (_, regex) = found.ok_or_else(|| format!("{path} cannot be imported"))?;
    Ok(Definition { name, body: vec![Token::Pattern(regex.replace('#', "[0-9]"))] })
}

fn definitions(source: &str) -> Result<Vec<Definition<'_>>, String> {
    use Token::{Name, Sign};
    let (mut all, mut ignored) = (Vec::new(), Vec::new());
    for statement in statements(source)? {
        // These marks shape Lark's parse tree, as do priorities and aliases.
        let marks = statement.iter().take_while(|it| matches!(it, Sign("?" | "!"))).count();
        match &statement[marks..] {
            [Name(IGNORE), body @ ..] => ignored.extend([&[Sign("|")], body].concat()),
            [Name("%import"), Name(path)] => {
                all.push(imported(path, path.trim_start_matches("common."))?)
            }
            [Name("%import"), Name(path), Sign("->"), Name(name)] => {
                all.push(imported(path, name)?)
            }
            [Name("%import"), Name(module), Sign("("), names @ ..] => {
                for name in names
                    .iter()
                    .filter_map(|it| if let Name(name) = it { Some(name) } else { None })
                {
                    all.push(imported(&format!("{module}.{name}"), name)?);
                }
            }
            [Name(name), Sign(":"), body @ ..] if !name.starts_with('%') => {
                let name = name.split('.').next().unwrap_or(name);
                all.push(Definition { name, body: body.to_vec() });
            }
            [Name(name), ..] => {
                return Err(format!("the line with {name} is no rule, %import or %ignore"));
            }
            _ => return Err("a line starts with no name".into()),
        }
    }
    if let Some((_, alternatives)) = ignored.split_first() {
        all.push(Definition { name: IGNORE, body: alternatives.to_vec() });
    }
    Ok(all)
}

/// Parses a client's grammar. The first of the rules matches the whole text.
pub fn read(source: &str) -> Result<Vec<Rule>, String> {
    let body = vec![Token::Pattern(String::new()), Token::Name("start")];
    let mut all = vec![Definition { name: "%whole", body }];
    all.extend(definitions(source)?);
    let mut indices = HashMap::new();
    for (index, Definition { name, .. }) in all.iter().enumerate() {
        if indices.insert(*name, index).is_some() {
            return Err(format!("{name} is defined twice"));
        }
    }
    let (mut rules, mut regexes) = (Vec::new(), Vec::new());
    for Definition { name: owner, body } in &all {
        let (mut pieces, mut tokens) = (Vec::new(), body.iter());
        while let Some(token) = tokens.next() {
            let (index, is_leaf) = match token {
                Token::Sign("->") => {
                    tokens.next();
                    continue;
                }
                Token::Sign(sign @ (":" | "!" | ",")) => {
                    return Err(format!("{owner} has a stray {sign}"));
                }
                Token::Sign(sign) => {
                    pieces.push(Piece::Sign((*sign).into()));
                    continue;
                }
                Token::Name(name) => {
                    (*indices.get(name).ok_or(format!("{name} is not defined"))?, is_terminal(name))
                }
                Token::Pattern(regex) => {
                    regexes.push(Rule::Regex(regex.clone()));
                    (all.len() + regexes.len() - 1, true)
                }
            };
            let sign = |sign: &str| Piece::Sign(sign.into());
            match indices.get(IGNORE).filter(|_| is_leaf && !is_terminal(owner)) {
                Some(&ignored) => {
                    pieces.extend([sign("("), Piece::Rule(index), Piece::Rule(ignored), sign("*)")])
                }
                None => pieces.push(Piece::Rule(index)),
            }
        }
        rules.push(Rule::Expansion { pieces, is_terminal: is_terminal(owner) });
    }
    rules.append(&mut regexes);
    match rules.len() <= MAX_RULES {
        true => Ok(rules),
        false => Err(format!("it has over {MAX_RULES} rules, strings and regexes")),
    }
}

/// Returns for each rule whether it has no recursion, and `admits` holds for it and for every rule
/// that it reaches.
pub fn non_recursive(rules: &[Rule], admits: impl Fn(usize) -> bool) -> Vec<bool> {
    let mut is_non_recursive = vec![false; rules.len()];
    loop {
        let mut has_grown = false;
        for (index, rule) in rules.iter().enumerate().rev() {
            let pieces = if let Rule::Expansion { pieces, .. } = rule { &pieces[..] } else { &[] };
            let is_open =
                |piece: &Piece| matches!(piece, Piece::Rule(other) if !is_non_recursive[*other]);
            if !is_non_recursive[index] && admits(index) && !pieces.iter().any(is_open) {
                (is_non_recursive[index], has_grown) = (true, true);
            }
        }
        if !has_grown {
            return is_non_recursive;
        }
    }
}
