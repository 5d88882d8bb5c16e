//! A custom tool's grammar must allow just its texts, in each form of a call.

use serde_json::{Value, json};

use super::calls::Family;
use super::fixtures::*;
use super::harness::*;

/// A grammar in the shape of those that coding agents send for their patches.
const PATCH: &str = r#"
// One change after another.
start: "BEGIN" LF change+ "END" LF?
?change: "file " name LF line* -> edit
       | "drop "i name LF
name.2: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"#;
const NESTED: &str = r#"
start: list
list: "(" (list | WORD | QUOTED | note)* ")"
note: /;[^\n]*/ "\n"
WORD: ("a".."z")~2..3
%import common (ESCAPED_STRING)
%import common.ESCAPED_STRING -> QUOTED
%ignore " "
"#;

fn tool(syntax: &str, definition: &str) -> Value {
    let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
    json!({"type": "custom", "name": "edit", "format": format})
}

/// Returns a call with this input, in each notation, with and without special tokens.
fn calls(input: &str) -> [(Family, String); 7] {
    let json = Value::from(input);
    let dsml = format!(
        "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"edit\">\n<｜DSML｜parameter name=\"input\" string=\"true\">{input}</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    );
    let gemma = format!("<|tool_call>call:edit{{input:<|\"|>{input}<|\"|>}}<tool_call|>");
    [
        (0, format!("<tool_call>\n{{\"name\": \"edit\", \"arguments\": {{\"input\": {json}}}}}\n</tool_call>")),
        (1, format!("<tool_call>\n<function=edit>\n<parameter=input>\n{input}\n</parameter>\n</function>\n</tool_call>")),
        (2, format!("<tool_call>edit\n<arg_key>input</arg_key>\n<arg_value>{input}</arg_value>\n</tool_call>")),
        (11, dsml.clone()),
        (12, dsml),
        (13, gemma.clone()),
        (14, gemma),
    ]
    .map(|(index, text)| (Family::at(index), text))
}

async fn check(tool: Value, allowed: &[&str], refused: &[&str]) {
    let body = json!({"input": "hi", "tools": [tool]});
    for input in allowed {
        for (family, text) in calls(input) {
            let (server, whole) = family.play(RESPONSES, &text, &body).await.expect(&text);
            let call = &whole["output"][0];
            assert_eq!(
                [&call["type"], &call["name"], &call["input"]],
                ["custom_tool_call", "edit", input]
            );
            let events = server.events(RESPONSES, body.clone()).await;
            let of = |kind: &'static str| events.iter().filter(move |it| it["type"] == kind);
            let deltas = of("response.custom_tool_call_input.delta").map(|it| it["delta"].as_str());
            assert_eq!(deltas.flatten().collect::<String>(), *input);
            assert_eq!(of("response.custom_tool_call_input.done").next().unwrap()["input"], *input);
        }
    }
    for (family, text) in refused.iter().flat_map(|input| calls(input)) {
        assert!(family.play(RESPONSES, &text, &body).await.is_none(), "{text}");
    }
}

#[tokio::test]
async fn a_patch_may_have_any_character_in_its_lines() {
    let patch =
        "BEGIN\nfile a \"b\".rs\n+\tprint(\"é\\n\", '\u{1}\u{7f}😀')\\\n-\n+END\nDROP c\nEND";
    let refused =
        ["BEGIN\nEND", "BEGIN\nfile a\n*b\nEND", "BEGIN\nfile a\n", "BEGIN\\nfile a\\nEND"];
    check(tool("lark", PATCH), &[patch, "BEGIN\ndrop a\nEND\n"], &refused).await;
}

#[tokio::test]
async fn a_grammar_may_be_recursive() {
    let allowed = ["()", r#"( ab (abc "x\"y") ())"#, "(;a \"note\"\n(;\n))"];
    check(tool("lark", NESTED), &allowed, &["(()", "(a)", "(ab\n)", "())"]).await;
}

#[tokio::test]
async fn a_regex_or_nothing_may_bind_the_input() {
    check(tool("regex", r#"^\d{2}[/"]\w*\n?$"#), &["12/ä", "00\"\n"], &["1/", "12/ "]).await;
    check(json!({"type": "custom", "name": "edit"}), &["", "a \"}\\\n<b>"], &[]).await;
}

#[tokio::test]
async fn a_grammar_that_cannot_be_enforced_is_refused_with_its_cause() {
    let server = Server::with(
        model_with_template(TEMPLATE),
        Script::writing(Vec::new()).with_large_context(),
        None,
    );
    for (syntax, definition, cause) in [
        ("lark", "other: \"a\"", "start is not defined"),
        ("lark", "start: (\"a\"", "bracket"),
        ("lark", "start: \"a", "not closed"),
        ("lark", "start: \"a\"\nstart: \"b\"", "twice"),
        ("lark", "start: <[256]>", "'<'"),
        ("lark", "start: \"a\"\n%llguidance {}", "%llguidance"),
        ("lark", "start: A\n%import python.A", "python.A"),
        ("lark", "start: \"a\" } x", "'}'"),
        ("lark", "start: * \"a\"", "cannot be enforced"),
        ("regex", "(?=a)", "look-around"),
        ("regex", r"a\b", "boundaries"),
        ("regex", &format!("(?i){}", r"\pL".repeat(200)), "ignore case"),
        ("regex", &r"\w".repeat(200), "classes expand"),
        ("regex", &"a".repeat(70_000), "65536"),
    ] {
        let body = json!({"input": "hi", "tools": [tool(syntax, definition)]});
        let error = server.refusal(RESPONSES, body).await;
        assert_eq!(error["param"], "tools[0].format.definition", "{definition}");
        assert_mentions(&error, &[cause]);
    }
}
