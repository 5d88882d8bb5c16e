//! The expected texts are what Jinja2 gives as transformers sets it up.

use serde_json::json;

use super::fixtures::*;
use super::harness::*;
use crate::text::{Conversation, Message};

fn render(template: &str) -> String {
    let message = Message::new("developer", " <a> ");
    model_with_template(template)
        .render_chat(Conversation { messages: vec![message], ..Conversation::default() })
        .unwrap()
}

#[test]
fn renders_as_python_does() {
    for (template, expected) in [
        ("  {% if true %}\nx\n  {% endif %}\ny\n", "x\ny"),
        ("{{ messages[0].content.strip().upper() }}{{ eos_token }}{{ bos_token }}", "<A></s>"),
        ("{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}", "1"),
        ("{{ tools }} {{ tools is iterable }} {{ 'a' in controls }}", "None False False"),
        (
            r#"{{ {'a': ["it's\n", 1e-7, none]} }}{{ nothing | items | list }}"#,
            r#"{'a': ["it's\n", 1e-07, None]}[]"#,
        ),
        ("{{ messages[0].name is defined }}", "False"),
        ("a\n  {% generation %}\nb {%- endgeneration %}\nc", "a\nbc"),
        ("{{ messages[0].role }}", "system"),
        ("{{ messages[0].role == 'developer' }}", "True"),
    ] {
        assert_eq!(render(template), expected, "{template}");
    }
}

#[test]
fn tojson_is_pythons() {
    for (call, expected) in [
        ("tojson", r#"{"b": ["<é>", 1e-07], "a": {}}"#),
        ("tojson(indent=1)", "{\n \"b\": [\n  \"<é>\",\n  1e-07\n ],\n \"a\": {}\n}"),
        (
            "tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true)",
            r#"{"a":{},"b":["<\u00e9>",1e-07]}"#,
        ),
    ] {
        let template = "{{ {'b': ['<é>', 0.0000001], 'a': {} } | CALL }}".replace("CALL", call);
        assert_eq!(render(&template), expected);
    }
}

#[test]
fn strftime_now_gives_the_time() {
    let seconds: i64 = render("{{ strftime_now('%s') }}").parse().unwrap();
    assert!((chrono::Utc::now().timestamp() - seconds).abs() < 60);
}

#[tokio::test]
async fn a_template_that_objects_or_runs_away_gives_a_400() {
    for (template, cause) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ strftime_now('%Q') }}", "date format"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
    ] {
        let error = Server::of(model_with_template(template)).refusal(CHAT, chat(json!({}))).await;
        assert_mentions(&error, &[cause]);
    }
}

#[tokio::test]
async fn another_models_ids_take_the_form_that_mistrals_templates_insist_on() {
    let template = "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}\
        {% for call in m.tool_calls %}[TOOL_CALLS][{{ call.function.arguments }}]{{ call.id }}|\
        {% endfor %}{% endfor %}";
    let call = json!({"id": "toolu_0123456789", "function": {"name": "f"}});
    let messages = json!([
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": ""},
    ]);
    let server = Server::of(model_with_template(template));
    let prompt = server.prompt(CHAT, json!({"messages": messages})).await;
    let (own, answered) = prompt.strip_prefix("[TOOL_CALLS][{}]").unwrap().split_once('|').unwrap();
    assert!(own == answered && own.len() == 9 && own.chars().all(|it| it.is_ascii_alphanumeric()));
}

#[tokio::test]
async fn a_developer_whom_the_template_names_but_drops_speaks_as_the_system() {
    let template = "{% for m in messages if m.role != 'developer' %}{{ m.role }}:{{ m.content }} \
        {% endfor %}";
    let messages = json!([{"role": "developer", "content": "a"}, {"role": "user", "content": "b"}]);
    let server = Server::of(model_with_template(template));
    assert_eq!(server.prompt(CHAT, json!({"messages": messages})).await, "system:a user:b ");
}
