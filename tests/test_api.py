"""The API through the official client. The front end's own tests cover its finer points."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import openai
import pytest
from tokenizers import Tokenizer

from .common import answer, complete, copy_of_tiny, edit_tensor
from .harness import ROOT, SMOLLM2, TINY, request, run, serve, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def smollm2():
    with serve(SMOLLM2, "--max-running", 1, "--max-waiting", 1) as node:
        yield node.ready()


def pieces(node, prompt, **options):
    stream = node.client().completions.create(model="m", prompt=prompt, stream=True, **options)
    return [chunk.choices[0].text for chunk in stream]


def endless_stream(node):
    options = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
    return node.client().completions.create(model="m", prompt="Once", **options)


def post(node, path, body):
    status, text = request(node.url + path, json.dumps(body).encode())
    return status, json.loads(text)


def test_a_dense_model_chats_with_its_own_template(smollm2):
    parts = [{"type": "text", "text": "What is the capital of France?"}]
    reply = smollm2.client().chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": parts}],
        temperature=0,
        max_completion_tokens=40,
        logprobs=True,
        top_logprobs=2,
    )
    choice = reply.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert all(entry.token == entry.top_logprobs[0].token for entry in choice.logprobs.content)
    counted = post(smollm2, "/tokenize", {"messages": [{"role": "user", "content": parts}]})[1]
    assert counted["count"] == reply.usage.prompt_tokens
    rendered = post(smollm2, "/detokenize", {"tokens": counted["tokens"]})[1]["prompt"]
    assert rendered.endswith("France?<|im_end|>\n<|im_start|>assistant\n")


def test_a_long_text_has_the_ids_that_the_tokenizer_gives_the_whole(smollm2):
    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("crates/api/src/t*/*.rs")])
    runs = ["\n" + " " * 70_000 + "\n", "中" * 30_000, "ab" * 300_000, "7" * 70_000, "<|im_end|>"]
    text = "".join(path.read_text() + run for path, run in zip_longest(files, runs, fillvalue=""))
    expected = Tokenizer.from_pretrained(SMOLLM2).encode(text).ids
    assert post(smollm2, "/tokenize", {"prompt": text})[1]["tokens"] == expected


def test_a_stop_string_that_spans_tokens_never_leaks(smollm2):
    prompt, options = "one two three four", {"temperature": 0, "max_tokens": 10}
    free = pieces(smollm2, prompt, **options)
    stop = free[1][-2:] + free[2] + free[3][:2]
    stopped = pieces(smollm2, prompt, stop=[stop], **options)
    assert "".join(stopped) == free[0] + free[1][:-2]
    # Text that only looked like the start of a stop string is released.
    assert "".join(pieces(smollm2, prompt, stop=[stop + "§"], **options)) == "".join(free)


def test_a_character_that_spans_tokens_arrives_whole(smollm2):
    assert post(smollm2, "/tokenize", {"prompt": "🦀"})[1]["count"] > 1
    streamed = pieces(smollm2, "🦀" * 12, temperature=0, max_tokens=12)
    assert set(streamed) - {""} == {"🦀"}


def test_a_client_that_leaves_frees_its_pages(smollm2):
    before = smollm2.metric("track_tokens_total")
    with endless_stream(smollm2) as stream:
        next(stream)
        assert smollm2.metric("kv_pages_used") > 0
    wait_until(lambda: smollm2.metric("kv_pages_used") == 0, "the pages to be freed")
    assert smollm2.metric("track_tokens_total") - before < 4000


def test_a_full_queue_is_a_429_and_harms_nobody(smollm2):
    with endless_stream(smollm2) as running, ThreadPoolExecutor(1) as pool:
        next(running)
        waiting = pool.submit(complete, smollm2, "Hello", max_tokens=3)
        wait_until(lambda: smollm2.metric("sequences_waiting") == 1, "a full queue")
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            complete(smollm2, "Hello")
        next(running)
        running.close()
        assert waiting.result().finish_reason == "length"


def test_choices_differ_and_a_seed_repeats_them(tiny):
    def texts(seed):
        options = {"n": 3, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
        reply = tiny.client().chat.completions.create(
            model="m", messages=HELLO, seed=seed, **options
        )
        assert reply.usage.completion_tokens == 60
        return [choice.message.content for choice in reply.choices]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2), *texts(None), *texts(None)}) == 12


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_likeliest_token(tiny, setting):
    greedy = complete(tiny, "Hi", temperature=0, max_tokens=30)
    assert complete(tiny, "Hi", max_tokens=30, seed=1) != greedy
    assert complete(tiny, "Hi", max_tokens=30, extra_body={"ignore_eos": True, **setting}) == greedy


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 10}]
)
def test_each_penalty_reduces_repetition(tiny, penalty):
    def distinct(**extra):
        choice = complete(tiny, "Hi", temperature=0, extra_body={"ignore_eos": True, **extra})
        return len(set(choice.logprobs.tokens))

    assert distinct(**penalty) > distinct()


def test_the_end_token_ends_an_answer_unless_ignored(tiny):
    ends = {"logit_bias": {"256": 100}, "max_tokens": 5}
    stopped = complete(tiny, "Hi", extra_body={}, **ends)
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    assert len(complete(tiny, "Hi", **ends).logprobs.tokens) == 5


def test_null_means_absent(tiny):
    fields = "n stop stream stream_options top_p top_k min_p logit_bias logprobs top_logprobs"
    fields += " frequency_penalty presence_penalty max_completion_tokens tools ignore_eos"
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 9}
    replies = [
        post(tiny, "/v1/chat/completions", body)[1]["choices"]
        for body in [plain, plain | dict.fromkeys(fields.split())]
    ]
    assert replies[0] == replies[1]


def test_a_prompt_over_the_context_gets_both_counts_before_any_streaming(tiny):
    with pytest.raises(openai.BadRequestError, match="(?=.*5000)(?=.*4096)"):
        tiny.client().completions.create(model="m", prompt=[7] * 5000, stream=True)


@pytest.mark.parametrize("flags", [("--max-model-len", 48), ("--kv-cache", "29kB")])
def test_the_context_is_what_the_flags_and_the_cache_allow(flags):
    with serve(TINY, *flags) as node:
        assert len(complete(node.ready(), [7] * 8, max_tokens=40).logprobs.tokens) == 40
        assert len(complete(node, [7] * 8, max_tokens=41).logprobs.tokens) == 40
        with pytest.raises(openai.BadRequestError, match="length is 48"):
            complete(node, [7] * 48, max_tokens=1)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b'{"prompt": "a"', 400, "JSON"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "n": 0}, 400, "`n`"),
        ({"prompt": [1, 263]}, 400, "263"),
        ({"prompt": "a", "logit_bias": {"263": 1}}, 400, "263"),
        ({"prompt": "a" * 5_000_000}, 413, "bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named_and_harms_no_other_request(tiny, expected, body, status, named):
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(answer, tiny)
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        got_status, text = request(f"{tiny.url}/v1/completions", raw)
        assert beside.result() == expected
    error = json.loads(text)["error"]
    assert got_status == status and named in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("expert_nodes", [0, 2])
def test_overflow_fails_its_own_request_only(tmp_path, expert_nodes):
    model = copy_of_tiny(tmp_path)
    # Token 0 becomes 2^127, which the embedding's multiplier takes past the largest float.
    huge = b"\x00\x7f" + bytes(142)
    edit_tensor(model, "model.embed_tokens.weight", lambda data: huge + data[144:])
    # The final norm zeroes that column, so the token's logit stays finite.
    edit_tensor(model, "model.norm.weight", lambda data: bytes(2) + data[2:])
    with serve(model, "--weights", "bf16", "--expert-nodes", expert_nodes) as node:
        healthy = {"max_tokens": 2000, "seed": 1, "logit_bias": {"0": -100}}
        alone = complete(node.ready(), [5, 6], **healthy)
        options = {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}}
        beside = node.client().completions.create(prompt=[5, 6], **options, **healthy)
        with pytest.raises(openai.InternalServerError, match="overflowed"):
            complete(node, [5, 0, 6])
        assert "".join(chunk.choices[0].text for chunk in beside) == alone.text


def test_the_api_key_guards_all_but_health_and_metrics():
    with serve(TINY, env={"TRACKYARD_API_KEY": "secret"}) as node:
        assert [model.id for model in node.ready().client("secret").models.list()] == ["m"]
        with pytest.raises(openai.AuthenticationError):
            node.client("wrong").models.list()
        assert request(f"{node.url}/metrics")[0] == 200
        assert "401" in run("status", "--url", node.url).stderr
        assert run("status", "--url", node.url, "--api-key", "secret").returncode == 0


def test_no_log_level_shows_a_prompt():
    with serve(TINY, "--log", "trace,tokenizers::tokenizer=trace") as node:
        complete(node.ready(), "\N{SNOWMAN}", max_tokens=1)
        assert "TRACE" in node.log() and "### '" not in node.log()
        assert "\N{SNOWMAN}" not in node.log()


def test_headers_that_never_end_lose_their_connection(tiny):
    host, port = tiny.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=40) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert connection.recv(100)[:12] in [b"", b"HTTP/1.1 408"]
