"""The image encoder against transformers and a plain statement of Register-Window attention."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from .common import copy_of_tiny, edit_config, reference, refusal
from .emulator import emulated
from .harness import SMOLVLM, VISION_MODEL, request, run, serve
from .pictures import (
    QUESTIONS,
    REGISTER_WINDOW_MODEL,
    ask,
    conversation,
    distance,
    for_transformers,
    forced,
    message,
    noise,
    part,
    question,
)

both = pytest.mark.parametrize(
    "model", [VISION_MODEL, REGISTER_WINDOW_MODEL], ids=lambda model: model.name
)


def error(node, model):
    found = distance(forced(node, *conversation()), reference(f"vision/{model.name}")["logprobs"])
    print(f"mean error {found:.4f}")
    return found


@both
@pytest.mark.parametrize(
    ("flags", "limit"),
    [("--weights=bf16", 0.004), ("--weights=q8", 0.08), ("--weights=bf16 --device=cuda", 0.04)],
)
def test_logprobs_agree_with_the_reference(model, flags, limit):
    with serve(model, *flags.split(), env=emulated()) as node:
        assert error(node.ready(), model) < limit
        usage = ask(node, *conversation(), max_tokens=1).usage
        assert usage.prompt_tokens == reference(f"vision/{model.name}")["prompt_tokens"]


@pytest.mark.parametrize("change", [{"global_layers": [2]}, {"window_size": 12}])
def test_the_comparison_tells_other_windows_apart(tmp_path, change):
    model = copy_of_tiny(tmp_path, REGISTER_WINDOW_MODEL)
    vision = json.loads((model / "config.json").read_text())["vision_config"]
    edit_config(
        model, vision_config=vision | {"register_window": vision["register_window"] | change}
    )
    with serve(model, "--weights=bf16") as node:
        assert error(node.ready(), REGISTER_WINDOW_MODEL) > 0.04


def sampled(node, seed, **options):
    contents = [noise(50 + 9 * seed, 60, seed), "and", noise(70, 20)]
    options = {"max_tokens": 150, "logprobs": True, "extra_body": {"ignore_eos": True}} | options
    return ask(node, *contents, seed=seed, **options).choices[0].model_dump()


@both
def test_the_same_bits_however_it_is_run(model):
    with serve(model, "--threads=1", "--prefix-cache=0") as node:
        alone = [sampled(node.ready(), seed) for seed in range(4)]
    small = "--kv-cache=800KiB" if model == VISION_MODEL else "--tracks=3"
    for flags in ["--expert-nodes=2 --chunk-tokens=13 --pause-limit-ms=1", f"--isa=scalar {small}"]:
        with serve(model, *flags.split()) as node, ThreadPoolExecutor(4) as pool:
            node.ready()
            assert list(pool.map(lambda seed, node=node: sampled(node, seed), range(4))) == alone
            assert sampled(node, 0, n=3) == alone[0]


def test_the_prefix_cache_is_keyed_by_the_image():
    def use(*contents, **options):
        before = node.metric("encoder_tiles_total")
        usage = ask(node, *contents, max_tokens=1, **options).usage
        return usage.prompt_tokens_details.cached_tokens, node.metric(
            "encoder_tiles_total"
        ) - before

    first, second = noise(72, 24), noise(72, 24, seed=1)
    with serve(VISION_MODEL) as node:
        node.ready()
        # Choices share their tiles.
        assert use(first, "A", n=4)[1] == 4
        assert use(first, "B" * 20) == (128, 0)
        assert use(second, "A") == (16, 4)
        assert use(first, second) == (128, 4)
        assert use(first, "A", extra_body={"cache_salt": "other"}) == (0, 4)


def test_a_stream_with_images_resumes_on_another_track(cluster):
    def stream(node):
        options = {"max_tokens": 2000, "seed": 1, "logprobs": True, "stream": True}
        for chunk in ask(node, *conversation(), extra_body={"ignore_eos": True}, **options):
            yield chunk.choices[0].model_dump()

    with serve(VISION_MODEL) as node:
        expected = list(stream(node.ready()))
    cluster.etcd()
    router, lost = cluster.router(VISION_MODEL, "--replicas=1"), cluster.node("track")
    cluster.node("expert")
    chunks = stream(router.ready())
    begun = [next(chunks) for _ in range(3)]
    lost.kill()
    other = cluster.node("track")
    assert begun + list(chunks) == expected
    assert other.metric("encoder_tiles_total") > 0 and router.metric("resumptions_total") == 1


def test_a_compressed_checkpoint_keeps_its_encoder(tmp_path):
    run(
        "compress", "--model", REGISTER_WINDOW_MODEL, "--format=q8", "--out", tmp_path
    ).check_returncode()
    with serve(REGISTER_WINDOW_MODEL) as original, serve(tmp_path) as saved:
        assert forced(saved.ready(), *conversation()) == forced(original.ready(), *conversation())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"patch_size": 5}, "patch_size (5) does not divide image_size"),
        ({"image_size": 48, "patch_size": 4}, "max_image_size is 24, but the encoder takes 48"),
        ({"window_size": 6}, "window_size"),
        ({"global_layers": [4]}, "global_layers has 4"),
        ({"version": 2}, "version 2"),
        ({"num_registers": 2}, "registers.weight"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(tmp_path, change, named):
    model = copy_of_tiny(tmp_path, REGISTER_WINDOW_MODEL)
    vision = json.loads((model / "config.json").read_text())["vision_config"]
    (
        vision["register_window"] if change.keys() < vision["register_window"].keys() else vision
    ).update(change)
    edit_config(model, vision_config=vision)
    assert named in refusal("serve", "--model", model, "--port=0")


@pytest.fixture(scope="module")
def smolvlm():
    with serve(SMOLVLM, "--weights=bf16") as node:
        yield node.ready()


def test_smolvlm_has_the_tokens_of_its_processor(smolvlm):
    def tokens(*contents):
        body = json.dumps({"messages": message(*contents)}).encode()
        return json.loads(request(f"{smolvlm.url}/tokenize", body)[1])["tokens"]

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    sizes = [(1, 1), (640, 480), (480, 641), (2049, 513), (3000, 2), (1000, 251), (77, 300)]
    mixed = ["Look:", noise(50, 10), noise(10, 50), "at", "these"]
    for contents in [["Hello"], mixed, *([noise(*size), "?"] for size in sizes)]:
        assert tokens(*contents) == for_transformers(processor, contents).input_ids[0]
    low = for_transformers(processor, [noise(640, 480)], do_image_splitting=False)
    assert tokens(part(noise(640, 480), detail="low")) == low.input_ids[0]


@pytest.mark.parametrize("name", QUESTIONS)
def test_smolvlm_answers_as_in_transformers(smolvlm, name):
    expected = reference("vision/smolvlm")[name]
    reply = ask(smolvlm, *question(name), temperature=0, max_tokens=40, logprobs=True)
    assert reply.usage.prompt_tokens == expected["prompt_tokens"]
    assert reply.choices[0].message.content == expected["text"]
    logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(expected["logprobs"], abs=0.02)


def test_another_request_is_answered_while_an_image_is_encoded(smolvlm):
    seconds, tiles = (smolvlm.metric(f"encoder_{name}_total") for name in ["seconds", "tiles"])
    with ask(smolvlm, noise(500, 500), stream=True):
        smolvlm.wait(lambda: smolvlm.metric("encoder_seconds_total") > seconds, "it had begun")
        reply = ask(smolvlm, "Hello", max_tokens=3, extra_body={"ignore_eos": True})
        assert reply.usage.completion_tokens == 3
        assert smolvlm.metric("encoder_tiles_total") - tiles < 17
    smolvlm.wait(lambda: smolvlm.metric("sequences_running") == 0, "it was cancelled")
    assert smolvlm.metric("encoder_tiles_total") - tiles < 17
