"""Downloads from a stand-in for the hub, and the cache that is shared with `huggingface_hub`."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub as hf
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import WeakFileLock, parse_ratelimit_headers

from .checkpoints import write_tensors
from .common import answer, complete, copy_of_tiny, refusal
from .harness import ROOT, TINY, free_port, serve, wait_until_settled
from .hub import COMMIT, FORMER_NAME, REPOSITORY, Hub, on_disk

WEIGHTS = "model.safetensors"
SIZE = (TINY / WEIGHTS).stat().st_size
FOLDER = "models--maker--tiny"
SERVE = ("serve", "--port=0", "--model", REPOSITORY)
# The size of one of the narrow Qwen's experts in q8.
SHARD_BYTES = 3 * 32 * 34


@pytest.fixture
def env(hub, tmp_path):
    return on_disk(hub, tmp_path)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub"


@pytest.fixture
def theirs(hub, cache, monkeypatch):
    """Downloads a file with the hub's own client."""
    monkeypatch.setattr(hf.constants, "HF_HUB_DISABLE_XET", True)

    def download(name, repository=REPOSITORY, token=False, **options):
        options |= {"endpoint": hub.url, "cache_dir": cache, "token": token}
        return Path(hf.hf_hub_download(repository, name, **options))

    return download


def served(env, *flags, model=REPOSITORY):
    with serve(model, *flags, env=env) as node:
        return answer(node.ready())


def cached(cache, name):
    return cache / FOLDER / "snapshots" / COMMIT / name


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_stand_in_is_a_hub_to_the_hubs_own_client(hub, theirs, cache):
    hub.uses_of_a_link = 1
    for name in ["config.json", WEIGHTS]:
        assert theirs(name).read_bytes() == (TINY / name).read_bytes()
    found = hf.get_hf_file_metadata(f"{hub.url}/{FORMER_NAME}/resolve/main/{WEIGHTS}", token=False)
    assert (found.commit_hash, found.size) == (COMMIT, SIZE)
    assert found.location.startswith(hub.storage.url) and found.xet_file_data
    assert [hf.get_session().get(found.location).status_code for _ in "12"] == [200, 403]
    git = subprocess.check_output(["git", "hash-object", TINY / "config.json"], text=True)
    assert theirs("config.json").resolve().name == git.strip()

    with pytest.raises(errors.RemoteEntryNotFoundError):
        theirs("absent.json")
    with pytest.raises(errors.RevisionNotFoundError):
        theirs(WEIGHTS, revision="absent")
    with pytest.raises(errors.RepositoryNotFoundError):
        theirs(WEIGHTS, "maker/absent", "hf_a")
    hub.token = "hf_a"
    with pytest.raises(errors.GatedRepoError):
        theirs("tokenizer.json")
    hub.quota = 0
    with pytest.raises(errors.HfHubHTTPError, match="'resolvers' rate limit") as limited:
        hf.get_hf_file_metadata(f"{hub.url}/{REPOSITORY}/resolve/main/{WEIGHTS}", token=False)
    assert parse_ratelimit_headers(limited.value.response.headers).window_seconds == 300


def test_the_hubs_own_client_uses_what_was_downloaded(hub, env, theirs, cache, expected):
    assert served(env) == expected and hub.weight_bytes == SIZE
    for path in TINY.iterdir():
        assert theirs(path.name).read_bytes() == path.read_bytes()
    assert hub.weight_bytes == SIZE
    absent = hf.try_to_load_from_cache(REPOSITORY, "chat_template.json", cache_dir=cache)
    assert absent is hf._CACHED_NO_EXIST
    report = hf.scan_cache_dir(cache)
    [repository] = report.repos
    assert not report.warnings and repository.refs["main"].nb_files == len([*TINY.iterdir()])


@pytest.mark.parametrize("filler", ["serve", "huggingface_hub"])
def test_a_cached_model_needs_no_hub(filler, theirs, hub, env, expected, tmp_path):
    # The template moves to the tokenizer's config, so that the model lacks `chat_template.jinja`.
    hub.folder = model = copy_of_tiny(tmp_path)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["chat_template"] = (model / "chat_template.jinja").read_text()
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "chat_template.jinja").unlink()
    if filler == "serve":
        served(env)
    else:
        for path in model.iterdir():
            theirs(path.name)

    hub.is_down, hub.requests = True, 0
    assert served(env | {"HF_HUB_OFFLINE": "1"}) == expected and hub.requests == 0
    assert served(env) == expected and hub.requests == 1
    nowhere = env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert served(nowhere) == served(nowhere, f"--revision={COMMIT}") == expected


def test_the_token_goes_to_the_hub_alone(hub, env, expected, tmp_path):
    hub.token = "hf_secret"
    assert "the repository is gated" in refusal(*SERVE, env=env)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("hf_secret\n")
    assert served(env, "--revision=refs/pr/1", model=FORMER_NAME) == expected
    assert "Bearer hf_secret" in hub.resolver.tokens and hub.storage.tokens == {None}


def test_what_the_hub_lacks_is_named(hub, env, tmp_path):
    assert "does not exist, or needs an HF_TOKEN" in refusal(*SERVE[:-1], "maker/other", env=env)
    assert "at v9: the hub has no such revision" in refusal(*SERVE, "--revision=v9", env=env)
    assert "is not a revision" in refusal(*SERVE, "--revision=../v9", env=env)
    hub.folder = copy_of_tiny(tmp_path)
    (hub.folder / WEIGHTS).unlink()
    assert f"{WEIGHTS} at {COMMIT}: the hub has no such file" in refusal(*SERVE, env=env)


def test_a_download_outlives_broken_connections_and_expired_links(hub, env, expected):
    hub.breaks_after, hub.uses_of_a_link = SIZE // 20, 7
    assert served(env) == expected
    assert hub.weight_bytes == SIZE and hub.storage.requests > 20


def test_a_download_outlives_an_outage_that_a_first_request_would_not(hub, env, expected, tmp_path):
    hub.stalls_after = SIZE // 2
    with serve(REPOSITORY, env=env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}) as node:
        node.wait(lambda: hub.weight_bytes, "the download had begun")
        hub.is_down, hub.stalls_after = True, None
        assert "answers 503" in refusal(*SERVE, env=on_disk(hub, tmp_path / "empty"))
        before = hub.storage.requests
        node.wait(lambda: hub.storage.requests > before, "one more attempt")
        hub.is_down = False
        assert answer(node.ready()) == expected


def test_a_stall_is_judged_by_bytes(hub, env, expected):
    # The download takes thrice the limit, and its first connection falls silent.
    hub.bytes_per_second, hub.stalls_after = SIZE / 3, SIZE // 10
    with serve(REPOSITORY, env=env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}) as node:
        node.wait(lambda: hub.weight_bytes, "the download had begun")
        hub.stalls_after = None
        assert answer(node.ready()) == expected
    assert hub.weight_bytes < 1.5 * SIZE and hub.storage.requests >= 2


@pytest.mark.parametrize(
    ("trouble", "bytes_again"),
    [(None, SIZE - SIZE // 2), ("no ranges", SIZE), ("damage", 2 * SIZE - SIZE // 2)],
)
def test_a_download_resumes_after_a_restart(hub, env, cache, expected, trouble, bytes_again):
    def half():
        parts = cache.glob(f"{FOLDER}/blobs/{hub.file(WEIGHTS).digest}.incomplete")
        return next((part for part in parts if part.stat().st_size == SIZE // 2), None)

    hub.stalls_after = SIZE // 2
    with serve(REPOSITORY, env=env) as node:
        part = node.wait(half, "half had arrived")
    if trouble == "damage":
        flip_a_bit(part)
    hub.stalls_after, hub.weight_bytes, hub.ignores_ranges = None, 0, trouble == "no ranges"
    assert served(env) == expected and hub.weight_bytes == bytes_again


def test_a_download_by_the_hubs_own_client_is_waited_for(hub, env, cache, expected):
    digest = hub.file(WEIGHTS).digest
    (locks := cache / ".locks" / FOLDER).mkdir(parents=True)
    with ExitStack() as lock:
        lock.enter_context(WeakFileLock(locks / f"{digest}.lock"))
        with serve(REPOSITORY, env=env) as node:
            node.wait_for_log(f"waiting for another process to download {WEIGHTS}")
            shutil.copy(TINY / WEIGHTS, cache / FOLDER / "blobs" / digest)
            lock.close()
            assert answer(node.ready()) == expected and hub.weight_bytes == 0


@pytest.mark.parametrize("name", ["tokenizer.json", WEIGHTS])
def test_a_file_that_arrives_damaged_is_refused(hub, env, cache, name):
    hub.corrupts = {name}
    line = refusal(*SERVE, env=env)
    assert name in line and f"does not have the hub's digest {hub.file(name).digest}" in line
    assert not [*cache.glob(f"{FOLDER}/blobs/{hub.file(name).digest}*")]


@pytest.mark.parametrize(
    ("name", "filler"),
    [("tokenizer.json", "serve"), (WEIGHTS, "serve"), (WEIGHTS, "huggingface_hub")],
)
def test_a_file_that_was_damaged_in_the_cache_is_replaced(
    theirs, env, cache, expected, name, filler
):
    if filler == "serve":
        served(env)
    else:
        for path in TINY.iterdir():
            theirs(path.name)
    flip_a_bit(cached(cache, name))
    assert f"{name}: it is damaged" in refusal(*SERVE, env=env | {"HF_HUB_OFFLINE": "1"})
    assert served(env) == expected
    assert cached(cache, name).read_bytes() == (TINY / name).read_bytes()


def test_damaged_checksums_cost_no_download(env, cache, expected):
    served(env)
    [checksums] = cache.glob(f"{FOLDER}/.trackyard-checksums/*")
    flip_a_bit(checksums)
    assert served(env | {"HF_HUB_OFFLINE": "1"}) == expected


def test_nodes_wait_out_the_rate_limit_and_resume_their_ranges(cluster, hub, expected):
    cluster.etcd()
    router = cluster.router(REPOSITORY, env=on_disk(hub, cluster.folder / "router"))
    router.wait_for_log("waiting for a track")
    hub.quota, hub.window_seconds, hub.window_end = 0, 1, 0
    hub.breaks_after, hub.uses_of_a_link = 5000, 40
    disks = {role: on_disk(hub, cluster.folder / role) for role in ["track", "expert"]}
    track, expert = (cluster.node(role, env=disk) for role, disk in disks.items())
    for node in track, expert:
        node.wait_for_log("(?s)(the hub limits requests.*){2}")
    hub.quota = 3000
    assert answer(router.ready()) == expected

    # A range that was damaged on the track's disk is fetched again, and no other.
    track.stop()
    kept = cluster.folder.glob(f"track/hub/.trackyard-ranges/{COMMIT}/{WEIGHTS}/*")
    flip_a_bit(largest := max(kept, key=lambda path: path.stat().st_size))
    hub.weight_bytes, (start, end) = 0, map(int, largest.name.split("-"))
    cluster.node("track", env=disks["track"]).ready()
    assert answer(router.ready()) == expected and hub.weight_bytes == end - start


def narrow_qwen(folder):
    """Qwen3-30B-A3B's 18,867 tensors in its 16 files, at tiny widths."""
    config = json.loads((ROOT / "benches/configs/qwen3-30b.json").read_text())
    width, vocabulary = 16, 263
    config |= {"hidden_size": width, "moe_intermediate_size": width, "vocab_size": vocabulary}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": width}
    shapes = {f"{name}.weight": (vocabulary, width) for name in ["model.embed_tokens", "lm_head"]}
    shapes["model.norm.weight"] = (width,)
    experts, sides = range(config["num_experts"]), ["gate", "up", "down"]
    squares = [f"mlp.experts.{expert}.{side}_proj" for expert in experts for side in sides]
    squares += [f"self_attn.{side}_proj" for side in "qkvo"]
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    layer = dict.fromkeys(squares, (width, width)) | dict.fromkeys(norms, (width,))
    layer["mlp.gate"] = (len(experts), width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    model, random = copy_of_tiny(folder), np.random.default_rng(0)
    (model / "config.json").write_text(json.dumps(config))
    tensors = {name: random.normal(0, 0.2, shapes[name]) for name in sorted(shapes)}
    write_tensors(model, {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}, files=16)
    assert len(tensors) == 18_867 and len([*model.glob("*.safetensors")]) == 16
    return model


def test_a_model_of_many_tensors_needs_few_requests(cluster, tmp_path):
    with Hub(narrow_qwen(tmp_path)) as hub:
        cluster.etcd()
        flags = ("--replicas=1", "--rebalance=0", "--max-model-len=64")
        router = cluster.router(REPOSITORY, *flags, env=on_disk(hub, tmp_path / "router"))
        cluster.node("track", "--threads=1", env=on_disk(hub, tmp_path / "track"))
        # Each node has room for a quarter of the shards, so that each must fetch its own.
        room = f"--memory={6144 // 4 * SHARD_BYTES}"
        # Without a cache folder the nodes cache no shards, which would take most of the time.
        disks = [on_disk(hub, tmp_path / name, XDG_CACHE_HOME="/dev/null") for name in "abcd"]
        experts = [cluster.node("expert", room, "--threads=1", env=disk) for disk in disks]
        wait_until_settled(router, experts, 1)
        assert all(it.metric("shards_loaded_total", **{"from": "checkpoint"}) for it in experts)
        assert len(complete(router, [1, 2, 3], max_tokens=2).logprobs.tokens) == 2
        print(f"{hub.resolver.requests} to the resolver, {hub.storage.requests} to the storage")
        assert hub.resolver.requests < 500 and not hub.limited
        # An expert's three tensors are neighbours, and take one request.
        assert hub.storage.requests < 6144 + 1000
