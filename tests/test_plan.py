"""`trackyard plan`, against published sizes and a running cluster's own counts."""

import json

import pytest

from .common import complete, copy_of_tiny, edit_config, refusal
from .harness import FIXTURES, ROOT, TINY, run, serve

CONFIGS = ROOT / "benches/configs"


def plan(model, *flags):
    result = run("plan", "--model", model, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "total", "active"), [("qwen3-235b", 235, 22), ("deepseek-v3", 671, 37)]
)
def test_sizes_are_the_published_ones(name, total, active):
    sizes = plan(CONFIGS / f"{name}.json", "--weights=bf16", "--memory=64GB")
    assert round((sizes["expert_bytes"] + sizes["track_bytes"]) / 2e9) == total
    assert round(sizes["weight_bytes_per_token"] / 2e9) == active
    assert sizes["nodes_needed"] == -(-2 * sizes["expert_bytes"] // 64e9)


PUBLISHED = sorted((FIXTURES / "published").glob("*.json"))
# The makers give these billions of weights, without layers for multi-token prediction.
BILLIONS = {"deepseek_v4": 284, "glm_moe_dsa": 743, "minimax_m2": 229, "gemma4": 25}


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_config_is_enough(path, tmp_path):
    config = json.loads(path.read_text())["config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = plan(tmp_path, "--context=32000")
    assert all(row["tokens_per_second"] > 0 for row in sizes["predictions"])
    if path.stem in BILLIONS:
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
        sizes = plan(tmp_path, "--memory=128GB", "--weights=bf16")
        assert round((sizes["expert_bytes"] + sizes["track_bytes"]) / 2e9) == BILLIONS[path.stem]
    if path.stem == "qwen4_exp":
        assert sizes["table_weights"] > 50e9 > 10 * sizes["track_node"]["weight_bytes"] / 2
        assert "51.2 billion" in run("plan", "--model", tmp_path, "--memory=128GB").stdout


@pytest.mark.parametrize("model", [TINY, FIXTURES / "pt-moe"])
def test_bytes_are_those_of_a_running_cluster(model):
    sizes = plan(model, "--memory=1GB", "--replicas=1")
    with serve(model, "--expert-nodes=1") as node:
        complete(node.ready(), [1], max_tokens=200, seed=1)
        assert sizes["expert_bytes"] == node.metric("shard_bytes")
        sent = node.metric("dispatch_sent_bytes_total") / 200
    # Sums may take more than two bytes, and frames add their pairs.
    assert 0.4 < sent / sizes["predictions"][0]["link_bytes_per_token"] < 0.7


def test_more_nodes_a_faster_link_and_more_streams_each_help():
    def speeds(*flags):
        rows = plan(CONFIGS / "qwen3-235b.json", "--memory=128GB", *flags)["predictions"]
        return [row["tokens_per_second"] for row in rows]

    one, many, prefill = speeds()
    assert one < many < prefill
    assert speeds("--nodes=16")[1] > many and speeds("--link=100")[2] > prefill


def test_the_table_says_when_one_machine_is_better():
    assert "use `trackyard serve`" in run("plan", "--model", TINY, "--memory=1GB").stdout
    large = run("plan", "--model", CONFIGS / "pt-moe.json", "--memory=16GB", "--tracks=8").stdout
    assert "PREDICTED" in large and "trackyard serve" not in large


def test_what_cannot_be_planned_is_named(tmp_path):
    assert "does not hold one shard" in refusal("plan", "--model", TINY, "--memory=1kB")
    assert "is too few" in refusal("plan", "--model", TINY, "--memory=100kB", "--nodes=2")
    assert "missing.json" in refusal("plan", "--model", "a/missing.json", "--memory=1GB")
    edit_config(model := copy_of_tiny(tmp_path), model_type="qwen3_moe", head_dim=0)
    assert "head_dim" in refusal("plan", "--model", model, "--memory=1GB")


def test_adapters_take_expert_nodes():
    exact = f"--memory={plan(TINY, '--memory=1GB')['expert_bytes']}"
    assert plan(TINY, exact)["nodes_for_one_copy"] == 1
    for flag in [f"--adapter=a={FIXTURES / 'adapters/granite'}", "--adapter-memory=20kB"]:
        sizes = plan(TINY, exact, flag)
        assert sizes["nodes_for_one_copy"] == 2 and sizes["track_node"]["adapter_bytes"] > 0
        assert sum(sizes["expert_node"].values()) <= sizes["expert_bytes"]


def test_a_track_with_the_planned_memory_holds_the_streams_and_their_states():
    model = FIXTURES / "families/qwen3_next"
    sizes = plan(model, "--memory=1GB", "--streams=5", "--context=48", "--grammar-memory=9MB")
    node = sizes["track_node"]
    assert node["state_bytes"] > 0 and node["grammar_bytes"] == 9e6
    flags = [f"--kv-cache={node['cache_bytes']}", "--grammar-memory=9MB"]
    memory = node["total_bytes"] + sizes["expert_bytes"]
    with serve(model, *flags, f"--memory={memory}") as track:
        assert track.ready().metric("kv_pages") * track.metric("kv_page_bytes") >= node["kv_bytes"]
        assert track.metric("recurrent_states") >= 5
    less = ("serve", "--model", model, "--port=0", *flags, f"--memory={memory - 1}")
    assert "too little memory" in refusal(*less)


def test_unequal_machines_and_the_limit_of_their_link():
    model = ("plan", "--model", CONFIGS / "qwen3-30b.json", "--streams=2", "--context=32k")
    found = json.loads(run(*model, "--memory=24GiB,16GiB,8GiB", "--link=1", "--json").stdout)
    first, *others = found["machines"]
    assert found["track_node"]["kv_bytes"] == 2 * 32_768 * found["kv_bytes_per_token"]
    assert first["track_bytes"] >= found["track_node"]["total_bytes"]
    for machine in found["machines"]:
        assert 0 <= machine["memory_bytes"] - machine["track_bytes"] - machine["shard_bytes"] < 6e6
    assert [it["track_bytes"] for it in others] == [0, 0] and found["nodes"] == 3
    assert any('bandwidth will limit "prefill' in it for it in found["link_limits"])
    fast = run(*model, "--memory=24GiB,16GiB,8GiB", "--link=100", "--round-trip=20").stdout
    assert "serve --invite" in fast and "will limit" not in fast
    assert "the machines lack" in refusal(*model, "--memory=16GiB,8GiB")
    assert "the first machine has" in refusal(*model, "--memory=4GiB,64GiB")
