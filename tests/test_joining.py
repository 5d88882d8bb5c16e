"""Where a new expert node's shards come from. Each node here has a disk of its own."""

import math
import select
import shutil
import socket
import time

import openai
import pytest

from .common import answer, copy_of_tiny
from .emulator import emulated
from .harness import FIXTURES, TINY, request, serve, wait_for_shards, wait_until, wait_until_settled
from .hub import REPOSITORY, Hub
from .streams import Streams

# The size of one expert in the checkpoint, and quantized in memory.
STORED_BYTES, QUANTIZED_BYTES = 3 * 41 * 72 * 2, 19_584


def on_disk(cluster, hub, name):
    disk = cluster.folder / name
    homes = {"HF_HUB_CACHE": str(disk / "hub"), "XDG_CACHE_HOME": str(disk / "cache")}
    return {"HF_ENDPOINT": hub.url, "HF_TOKEN": "", **homes}


def start(cluster, hub, *flags):
    cluster.etcd()
    router = cluster.router(
        REPOSITORY, "--rebalance=0", *flags, env=on_disk(cluster, hub, "router")
    )
    return router, cluster.node("track", env=on_disk(cluster, hub, "track")).ready()


def sources(node):
    return {s.labels["from"]: s.value for s in node.samples("shards_loaded_total") if s.value}


def test_each_node_downloads_only_its_own_ranges(cluster, hub, expected):
    router, _ = start(cluster, hub, "--replicas=1")
    checkpoint = (TINY / "model.safetensors").read_bytes()
    header_bytes = 8 + int.from_bytes(checkpoint[:8], "little")
    assert hub.weight_bytes == len(checkpoint) - 21 * STORED_BYTES

    for name, shards in [("a", 8), ("b", 13)]:
        hub.weight_bytes = 0
        memory = f"--memory={shards * QUANTIZED_BYTES}"
        node = cluster.node("expert", memory, env=on_disk(cluster, hub, name)).ready()
        assert sources(node) == {"checkpoint": shards}
        assert hub.weight_bytes == header_bytes + shards * STORED_BYTES
    assert answer(router.ready()) == expected


def test_a_replacement_works_with_the_hub_down(cluster, hub, cases):
    router, _ = start(cluster, hub, "--replicas=1")
    old = cluster.node("expert", env=on_disk(cluster, hub, "old"))
    wait_until_settled(router, [old], 1)
    hub.is_down, hub.requests = True, 0
    with Streams(router.url, cases) as streams:
        new = cluster.node("expert", env=on_disk(cluster, hub, "new")).ready()
        old.stop()
        streams.flow()
    assert sources(new) == {"peer": 21} and hub.requests == 0


def test_a_restart_of_everything_downloads_nothing(cluster, hub, expected):
    router, track = start(cluster, hub, "--replicas=1")
    experts = [cluster.node("expert", env=on_disk(cluster, hub, name)) for name in "aab"]
    wait_for_shards(router, [7, 7, 7])
    wait_until(lambda: len([*cluster.folder.glob("*/cache/**/*.shard")]) == 21, "old files to go")
    for node in [track, *experts]:
        node.kill()

    hub.is_down, hub.requests = True, 0
    cluster.node("track", env=on_disk(cluster, hub, "track"))
    experts = [cluster.node("expert", env=on_disk(cluster, hub, name)) for name in "aab"]
    wait_until_settled(router, experts, 1)
    assert [sources(node) for node in experts] == [{"cache": 7}] * 3
    assert answer(router.ready()) == expected and hub.requests == 0


def test_a_node_that_drained_takes_its_shards_back_from_its_cache(cluster, expected, tmp_path):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--replicas=1", "--rebalance=0"), cluster.node("track")
    _, node = cluster.node("expert").ready(), cluster.node("expert", "--cache-dir", tmp_path)
    wait_for_shards(router, [10, 11])
    node.stop()
    cached = sorted(tmp_path.glob("**/*.shard"))
    assert len(cached) == 10

    # One file is cut short, one has a wrong bit, and one is whole but holds another expert.
    whole = cached[1].read_bytes()
    cached[0].write_bytes(cached[0].read_bytes()[:30])
    cached[1].write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    cached[2].write_bytes(whole)
    node = cluster.node("expert", "--cache-dir", tmp_path)
    wait_for_shards(router, [10, 11])
    assert sources(node) == {"cache": 7, "peer": 3} and node.log().count("checksum") == 3
    assert answer(router) == expected


@pytest.mark.parametrize(("fault", "named"), [("is_down", "503"), ("ignores_ranges", "of a range")])
def test_readiness_says_why_shards_cannot_be_loaded(cluster, hub, expected, fault, named):
    router, _ = start(cluster, hub)
    setattr(hub, fault, True)
    node = cluster.node("expert", env=on_disk(cluster, hub, "a"))
    for asked in [router, node]:
        asked.wait(lambda: named in request(f"{asked.url}/readyz")[1], named)  # noqa: B023
    assert f"{node.id} cannot load them" in router.status()["waiting_for"]
    setattr(hub, fault, False)
    assert answer(router.ready()) == expected


def test_a_node_without_the_models_folder_loads_from_peers(cluster, expected, tmp_path):
    model = copy_of_tiny(tmp_path)
    cluster.etcd()
    router, _, old = (
        cluster.router(model),
        cluster.node("track").ready(),
        cluster.node("expert").ready(),
    )
    shutil.rmtree(model)
    new = cluster.node("expert", "--cache-dir", tmp_path).ready()
    old.stop()
    assert sources(new) == {"peer": 21} and answer(router) == expected


def test_a_folder_that_vanishes_ends_no_node_and_is_read_when_it_is_back(
    cluster, expected, tmp_path
):
    model = copy_of_tiny(tmp_path)
    cluster.etcd()
    router = cluster.router(model, "--replicas=1", "--repair-wait=1")
    _, experts = cluster.node("track"), [cluster.node("expert") for _ in range(2)]
    wait_until_settled(router, experts, 1)
    router.wait(lambda: sum(e.metric("shards_held") for e in experts) == 21, "old copies had gone")
    model.rename(tmp_path / "away")
    experts.pop().kill()
    router.wait_for_log("cannot load them: .*model.safetensors")
    with pytest.raises(openai.InternalServerError, match="503.*cannot load them"):
        answer(router)
    (tmp_path / "away").rename(model)
    assert answer(router.ready()) == expected


def test_shards_go_to_the_node_that_can_load_them(cluster, hub, expected):
    router, _ = start(cluster, hub, "--replicas=1")
    offline = cluster.node("expert", env=on_disk(cluster, hub, "a") | {"HF_HUB_OFFLINE": "1"})
    router.wait_for_log(f"{offline.id} cannot load them")
    cluster.node("expert", env=on_disk(cluster, hub, "b"))
    router.wait(lambda: router.status()["ready"], "all shards were loaded")
    assert answer(router) == expected


def test_only_a_cache_that_was_asked_for_must_be_writable(cluster, hub, expected):
    router, _ = start(cluster, hub)
    disk, nowhere = on_disk(cluster, hub, "a"), str(cluster.tls_dir / "ca.crt")
    node = cluster.node("expert", "--cache-dir", nowhere, env=disk)
    assert node.process.wait(60) == 1 and "as --cache-dir" in node.log()
    cluster.node("expert", env=disk | {"XDG_CACHE_HOME": nowhere})
    assert answer(router.ready()) == expected


def test_a_sharded_checkpoint_is_found_on_the_hub(cluster):
    model = FIXTURES / "llama-f16-sharded"
    with Hub(model) as hub, serve(model) as local:
        router, _ = start(cluster, hub)
        assert answer(router.ready()) == answer(local.ready())


def test_transfers_keep_to_their_rate_and_a_stalled_hub_holds_none_up(cluster, hub, cases):
    router, _ = start(cluster, hub)
    rate = f"--transfer-rate={5 * QUANTIZED_BYTES}"
    old = cluster.node("expert", rate, env=on_disk(cluster, hub, "old"))
    wait_until_settled(router, [old], 2)
    with socket.create_server(("127.0.0.1", 0)) as silent, Streams(router.url, cases):
        stalled = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        new = cluster.node("expert", env=on_disk(cluster, hub, "new") | stalled)
        old.wait(lambda: old.metric("transfer_sent_bytes_total"), "a first transfer")
        began, left = (
            time.monotonic(),
            21 - old.metric("transfer_sent_bytes_total") / QUANTIZED_BYTES,
        )
        new.wait(lambda: new.metric("shards_held") == 21, "the peer had sent all")
        assert sources(new) == {"peer": 21} and time.monotonic() - began > (left - 1) / 5
        assert select.select([silent], [], [], 0)[0], "the hub was never asked"


def test_the_checkpoint_takes_over_from_a_slow_peer_that_drains(cluster, cases):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--replicas=1"), cluster.node("track", "--threads=1")
    # At this rate, one shard takes over a minute.
    old = cluster.node("expert", "--transfer-rate=300")
    wait_until_settled(router, [old], 1)
    with Streams(router.url, cases, count=2) as streams:
        new = cluster.node("expert").ready()
        old.stop()
        streams.flow()
    assert sources(new) == {"checkpoint": 21}


def test_a_shard_that_is_planned_elsewhere_meanwhile_is_not_downloaded(cluster, hub):
    router, _ = start(cluster, hub, "--replicas=1")
    hub.bytes_per_second = STORED_BYTES / 4
    first = cluster.node("expert", env=on_disk(cluster, hub, "a"))
    first.wait(lambda: first.samples("shard_bytes") and first.metric("shard_bytes"), "loads began")
    second = cluster.node("expert", env=on_disk(cluster, hub, "b"))
    second.wait(lambda: second.samples("shard_bytes") and second.metric("shard_bytes"), "a plan")
    hub.bytes_per_second = math.inf
    wait_until_settled(router, [first, second], 1)
    assert first.metric("shards_loaded_total") < 21


def test_a_dead_peer_is_not_asked_for_last_copies(cluster, expected):
    cluster.etcd()
    router, _ = cluster.router(TINY, "--replicas=1", "--rebalance=0"), cluster.node("track")
    dead = cluster.node("expert").ready()
    node = cluster.node("expert")
    wait_for_shards(router, [10, 11])
    dead.kill()
    wait_until_settled(router, [node], 1)
    assert sources(node) == {"peer": 10, "checkpoint": 11}
    assert "cannot take shards" not in node.log() and answer(router) == expected


def test_a_full_cache_drops_another_models_shards(cluster, tmp_path):
    cluster.etcd()
    flags, limit = ("expert", "--cache-dir", tmp_path), 24 * QUANTIZED_BYTES
    cluster.router(TINY, "--cluster=other", "--weights=bf16")
    cluster.node(*flags, "--cluster=other").ready().stop()
    others = {*tmp_path.glob("**/*.shard")}
    cluster.router(TINY)
    cluster.node(*flags, f"--cache-size={limit}").ready()
    cached = {*tmp_path.glob("**/*.shard")}
    assert len(others) == len(cached - others) == 21 and cached & others
    assert sum(path.stat().st_size for path in cached) <= limit


def expected_answer(model, device, weights):
    with serve(model, f"--weights={weights}", f"--expert-device={device}", env=emulated()) as node:
        return answer(node.ready())


@pytest.mark.parametrize(("device", "weights"), [("cpu", "q8"), ("cuda", "bf16")])
def test_a_tracks_files_seed_expert_nodes_that_have_none(cluster, tmp_path, device, weights):
    model = copy_of_tiny(tmp_path)
    cluster.etcd()
    router, track = cluster.router(model, f"--weights={weights}"), cluster.node("track")
    # In a mount namespace of its own, the expert node finds the model's folder empty.
    hide = f'mount -t tmpfs none {model} && exec "$@"'
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh"]
    flags = (f"--device={device}", "--cache-dir", tmp_path / "cache")
    expert = cluster.node("expert", *flags, under=under, env=emulated())
    assert answer(router.ready()) == expected_answer(model, device, weights)
    assert expert.metric("shards_loaded_total", **{"from": "seed"}) == 21
    assert track.metric("seeded_bytes_total") > 21 * QUANTIZED_BYTES
