//! Reading a checkpoint's folder.

use serde_json::json;

use super::fixtures::*;
use super::harness::*;
use crate::TextModel;

#[test]
fn end_tokens_come_from_the_first_config_that_has_them_and_the_tokenizer() {
    for (files, expected) in [
        (json!({}), vec![]),
        (
            json!({"generation_config.json": {"eos_token_id": [2, 1, 999]}, "config.json": {"eos_token_id": 3}}),
            vec![1, 2],
        ),
        (
            json!({"generation_config.json": {"eos_token_id": null}, "config.json": {"eos_token_id": 3}}),
            vec![3],
        ),
        (
            json!({"config.json": {"eos_token_id": 3}, "tokenizer_config.json": {"eos_token": "</s>"}}),
            vec![3, END],
        ),
        (json!({"special_tokens_map.json": {"eos_token": {"content": "<pad>"}}}), vec![PAD]),
    ] {
        assert_eq!(model(files).end_tokens, expected);
    }
}

#[test]
fn a_bad_file_is_named_with_its_cause_in_one_line() {
    for (name, content, cause) in [
        ("tokenizer.json", "{", "EOF"),
        ("tokenizer_config.json", "[]", "expected a map"),
        ("generation_config.json", r#"{"eos_token_id": "x"}"#, "eos_token_id"),
        ("chat_template.jinja", "\n{% if %}", "syntax error"),
    ] {
        let message = load(json!({name: content}), VOCAB_SIZE).err().unwrap().to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
        assert_eq!(message.lines().count(), 1);
    }
    let missing = TextModel::load(tempfile::tempdir().unwrap().path(), 1).err().unwrap();
    assert!(missing.to_string().contains("tokenizer.json"));
}

#[tokio::test]
async fn token_ids_beyond_the_logits_give_clear_errors() {
    let message = load(json!({}), 100).err().unwrap().to_string();
    assert!(message.ends_with("it has token id 264, but the model has 100 tokens"), "{message}");

    let mut tokenizer = byte_level_tokenizer();
    tokenizer["added_tokens"].as_array_mut().unwrap().push(added_token(265, "<image>"));
    let server = Server::of(load(json!({"tokenizer.json": tokenizer}), 265).unwrap());
    let error = server.refusal(COMPLETIONS, json!({"prompt": "a<image>"})).await;
    assert_mentions(&error, &["token id 265", "265 tokens"]);
}

#[test]
fn stored_truncation_and_padding_are_ignored() {
    let mut tokenizer = byte_level_tokenizer();
    tokenizer["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    tokenizer["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": PAD,
        "pad_type_id": 0, "pad_token": "<pad>"});
    let tokens = model(json!({"tokenizer.json": tokenizer})).tokenize("abcd").unwrap();
    assert_eq!(tokens, [vec![BEGIN], ids("abcd")].concat());
}

#[test]
fn the_template_file_wins_and_a_list_gives_its_default() {
    let named = json!({"chat_template": [{"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "listed"}]});
    let render = |files| model(files).render_chat(Default::default()).unwrap();
    assert_eq!(render(json!({"tokenizer_config.json": named})), "listed");
    assert_eq!(
        render(json!({"tokenizer_config.json": named, "chat_template.jinja": "own"})),
        "own"
    );
}

#[tokio::test]
async fn the_generation_config_has_the_defaults_for_sampling() {
    let config = json!({"temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 9, "num_beams": 1});
    let server = Server::of(model(json!({"generation_config.json": config})));
    server.answer(COMPLETIONS, completion(json!({"top_k": -1}))).await;
    let generation = &server.generations()[0];
    let sampling = &generation.sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.6, 0, 0.95));
    assert_eq!(generation.max_tokens, 9);

    for (name, value) in
        [("num_beams", json!(4)), ("top_p", json!(2)), ("suppress_tokens", json!([1]))]
    {
        let error =
            load(json!({"generation_config.json": {name: value}}), VOCAB_SIZE).err().unwrap();
        assert!(
            ["generation_config.json", name].iter().all(|word| error.to_string().contains(word))
        );
    }
}
