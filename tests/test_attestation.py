"""What a proxy and the nodes refuse, and the formats against others' code."""

import hashlib
import json
import os
import shutil
import struct
import subprocess

import openai
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pyhpke import AEADId, CipherSuite, KDFId, KEMId

from .common import answer, complete, copy_of_tiny, edit_tensor, refusal
from .harness import BINARY, FIXTURES, TINY, Node, request, run, serve
from .private import Machine, proxy
from .relay import Relay, send

CHUNK = 512


def verdict(url, policy):
    result = run("proxy", "--url", url, "--policy", policy, "--port=0")
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def other_weights(folder, tensor="model.norm.weight"):
    edit_tensor(model := copy_of_tiny(folder), tensor, lambda data: flipped(data, 3))
    return model


def test_a_changed_binary_is_refused(machine, policy, tmp_path):
    with (changed := shutil.copy(BINARY, tmp_path / "changed")).open("ab") as file:
        file.write(b"\0")
    serving = ("serve", "--model", TINY, "--port=0")
    with Node(*serving, *machine.flags(policy), binary=changed) as node:
        assert node.process.wait(60) == 1 and "the binary check failed" in node.log()
    lenient = machine.policy(TINY, "--binary", changed)
    with Node(*serving, *machine.flags(lenient), binary=changed) as node:
        line = verdict(node.ready().url, policy)
    assert f"binary check failed: {hashlib.sha256(changed.read_bytes()).hexdigest()}" in line


def test_other_weights_are_refused(machine, policy, tmp_path):
    model = other_weights(tmp_path)
    for served in [(model,), (TINY, "--weights=q4")]:
        line = refusal("serve", "--model", *served, "--port=0", *machine.flags(policy))
        assert "the weights check failed" in line
    with serve(model, *machine.flags(machine.policy(model))) as node:
        assert "the weights check failed" in verdict(node.ready().url, policy)


def test_an_adapter_outside_the_policy_is_not_loaded(machine, policy):
    flag = f"--adapter=a={FIXTURES / 'adapters/granite'}"
    with serve(TINY, *machine.flags(policy), flag) as node:
        node.wait_for_log("the weights check failed: it is not in the policy")


def test_an_unknown_key_and_another_boot_are_refused(policy):
    with Machine() as stranger:
        own = stranger.policy(TINY)
        with serve(TINY, *stranger.flags(own)) as node:
            assert "the key check failed" in verdict(node.ready().url, policy)
            stranger.tool("pcrextend", f"4:sha256={'1' * 64}")
            assert "the boot check failed" in verdict(node.url, own)


def test_other_settings_and_another_policy_are_refused(machine, policy, private):
    url = private[0].url
    assert "the settings check failed" in verdict(url, machine.policy(TINY, "--no-guesses"))
    assert "the settings check failed" in verdict(url, machine.policy(TINY, "--key-seconds=60"))
    # A track that trusts one more release would send activations to it.
    wider = machine.policy(TINY, "--binary", BINARY, "--binary", __file__)
    with serve(TINY, *machine.flags(wider)) as node:
        assert "the policy check failed" in verdict(node.ready().url, policy)


@pytest.fixture
def relay(private):
    with Relay(private[0].url) as relay:
        yield relay


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json"])
def test_other_text_files_are_refused(relay, policy, name):
    relay.change_reply[name] = lambda text: text + b" "
    assert f"the file check failed: {name}" in verdict(relay.url, policy)


def test_the_model_cannot_pose_as_an_adapter(relay, machine):
    policy = machine.policy(TINY, f"--adapter=m={FIXTURES / 'adapters/granite'}")
    assert "the name of an adapter" in verdict(relay.url, policy)


def test_a_refused_track_is_logged_once_while_another_serves(cluster, machine, policy, expected):
    cluster.etcd()
    router = cluster.router(TINY, *(flags := machine.flags(policy))[:-1])
    _, _, doubted = (cluster.node(role, *flags) for role in ["expert", "track", "track"])
    router.wait(lambda: router.ready().metric("tracks") == 2, "both tracks were there")
    key = json.loads(request(f"{router.url}/v1/private/tracks/{doubted.id}/evidence", bytes(32))[1])
    key = json.loads(key["claims"])["hpke_key"].encode()
    with Relay(router.url) as relay:
        relay.change_reply["evidence"] = lambda it: it.replace(key, key[::-1])
        with proxy(relay.url, policy) as front:
            assert all(answer(front.ready()) == expected for _ in range(8))
            assert front.log().count(f"{doubted.id} is refused: the freshness check failed") == 1
    assert doubted.metric("track_tokens_total") == 0


def test_a_stale_or_forged_quote_is_refused(relay, policy):
    with proxy(relay.url, policy) as front:
        front.ready()
    old = relay.last["evidence"][2]

    def changing(field):
        def change(evidence):
            at = evidence.index(b'"', evidence.index(field) + len(field) + 2) + 9
            return evidence[:at] + (b"1" if evidence[at] == ord("0") else b"0") + evidence[at + 1 :]

        return change

    for change, check in [
        (lambda _: old, "freshness"),
        (changing(b"hpke_key"), "freshness"),
        (changing(b"message"), "signature"),
        (lambda evidence: evidence[:-1], "format"),
    ]:
        relay.change_reply["evidence"] = change
        assert f"the {check} check failed" in verdict(relay.url, policy)


@pytest.fixture
def relayed(relay, policy):
    with proxy(relay.url, policy, "--repair-wait=1") as front:
        yield front.ready()


def test_a_changed_or_replayed_request_is_refused(relay, relayed, private):
    complete(relayed, "a")
    _, envelope, _ = relay.last["generate"]
    tokens = private[0].metric("track_tokens_total")
    for change in [lambda it: flipped(it, 100), lambda it: it[:-1], lambda _: envelope]:
        relay.change_request["generate"] = change
        check = "replay" if change(envelope) == envelope else "envelope"
        with pytest.raises(openai.InternalServerError, match=f"the {check} check failed"):
            complete(relayed, "a")
    assert private[0].metric("track_tokens_total") == tokens


def test_a_changed_reordered_or_replayed_answer_is_refused(relay, relayed):
    complete(relayed, "a", seed=1)
    earlier = relay.last["generate"][2]

    def in_order(*order):
        return lambda it: b"".join(it[at * CHUNK :][:CHUNK] for at in order)

    for change, chunk in [
        (lambda it: flipped(it, 4 * CHUNK), 4),
        (in_order(0, 1, 3, 2), 2),
        (in_order(0, 1, 2, 2), 3),
        (lambda _: earlier, 0),
    ]:
        relay.change_reply["generate"] = change
        with pytest.raises(openai.InternalServerError, match=f"answer check failed: chunk {chunk}"):
            complete(relayed, "a", seed=1)


def test_a_cut_answer_is_resumed_or_fails_and_never_passes_for_whole(relay, relayed, expected):
    relay.change_reply["generate"] = lambda it: bytes(CHUNK) + it[: 100 * CHUNK + 7]
    assert answer(relayed) == expected and relayed.metric("resumptions_total") > 0
    relay.change_reply["generate"] = lambda it: it[: 2 * CHUNK]
    with pytest.raises(openai.InternalServerError, match="the end check failed"):
        complete(relayed, "a")


def test_sizes_show_only_the_count_of_tokens(relay, relayed):
    sizes = set()
    for prompt, logprobs in [("a", 0), ("a longer one " * 50, 20)]:
        complete(relayed, prompt, logprobs=logprobs, max_tokens=10)
        sizes.add(tuple(map(len, relay.last["generate"][1:])))
    assert sizes == {(1 + 32 + 4096 + 16, (2 + 10 + 1) * CHUNK)}


@pytest.mark.parametrize("kind", ["plain", "of another policy"])
def test_a_track_sends_nothing_to_an_unattested_expert_node(cluster, machine, policy, kind):
    """The router is plain here, so that it has no objection of its own."""
    cluster.etcd()
    router = cluster.router(TINY)
    wider = machine.policy(TINY, "--binary", BINARY, "--binary", __file__)
    expert = cluster.node("expert", *([] if kind == "plain" else machine.flags(wider))).ready()
    track = cluster.node("track", *machine.flags(policy))
    track.wait_for_log("unattested" if kind == "plain" else "the policy check failed")
    router.wait_for_log(f"no track reaches {expert.id}")
    assert not router.status()["ready"]


def test_a_cluster_serves_around_an_unattested_node(cluster, machine, policy, expected):
    cluster.etcd()
    flags, stranger = machine.flags(policy), cluster.node("expert")
    router = cluster.router(TINY, *flags[:-1])
    cluster.node("track", *flags), cluster.node("expert", *flags)
    assert answer(cluster.enter_context(proxy(router.ready().url, policy)).ready()) == expected
    [problem] = [it["problem"] for it in router.status()["nodes"] if it["id"] == stranger.id]
    assert "unattested" in problem and stranger.metric("expert_calls_total") == 0


def test_a_group_takes_no_unattested_member(cluster, machine):
    model = FIXTURES / "pt-moe"
    cluster.etcd()
    router = cluster.router(model, "--tracks=2")
    track = cluster.node("track", *machine.flags(machine.policy(model)))
    track.wait_for_log("a place in a group")
    stranger = cluster.node("track")
    track.wait_for_log(f"{stranger.id}.*unattested")
    assert "track nodes" in request(f"{router.url}/readyz")[1]


def evidence(node, nonce):
    base = f"{node.url}/v1/private/tracks"
    base += f"/{json.loads(request(base)[1])[0]['id']}"
    return base, json.loads(request(f"{base}/evidence", nonce)[1])


def test_tpm2_tools_accept_the_quote(private, machine, policy, tmp_path):
    _, found = evidence(private[0], nonce := os.urandom(32))
    key, message, signature = (
        bytes.fromhex(found["proof"][it]) for it in ["key", "message", "signature"]
    )
    public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), key)
    (tmp_path / "key").write_bytes(
        public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    (tmp_path / "message").write_bytes(message)
    r, s = signature[:32], signature[32:]
    (tmp_path / "signature").write_bytes(struct.pack(">HHH32sH32s", 0x18, 0x0B, 32, r, 32, s))

    def check(nonce):
        data = hashlib.sha256(
            b"trackyard evidence 1" + nonce + found["claims"].encode()
        ).hexdigest()
        command = f"tpm2_checkquote -u key -m message -s signature -q {data}".split()
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0

    assert check(nonce) and not check(bytes(32))
    machine.tool("pcrread", "sha256:0,2,4,7,8,9,11", "-o", tmp_path / "registers")
    boot = hashlib.sha256((tmp_path / "registers").read_bytes()).hexdigest()
    assert json.loads(policy.read_text())["keys"] == [f"tpm2:{key.hex()}:{boot}"]
    assert json.loads(found["claims"])["binary"] == hashlib.sha256(BINARY.read_bytes()).hexdigest()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def test_another_hpke_seals_a_request_in_the_format_of_version_1(private, tiny):
    base, found = evidence(private[0], bytes(32))
    claims, key = json.loads(found["claims"]), os.urandom(32)
    greedy = struct.pack("<fffBfBffBB", 1, 0, 0, 0, 0, 0, 1, 0, 0, 0)
    generation = b"\0\2Hi\0\0\3\0" + greedy + bytes(4 + 32)
    suite = CipherSuite.new(
        KEMId.DHKEM_X25519_HKDF_SHA256, KDFId.HKDF_SHA256, AEADId.CHACHA20_POLY1305
    )
    public = suite.kem.deserialize_public_key(bytes.fromhex(claims["hpke_key"]))
    secret, sender = suite.create_sender_context(public, b"trackyard request 1")
    sealed = sender.seal(varint(claims["age_ms"] + 60_000) + key + generation)
    status, reply = send("POST", f"{base}/generate", b"\1" + secret + sealed)
    assert status == 200, reply
    _, _, *tokens, end = (
        ChaCha20Poly1305(key).decrypt(number.to_bytes(12), reply[at:][:CHUNK], None)
        for number, at in enumerate(range(0, len(reply), CHUNK))
    )
    plain = complete(tiny, list(b"Hi"), max_tokens=3, temperature=0).logprobs.token_logprobs
    assert end.startswith(b"\1\3\1")
    assert all(struct.pack("<f", it) in chunk[:8] for it, chunk in zip(plain, tokens, strict=True))
