//! Tests of `/v1/completions`.

use futures::{StreamExt, stream};
use serde_json::json;
use trackyard_generation::{Event, FinishReason, Sampling, ScoredToken};

use super::fixtures::*;
use super::harness::*;

#[tokio::test]
async fn takes_text_ids_and_batches_of_either() {
    let server = Server::writing("x");
    for (prompt, expected) in [
        (json!("a"), vec![vec![BEGIN, 97]]),
        (json!([97, 98]), vec![vec![97, 98]]),
        (json!(["a", "b"]), vec![vec![BEGIN, 97], vec![BEGIN, 98]]),
        (json!([[97], [98, 99]]), vec![vec![97], vec![98, 99]]),
    ] {
        let answer = server.answer(COMPLETIONS, json!({"prompt": prompt})).await;
        assert_eq!(answer["choices"].as_array().unwrap().len(), expected.len());
        assert_eq!(answer["usage"]["prompt_tokens"], expected.concat().len());
        let generations = server.generations();
        assert!(generations.iter().all(|generation| generation.max_tokens == 16));
        assert_eq!(generations.into_iter().map(|it| it.prompt).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn a_prompt_in_a_batch_is_generated_as_it_is_alone() {
    let server = Server::writing("x");
    let body = json!({"prompt": ["a", "b"], "n": 2, "seed": 7, "echo": true});
    let answer = server.answer(COMPLETIONS, body.clone()).await;
    for (index, text) in ["ax", "ax", "bx", "bx"].into_iter().enumerate() {
        assert_eq!(answer["choices"][index]["index"], index);
        assert_eq!(answer["choices"][index]["text"], text);
    }
    let usage = json!({"prompt_tokens": 4, "completion_tokens": 4, "total_tokens": 8,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0}});
    assert_eq!(answer["usage"], usage);

    let batch = server.generations();
    assert_eq!(batch.iter().map(|it| it.sampling.choice).collect::<Vec<_>>(), [0, 1, 0, 1]);
    server.answer(COMPLETIONS, merged(body, json!({"prompt": "b"}))).await;
    assert!(batch[2..] == server.generations());
}

#[tokio::test]
async fn sampling_fields_reach_the_backend() {
    let server = Server::writing("");
    let fields = json!({"temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.1, "seed": -1,
        "frequency_penalty": 0.25, "presence_penalty": -0.5, "repetition_penalty": 1.1,
        "logit_bias": {"299": -100, "5": 2.5, "6": null}});
    server.answer(COMPLETIONS, completion(fields)).await;
    let expected = Sampling {
        repetition_penalty: 1.1,
        frequency_penalty: 0.25,
        presence_penalty: -0.5,
        logit_bias: vec![(5, 2.5), (299, -100.0)],
        temperature: 0.5,
        top_k: 40,
        top_p: 0.9,
        min_p: 0.1,
        seed: u64::MAX,
        choice: 0,
    };
    assert_eq!(server.generations()[0].sampling, expected);

    let edges = json!({"top_k": -1, "temperature": 1e-30, "top_p": 0});
    server.answer(COMPLETIONS, completion(edges)).await;
    let sampling = &server.generations()[0].sampling;
    assert_eq!((sampling.top_k, sampling.temperature), (0, 0.0));
    assert!(sampling.top_p > 0.0);
}

#[tokio::test]
async fn an_absent_seed_is_drawn_for_each_prompt() {
    let server = Server::writing("");
    server.answer(COMPLETIONS, json!({"prompt": ["a", "a"]})).await;
    let generations = server.generations();
    assert_ne!(generations[0].sampling.seed, generations[1].sampling.seed);
}

#[tokio::test]
async fn echo_scores_the_prompt_streamed_or_not() {
    let server = Server::new(Script::writing(vec![u32::from(b'B'), END]));
    let body = json!({"prompt": "éa", "echo": true, "logprobs": 2});
    let answer = server.answer(COMPLETIONS, body.clone()).await;
    let logprobs = &answer["choices"][0]["logprobs"];
    assert_eq!(answer["choices"][0]["text"], "éaB");
    assert_eq!(logprobs["tokens"], json!(["<s>", "bytes:\\xc3", "bytes:\\xa9", "a", "B", "</s>"]));
    assert_eq!(logprobs["text_offset"], json!([0, 0, 0, 1, 2, 3]));
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    let chosen = &logprobs["token_logprobs"][3];
    assert_eq!(chosen.as_f64().unwrap() as f32, logprob(97));
    assert_eq!(logprobs["top_logprobs"][3], json!({"A": -0.25, "B": -1.25, "a": chosen}));
    assert_eq!(logprobs["top_logprobs"][4], json!({"A": -0.25, "B": -1.25}));

    let chunks = server.chunks(COMPLETIONS, body).await;
    assert_eq!(pieces(&chunks, "/text").concat(), "éaB");
    assert_eq!(&joined_logprobs(&chunks), logprobs);
}

#[tokio::test]
async fn echo_with_no_tokens_to_generate_may_fill_the_context() {
    let server = Server::writing("x");
    let body = json!({"prompt": vec![97; CONTEXT], "echo": true, "logprobs": 0, "max_tokens": 0});
    let answer = server.answer(COMPLETIONS, body.clone()).await;
    let choice = &answer["choices"][0];
    assert_eq!(choice["text"], "a".repeat(CONTEXT));
    assert_eq!(choice["logprobs"]["token_logprobs"].as_array().unwrap().len(), CONTEXT);
    assert_eq!(answer["usage"]["completion_tokens"], 0);
    assert_eq!(joined_logprobs(&server.chunks(COMPLETIONS, body).await), choice["logprobs"]);
}

#[tokio::test]
async fn offsets_count_from_the_prompt_without_echo_too() {
    let server = Server::writing("ab");
    let answer = server.answer(COMPLETIONS, completion(json!({"logprobs": 0}))).await;
    assert_eq!(answer["choices"][0]["logprobs"]["text_offset"], json!([2, 3]));
    assert!(!server.generations()[0].score_prompt);
}

#[tokio::test]
async fn logprobs_are_written_in_full_and_never_as_null() {
    let server = Server::new(Script::new(|_| {
        let token = ScoredToken { id: 97, logprob: -0.1, top: vec![(98, f32::NEG_INFINITY)] };
        Ok(stream::iter([Event::Token(token), Event::Finished(FinishReason::Length)]).boxed())
    }));
    let text = read_text(server.post(COMPLETIONS, &completion(json!({"logprobs": 1}))).await).await;
    assert!(text.contains(r#"{"b":-9999.0,"a":-0.10000000149011612}"#), "{text}");
}

#[tokio::test]
async fn ignore_eos_goes_on_and_hides_special_and_unknown_tokens() {
    let server = Server::new(Script::writing(vec![97, END, PAD, 299, 98]));
    let answer = server.answer(COMPLETIONS, completion(json!({"ignore_eos": true}))).await;
    assert_eq!(answer["choices"][0]["text"], "ab");
    assert_eq!(answer["usage"]["completion_tokens"], 5);
}

#[tokio::test]
async fn the_default_length_shrinks_to_fit_the_context() {
    let server = Server::writing("");
    server.answer(COMPLETIONS, json!({"prompt": vec![97; CONTEXT - 3]})).await;
    assert_eq!(server.generations()[0].max_tokens, 3);
}
