"""What a request leaves behind in private mode. Plain mode is the control."""

import os
import re
import resource
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from .common import complete
from .harness import FIXTURES, TINY, Cluster, Node, Process, request, serve, wait_until_settled

MARKER = b"xylophone-quartz"
# The tiny model's token ids are these bytes.
FORMS = [
    MARKER,
    MARKER.hex().encode(),
    *(struct.pack(f"<{len(MARKER)}{width}", *MARKER) for width in "HIQ"),
    *(between.join(b"%d" % it for it in MARKER) for between in [b",", b", ", b" "]),
]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it reads memory and packets as root")


def has_marker(data):
    return any(form in data for form in FORMS)


def memory(node, stacks=True):
    """Returns all memory pages that the node can write and has used."""
    folder, page, pieces = Path(f"/proc/{node.process.pid}"), resource.getpagesize(), []
    with node.frozen(), (folder / "mem").open("rb") as mem, (folder / "pagemap").open("rb") as map:
        guard_end = None
        for *span, access in re.findall(r"(?m)^(\w+)-(\w+) (..)", (folder / "maps").read_text()):
            first, end = (int(address, 16) // page for address in span)
            if access == "--" and end == first + 1:
                guard_end = end
            if access != "rw" or (first == guard_end and not stacks):
                continue
            entries = np.frombuffer(os.pread(map.fileno(), 8 * (end - first), 8 * first), np.uint64)
            # The top bits say that a page is present, or in swap.
            used = first + np.flatnonzero(entries >> np.uint64(62))
            pieces += [os.pread(mem.fileno(), page, page * it) for it in used.tolist()]
    return b"".join(pieces)


def port(url):
    return url.rsplit(":", 1)[1]


def places_with_marker(machine, policy):
    with Cluster() as cluster:
        folder, flags = cluster.folder, machine.flags(policy) if policy else ()
        env = {name: str(folder) for name in ["HOME", "TMPDIR", "XDG_CACHE_HOME"]}
        loud = {"env": env | {"TRACKYARD_LOG": "trace"}, "under": ["env", f"--chdir={folder}"]}
        etcd = cluster.etcd()
        router = cluster.node(
            "router", "--model", TINY, "--served-model-name=m", "--port=0", *flags[:-1], **loud
        )
        track = cluster.node("track", "--kv-cache=4MiB", *flags, **loud)
        expert = cluster.node("expert", *flags, **loud)
        wait_until_settled(router, [expert], 1)
        front = router
        if policy:
            front = Node("proxy", "--url", router.url, "--policy", policy, "--port=0", **loud)
            cluster.enter_context(front).ready()
        quic = [it.wait_for_log(r"QUIC at ([\d.:]+)")[1] for it in [track, expert]]
        own = " or ".join(f"port {port(it)}" for it in [*quic, router.url, cluster.etcd_url])
        packets = machine.folder / "packets"
        capture = Process("tcpdump", "-ilo", "-Zroot", "--immediate-mode", "-Uw", packets, own)
        cluster.enter_context(capture).wait_for_log("listening on")

        text, client = MARKER.decode(), front.client()
        assert complete(front, text, echo=True, max_tokens=5).text.startswith(text)
        message = {"role": "user", "content": text}
        reply = client.chat.completions.create(
            model="m", messages=[message], extra_body={"guided_choice": [text]}
        )
        assert reply.choices[0].message.content == text
        images = {"the router's memory": memory(router)}
        nodes = {"router": router, "track": track, "expert": expert, "front": front}
        places = {
            f"{name}'s metrics": request(f"{it.url}/metrics")[1].encode()
            for name, it in nodes.items()
        }
        capture.stop()
        assert packets.stat().st_size > 20_000
        places |= {
            f"{name}'s log": it.log().encode() for name, it in (nodes | {"etcd": etcd}).items()
        }
        places |= {str(it): it.read_bytes() for it in folder.rglob("*") if it.is_file()}
        places |= {key: key.encode() + value for key, value in cluster.etcd_contents().items()}
        places |= images | {"packets": packets.read_bytes(), "the track's memory": memory(track)}
        assert all(b"TRACE" in places[f"{name}'s log"] for name in nodes)
        # The search finds the track's id, which is no secret, in a log, in metrics, in etcd and in
        # etcd's files.
        found = " ".join(name for name, data in places.items() if track.id.encode() in data)
        assert all(it in found for it in ["'s log", "'s metrics", "/trackyard/", ".wal"])
        return {name for name, data in places.items() if has_marker(data)}


@as_root
def test_a_marker_is_nowhere(machine, policy):
    assert places_with_marker(machine, None) == {
        "packets",
        "the router's memory",
        "the track's memory",
    }
    assert places_with_marker(machine, policy) == set()


def blocks(node):
    """Hashes each 16 bytes of memory that look like a model's numbers, having few equal bytes."""
    rows = np.frombuffer(memory(node, stacks=False), np.uint8).reshape(-1, 16)
    rows = rows[rows.view(np.uint64).all(axis=1)]
    # Text, such as a node's record, matches whenever it happens to have the same alignment.
    rows = rows[(rows > 126).any(axis=1)]
    rows = rows[(np.diff(np.sort(rows), axis=1) > 0).sum(axis=1) > 11].view(np.uint64)
    return set((rows[:, 0] * np.uint64(0x9E3779B97F4A7C15) + rows[:, 1]).tolist())


@as_root
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("granitemoe-bf16", ""),
        ("pt-moe", "--tracks=3 --expert-nodes=1"),
        ("families/qwen3_next", ""),
    ],
)
def test_nothing_that_was_computed_stays_in_memory(machine, name, flags):
    """The bits are the same in both modes, so a plain node shows what to look for."""
    model, flags = FIXTURES / name, ["--kv-cache=4MiB", "--threads=1", *flags.split()]

    def left_by(node, front, seed):
        complete(
            front, [(seed * it * it + it) % 251 for it in range(300)], seed=seed, max_tokens=20
        )
        return blocks(node)

    with serve(model, *flags) as one, serve(model, *flags) as other:
        request_blocks = left_by(one.ready(), one, 1) - left_by(other.ready(), other, 2)
        assert len(request_blocks & left_by(other, other, 1)) > 1000
    with machine.serving(model, machine.policy(model), *flags) as (node, front):
        request_blocks -= blocks(node)
        left_by(node, front, 1)
        # A few blocks match by chance, such as a hash's constants. One row has over ten.
        node.wait(lambda: len(request_blocks & blocks(node)) < 5, "its memory was clean", 5)


@as_root
def test_its_own_user_cannot_look_inside(machine, policy):
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        powerless[1] += ",+ipc_lock"

    def is_open(*flags):
        with Node("serve", "--model", TINY, "--port=0", *flags, under=powerless) as node:
            command = [*powerless, "cat", f"/proc/{node.ready().process.pid}/environ"]
            return subprocess.run(command, capture_output=True).returncode == 0

    assert is_open() and not is_open(*machine.flags(policy))


@as_root
def test_memory_is_locked_and_leaves_no_core(private):
    folder = Path(f"/proc/{private[0].process.pid}")
    assert resource.prlimit(private[0].process.pid, resource.RLIMIT_CORE) == (0, 0)
    flags = [it.split() for it in re.findall("VmFlags:(.* wr .*)", (folder / "smaps").read_text())]
    assert flags and all("lo" in it for it in flags)


def test_requests_share_no_cache_and_show_in_no_count_of_experts(private, tiny):
    def seen(node, front):
        create = front.client().completions.create
        usage = [create(model="m", prompt="once " * 40, max_tokens=1).usage for _ in range(2)][1]
        return usage.prompt_tokens_details.cached_tokens, node.metric("expert_tokens_total")

    assert seen(*private) == (0, 0) and all(seen(tiny, tiny))


def test_a_request_moves_no_counter_that_follows_the_gate(machine, policy):
    def gains(node, front, prompt):
        def counters():
            lines = request(f"{node.url}/metrics")[1].splitlines()
            pairs = (
                it.rsplit(" ", 1)
                for it in lines
                if re.match(r"trackyard_(expert|dispatch|link|layer)\w*_total", it)
            )
            return {
                name: float(value)
                for name, value in pairs
                if not re.search('retries|"router-', name)
            }

        before = counters()
        complete(front, prompt, temperature=0, max_tokens=8)
        return {
            name.split("{")[0] for name, value in counters().items() if value != before.get(name, 0)
        }

    with serve(TINY, "--expert-nodes=3") as plain:
        assert {"trackyard_expert_calls_total", "trackyard_link_sent_bytes_total"} < gains(
            plain.ready(), plain, "yes"
        )
    with machine.serving(TINY, policy, "--expert-nodes=3") as both:
        assert gains(*both, "yes") == set()
