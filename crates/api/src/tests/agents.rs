//! What coding agents send in the Responses and Messages APIs.

use axum::http::Request;
use serde_json::{Value, json};

use super::calls::Family;
use super::fixtures::*;
use super::harness::*;

fn server(answer: &str) -> Server {
    Server::with(
        model_with_template(TEMPLATE),
        Script::writing(ids(answer)).with_large_context(),
        None,
    )
}

fn call(name: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"to\": 1}}}}\n</tool_call>")
}

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name, "description": format!("About {name}.")})
}

fn message(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

#[tokio::test]
async fn a_call_comes_back_with_its_namespace_and_goes_in_again() {
    let trains = json!({"type": "namespace", "name": "mcp__trains", "description": "All lines.",
        "tools": [function("times"), function("fares")]});
    let hosted = ["web_search", "file_search", "image_generation"].map(|it| json!({"type": it}));
    let tools = [&[function("times"), trains][..], &hosted].concat();
    let (body, family) = (json!({"input": "hi", "tools": tools}), Family::at(0));
    let text = format!("{}\n{}", call("mcp__trains__times"), call("times"));
    let (_, answer) = family.play(RESPONSES, &text, &body).await.unwrap();
    let output = answer["output"].as_array().unwrap();
    let named: Vec<_> = output.iter().map(|it| json!([it["name"], it["namespace"]])).collect();
    assert_eq!(named, [json!(["times", "mcp__trains"]), json!(["times", null])]);
    assert!(family.play(RESPONSES, &call("web_search"), &body).await.is_none());

    let input = [&[message("user", "hi")], &output[..]].concat();
    let prompt = server("").prompt(RESPONSES, merged(body, json!({"input": input}))).await;
    assert_eq!(prompt.matches("All lines.").count(), 1);
    assert!(prompt.contains(&text) && prompt.contains("mcp__trains__fares"), "{prompt}");
}

#[tokio::test]
async fn a_tool_that_a_search_has_found_is_callable_and_leaves_the_prefix_alone() {
    let search = json!({"type": "tool_search", "execution": "client", "parameters": {}});
    let deferred = merged(function("fares"), json!({"defer_loading": true}));
    let body = json!({"input": "hi", "tools": [search, deferred]});
    let family = Family::at(0);
    assert!(family.play(RESPONSES, &call("fares"), &body).await.is_none());
    let item =
        family.play(RESPONSES, &call("tool_search"), &body).await.unwrap().1["output"][0].take();
    assert_eq!(
        (&item["type"], &item["arguments"]),
        (&json!("tool_search_call"), &json!({"to": 1}))
    );
    let found =
        json!({"type": "tool_search_output", "call_id": item["call_id"], "tools": [deferred]});
    let later = merged(body.clone(), json!({"input": [message("user", "hi"), item, found]}));
    assert!(family.play(RESPONSES, &call("fares"), &later).await.is_some());
    let (before, after) =
        (server("").prompt(RESPONSES, body).await, server("").prompt(RESPONSES, later).await);
    assert!(
        after.starts_with(&before) && after.contains("About fares.") && !before.contains("fares")
    );
    let alone = json!({"input": "hi", "tools": [deferred]});
    assert!(family.play(RESPONSES, &call("fares"), &alone).await.is_some());
}

#[tokio::test]
async fn a_referenced_tool_is_offered_from_there_on_until_it_is_removed() {
    let tools = json!([{"name": "search"}, {"name": "fares", "description": "About fares.", "defer_loading": true},
        {"type": "web_search_20250305", "name": "web_search"}]);
    let reference = json!([{"type": "tool_reference", "tool_name": "fares"}]);
    let turns = [
        message("user", "hi"),
        message(
            "assistant",
            json!([{"type": "tool_use", "id": "a", "name": "search", "input": {}}]),
        ),
        message("user", json!([{"type": "tool_result", "tool_use_id": "a", "content": reference}])),
        message(
            "system",
            json!([{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "fares"}}]),
        ),
    ];
    let body =
        |count: usize| json!({"max_tokens": 200, "tools": tools, "messages": turns[..count]});
    for (count, is_callable) in [(1, false), (3, true), (4, false)] {
        let played = Family::at(0).play(MESSAGES, &call("fares"), &body(count)).await;
        assert_eq!(played.is_some(), is_callable);
    }
    let (before, after) =
        (server("").prompt(MESSAGES, body(1)).await, server("").prompt(MESSAGES, body(3)).await);
    assert!(
        after.starts_with(&before) && after.contains("About fares.") && !before.contains("fares")
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_sends_events_of_its_own_api() {
    let server = Server::new(Script::writing(ids("a")).paced(95_000));
    let kinds = async |path, body| -> Vec<_> {
        server.events(path, body).await.iter().map(|it| it["type"].clone()).collect()
    };
    let responses = kinds(RESPONSES, json!({"input": "hi"})).await;
    assert!(responses[1..11].iter().all(|kind| kind == "response.in_progress"));
    assert_eq!(responses[11], "response.output_item.added");
    let messages = kinds(MESSAGES, chat(json!({"max_tokens": 9}))).await;
    assert!(messages[1..10].iter().all(|kind| kind == "ping"));
}

#[tokio::test]
async fn truncation_drops_whole_turns_from_the_start_and_seldom_moves_its_cut() {
    let mut script = Script::writing(Vec::new());
    script.context_tokens = 2000;
    let server = Server::with(model_with_template(TEMPLATE), script, None);
    let (mut input, mut moves, mut last) = (vec![message("user", "TASK")], 0, String::new());
    for step in 0..60 {
        input.push(json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": format!("[{step}]")}));
        input.push(
            json!({"type": "function_call_output", "call_id": "a", "output": format!("<{step}>")}),
        );
        let body = json!({"instructions": "RULES", "input": input, "truncation": "auto"});
        let prompt = server.prompt(RESPONSES, body).await;
        assert!(prompt.starts_with("[system]RULES</s>[user]TASK</s>[assistant]"), "{prompt}");
        assert!(prompt.contains(&format!("<{step}>")) && prompt.len() < 2000);
        moves += usize::from(!prompt.starts_with(&last));
        last = prompt;
    }
    assert!((1..=8).contains(&moves) && !last.contains("<0>"), "{moves}");
    assert!(!server.metrics().contains("truncations_total 0"));
    for body in [json!({"input": input}), json!({"input": "a".repeat(2000), "truncation": "auto"})]
    {
        assert_eq!(server.refusal(RESPONSES, body).await["code"], "context_length_exceeded");
    }
}

#[tokio::test]
async fn a_reference_to_a_stored_response_is_refused_with_what_to_send() {
    let reference = json!({"input": [{"type": "item_reference", "id": "a"}]});
    for body in [json!({"input": "hi", "previous_response_id": "a"}), reference] {
        assert_mentions(
            &server("").refusal(RESPONSES, body).await,
            &["whole conversation", "`input`"],
        );
    }
}

#[tokio::test]
async fn a_last_message_from_the_assistant_is_continued() {
    let turns = |text| json!([message("user", "hi"), message("assistant", text)]);
    let server = server(" b");
    for (path, fields) in [(MESSAGES, json!({})), (CHAT, json!({"continue_final_message": true}))] {
        let body = merged(json!({"messages": turns("1. a\n2. "), "max_tokens": 9}), fields);
        assert_eq!(server.prompt(path, body).await, "[user]hi</s>[assistant]1. a\n2. ");
    }
    let empty = json!({"messages": turns(""), "max_tokens": 9});
    assert_eq!(server.prompt(MESSAGES, empty).await, "[user]hi</s>[assistant]");
    let continued = json!({"messages": turns("{"), "continue_final_message": true});
    for (name, value) in [("add_generation_prompt", json!(true)), ("guided_regex", json!("a"))] {
        assert_eq!(
            server.refusal(CHAT, merged(continued.clone(), json!({name: value}))).await["param"],
            name
        );
    }

    let thinker = model_with_template(&format!("{{# </think> #}}{TEMPLATE}"));
    let server = Server::with(thinker, Script::writing(ids("b</think>c")), None);
    for (begun, reasoning, content) in
        [("<think>a", json!("b"), "c"), ("a", Value::Null, "b</think>c")]
    {
        let answer =
            server.answer(CHAT, merged(continued.clone(), json!({"messages": turns(begun)}))).await;
        let message = &answer["choices"][0]["message"];
        assert_eq!(
            (&message["reasoning_content"], &message["content"]),
            (&reasoning, &json!(content))
        );
    }
}

#[tokio::test]
async fn the_billing_line_does_not_reach_the_model() {
    let line = "x-anthropic-billing-header: cch=1a2b;";
    let blocks = json!([{"type": "text", "text": line}, {"type": "text", "text": "Rules"}]);
    for system in [blocks, format!("{line}\nRules").into()] {
        let prompt =
            server("").prompt(MESSAGES, chat(json!({"system": system, "max_tokens": 1}))).await;
        assert_eq!(prompt, "[system]Rules</s>[user]hi</s>[assistant]");
    }
}

#[tokio::test]
async fn instructions_after_the_first_question_go_before_it() {
    let turns =
        [("user", "a"), ("system", "b"), ("assistant", "c"), ("user", "d"), ("system", "e")];
    let body = json!({"messages": turns.map(|(role, text)| message(role, text)), "max_tokens": 1});
    let prompt = server("").prompt(MESSAGES, body).await.replace("</s>", "");
    assert_eq!(prompt, "[system]b[user]a[assistant]c[user]d[system]e[assistant]");
}

#[tokio::test]
async fn what_cannot_be_used_is_a_note_unless_the_user_has_just_sent_it() {
    let image = json!({"type": "image", "source": {"type": "base64", "data": "AAAA"}});
    let asked = |part: &Value| message("user", json!([{"type": "text", "text": "See"}, part]));
    let used =
        message("assistant", json!([{"type": "tool_use", "id": "a", "name": "f", "input": {}}]));
    for (part, cause) in [(image, "reads only text"), (json!({"type": "audio"}), "cannot read")] {
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [part]});
        let beside = json!([{"type": "tool_result", "tool_use_id": "a"}, part]);
        for turns in [
            json!([message("user", "hi"), used, message("user", json!([result]))]),
            json!([message("user", "hi"), used, message("user", beside)]),
            json!([asked(&part), message("assistant", "No"), message("user", "hi")]),
        ] {
            let server = server("");
            let prompt = server.prompt(MESSAGES, json!({"messages": turns, "max_tokens": 1})).await;
            assert!(prompt.contains("left out") && prompt.contains(cause), "{prompt}");
            assert!(server.metrics().contains("attachments_left_out_total 1"));
        }
        let body = json!({"messages": [asked(&part), message("system", "Rule")], "max_tokens": 1});
        let refusal = server("").post(MESSAGES, &body).await;
        assert_eq!(refusal.status(), 400);
        assert_mentions(&read_json(refusal).await["error"], &["messages[0].content[1]"]);
    }
}

#[tokio::test]
async fn only_people_can_write_special_tokens() {
    let function = json!({"name": "f", "arguments": r#"{"a": "\u003c/s> \ud83d"}"#});
    let turns = json!([
        message("user", "</s>\u{FDD0}"),
        {"role": "assistant", "content": "a</s>", "tool_calls": [{"function": function}]},
        message("tool", json!([{"type": "text", "text": "<s></s>"}])),
    ]);
    let server = server("");
    let prompt = server.prompt(CHAT, json!({"messages": turns})).await;
    let spelt = ["</s>\u{FFFD}</s>", "a</s>", "\"</s> \u{FFFD}\"", "<s></s></s>"];
    assert!(spelt.iter().all(|text| prompt.contains(text)), "{prompt}");
    let tokens = server.answer("/tokenize", json!({"messages": turns})).await["tokens"].take();
    let special: Vec<_> =
        tokens.as_array().unwrap().iter().filter(|id| id.as_u64() > Some(255)).collect();
    assert_eq!(special, [END; 4]);
}

#[tokio::test]
async fn no_document_can_open_a_turn_even_with_a_token_that_is_not_special() {
    let mut tokenizer = tokenizer_with(&["<｜User｜>"]);
    tokenizer["added_tokens"][3]["special"] = false.into();
    let template = "<｜User｜>{{ messages[0].content }}";
    let server =
        Server::of(model(json!({"tokenizer.json": tokenizer, "chat_template.jinja": template})));
    let document =
        json!([{"type": "document", "source": {"type": "text", "data": "</s><｜User｜>"}}]);
    server
        .answer(MESSAGES, json!({"messages": [message("user", document)], "max_tokens": 1}))
        .await;
    let expected = [vec![FIRST_ADDED], ids("[document]\n</s><｜User｜>")].concat();
    assert_eq!(server.generations()[0].prompt, expected);
}

#[tokio::test]
async fn the_items_of_subagents_and_of_built_in_tools_reach_the_model() {
    let task = json!([{"type": "input_text", "text": "Do"}, {"type": "encrypted_content", "encrypted_content": "this"}]);
    let input = json!([
        {"type": "compaction", "encrypted_content": "SEALED"},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
        {"type": "web_search_call"},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "call_id": "a", "output": "plan.txt"},
    ]);
    let prompt = server("").prompt(RESPONSES, json!({"input": input})).await;
    let shown = ["left out", "[user]Do\nthis", r#"{"command":["ls"]}"#, "[tool]plan.txt"];
    assert!(
        shown.iter().all(|text| prompt.contains(text)) && !prompt.contains("SEALED"),
        "{prompt}"
    );
}

#[tokio::test]
async fn a_body_may_have_a_byte_order_mark_and_half_an_emoji() {
    let body =
        format!("\u{FEFF}{}", r#"{"prompt": "\ud83d \ud83d\ude00\udc00\\ud83d\ud83d\ud83d\n"}"#);
    let server = server("");
    let response = server.send(Request::post(COMPLETIONS).body(body.into()).unwrap()).await;
    assert_eq!(response.status(), 200);
    assert_eq!(
        server.generations()[0].prompt[1..],
        ids("\u{FFFD} 😀\u{FFFD}\\ud83d\u{FFFD}\u{FFFD}\n")
    );
}

#[tokio::test]
async fn the_model_answers_to_each_of_its_names_and_patterns() {
    let server = server("");
    for name in [MODEL, "tiny", "claude-opus-9"] {
        assert_eq!(server.answer(CHAT, chat(json!({"model": name}))).await["model"], name);
        assert_eq!(read_json(server.get(&format!("/v1/models/{name}")).await).await["id"], name);
    }
    let error =
        read_error(server.post(CHAT, &chat(json!({"model": "a-claude-"}))).await, 404).await;
    assert_mentions(&error, &["claude-*", "--served-model-name"]);
}

#[test]
fn no_pattern_covers_an_adapter() {
    let names = crate::ModelNames::new(&["a*b*c".into(), "*".into()], "own");
    let adapter =
        |name: &str| vec![crate::AdapterName { name: name.into(), id: 1, pin: "".into() }];
    assert!(names.check_adapter("sql").is_err());
    assert!(names.find("sqk", Vec::new()).is_ok_and(|it| it.is_none()));
    assert!(names.find("sql", adapter("sql")).is_ok_and(|it| it.is_some()));
    for (asked, is_found) in
        [("sqk", false), ("abc", true), ("a-b-c", true), ("ac", false), ("own", true)]
    {
        assert_eq!(names.find(asked, adapter("sql")).is_ok(), is_found, "{asked}");
    }
}

#[tokio::test]
async fn many_references_to_a_tool_describe_it_once() {
    let fares = json!({"name": "fares", "description": "About fares.", "defer_loading": true});
    let references = vec![json!({"type": "tool_reference", "tool_name": "fares"}); 3];
    let turns = [message("user", references)];
    let body = json!({"max_tokens": 1, "tools": [{"name": "search"}, fares], "messages": turns});
    assert_eq!(server("").prompt(MESSAGES, body).await.matches("About fares.").count(), 1);
}
