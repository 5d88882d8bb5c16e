//! Tests envelopes, answers and policies. Real quotes, and another implementation of HPKE, are in
//! tests/test_attestation.py.

use trackyard_generation::{Event, Failure, Generation, MAX_TOP_LOGPROBS, ScoredToken};
use trackyard_wire::generation::Report;

use super::*;

fn generation(tokens: usize) -> Generation {
    Generation { prompt: vec![40_000; tokens], ..Generation::default() }
}

fn refusal<T>(result: anyhow::Result<T>) -> String {
    result.err().unwrap().to_string()
}

#[test]
fn an_envelope_opens_once_whole_and_at_its_own_track() {
    let mailbox = Mailbox::new().unwrap();
    let (envelope, _) = mailbox.recipient().seal(&generation(9)).unwrap();
    for at in (0..64).chain((64..envelope.len()).step_by(97)) {
        let mut changed = envelope.clone();
        changed[at] ^= 0x80 >> ((at + 1) % 8);
        assert!(refusal(mailbox.open(&changed)).contains("envelope check"));
        assert!(refusal(mailbox.open(&envelope[..at])).contains("envelope check"));
    }
    assert!(refusal(Mailbox::new().unwrap().open(&envelope)).contains("another track"));
    assert!(mailbox.open(&envelope).unwrap().0 == generation(9));
    assert!(refusal(mailbox.open(&envelope)).contains("has been seen"));
}

#[test]
fn an_envelope_is_forgotten_only_once_it_has_expired() {
    let mailbox = Mailbox::new().unwrap();
    let sealed_at = |ms| {
        let recipient = Recipient { clock: (ms, std::time::Instant::now()), ..mailbox.recipient() };
        recipient.seal(&generation(1)).unwrap().0
    };
    let first = sealed_at(0);
    mailbox.open_at(&first, || 0).unwrap();
    mailbox.open_at(&sealed_at(299_000), || 299_000).unwrap();
    assert!(refusal(mailbox.open_at(&first, || 299_000)).contains("has been seen"));
    mailbox.open_at(&sealed_at(400_000), || 400_000).unwrap();
    assert!(refusal(mailbox.open_at(&first, || 400_000)).contains("expired"));
    assert!(refusal(mailbox.open_at(&sealed_at(u64::MAX), || 400_000)).contains("expired"));
}

#[test]
fn sizes_say_little_of_a_prompt_and_nothing_of_a_report() {
    let mailbox = Mailbox::new().unwrap();
    let size = |tokens| mailbox.recipient().seal(&generation(tokens)).unwrap().0.len();
    assert_eq!((size(1), size(100_000)), (size(1200), size(108_000)));

    let (envelope, mut reader) = mailbox.recipient().seal(&generation(1)).unwrap();
    let (_, mut writer) = mailbox.open(&envelope).unwrap();
    let top = vec![(u32::MAX, 0.0); MAX_TOP_LOGPROBS.into()];
    let token = Event::Token(ScoredToken { id: u32::MAX, logprob: 0.0, top });
    let failure = |count| Event::Failed(Failure::Invalid("€".repeat(count)));
    for (sent, read) in [(token.clone(), token), (failure(1000), failure(162))] {
        let mut chunk = writer.seal(Report::Event(sent)).unwrap();
        assert_eq!(chunk.len(), CHUNK_BYTES);
        assert!(matches!(reader.open(&mut chunk), Ok(Report::Event(event)) if event == read));
    }
}

/// A policy of version 1. Every later release must read this, and give it the same digest.
const POLICY: &str = concat!(
    r#"{"version":1,"keys":["tpm2:04KKKK:DD"],"releases":[{"binary":"DD"}],"#,
    r#""model":{"weights":"q8","checksums":"DD","files":{"tokenizer.json":"DD"},"adapters":{"a":"abc"}},"#,
    r#""limits":{"key_seconds":60,"guesses":false}}"#
);

fn policy_text() -> String {
    POLICY.replace(['K', 'D'], "0123456789abcdef0123456789abcdef")
}

#[test]
fn a_policy_has_one_digest_however_it_was_saved() {
    let text = policy_text();
    let saved = format!(
        "\u{feff}{}\r\n",
        text.replace(',', ",\r\n\t").replace("0123456789abcdef", "0123456789ABCDEF")
    );
    assert_eq!(Policy::parse(&saved).unwrap().digest(), Digest::of(&text));
    for (from, to, named) in [
        (r#""version":1"#, r#""version":2,"later":1"#, "version 2"),
        ("guesses", "later", "unknown field `later`"),
        ("tpm2:04", "tpm2:", "attestation-key"),
        ("tokenizer.json", "../x", "outside"),
    ] {
        assert!(refusal(Policy::parse(&text.replace(from, to))).contains(named), "{named}");
    }
}

#[test]
fn a_policy_holds_nodes_to_its_limits() {
    let policy = Policy::parse(&policy_text()).unwrap();
    let admits = |draft_tokens, key_seconds| {
        let (listed, swap) = (policy.model.checksums, Swap::Locked);
        policy.admits(listed, listed, &Settings { swap, draft_tokens, key_seconds })
    };
    admits(false, Some(60)).unwrap();
    assert!(refusal(admits(true, Some(60))).contains("--draft-tokens"));
    assert!([Some(61), None].iter().all(|it| refusal(admits(false, *it)).contains("60 s")));
}
