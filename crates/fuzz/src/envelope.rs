//! Fuzzes what a private node or a proxy may be sent. An input's first byte says whether it is an
//! envelope's contents, a policy or evidence.

use anyhow::{Context, Result, bail};
use serde_json::json;
use trackyard_generation::{Generation, Grammar, Tile};
use trackyard_seal::{Digest, Mailbox, Policy};

use crate::Target;

pub(crate) struct Envelope;

pub(crate) fn generation() -> Generation {
    Generation {
        prompt: vec![1, 300, 70_000],
        tiles: vec![(1, Tile::new(vec![5; 12].into(), [(0.5, -1.0); 3]))],
        max_tokens: 9,
        grammar: Some(Grammar { lark: "start: /a+/".into(), spellings: [3; 32] }),
        ..Generation::default()
    }
}

fn policy() -> String {
    let digest = Digest::of("");
    let policy = json!({
        "version": 1,
        "keys": [format!("tpm2:04{digest}{digest}:{digest}")],
        "releases": [{"binary": digest}],
        "model": {"weights": "q8", "checksums": digest, "files": {"a": digest}, "adapters": {}},
        "limits": {"key_seconds": 60, "guesses": true},
    });
    policy.to_string()
}

/// Anybody can seal anything to a track. An envelope must open at most once, and only as it was
/// sealed.
fn open(contents: &[u8]) -> Result<()> {
    let mailbox = Mailbox::new()?;
    assert!(mailbox.open(contents).is_err());
    let envelope = mailbox.recipient().seal_bytes(contents)?;
    let (mut changed, at) =
        (envelope.clone(), contents.iter().map(|&it| usize::from(it)).sum::<usize>());
    changed[at % envelope.len()] ^= 1 << (at % 8);
    assert!(
        mailbox.open(&changed).is_err() && mailbox.open(&envelope[..at % envelope.len()]).is_err()
    );
    let first = mailbox.open(&envelope);
    assert!(mailbox.open(&envelope).is_err());
    first.map(drop)
}

fn read_policy(text: &[u8]) -> Result<()> {
    let policy = Policy::parse(str::from_utf8(text)?)?;
    let saved = Policy::parse(&serde_json::to_string_pretty(&policy)?).expect("its own policy");
    assert_eq!(saved.digest(), policy.digest());
    Ok(())
}

/// Nobody has the policy's key. So evidence counts as read if it comes as far as its signature.
fn read_evidence(evidence: &[u8]) -> Result<()> {
    let refusal = Policy::parse(&policy())?.verify(evidence, [0; 32]).err().expect("a refusal");
    if refusal.to_string().contains("signature check") { Ok(()) } else { Err(refusal) }
}

impl Target for Envelope {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let (expiry_ms, answer_key, digest) = (200_000_u64, [7_u8; 32], Digest::of(""));
        let pair = format!("{digest}{digest}");
        let proof = json!({"kind": "tpm2", "key": format!("04{pair}"), "message": "ff54", "signature": pair});
        Ok(vec![
            postcard::to_extend(&(expiry_ms, answer_key, generation()), vec![0])?,
            format!("\x01{}", policy()).into(),
            format!("\x02{}", json!({"version": 1, "claims": "{}", "proof": proof})).into(),
        ])
    }

    fn feed(&self, input: &[u8]) -> Result<()> {
        match input.split_first().context("no kind")? {
            (0, contents) => open(contents),
            (1, text) => read_policy(text),
            (2, evidence) => read_evidence(evidence),
            _ => bail!("no such kind"),
        }
    }
}
