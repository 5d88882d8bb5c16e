"""`serve --invite` and `join` on three machines in network namespaces, at 1 Gbit/s."""

import os
import re
import stat

import pytest

from . import network
from .common import answer, copy_of_tiny, refusal
from .harness import FIXTURES, TINY, request, run, serve
from .streams import Streams
from .team import Machine, Team, memory_flags

pytestmark = pytest.mark.skipif(not network.is_possible(), reason="it needs root, ip and nft")


@pytest.fixture
def team():
    with Team() as team:
        yield team
        # pytest shows this only for a test that has failed.
        print(*(node.log()[-3000:] for node in team.nodes), sep="\n")


def settle(first, *names):
    """Waits until just these machines hold shards, and none is loading any."""

    def is_settled():
        status = first.status()
        held = {n["host"]: n["shards"] for n in status["nodes"] if n["role"] == "expert"}
        is_shared = held.keys() == set(names) and all(held.values())
        return is_shared and status["ready"] and not status["pending_copies"]

    first.wait(is_settled, f"the shards were on {names}", 90)


def loaded(machine, node, origin):
    pattern = rf'shards_loaded_total{{from="{origin}".*}} (\d+)'
    return int(re.search(pattern, machine.metrics(node))[1])


def test_three_machines_from_nothing_through_every_fault(team, cases, expected):
    ada, bo, cy = team.first, team.second, team.third
    own, share = memory_flags(TINY, 5, 256)
    first = ada.serve(TINY, *own)
    first.wait_for_log(r"waiting for a live copy .* lack [\d.]+ KiB of memory")
    token = ada.token
    (cy.home / "token").write_text(f"\ufeff{token}\r\n")
    start = {
        bo: lambda: bo.start("join", ada.token, share),
        cy: lambda: cy.start("join", cy.home / "token", share),
    }
    nodes = {machine: start[machine]() for machine in start}
    everyone = [first, *nodes.values()]
    settle(first, "ada", "bo", "cy")
    assert answer(first) == expected
    assert all(loaded(m, nodes[m], "checkpoint") == 0 for m in nodes)
    assert sum(loaded(m, nodes[m], "seed") for m in nodes) >= 21 - 12
    nodes[bo].wait_for_log(r"the link to the first machine carries [\d.]+ Gbit/s")
    rows = [row.split() for row in run("status", "--url", first.url).stdout.splitlines()[-5:]]
    assert sorted(row[1] for row in rows) == ["ada", "ada", "ada", "bo", "cy"]
    assert all("MiB" in row for row in rows) and sum("of" in row for row in rows) == 3

    with Streams(first.url, cases) as streams:
        for machine, other in [(bo, cy), (cy, bo)]:
            nodes[machine].kill()
            streams.flow()
            settle(first, "ada", other.name)
            nodes[machine] = start[machine]()
            everyone.append(nodes[machine])
            settle(first, "ada", "bo", "cy")
            assert loaded(machine, nodes[machine], "cache") > 0
            streams.flow()

    first.kill()
    nodes[bo].kill()
    nodes[bo] = start[bo]()
    nodes[bo].wait_for_log("waiting for the first machine: no `trackyard serve --invite` listens")
    first = ada.serve(TINY, *own)
    everyone += [first, nodes[bo]]
    settle(first, "ada", "bo", "cy")
    assert answer(first) == expected and ada.token == token

    with Streams(first.url, cases) as streams:
        for machine, other in [(cy, bo), (bo, cy)]:
            old = ada.token
            os.chown(roster := ada.home / ".local/state/trackyard/cluster.json", 1234, -1)
            assert ada.run("machines", "--remove", machine.name).returncode == 0
            assert roster.stat().st_uid == 1234
            assert nodes[machine].process.wait(30) == 1 and "removed" in nodes[machine].log()
            settle(first, "ada", other.name)
            streams.flow()
            assert ada.token != old and "has been removed" in machine.run("join", old).stderr
            nodes[machine] = machine.start("join", share, TRACKYARD_TOKEN=ada.token)
            settle(first, "ada", "bo", "cy")
    listed = sorted(row.split()[::3] for row in ada.run("machines").stdout.splitlines()[1:])
    assert listed == [[name, state] for name in ["bo", "cy"] for state in ["admitted", "removed"]]

    secrets = [ada.token_file, *team.folder.glob("*/.local/state/trackyard/*.json")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secrets] == [0o600] * 4
    assert not any(re.search("trackyard1_|PRIVATE KEY", node.log()) for node in everyone)
    first.stop()
    nodes[bo].stop()


def test_the_others_follow_a_new_model_and_its_adapter(team):
    ada, bo = team.first, team.second
    first = ada.serve(FIXTURES / "families/olmoe")
    (token := bo.home / "token").write_text(ada.token)
    joined = bo.start("join", token)
    settle(first, "ada", "bo")
    first.stop()
    token.unlink()

    # The track takes all of this memory, so shards and adapters' parts can only come from files.
    adapter = ("--adapter", f"a={FIXTURES / 'adapters/granite'}")
    [memory, *rest], share = memory_flags(TINY, 2, 256)
    spare = f"--adapter-memory={share.split('=')[1]}"
    memory = f"--memory={int(memory.split('=')[1]) + 200_000}"
    first = ada.serve(TINY, memory, *rest, spare, *adapter).ready()
    assert "starting again, since the first machine serves another model" in joined.log()
    with serve(TINY, *adapter) as alone:
        options = {"model": "a", "prompt": "Hello", "seed": 1, "logprobs": 2}
        found, wanted = (it.client().completions.create(**options) for it in [first, alone.ready()])
    assert found.choices == wanted.choices


def test_a_machine_that_cannot_join_says_why(team):
    ada, bo, cy = team.first, team.second, team.third
    first = ada.serve(TINY)
    old = ada.token
    assert ada.run("machines", "--new-token").returncode == 0
    assert "the token is wrong, or has been replaced" in bo.run("join", old).stderr
    first.wait(lambda: ada.token != old, "the new token")
    assert len(ada.run("machines").stdout.splitlines()) == 1

    with ada.host.dropping("udp dport 7700"):
        joined = bo.start("join", ada.token)
        lost = Machine(team, "di")
        network.ip(f"-netns {lost.host.name} route flush dev eth0")
        lost.start("join", ada.token).wait_for_log(f"there is no route to {ada.host.address}:7700")
        joined.wait_for_log(f"UDP is blocked: {ada.host.address}:7700 answers TCP")
    settle(first, "ada", "bo")

    with cy.host.dropping("udp dport 7701"):
        shielded = cy.start("join", ada.token)
        shielded.wait_for_log(f"first machine cannot reach this one at {cy.host.address}:7701")
    settle(first, "ada", "bo", "cy")

    token = ada.token
    first.kill()
    ada.serve(TINY, "--state-dir", ada.home / "other")
    assert "belongs to another cluster" in Machine(team, "ed").run("join", token).stderr


def test_bad_arguments_are_named_and_destroy_nothing(tmp_path):
    env = {"TRACKYARD_STATE_DIR": str(tmp_path / "state"), "TRACKYARD_LISTEN": "127.0.0.1:0"}
    model = copy_of_tiny(tmp_path)
    config = (model / "config.json").read_text()
    assert "has no cluster" in refusal("machines", env=env)

    def invite(*flags):
        return refusal("serve", "--model", model, "--port=0", "--invite", *flags, env=env)

    assert "holds no token, so it is left alone" in invite(model / "config.json")
    assert (model / "config.json").read_text() == config
    assert "the weights that stay on this machine take" in invite("-", "--memory=1kB")
    assert "takes no --expert-nodes" in invite("-", "--expert-nodes=1")
    with serve(model, "--invite=-", env=env) as node:
        token = node.wait_for_log(r"(?m)^trackyard1_\S+$")[0]
        assert request(f"{node.ready().url}/v1/models")[0] == 200
    assert "no machine is named bo" in refusal("machines", "--remove=bo", env=env)
    for given, cause in [(token[:-3], "cut short"), (token[1:], "neither a token nor a file")]:
        error = refusal("join", given, env=env)
        assert cause in error and token[20:40] not in error
