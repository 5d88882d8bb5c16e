"""LoRA adapters against peft, from the files that `make_adapters.py` writes; and in a cluster."""

import json
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import openai
import pytest
from safetensors.numpy import load_file, save_file

from .accuracy import Errors, logprob_errors
from .common import STREAMED, reference, refusal
from .emulator import emulated
from .harness import FIXTURES, TINY, request, serve, wait_until_settled
from .hub import REPOSITORY, Hub
from .streams import Stream, Streams, undisturbed

ADAPTERS = FIXTURES / "adapters"
NAMES = sorted(path.stem for path in ADAPTERS.glob("*.json"))
GRANITES = ["granite", "granite-attention", "granite-down"]
FLAGS = [f"--adapter={name}={ADAPTERS / name}" for name in GRANITES]
MIXED = [
    body | {"model": name} for body, name in zip(STREAMED, [*GRANITES, "m", "granite"], strict=True)
]
WEIGHTS = "adapter_model.safetensors"
BOUNDS = Errors(0.002, 0.014)


def errors(name, *flags, adapter=None):
    """Returns the errors of logprobs with the adapter, and without it."""
    expected = reference(f"adapters/{name}")
    flags = (f"--adapter=a={adapter or ADAPTERS / name}", "--weights=bf16", *flags)
    with serve(FIXTURES / expected["base"], *flags, env=emulated()) as node:
        return [logprob_errors(node.ready(), expected, model) for model in "am"]


def admin(node, method, route="", key="root", **body):
    data, headers = json.dumps(body).encode() if body else None, {"Authorization": f"Bearer {key}"}
    call = urllib.request.Request(f"{node.url}/v1/adapters{route}", data, headers, method=method)
    try:
        with urllib.request.urlopen(call, timeout=90) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as refused:
        return refused.code, json.load(refused)["error"]["message"]


def add(node, name, path):
    return admin(node, "POST", name=name, path=str(path))


def copied(folder, name="granite", **changes):
    adapter = shutil.copytree(ADAPTERS / name, folder / "adapter")
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return adapter


def models(node):
    return [model.id for model in node.client().models.list()]


@pytest.fixture(scope="module")
def alone():
    """The answer to each of the mixed requests by itself, in one process."""
    with serve(TINY, *FLAGS, "--prefix-cache=0") as node:
        return undisturbed(node.ready(), MIXED)


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_agree_with_peft(name):
    adapted, plain = errors(name)
    assert adapted.are_within(BOUNDS) and plain.median > 0.05


@pytest.mark.parametrize("name", ["granite", "llama", "deepseek_v3"])
def test_on_the_gpu(name):
    assert errors(name, "--device=cuda", "--expert-nodes=2")[0].are_within(Errors(0.025, 0.085))


@pytest.mark.parametrize("flags", [["--tracks=2"], ["--expert-nodes=3", "--chunk-tokens=1"]])
def test_in_other_layouts(flags):
    assert errors("mixtral", *flags)[0].are_within(BOUNDS)


def test_experts_as_peft_saved_them_before_0_19(tmp_path):
    adapter = copied(tmp_path, peft_version="0.18.1")
    tensors, experts = load_file(adapter / WEIGHTS), 7
    for first in [name for name in tensors if "experts" in name and "lora_A" in name]:
        second = first.replace("lora_A", "lora_B")
        a, b = tensors[first], tensors[second]
        tensors[first] = b.reshape(len(b), -1, experts).T.reshape(len(a), -1).copy()
        tensors[second] = a.reshape(experts, -1, a.shape[1]).T.reshape(a.shape[1], -1).copy()
    save_file(tensors, adapter / WEIGHTS)
    assert errors("granite", adapter=adapter) == errors("granite")


@pytest.mark.parametrize("flags", [[], ["--expert-nodes=3", "--chunk-tokens=23", "--lanes=3"]])
def test_a_mixed_batch_has_the_bits_of_each_request_alone(alone, flags):
    with serve(TINY, *FLAGS, *flags) as node, ThreadPoolExecutor(len(MIXED)) as pool:
        url = node.ready().url
        for _ in range(2):
            got = pool.map(lambda body: Stream().read(url, body).chunks, MIXED)
            assert list(got) == [chunks for _, chunks in alone]


def test_the_prefix_cache_keeps_adapters_apart():
    with serve(TINY, *FLAGS) as node:
        create = node.ready().client().completions.create
        order = ["m", "granite", "granite-down", "granite", "m"]
        answers = [create(model=name, prompt=list(range(70)), max_tokens=1) for name in order]
    assert [answer.model for answer in answers] == order
    assert [a.usage.prompt_tokens_details.cached_tokens for a in answers] == [0, 0, 0, 64, 64]


def test_adding_one_and_losing_nodes_changes_no_stream(cluster, alone, tmp_path):
    etcd = cluster.etcd()
    experts = [cluster.node("expert", "--threads=1") for _ in range(3)]
    tracks = [cluster.node("track", "--threads=1") for _ in range(2)]
    router = cluster.router(TINY, *FLAGS[1:], "--admin-key=root").ready()
    wait_until_settled(router, experts, 2)
    source = copied(tmp_path)
    with Streams(router.url, alone[1:4]) as streams:
        status, added = add(router, "granite", source)
        assert status == 200 and added["ready"]
        streams.flow()
    assert models(router) == ["m", *GRANITES]
    # From here on, parts can come only from peers.
    shutil.rmtree(source)
    with Streams(router.url, alone, count=5) as streams:
        experts.pop().kill()
        wait_until_settled(router, experts, 2)
        experts.append(cluster.node("expert", "--threads=1"))
        wait_until_settled(router, experts, 2)
        experts.pop(0).kill()
        tracks.pop().kill()
        streams.flow()
        etcd.kill()
        cluster.etcd("empty")
        streams.wait(lambda: "/trackyard/default/adapters" in cluster.etcd_contents(), "the record")
        streams.flow()


def test_a_node_that_cannot_load_it_is_not_used_for_it(cluster, alone):
    cluster.etcd()
    with Hub(ADAPTERS / "granite") as hub:
        online = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cluster.folder / "hf")}
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cluster.folder / "none")}
        cluster.node("track", env=online)
        cut_off = cluster.node("expert", env=offline)
        flags = (f"--adapter=granite={REPOSITORY}", "--admin-key=root", "--repair-wait=1")
        router = cluster.router(TINY, *flags, env=online).ready()
        cut_off.wait_for_log("cannot load an adapter")
        status, reply = request(f"{router.url}/v1/completions", json.dumps(MIXED[0]).encode())
        assert status == 503 and cut_off.id in reply and "HF_HUB_OFFLINE" in reply
        assert Stream().read(router.url, MIXED[3]).chunks == alone[3][1]
        cluster.node("expert", env=online)
        router.wait(lambda: admin(router, "GET")[1]["data"][0]["ready"], "the adapter was ready")
        assert Stream().read(router.url, MIXED[0]).chunks == alone[0][1]


def test_a_removed_adapter_finishes_its_streams():
    body = {"model": "granite", "prompt": [1], "max_tokens": 400, "seed": 1}
    with serve(TINY, *FLAGS, "--admin-key=root", "--expert-nodes=2") as node:
        expected, stream = Stream().read(node.ready().url, body).chunks, Stream()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(stream.read, node.url, body)
            while not stream.chunks and not reading.done():
                pass
            assert admin(node, "DELETE", "/granite")[0] == 200
            assert len(stream.chunks) < len(expected)
        assert reading.result().chunks == expected
        assert models(node) == ["m", *GRANITES[1:]]
        with pytest.raises(openai.NotFoundError):
            node.client().completions.create(model="granite", prompt="a")
        assert admin(node, "DELETE", "/granite")[0] == 404
        assert add(node, "again", ADAPTERS / "granite")[0] == 200
        assert Stream().read(node.url, body | {"model": "again"}).chunks == expected


def test_the_admin_routes_have_a_key_of_their_own(tiny, tmp_path):
    assert admin(tiny, "GET")[0] == 403
    assert "must differ" in refusal(
        "serve", "--model", TINY, "--port=0", "--api-key=k", "--admin-key=k"
    )
    with serve(TINY, "--api-key=user", "--admin-key=root") as node:
        assert [admin(node.ready(), "GET", key=key)[0] for key in ["user", "root"]] == [401, 200]
        with pytest.raises(openai.AuthenticationError):
            node.client("root").models.list()
        for name in ["m", "", "a b"]:
            assert add(node, name, ADAPTERS / "granite")[0] == 400
        adapter = copied(tmp_path)
        tensors = load_file(adapter / WEIGHTS)
        next(iter(tensors.values()))[0, 0] = ml_dtypes.bfloat16("nan")
        save_file(tensors, adapter / WEIGHTS)
        status, message = add(node, "damaged", adapter)
        assert status == 400 and next(iter(tensors)) in message
        assert admin(node, "GET")[1]["data"] == []
        assert add(node, "kept", ADAPTERS / "granite")[0] == 200
        before = admin(node, "GET")
        assert add(node, "kept", adapter)[0] == 400 and admin(node, "GET") == before
        assert add(node, "kept", ADAPTERS / "granite-down")[0] == 200
        found = logprob_errors(node, reference("adapters/granite-down"), "kept", "user")
        assert found.are_within(Errors(0.05, 0.12))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("granite", {"use_dora": True}, "use_dora"),
        ("granite", {"peft_type": "IA3"}, "peft_type"),
        ("granite", {"bias": "all"}, "bias"),
        ("granite", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("granite", {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ("granite", {"invented_later": 1}, "invented_later"),
        ("granite", {"r": 3}, "has rank 2, but the config says 3"),
        ("granite", {"rank_pattern": {"(": 1}}, "rank_pattern"),
        ("mixtral", {}, "it is for another model"),
        ("qwen3_next", {}, "in_proj_ba is no attention or feed-forward matrix"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(name, changes, named, tmp_path):
    adapter = copied(tmp_path, name, **changes)
    assert named in refusal("serve", "--model", TINY, "--port=0", f"--adapter=a={adapter}")


def test_a_base_on_the_hub_must_have_the_name_that_the_adapter_gives(tmp_path):
    adapter = copied(tmp_path, base_model_name_or_path="maker/tiny-instruct")
    with Hub(TINY) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        flags = ("--model", REPOSITORY, "--port=0", f"--adapter=a={adapter}")
        assert "base_model_name_or_path is maker/tiny-instruct" in refusal("serve", *flags, env=env)
