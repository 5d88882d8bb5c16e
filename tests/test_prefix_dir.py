"""`--prefix-dir` keeps prefixes across restarts, and no fate of its files changes a bit."""

import os
import shutil
import stat
import subprocess
from contextlib import contextmanager

import pytest

from .common import TINY_PAGE_BYTES, copy_of_tiny, edit_tensor, refusal
from .emulator import emulated
from .harness import FIXTURES, TINY, serve
from .test_contexts import LAYOUTS, LONG, NEXT_TURN, layout_name
from .test_reuse import NO_CACHE_OR_DRAFTS, ask

FILE_BYTES = len("TYPREFX1") + 32 + TINY_PAGE_BYTES
PAGES = len(LONG) // 16


@contextmanager
def serving(folder, *flags, model=TINY):
    with serve(model, "--prefix-dir", folder, *flags, env=emulated()) as node:
        yield node.ready()
        node.stop()


def files(folder):
    """Returns the pages' files, with the start of a prefix first."""
    found = [path for path in folder.glob("pages-*/*") if path.name != "lock"]
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def next_answer(tiny):
    return ask(tiny, NEXT_TURN)[0]


@pytest.fixture
def stored(tmp_path):
    with serving(tmp_path / "prefixes") as node:
        ask(node, LONG, max_tokens=1)
    return tmp_path / "prefixes"


@pytest.mark.parametrize(("model", "size"), LAYOUTS, ids=layout_name)
def test_a_restart_keeps_a_conversation(tmp_path, model, size):
    with serve(model, "--tracks", size, *NO_CACHE_OR_DRAFTS) as node:
        expected = ask(node.ready(), NEXT_TURN)[0]
    with serving(tmp_path, "--tracks", size, model=model) as node:
        assert ask(node, LONG)[1] == 0
    with serving(tmp_path, "--tracks", size, model=model) as node:
        assert ask(node, NEXT_TURN) == (expected, 992)
        assert node.metric("fetched_tokens_total") == 992


def test_an_adapter_has_pages_of_its_own(stored, next_answer):
    found = []
    for _ in range(2):
        with serving(stored, f"--adapter=a={FIXTURES / 'adapters/granite'}") as node:
            found.append(ask(node, NEXT_TURN, extra={"model": "a"}))
    answers, cached = zip(*found, strict=True)
    assert answers[0] == answers[1] != next_answer and cached == (0, 1024)


def test_a_gpu_stores_and_reads_its_own_pages(tmp_path):
    found = []
    for device in ["cuda", "cpu", "cuda"]:
        with serving(tmp_path, "--device", device) as node:
            found.append(ask(node, LONG[:300], max_tokens=2))
    assert [cached for _, cached in found] == [0, 0, 288] and found[0][0] == found[2][0]


def test_only_the_owner_can_read_the_files(stored):
    assert len(files(stored)) == PAGES
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(stored)} == {0o600}
    assert {stat.S_IMODE(it.stat().st_mode) for it in [stored, stored / "pages-0"]} == {0o700}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"TYPREFX9" + data[8:],
    ],
    ids=["a flipped bit", "cut short as by kill -9", "empty", "a later format"],
)
def test_a_damaged_page_is_computed_and_stored_again(stored, next_answer, damage):
    path = files(stored)[20]
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with serving(stored) as node:
        assert ask(node, NEXT_TURN) == (next_answer, 20 * 16)
        assert node.metric("damaged_pages_total") == 1
    assert path.read_bytes() == whole


def test_a_page_under_the_name_of_another_is_refused(stored, next_answer):
    shutil.copy(*files(stored)[29:31])
    with serving(stored) as node:
        assert ask(node, NEXT_TURN) == (next_answer, 30 * 16)


def test_a_kill_in_the_middle_of_writing_leaves_what_was_whole(tmp_path, tiny):
    prompt = LONG * 4
    with serve(TINY, "--prefix-dir", tmp_path) as node:
        ask(node.ready(), prompt, max_tokens=1)
        node.wait(lambda: len(list(tmp_path.glob("pages-0/*"))) > 20, "some files")
    with serving(tmp_path) as node:
        answer, cached = ask(node, prompt)
    assert answer == ask(tiny, prompt)[0] and cached >= 19 * 16


def test_other_weights_keys_and_salts_find_nothing(stored, tmp_path):
    other = copy_of_tiny(tmp_path)
    edit_tensor(other, "model.layers.0.input_layernorm.weight", lambda data: data[2:] + data[:2])
    for flags, model in [((), other), (("--weights=q4",), TINY), ((), FIXTURES / "llama-f32")]:
        with serving(stored, *flags, model=model) as node:
            assert ask(node, NEXT_TURN[:400], max_tokens=1)[1] == 0
            assert node.metric("damaged_pages_total") == 0
    with serving(stored) as node:
        assert ask(node, NEXT_TURN, "other")[1] == 0
        assert ask(node, NEXT_TURN, extra={"cache_salt": "other"})[1] == 0
        assert ask(node, NEXT_TURN)[1] == 992


def test_the_oldest_conversation_loses_its_end_at_the_size_limit(stored, next_answer):
    limit = (PAGES + 30) * FILE_BYTES
    with serving(stored, "--prefix-dir-size", limit) as node:
        ask(node, LONG[::-1], max_tokens=1)
    assert sum(path.stat().st_size for path in files(stored)) == limit
    with serving(stored, "--prefix-dir-size", limit) as node:
        assert node.metric("prefix_dir_bytes") == limit
        assert ask(node, NEXT_TURN) == (next_answer, 30 * 16)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_costs_only_pages(tmp_path, next_answer):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", tmp_path], check=True)
    try:
        for _ in range(2):
            with serving(tmp_path, "--prefix-dir-size=1GB") as node:
                assert ask(node, NEXT_TURN)[0] == next_answer
                assert node.metric("damaged_pages_total") == 0
            assert {path.stat().st_size for path in files(tmp_path)} == {FILE_BYTES}
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_two_servers_can_be_given_one_folder(tmp_path):
    with serving(tmp_path) as one, serving(tmp_path) as other:
        assert ask(one, LONG, max_tokens=1) == ask(other, LONG, max_tokens=1)
    assert len(files(tmp_path)) == 2 * PAGES


def test_what_cannot_work_is_refused(tmp_path, machine, policy):
    start = ("serve", "--model", TINY, "--port=0", "--prefix-dir")
    (tmp_path / "file").touch()
    assert f"--prefix-dir {tmp_path}/file" in refusal(*start, tmp_path / "file")
    assert "needs a --prefix-cache" in refusal(*start, tmp_path, "--prefix-cache=0")
    assert "stores nothing" in refusal(*start, tmp_path, *machine.flags(policy))
