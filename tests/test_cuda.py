"""`--device cuda`, on the emulator."""

import re
from collections import Counter
from ctypes.util import find_library

import openai
import pytest

from .accuracy import Errors, logprob_errors
from .common import (
    TINY_LAYERS,
    TINY_TOP_K,
    VARIANTS,
    answer,
    complete,
    copy_of_tiny,
    edit_tensor,
    reference,
    refusal,
    together,
)
from .emulator import emulated, folder
from .harness import FIXTURES, TINY, serve, wait_for_shards

GPU_TRACK = ("--device", "cuda", "--expert-device", "cpu")
NO_COPIES = ("--expert-device=cpu", "--expert-cache=0", "--stream-experts=never")
GPU_EXPERTS = ("--device", "cpu", "--expert-device", "cuda")


def on_gpu(*flags, model=TINY, **settings):
    return serve(model, "--device", "cuda", *flags, env=emulated(**settings))


def gpu_refusal(*flags, model=TINY, **settings):
    arguments = ("serve", "--model", model, "--port=0", "--device=cuda", *flags)
    return refusal(*arguments, env=emulated(**settings))


@pytest.mark.parametrize(
    ("name", "weights", "bounds"),
    [
        ("granitemoe-bf16", "bf16", Errors(0.01, 0.023)),
        ("granitemoe-bf16", "q8", Errors(0.04, 0.12)),
        ("granitemoe-bf16", "q4", Errors(0.2, 0.61)),
        ("llama-f16-sharded", "bf16", Errors(0.01, 0.026)),
        ("llama-f32", "q8", Errors(0.04, 0.07)),
    ],
)
def test_logprobs_agree_with_transformers(name, weights, bounds):
    with on_gpu("--weights", weights, model=FIXTURES / name) as node:
        assert logprob_errors(node.ready(), reference(name)).are_within(bounds)


@pytest.fixture(scope="module")
def alone():
    with on_gpu() as node:
        return [answer(node.ready(), variant) for variant in VARIANTS]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--chunk-tokens 13", {"multiprocessors": 1}),
        ("--expert-nodes 3", {}),
        ("--max-running 3", {"shared_bytes": 99 << 10, "graph_bytes": 1 << 40}),
        ("--kv-cache 300KiB", {}),
    ],
)
def test_the_same_bits_among_other_streams(alone, flags, settings):
    with on_gpu(*flags.split(), **settings) as node:
        assert together(node.ready()) == alone
        assert (node.metric("num_preemptions_total") > 0) == ("--kv-cache" in flags)


@pytest.mark.parametrize("flags", [GPU_TRACK, GPU_EXPERTS], ids=["gpu-track", "gpu-experts"])
@pytest.mark.parametrize(
    ("weights", "bounds"), [("bf16", Errors(0.01, 0.013)), ("q8", Errors(0.04, 0.18))]
)
def test_mixed_devices_in_one_process_and_in_a_cluster(cluster, flags, weights, bounds):
    with serve(TINY, "--weights", weights, *flags, env=emulated()) as node:
        assert logprob_errors(node.ready(), reference("granitemoe-bf16")).are_within(bounds)
        by_call = answer(node)
    with serve(TINY, "--weights", weights, "--expert-nodes=2", *flags, env=emulated()) as node:
        assert answer(node.ready()) == by_call

    cluster.etcd()
    router = cluster.router(TINY, "--weights", weights, "--replicas", 1, "--rebalance=0")
    cluster.node("track", "--device", flags[1], env=emulated())
    # The second node takes shards from the first.
    for counts in [[21], [10, 11]]:
        cluster.node("expert", "--device", flags[3], env=emulated())
        wait_for_shards(router, counts)
        assert answer(router.ready()) == by_call
    classes = {(node["role"], node["numerics"]) for node in router.status()["nodes"]}
    names = {"cpu": "cpu/kv-f16/v1", "cuda": "cuda-sm_90/kv-f16/v2"}
    of_experts = names[flags[3] if weights == "bf16" else "cpu"]
    assert {("track", names[flags[1]]), ("expert", of_experts)} < classes


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-to-".join)
def test_gpus_and_cpus_share_quantized_experts(cluster, devices, tmp_path):
    with serve(TINY) as node:
        on_cpu = answer(node.ready())
    cluster.etcd()
    model = copy_of_tiny(tmp_path)
    router, _ = cluster.router(model, "--replicas=1", "--rebalance=0"), cluster.node("track")
    first = cluster.node("expert", "--device", devices[0], env=emulated())
    wait_for_shards(router, [21])
    assert answer(router.ready()) == on_cpu
    # Without the checkpoint, the second node can get its shards only from the first.
    (model / "model.safetensors").unlink()
    second = cluster.node("expert", "--device", devices[1], env=emulated())
    wait_for_shards(router, [10, 11])
    assert answer(router) == on_cpu and second.metric("expert_tokens_total") > 0
    first.stop()
    wait_for_shards(router, [21])
    assert answer(router) == on_cpu


def test_gpu_nodes_of_a_new_class_take_over_once_the_old_have_stopped(cluster, tmp_path):
    """Two architectures stand for two releases, since a class has both in its name."""
    cluster.etcd()
    router, _ = cluster.router(TINY, "--weights=bf16", "--replicas=1"), cluster.node("track")
    flags = "--device=cuda", "--cache-dir", tmp_path
    old = cluster.node("expert", *flags, env=emulated(architecture=80))
    before = answer(router.ready())
    assert "cuda-sm_80" in refusal("expert", *cluster.join_flags, "--device=cuda", env=emulated())
    old.kill()
    # Until its record has gone, the old node still sets the class.
    router.wait(lambda: len(router.status()["nodes"]) == 2, "the old node had left")
    new = cluster.node("expert", *flags, env=emulated())
    wait_for_shards(router, [21])
    assert answer(router.ready()) == before
    assert new.metric("shards_loaded_total", **{"from": "checkpoint"}) == 21


def test_a_gpu_among_cpu_nodes_with_float_experts_is_refused(cluster):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--weights=bf16"), cluster.node("expert")
    wait_for_shards(router, [21])
    assert "cuda-sm_90" in refusal("expert", *cluster.join_flags, "--device=cuda", env=emulated())


@pytest.mark.parametrize(("flags", "graphs"), [((), 1), (NO_COPIES, TINY_LAYERS + 1)])
def test_decode_steps_are_graphs_and_allocate_nothing(flags, graphs, tmp_path):
    log = tmp_path / "events"
    with on_gpu(*flags, "--draft-tokens=0", log=log) as node:
        # The first run grows the buffers, which ends the graphs so far. The second makes them all.
        for _ in range(2):
            complete(node.ready(), [1], max_tokens=280, seed=1)
        before = len(log.read_text())
        complete(node, [2], max_tokens=280, seed=2)
        assert Counter(log.read_text()[before:].split()) == {"graph": 280 * graphs}
        assert node.metric("expert_tokens_total") == 3 * 280 * TINY_LAYERS * TINY_TOP_K


def test_compiled_kernels_are_kept_and_checked(alone, tmp_path):
    def compiled(cache):
        with on_gpu("--kernel-cache", cache) as node:
            assert answer(node.ready()) == alone[0]
            return len(re.findall("compiling", node.log())), node.log()

    cache = tmp_path / "kernels"
    assert compiled(cache)[0] == len(list(cache.iterdir())) > 0
    assert compiled(cache)[0] == 0
    damaged = next(cache.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert compiled(cache)[0] == 1
    damaged.unlink()
    damaged.mkdir()
    assert f"cannot keep {damaged}" in compiled(cache)[1]


@pytest.mark.parametrize(
    ("flags", "settings", "named"),
    [
        ([], {"gpus": 0}, "no GPU: the NVIDIA driver finds none"),
        (["--expert-device=cuda:1"], {}, "no GPU 1: the driver finds 1"),
        ([], {"driver": 11080}, "driver is too old: it has CUDA 11.8"),
        ([], {"architecture": 75}, "is sm_75, and the kernels need sm_80"),
        (["--memory=1GiB"], {}, "--memory is 1.0 GiB, but the GPU has free only 256.0 MiB"),
        (["--expert-device=cuda"], {"gpu_bytes": 200_000}, "may use 156.2 KiB of the GPU"),
        ([], {"gpu_bytes": 50_000}, "the track's weights take"),
    ],
)
def test_what_is_missing_is_named(flags, settings, named):
    assert named in gpu_refusal(*flags, **settings)


@pytest.mark.parametrize(
    ("library", "path", "named"),
    [("cuda", "", "no NVIDIA driver"), ("nvrtc", "driver", "no NVRTC")],
)
@pytest.mark.parametrize("command", ["serve", "track", "expert", "doctor"])
def test_a_missing_library_is_named(cluster, command, library, path, named):
    if found := find_library(library):
        pytest.skip(f"this machine has {found}")
    env = {"LD_LIBRARY_PATH": str(folder() / path), "TRACKYARD_DEVICE": "cuda"}
    env |= {"TRACKYARD_ETCD": cluster.etcd_url, "TRACKYARD_TLS_DIR": str(cluster.tls_dir)}
    assert named in refusal(command, env=env)


def test_a_step_without_room_fails_alone():
    with on_gpu("--kv-cache=2MB", gpu_bytes=4_500_000) as node:
        before = complete(node.ready(), [1, 2, 3], max_tokens=9, seed=1)
        with pytest.raises(openai.InternalServerError, match="too little GPU memory"):
            complete(node, [1] * 500, max_tokens=1)
        assert complete(node, [1, 2, 3], max_tokens=9, seed=1) == before


def test_graphs_give_way_when_memory_runs_out(tmp_path):
    log, answers = tmp_path / "events", []
    for settings in [{}, {"graphs_fill_gpu": 1, "graph_bytes": 64_000, "log": log}]:
        with on_gpu("--kv-cache=2MB", "--draft-tokens=0", **settings) as node:
            # Decode leaves a graph, and the long prompt then needs larger buffers.
            complete(node.ready(), [1], max_tokens=20, seed=1)
            answers.append(complete(node, [1] * 500, max_tokens=9, seed=1).logprobs)
    assert answers[0] == answers[1] and {"instantiate", "refuse"} <= set(log.read_text().split())


def test_a_weight_that_is_not_a_number_is_named(tmp_path):
    model, name = copy_of_tiny(tmp_path), "model.layers.1.self_attn.o_proj.weight"
    edit_tensor(model, name, lambda data: data[:-2] + b"\xc0\x7f")
    assert f"{name}: it holds a value" in gpu_refusal(model=model)


@pytest.mark.parametrize("flags", [GPU_TRACK[:2], ("--expert-nodes=1", *GPU_EXPERTS), GPU_EXPERTS])
def test_a_failed_gpu_ends_its_node(flags, tmp_path):
    with serve(TINY, *flags, env=emulated(failure=tmp_path / "failed")) as node:
        complete(node.ready(), [1], max_tokens=2)
        (tmp_path / "failed").touch()
        with pytest.raises(openai.APIError):
            complete(node, [1], max_tokens=2)
        assert node.process.wait(30) == 1
        assert "error: the GPU has failed" in node.log()
