//! Tests of how reasoning is asked for, and separated from the answer.

use serde_json::{Value, json};

use super::fixtures::*;
use super::harness::*;
use crate::TextModel;

const THINKER: &str = "{# </think> #}{{ reasoning_effort }}{{ enable_thinking }}{{ opening }}";

fn with_tokens(names: &[&str]) -> TextModel {
    let template = "{# <|channel|> #}-{{ reasoning_effort }}";
    model(json!({"tokenizer.json": tokenizer_with(names), "chat_template.jinja": template}))
}

/// Returns the reasoning and the answer, which a stream must give alike.
async fn split(model: TextModel, tokens: Vec<u32>, fields: Value) -> (String, String) {
    let server = Server::with(model, Script::writing(tokens), None);
    let whole = server.answer(CHAT, chat(fields.clone())).await;
    let chunks = server.chunks(CHAT, chat(fields)).await;
    ["reasoning_content", "content"]
        .map(|name| {
            let text = whole["choices"][0]["message"][name].as_str().unwrap_or_default();
            assert_eq!(pieces(&chunks, &format!("/delta/{name}")).concat(), text);
            text.to_owned()
        })
        .into()
}

#[tokio::test]
async fn a_think_block_is_found_whoever_opens_it() {
    for (opening, written, reasoning, answer) in [
        ("-", "\n<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c"),
        ("<think>\n", "a </thin</think>b</think>", "a </thin", "b</think>"),
        ("<think>", "cut off </th", "cut off </th", ""),
        ("<think></think>", "a <think>b</think>", "", "a <think>b</think>"),
        ("-", " <thing>", "", " <thing>"),
        ("-", "<thi", "", "<thi"),
        ("-", "<think>STOP</think>aSTOPb", "STOP", "a"),
    ] {
        let fields = json!({"chat_template_kwargs": {"opening": opening}, "stop": "STOP"});
        let got = split(model_with_template(THINKER), ids(written), fields).await;
        assert_eq!(got, (reasoning.into(), answer.into()), "{written}");
    }
}

#[tokio::test]
async fn tags_may_be_special_tokens_and_mean_nothing_to_other_models() {
    let tokens = [vec![FIRST_ADDED], ids("a"), vec![FIRST_ADDED + 1], ids("b"), vec![FIRST_ADDED]];
    let got = split(with_tokens(&["<think>", "</think>"]), tokens.concat(), json!({})).await;
    assert_eq!(got, ("a".into(), "b".into()));
    let text = "<think>a</think>b";
    assert_eq!(split(model_with_template(TEMPLATE), ids(text), json!({})).await.1, text);
    let server = Server::with(model_with_template(THINKER), Script::writing(ids(text)), None);
    let answer = server.answer(COMPLETIONS, completion(json!({"max_tokens": 50}))).await;
    assert_eq!(answer["choices"][0]["text"], text);
}

#[tokio::test]
async fn harmony_has_its_reasoning_on_the_analysis_channel() {
    let harmony = || with_tokens(&["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]);
    let [start, channel, message, end] = [0, 1, 2, 3].map(|index| vec![FIRST_ADDED + index]);
    let on = |name: &str, text: &str| [&channel[..], &ids(name), &message, &ids(text)].concat();
    let tokens =
        [on("analysis", "hm"), end, start, ids("assistant"), on("final", "<|end|> is text")];
    let got = split(harmony(), tokens.concat(), json!({})).await;
    assert_eq!(got, ("hm".into(), "<|end|> is text".into()));

    let server = Server::with(harmony(), Script::writing(tokens.concat()), None);
    let answer = server.answer(CHAT, chat(json!({"reasoning_effort": "high"}))).await;
    assert_eq!(answer["usage"]["completion_tokens_details"]["reasoning_tokens"], 4);
    assert_eq!(server.generations()[0].prompt, ids("-high"));
}

#[tokio::test]
async fn an_effort_becomes_the_nearest_that_the_template_takes() {
    let strict = "{% if enable_thinking and reasoning_effort not in ['low', 'medium', 'xhigh'] %}\
        {{ raise_exception('') }}{% endif %}{{ reasoning_effort }}";
    let lenient = "{{ 'high' if reasoning_effort == 'high' else 'max' }}";
    for (template, expected) in [
        (strict, "none low low medium xhigh xhigh xhigh"),
        (lenient, "high high high high high max max"),
        ("{{ 'max' if reasoning_effort == 'max' else '-' }}", "- - - - - max max"),
        ("{# <|channel|> #}{{ reasoning_effort }}", "low low low medium high high high"),
        ("-{{ thinking }}", "- - - - - - -"),
    ] {
        let (server, mut prompts) = (Server::of(model_with_template(template)), Vec::new());
        for effort in crate::text::EFFORTS {
            prompts.push(server.prompt(CHAT, chat(json!({"reasoning_effort": effort}))).await);
        }
        assert_eq!(prompts.join(" "), expected);
    }
}

#[tokio::test]
async fn an_effort_and_variables_reach_the_template() {
    let server = Server::of(model_with_template(THINKER));
    let off = json!({"enable_thinking": false});
    for (fields, prompt) in [
        (json!({"reasoning_effort": "low"}), "lowTrue"),
        (json!({"reasoning_effort": "none"}), "noneFalse"),
        (json!({"reasoning_effort": "low", "chat_template_kwargs": off}), "lowFalse"),
    ] {
        server.answer(CHAT, chat(fields)).await;
        assert_eq!(server.generations()[0].prompt, ids(prompt));
    }
    let error = server.refusal(CHAT, chat(json!({"chat_template_kwargs": {"messages": []}}))).await;
    assert_eq!(error["param"], "chat_template_kwargs.messages");
}
