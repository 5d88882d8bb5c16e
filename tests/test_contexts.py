"""A conversation's pages move between tracks and change no bit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest

from .common import TINY_PAGE_BYTES, reference
from .emulator import emulated
from .harness import FIXTURES, TINY, serve
from .slowing import hung, throttled
from .streams import Stream, undisturbed
from .test_families import FAMILIES
from .test_reuse import NO_CACHE_OR_DRAFTS, ask

LONG = (reference("granitemoe-bf16")["tokens"][:97] * 11)[:1000]
NEXT_TURN = LONG + LONG[5:40]
ANSWER = {"prompt": LONG, "max_tokens": 900, "seed": 3, "logprobs": 0}
Q8 = "--kv-format=q8"
# These have full, windowed, latent, sparse, compressed and recurrent caches.
KINDS = ["gpt_oss", "deepseek_v3", "glm_moe_dsa", "deepseek_v4", "qwen3_next", "qwen4_exp"]
LAYOUTS = [(TINY, 1), *((FAMILIES / name, 1) for name in KINDS), (FIXTURES / "pt-moe", 2)]
LAYOUTS += [(FAMILIES / "qwen3_next", 2)]


def layout_name(value):
    return getattr(value, "name", None)


class Groups:
    """A cluster whose track groups start one after the other, so that a test knows who has what."""

    def __init__(self, cluster, model=TINY, size=1, flags=(), router_flags=()):
        self.cluster, self.size, self.flags = cluster, size, flags
        cluster.etcd()
        self.router = cluster.router(model, "--tracks", size, *router_flags)
        self.expert = cluster.node("expert", "--threads=1")

    def add(self, count, *flags):
        """Returns the new group's nodes, lead first, once the router has `count` groups."""
        flags = ("--threads=1", *self.flags, *flags)
        nodes = [self.cluster.node("track", *flags, env=emulated()) for _ in range(self.size)]
        self.router.ready().wait(lambda: self.router.metric("tracks") == count, "a new group")
        ranks = {node["id"]: node["rank"] for node in self.router.status()["nodes"]}
        return sorted(nodes, key=lambda node: ranks[node.id])

    @contextmanager
    def answering(self, model, *flags):
        """Yields two groups while the first is slowly answering a long prompt."""
        with serve(model, "--tracks", self.size, *flags, *NO_CACHE_OR_DRAFTS) as node:
            [(body, expected)] = undisturbed(node.ready(), [ANSWER])
        first, stream = self.add(1), Stream()
        # A slowed prefill would only take time.
        ask(self.router, LONG, max_tokens=1)
        with ThreadPoolExecutor(1) as pool:
            with throttled(self.expert, 1, 30):
                reading = pool.submit(stream.read, self.router.url, body)
                first[0].wait(lambda: stream.times, "a first token")
                yield first, self.add(2)
            assert reading.result().chunks == expected
        assert self.router.metric("resumptions_total") == 1


def wait_for_copy(lead, tokens):
    lead.wait(lambda: lead.metric("copied_tokens_total") >= tokens, "a copy had arrived")


@pytest.mark.parametrize(("model", "size"), LAYOUTS, ids=layout_name)
def test_a_drain_hands_an_answer_over_with_its_pages(cluster, model, size):
    # Without a limit to cut it short, only a hand-over makes the stream resume.
    groups = Groups(cluster, model, size, ["--share-prefixes=on-demand", "--drain-limit=600"])
    with groups.answering(model) as (first, second):
        assert second[0].metric("copied_tokens_total") == 0
        # A group's last node is its follower, if it has one.
        first[-1].stop()
    assert second[0].metric("copied_tokens_total") >= 992
    assert second[0].metric("recomputed_tokens_total") <= 256


@pytest.mark.parametrize(("model", "size"), LAYOUTS, ids=layout_name)
def test_a_killed_track_has_left_a_copy(cluster, model, size):
    with Groups(cluster, model, size).answering(model) as (first, second):
        wait_for_copy(second[0], 992)
        first[0].kill()
    assert second[0].metric("recomputed_tokens_total") <= 256


def test_a_killed_track_has_left_a_copy_of_8_bit_pages(cluster):
    with Groups(cluster, flags=[Q8]).answering(TINY, Q8) as ([first], [second]):
        wait_for_copy(second, 992)
        first.kill()
    assert second.metric("recomputed_tokens_total") <= 256


def test_a_drain_may_fill_more_than_half_of_the_other_cache(cluster):
    groups = Groups(cluster, flags=["--drain-limit=600", "--prefix-cache", 115 * TINY_PAGE_BYTES])
    with groups.answering(TINY) as ([first], [second]):
        wait_for_copy(second, 57 * 16)
        first.stop()
    assert second.metric("recomputed_tokens_total") <= 256


def test_a_copy_is_made_again_when_its_track_leaves(cluster):
    groups = Groups(cluster)
    with groups.answering(TINY) as ([first], [second]):
        wait_for_copy(second, 992)
        [third] = groups.add(3)
        second.stop()
        wait_for_copy(third, 992)
        first.kill()
    assert third.metric("recomputed_tokens_total") <= 256


def test_a_stream_does_not_wait_for_the_pages_of_a_hung_track(cluster):
    groups = Groups(cluster, flags=["--share-prefixes=on-demand"])
    with groups.answering(TINY) as ([first], [second]), hung(first, "track"):
        second.wait(lambda: second.metric("recomputed_tokens_total"), "it took the stream")
    assert second.metric("fetched_tokens_total") == 0


def test_without_sharing_everything_is_computed_again(cluster):
    groups = Groups(cluster, flags=["--share-prefixes=never"])
    with groups.answering(TINY) as ([first], [second]):
        first.kill()
    assert second.metric("recomputed_tokens_total") >= len(LONG)
    assert second.metric("copied_tokens_total") == second.metric("fetched_tokens_total") == 0


def ask_elsewhere(groups, busy, *arguments, **options):
    """Asks while `busy` has no place left, so that the request goes to another group."""
    body = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
    create = groups.router.client().completions.create
    with throttled(groups.expert, 2, 10), create(model="m", prompt="a", **body) as stream:
        next(stream)
        busy.wait(lambda: busy.metric("sequences_running") == 1, "it was busy")
        [other] = groups.add(2)

        def try_asking():
            # The new group takes requests only once it has a link to the throttled expert node.
            with suppress(openai.RateLimitError):
                return ask(groups.router, *arguments, **options)

        return other.wait(try_asking, "the new group took a request"), other


@pytest.mark.parametrize(
    ("scope", "fetched"),
    [({}, 992), ({"key": "other"}, 0), ({"extra": {"cache_salt": "other"}}, 0)],
)
def test_a_turn_fetches_its_prefix_from_a_busy_track_within_its_scope(
    cluster, tiny, scope, fetched
):
    groups = Groups(cluster, flags=["--share-prefixes=on-demand"])
    [busy] = groups.add(1, "--max-running=1", "--max-waiting=0")
    ask(groups.router, LONG)
    found, other = ask_elsewhere(groups, busy, NEXT_TURN, **scope)
    assert found == (ask(tiny, NEXT_TURN)[0], fetched)
    assert other.metric("fetched_tokens_total") == fetched


def test_tracks_of_different_numerics_classes_share_no_page(cluster):
    groups = Groups(cluster, router_flags=["--allow-mixed-numerics"])
    [busy] = groups.add(1, "--max-running=1", "--max-waiting=0")
    ask(groups.router, LONG[:300])
    groups.flags = ["--device=cuda"]
    (_, cached), other = ask_elsewhere(groups, busy, LONG[:310], max_tokens=1)
    assert cached == other.metric("fetched_tokens_total") == 0
    assert other.metric("copied_tokens_total") == 0


def test_copies_take_at_most_half_of_a_cache_and_give_way_to_its_own_work(cluster, tiny):
    groups = Groups(cluster)
    [busy] = groups.add(1, "--max-running=1", "--max-waiting=0")
    ask(groups.router, LONG, max_tokens=1)
    body = {"max_tokens": 3000, "stream": True, "extra_body": {"ignore_eos": True}}
    create = groups.router.client().completions.create
    with throttled(groups.expert, 1, 30), create(model="m", prompt=LONG, **body) as stream:
        next(stream)
        [other] = groups.add(2, "--kv-cache", 100 * TINY_PAGE_BYTES)
        wait_for_copy(other, 50 * 16)
        assert other.metric("copied_tokens_total") == 50 * 16
        # This prompt needs 95 of the 100 pages.
        own = (LONG[::-1] * 2)[:1500]
        assert ask(groups.router, own)[0] == ask(tiny, own)[0]
        assert other.metric("track_tokens_total") >= len(own)
        assert other.metric("num_preemptions_total") == busy.metric("num_preemptions_total") == 0
