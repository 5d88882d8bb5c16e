"""Private mode gives the answers of plain mode."""

import json

import anthropic
import openai
import pytest

from .common import STREAMED, complete, refusal, together
from .emulator import emulated
from .harness import (
    FIXTURES,
    GRANITE,
    TINY,
    VISION_MODEL,
    free_port,
    request,
    run,
    serve,
    wait_until_settled,
)
from .pictures import ask, conversation, pdf
from .private import proxy
from .streams import Stream, Streams, undisturbed
from .test_contexts import ANSWER
from .test_guard import ARMED, BANNED, CATEGORIES, HARMLESS, Classifier, are_blocked, write

HELLO = [{"role": "user", "content": "Hello"}]


def in_every_api(node):
    client, options = node.client(), {"model": "m", "temperature": 0}
    chat = client.chat.completions.create(
        messages=HELLO, max_tokens=30, n=2, logprobs=True, top_logprobs=20, **options
    )
    guided = complete(node, "Go", seed=1, extra_body={"guided_regex": "(north|south){3}"})
    messages = anthropic.Anthropic(base_url=node.url, api_key="none").messages
    return [
        together(node),
        undisturbed(node, STREAMED),
        chat.choices,
        guided,
        client.responses.create(input="Hello", max_output_tokens=20, **options).output_text,
        messages.create(model="m", messages=HELLO, max_tokens=9, extra_body=options).content,
        ask(node, pdf([["A page"]]), seed=1, max_tokens=9).choices,
    ]


def test_the_same_bits_in_every_api(private, tiny):
    assert in_every_api(private[1]) == in_every_api(tiny)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("granitemoe-bf16", "--expert-nodes=2 --kv-cache=200KiB --chunk-tokens=13"),
        ("granitemoe-bf16", "--device=cuda"),
        ("pt-moe", "--tracks=3 --expert-nodes=1"),
        ("families/qwen3_next", "--max-running=2"),
        ("../stored/palette", ""),
    ],
)
def test_the_same_bits_while_others_are_wiped(machine, model, flags):
    model, flags = (FIXTURES / model).resolve(), flags.split()
    bodies = [body | {"max_tokens": 5 + 9 * body["seed"]} for body in STREAMED]
    with serve(model, *flags, env=emulated()) as plain:
        cases = undisturbed(plain.ready(), bodies)
    with (
        machine.serving(model, machine.policy(model), *flags, env=emulated()) as (_, front),
        Streams(front.url, cases, count=3) as streams,
    ):
        streams.flow()


def test_the_same_bits_for_images(machine):
    def look(node):
        return ask(node, *conversation(), seed=1, max_tokens=20, logprobs=True).choices

    with (
        serve(VISION_MODEL) as plain,
        machine.serving(VISION_MODEL, machine.policy(VISION_MODEL)) as (_, front),
    ):
        assert look(front) == look(front) == look(plain.ready())


def test_the_same_bits_with_an_adapter(machine, cases):
    flag, body = f"--adapter=a={FIXTURES / 'adapters/granite'}", cases[0][0] | {"model": "a"}
    with (
        serve(TINY, flag) as plain,
        machine.serving(TINY, machine.policy(TINY, flag), flag, "--expert-nodes=1") as (_, front),
    ):
        assert [model.id for model in front.client().models.list()] == ["m", "a"]
        chunks = Stream().read(front.url, body).chunks
        assert chunks == Stream().read(plain.ready().url, body).chunks != cases[0][1]


def test_chat_talks_to_granite_from_the_hub(machine):
    with machine.serving(GRANITE, machine.policy(GRANITE)) as (_, front):
        question = "What is the capital of France? Answer with one word.\n"
        assert "Paris" in run("chat", "--url", front.url, stdin=question).stdout


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_unsealed_requests_are_refused(private, route):
    body = json.dumps({"prompt": "a", "input": "a", "messages": HELLO, "max_tokens": 1}).encode()
    status, reply = request(f"{private[0].url}/v1/{route}", body)
    assert status == 403 and "trackyard proxy" in reply


def test_a_tracks_refusal_comes_through(private):
    with pytest.raises(openai.BadRequestError, match="4096"):
        complete(private[1], [1] * 5000)


def test_the_routers_key_guards_both(machine, policy):
    with serve(TINY, *machine.flags(policy), "--api-key=right") as node:
        flags = ("--url", node.ready().url, "--policy", policy, "--port=0")
        assert "key" in refusal("proxy", *flags, "--api-key=wrong")
        with proxy(node.url, policy, "--api-key=right") as front:
            assert front.ready().client("right").completions.create(model="m", prompt="a").choices
            with pytest.raises(openai.AuthenticationError):
                complete(front, "a")


def test_the_guard_runs_at_the_proxy(private, policy):
    with Classifier() as guard:
        flags = (f"--guard-url=http://127.0.0.1:{guard.server_port}", "--guard-model=judge")
        with proxy(private[0].url, policy, *flags, *CATEGORIES) as front:
            assert write(front.ready(), "All aboard").choices[0].message.content == "All aboard"
            assert write(front, f"a {BANNED}").choices[0].finish_reason == "content_filter"
        guard.shutdown()


def test_the_proxy_shows_images_to_the_guard(machine):
    policy = machine.policy(VISION_MODEL)
    with Classifier() as guard, serve(VISION_MODEL, *machine.flags(policy)) as node:
        url = f"--guard-url=http://127.0.0.1:{guard.server_port}"
        with proxy(node.ready().url, policy, url, *CATEGORIES) as front:
            assert are_blocked(front.ready(), ARMED) == {True}
            assert are_blocked(front, HARMLESS) == {False}
        guard.shutdown()


@pytest.mark.parametrize(
    "flag",
    [
        f"--guard-url=http://127.0.0.1:{free_port()} --guard-category=spam=Ads",
        "--fetch-host=127.0.0.1",
        "--prefix-cache=1MiB",
    ],
    ids=["guard", "fetch", "cache"],
)
def test_flags_that_would_read_or_keep_requests_are_refused(machine, policy, flag):
    line = refusal("serve", "--model", TINY, "--port=0", *machine.flags(policy), *flag.split())
    assert flag.split("=")[0] in line and "private" in line


@pytest.mark.parametrize(
    ("role", "flag", "named"),
    [
        ("track", "--sync=nccl", "--sync"),
        ("expert", "--cache-dir=shards", "--cache-dir"),
        ("router", f"--model={TINY} --port=0 --weights=q4", "the weights check failed"),
        ("router", f"--model={FIXTURES / 'llama-f32'} --port=0", "the file check failed"),
    ],
    ids=["nccl", "cache", "format", "model"],
)
def test_a_role_refuses_what_is_not_private(cluster, machine, policy, role, flag, named):
    cluster.etcd()
    assert named in refusal(role, *cluster.join_flags, *machine.flags(policy)[:2], *flag.split())


def test_half_of_the_set_up_is_named(machine, policy, tiny, tmp_path):
    serving = ("serve", "--model", TINY, "--port=0")
    assert "needs --policy" in refusal(*serving, "--private")
    assert "without --private" in refusal(*serving, "--policy", policy)
    assert "TPM" in refusal(*serving, *machine.flags(policy)[:2], "--tpm", tmp_path / "none")
    assert "--private" in refusal("proxy", "--url", tiny.url, "--policy", policy, "--port=0")
    before = policy.read_bytes()
    assert "exists" in refusal("policy", "--model", TINY, "--key", machine.key, "--out", policy)
    assert policy.read_bytes() == before


def start(cluster, flags, policy, *more):
    cluster.etcd()
    router = cluster.router(TINY, *flags[:-1])
    track, *experts = (
        cluster.node(it, "--threads=1", *flags, *more) for it in ["track", "expert", "expert"]
    )
    wait_until_settled(router, experts, 2)
    return router, track, experts, cluster.enter_context(proxy(router.url, policy)).ready()


def test_streams_outlive_an_expert_node_and_a_track(cluster, machine, policy, tiny):
    long = [
        {"prompt": [it], "max_tokens": 1500, "seed": it, "frequency_penalty": 0.1}
        for it in range(3)
    ]
    cases, flags = undisturbed(tiny, long), machine.flags(policy)
    _, track, experts, front = start(cluster, flags, policy)
    with Streams(front.url, cases, count=3):
        experts[0].kill()
        track.kill()
        cluster.node("track", "--threads=1", *flags)
    assert front.metric("resumptions_total") > 0


def test_no_page_leaves_a_track(cluster, machine, policy, tiny):
    flags = machine.flags(policy)
    router, first, _, front = start(cluster, flags, policy)
    second = cluster.node("track", "--threads=1", *flags)
    router.wait(lambda: router.metric("tracks") == 2, "a second track")
    with Streams(front.url, undisturbed(tiny, [ANSWER]), count=4) as streams:
        streams.flow()
    for track in [first, second]:
        assert track.metric("track_tokens_total") >= len(ANSWER["prompt"])
        assert track.metric("copied_tokens_total") == track.metric("fetched_tokens_total") == 0


def test_streams_outlive_a_frozen_and_a_killed_router(cluster, machine, policy, tiny):
    cases = undisturbed(tiny, [{"prompt": [1], "max_tokens": 4000, "seed": 1}])
    flags, port = machine.flags(policy), free_port()
    front = cluster.enter_context(proxy(f"127.0.0.1:{port}", policy))
    front.wait_for_log("waiting for the router")
    cluster.etcd(), cluster.node("track", *flags), cluster.node("expert", *flags)
    starting = ("router", "--model", TINY, f"--port={port}", "--start-wait=30", *flags[:-1])
    router = cluster.node(*starting)
    with Streams(front.ready().url, cases, count=1):
        with router.frozen():
            front.wait_for_log("the answer was cut off")
            router.kill()
        cluster.node(*starting)
    assert front.metric("resumptions_total") > 0


def test_nodes_retire_and_their_successors_have_new_keys(cluster, machine, cases):
    policy = machine.policy(TINY, "--key-seconds=1000")
    flags = machine.flags(policy)
    assert "settings check" in refusal("track", *cluster.join_flags, *flags)
    router, steady, _, front = start(cluster, flags, policy, "--retire-after=700")

    def keys(track):
        evidence = request(f"{router.url}/v1/private/tracks/{track.id}/evidence", bytes(32))[1]
        claims = json.loads(json.loads(evidence)["claims"])
        return {claims["hpke_key"], claims["tls_key"]}

    with Streams(front.url, cases) as streams:
        brief = cluster.node("track", "--threads=1", *flags, "--retire-after=8")
        streams.wait(lambda: router.metric("tracks") == 2, "the second track")
        assert len(keys(brief) | keys(steady)) == 4
        streams.wait(lambda: brief.metric("track_tokens_total"), "its use")
        assert brief.process.wait(60) == 0 and "its requests to finish" in brief.log()
        streams.flow()
    # A retiring track finishes and delivers its streams, so none has to resume.
    assert front.metric("resumptions_total") == 0
