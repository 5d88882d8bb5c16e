//! How tokens become text.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::fixtures::*;
use super::harness::*;

#[tokio::test]
async fn a_stop_string_across_tokens_leaks_neither_as_text_nor_as_logprobs() {
    let server = Server::writing("a<b<end>c");
    let body = completion(json!({"stop": "<end>", "logprobs": 0}));
    let chunks = server.chunks(COMPLETIONS, body.clone()).await;
    assert_eq!(pieces(&chunks, "/text"), ["a", "<b", ""]);
    assert_eq!(joined_logprobs(&chunks)["tokens"], json!(["a", "<", "b"]));
    assert_eq!(pieces(&chunks, "/finish_reason"), ["stop"]);
    assert_eq!(server.answer(COMPLETIONS, body).await["usage"]["completion_tokens"], 8);
}

#[tokio::test]
async fn held_back_text_is_flushed_at_the_end() {
    let server = Server::writing("a<en");
    let chunks = server.chunks(COMPLETIONS, completion(json!({"stop": ["<end>"]}))).await;
    assert_eq!(pieces(&chunks, "/text"), ["a", "<en"]);
    assert_eq!(pieces(&chunks, "/finish_reason"), ["length"]);
}

#[tokio::test]
async fn an_echoed_prompt_is_not_searched_for_stop_strings() {
    let body = completion(json!({"echo": true, "stop": ["h", "ix"]}));
    let answer = Server::writing("x").answer(COMPLETIONS, body).await;
    assert_eq!(answer["choices"][0]["text"], "hix");
}

#[tokio::test]
async fn a_character_across_tokens_arrives_whole() {
    let server = Server::writing("🚂é");
    let chunks = server.chunks(COMPLETIONS, completion(json!({"max_tokens": 5}))).await;
    assert_eq!(pieces(&chunks, "/text"), ["🚂", "\u{FFFD}"]);

    let server = Server::new(Script::writing(vec![0xA9]));
    let answer = server.answer(COMPLETIONS, json!({"prompt": [97, 0xC3], "echo": true})).await;
    assert_eq!(answer["choices"][0]["text"], "aé");
}

#[tokio::test]
async fn an_end_token_shows_no_text_even_if_it_is_ordinary() {
    let text = model(json!({"config.json": {"eos_token_id": 98}}));
    let server = Server::with(text, Script::writing(ids("abc")), None);
    assert_eq!(server.answer(COMPLETIONS, completion(json!({}))).await["choices"][0]["text"], "a");
}

#[tokio::test]
async fn sentencepiece_keeps_the_space_after_a_prompt_and_drops_the_first() {
    let mut metaspace = sentencepiece_tokenizer();
    metaspace["decoder"] = metaspace["pre_tokenizer"].clone();
    for tokenizer in [sentencepiece_tokenizer(), metaspace] {
        let text = model(json!({"tokenizer.json": tokenizer}));
        let server = Server::with(text, Script::writing(vec![5, 2, 4]), None);
        for (body, expected) in [
            (json!({"prompt": "a"}), " ba a"),
            (json!({"prompt": "a", "echo": true}), "a ba a"),
            (json!({"prompt": [4, 5], "echo": true}), "a b ba a"),
            (json!({"prompt": [0]}), "ba a"),
        ] {
            assert_eq!(server.answer(COMPLETIONS, body).await["choices"][0]["text"], expected);
        }
    }
}

#[tokio::test]
async fn sentencepiece_byte_tokens_join_into_a_character() {
    let server = Server::of(model(json!({"tokenizer.json": sentencepiece_tokenizer()})));
    let answer = server.answer("/detokenize", json!({"tokens": [0, 4, 6, 7, 8]})).await;
    assert_eq!(answer["prompt"], "<s> a€");
}

fn bytes_of(id: u32) -> Vec<u8> {
    match id {
        PAD => Vec::new(),
        FIRST_PIECE.. => PIECES[(id - FIRST_PIECE) as usize].to_vec(),
        byte => vec![byte as u8],
    }
}

/// Returns the text before the first stop string to be complete, found the slow way.
fn cut_at_stop<'a>(text: &'a str, stops: &[String]) -> Option<&'a str> {
    text.char_indices().find_map(|(start, character)| {
        let so_far = &text[..start + character.len_utf8()];
        stops.iter().filter_map(|stop| so_far.strip_suffix(stop.as_str())).min()
    })
}

async fn check_text(tokens: Vec<u32>, stops: Vec<String>) {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&id| bytes_of(id)).collect();
    let full = String::from_utf8_lossy(&bytes);
    let cut = cut_at_stop(&full, &stops);
    let expected = cut.unwrap_or(&full);

    let server = Server::new(Script::writing(tokens.clone()));
    let body = completion(json!({"stop": stops, "logprobs": 0, "max_tokens": 50}));
    let choice: Value = server.answer(COMPLETIONS, body.clone()).await["choices"][0].take();
    assert_eq!(choice["text"], expected);
    assert_eq!(choice["finish_reason"], if cut.is_some() { "stop" } else { "length" });

    let reported = choice["logprobs"]["tokens"].as_array().unwrap().len();
    let revealed: Vec<u8> = tokens[..reported].iter().flat_map(|&id| bytes_of(id)).collect();
    let revealed = String::from_utf8_lossy(&revealed);
    assert!(revealed.chars().count() <= expected.chars().count());
    assert!(cut.is_some() || reported == tokens.len());

    let chunks = server.chunks(COMPLETIONS, body).await;
    assert_eq!(pieces(&chunks, "/text").concat(), expected);
    assert_eq!(joined_logprobs(&chunks), choice["logprobs"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_tokens_decode_as_their_bytes_do_up_to_the_first_stop(
        tokens in prop::collection::vec(
            prop_oneof![prop::sample::select(vec![97, 98, 0xE2, 0x82, 0xAC, PAD]),
                FIRST_PIECE..FIRST_PIECE + PIECES.len() as u32],
            0..24,
        ),
        stops in prop::collection::vec("[ab€\u{FFFD}]{1,4}", 0..3),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(check_text(tokens, stops));
    }
}
