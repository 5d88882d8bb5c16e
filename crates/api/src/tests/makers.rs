//! The parts of a prompt that a model's maker writes with Python code, and not with a template.

use serde_json::{Value, json};

use super::fixtures::*;
use super::harness::*;

/// A script with the constants that DeepSeek's have, but with other words in them.
const SCRIPT: &str = r#"
# The prompt uses TOOLS_TEMPLATE = "a comment".
REASONING_EFFORT_MAX = (
    "Think \"hard\".\n"
    'Twice.\n\n'
)
TOOLS_SYSTEM_TEMPLATE = """Old "<{dsml_token}>":
{tool_schemas}
"""
TOOLS_TEMPLATE: str = """After {thinking_end_token}:
{tool_schemas}."""
"#;
const EFFORT_TABLE: &str = r#"REASONING_EFFORT_PROMPTS: Dict[str, str] = {
    "low": "",
    "high": ("More. "),
    "max": "Most. ",
}
"#;

fn server(files: Value) -> Server {
    Server::with(model(files), Script::writing(Vec::new()).with_large_context(), None)
}

fn deepseek(model_type: &str, script: &str) -> Server {
    let name = format!("encoding/encoding_ds{}.py", model_type.trim_start_matches("deepseek_"));
    server(json!({"config.json": {"model_type": model_type}, name: script}))
}

/// Returns the prompt, with DeepSeek's tokens shortened.
async fn prompt(server: &Server, body: Value) -> String {
    let text = server.prompt(CHAT, body).await;
    let text = text.strip_prefix("<｜begin▁of▁sentence｜>").unwrap();
    text.replace("<｜end▁of▁sentence｜>", "$").replace("｜DSML｜", "").replace('｜', "")
}

fn agent(effort: &str) -> Value {
    let call = |id, arguments| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    let calls = [call("a", r#"{"s": "x\n", "n": [1, "é"]}"#), call("b", "{}")];
    let messages = json!([
        {"role": "developer", "content": "S"},
        {"role": "user", "content": "U1"},
        {"role": "assistant", "content": "A1", "reasoning_content": "T1"},
        {"role": "user", "content": "U2"},
        {"role": "assistant", "content": "A2", "reasoning_content": "T2", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "Rb"},
        {"role": "tool", "tool_call_id": "a", "content": "Ra"},
    ]);
    json!({"messages": messages, "tools": [{"function": {"name": "f"}}], "reasoning_effort": effort})
}

const INVOKES: &str = "\n<invoke name=\"f\">\n<parameter name=\"s\" string=\"true\">x\n</parameter>\n\
    <parameter name=\"n\" string=\"false\">[1, \"é\"]</parameter>\n</invoke>\n\
    <invoke name=\"f\">\n\n</invoke>\n";

#[tokio::test]
async fn deepseek_v32_keeps_only_the_last_turns_reasoning() {
    let server = deepseek("deepseek_v32", SCRIPT);
    for (effort, reasoning, tag) in [("high", "<think>T2", "<think>"), ("none", "", "</think>")] {
        let expected = format!(
            "S\n\nOld \"<>\":\n{{\"name\": \"f\"}}\n<User>U1<Assistant></think>A1$\
             <User>U2<Assistant>{reasoning}</think>A2\n\n<function_calls>{INVOKES}</function_calls>$\
             \n\n<function_results>\n<result>Ra</result>\n<result>Rb</result>\n</function_results>\
             \n\n{tag}"
        );
        assert_eq!(prompt(&server, agent(effort)).await, expected);
    }
}

#[tokio::test]
async fn deepseek_v4_keeps_all_reasoning_only_if_it_has_tools() {
    let server = deepseek("deepseek_v4", SCRIPT);
    let expected = format!(
        "S\n\nAfter </think>:\n{{\"name\": \"f\"}}.<User>U1<Assistant><think>T1</think>A1$\
         <User>U2<Assistant><think>T2</think>A2\n\n<tool_calls>{INVOKES}</tool_calls>$\
         <User><tool_result>Ra</tool_result>\n\n<tool_result>Rb</tool_result><Assistant><think>"
    );
    assert_eq!(prompt(&server, agent("high")).await, expected);
    let messages = agent("")["messages"].as_array().unwrap()[..4].to_vec();
    assert_eq!(
        prompt(&server, json!({"messages": messages, "reasoning_effort": "high"})).await,
        "S<User>U1<Assistant></think>A1$<User>U2<Assistant><think>"
    );
}

#[tokio::test]
async fn deepseek_v4_takes_its_efforts_from_the_script() {
    let hard = "Think \"hard\".\nTwice.\n\n";
    for (script, openings) in [(SCRIPT, ["", "", hard]), (EFFORT_TABLE, ["", "More. ", "Most. "])] {
        let server = deepseek("deepseek_v4", script);
        for (effort, opening) in ["low", "high", "max"].into_iter().zip(openings) {
            let text = prompt(&server, chat(json!({"reasoning_effort": effort}))).await;
            assert_eq!(text, format!("{opening}<User>hi<Assistant><think>"));
        }
        assert_eq!(prompt(&server, chat(json!({}))).await, "<User>hi<Assistant></think>");
    }
}

#[tokio::test]
async fn deepseek_is_taught_its_calls_without_a_script_and_prefers_a_shipped_template() {
    for script in ["", "TOOLS_TEMPLATE = \"\"\"cut off {tool_schemas}", "TOOLS_TEMPLATE = (f())"] {
        let body = chat(json!({"tools": [{"function": {"name": "f"}}]}));
        let text = prompt(&deepseek("deepseek_v4", script), body).await;
        assert!(text.contains("<tool_calls>\n<invoke") && text.contains("\n{\"name\": \"f\"}\n"));
    }
    let files = json!({"config.json": {"model_type": "deepseek_v4"}, "chat_template.jinja": "own"});
    assert_eq!(server(files).prompt(CHAT, chat(json!({}))).await, "own");
}

#[tokio::test]
async fn kimi_gets_its_tools_as_typescript_or_else_as_sorted_json() {
    let template = "{{ tools_ts_str or tools | tojson }}";
    let server = server(json!({"chat_template.jinja": template}));
    let prompt = async |schema: Value| {
        let function = json!({"parameters": schema, "name": "f", "description": "One.\n\nTwo."});
        server.prompt(CHAT, chat(json!({"tools": [{"function": function}]}))).await
    };
    let properties = json!({
        "z": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 2},
        "b": {"anyOf": [{"$ref": "#/$defs/B"}, {"type": "null"}], "description": "Bee."},
        "a": {"enum": ["x", 1, null], "default": "x"},
    });
    let b = json!({"type": "object", "additionalProperties": {"type": ["boolean", "array"]}});
    let schema = json!({"properties": properties, "required": ["z"], "$defs": {"B": b}});
    let expected = r#"# Tools

## functions
namespace functions {
interface B {
  [k: string]: boolean | Array<any>
}
// One.

// Two.
type f = (_: {
  // maxItems: 2
  z: Array<
    // minimum: 1
    number
  >,
  // Default: "x"
  a?: "x" | 1 | None,
  // Bee.
  b?: B | null
}) => any;
}
"#;
    assert_eq!(prompt(schema).await, expected);
    let untyped = prompt(json!({"properties": {"a": {"title": "A"}}})).await;
    assert!(untyped.starts_with(r#"[{"function": {"description": "#), "{untyped}");
}

#[tokio::test]
async fn kimi_sees_the_name_in_the_id_of_another_models_call() {
    let template = "{% for m in messages %}{{ m.role }} {{ m.content }}{{ m.tool_call_id }}\
        {% for call in m.tool_calls %}<|tool_calls_section_begin|>{{ call.id }}\
        <|tool_call_argument_begin|>{{ call.function.arguments }}{% endfor %};{% endfor %}";
    let mut body = agent("none");
    body["messages"][4]["tool_calls"][0]["id"] = "functions.f:7".into();
    body["messages"][6]["tool_call_id"] = "functions.f:7".into();
    let text = server(json!({"chat_template.jinja": template})).prompt(CHAT, body).await;
    let ids: Vec<_> = text.split("functions.f:").skip(1).map(|rest| &rest[..1]).collect();
    assert_eq!(ids, ["7", "1", "7", "1"], "{text}");
}
