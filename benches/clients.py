"""A router's peak memory, and the wait for one token, beside each thing that a client can do:
python -m benches.clients"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import hostile
from tests.harness import Cluster, Node, wait_until
from tests.hostile import GIB, MIB, encoded, long_text, one_token, post_together
from tests.stalling import COMPLETIONS, HEAVY, Stalling, choices

Case = Callable[[Stalling], list[int] | None]
# The one-token requests go on for this long after a case has been set up.
HOLD_SECONDS = 2.0
PAUSED = {"prompt": "Hi", "max_tokens": 2000, "logprobs": 20, "seed": 1, "ignore_eos": True}


def sent(path: str, body: Callable[[], bytes], count: int) -> Case:
    return lambda clients: post_together(clients, path, [body() for _ in range(count)])


def unread(router: Node, count: int, **changes: object) -> Case:
    """Each client comes when the track has finished or paused the sequences of the one before."""

    def is_idle() -> bool:
        return router.metric("num_requests_running") + router.metric("num_requests_waiting") <= 1

    def run(clients: Stalling) -> list[int]:
        statuses = []
        for _ in range(count):
            statuses.append(clients.post(COMPLETIONS, HEAVY | changes).status())
            wait_until(is_idle, "the track to be idle")
        return statuses

    return run


def cases(router: Node) -> dict[str, Case]:
    ids, chat = [1] * 2_000_000, "/v1/chat/completions"
    tool = {"function": {"name": "f", "parameters": {"a": [{"b": {}}] * 55_000}}}
    tools = encoded(messages=[{"role": "user", "content": "a"}], tools=[tool])
    return {
        "8 bodies of 32 MiB of nested arrays": sent(
            COMPLETIONS, lambda: hostile.nested_arrays(32 * MIB), 8
        ),
        "16 tools of 110,000 objects": sent(chat, lambda: tools, 16),
        "8 times 4 MiB to /tokenize": sent("/tokenize", lambda: long_text("a b,"), 8),
        "8 times 2 million ids to /detokenize": sent("/detokenize", lambda: encoded(tokens=ids), 8),
        "32 prompts of 4 MiB": sent(COMPLETIONS, lambda: long_text("a b,"), 32),
        "8 schemas of 16,000 optional properties": sent(
            COMPLETIONS, hostile.optional_properties, 8
        ),
        "8 schemas with an allOf of twelve anyOf": sent(COMPLETIONS, hostile.all_of_any_of, 8),
        "63 streams that are not read (n 128, echo, logprobs 20)": unread(router, 63),
        "8 such answers, unstreamed": unread(router, 8, stream=False),
        "63 streams that are not read, all at once": sent(
            COMPLETIONS, lambda: encoded(**HEAVY), 63
        ),
        "9,000 bodies that stop after a byte": lambda it: it.partial_bodies(9000),
        "60 bodies that stop after 30 MiB": lambda it: it.partial_bodies(60, 30 * MIB),
        "2,000 unfinished headers of 400 kB": lambda it: it.partial_headers(2000, 400_000),
        "9,000 unfinished headers of 30 kB": lambda it: it.partial_headers(9000),
        "15,000 idle connections": lambda it: it.idle(15_000),
    }


def measure(router: Node, case: Case) -> tuple[list[int], float, Counter[int]]:
    """The case's statuses, and the longest wait and the statuses of the requests beside it."""

    def run() -> list[int]:
        with Stalling(router.url) as clients:
            statuses = case(clients) or []
            time.sleep(HOLD_SECONDS)
            return statuses

    longest, beside = 0.0, Counter[int]()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not running.done():
            began = time.monotonic()
            beside[one_token(router)] += 1
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.1)
    return running.result(), longest, beside


def counted(statuses: Counter[int]) -> str:
    return ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    only = parser.parse_args().only
    print("| Case | Its statuses | Peak above rest | Longest wait beside it | Their statuses |")
    print("| --- | --- | --- | --- | --- |")
    with (
        Cluster() as cluster,
        # One router takes all cases, so its address space outgrows what is resident.
        hostile.capped_router(cluster, cap_bytes=3 * GIB) as router,
        Stalling(router.url) as readers,
    ):
        resting, began = router.memory_bytes(), time.monotonic()
        paused = {it: readers.post(COMPLETIONS, PAUSED | {"stream": it}) for it in [True, False]}
        assert all(reader.status() == 200 for reader in paused.values())
        for name, case in cases(router).items():
            if only in name:
                # This write resets the peak to the present size, with what earlier cases left.
                Path(f"/proc/{router.process.pid}/clear_refs").write_text("5")
                statuses, longest, beside = measure(router, case)
                peak = (router.memory_bytes("VmHWM") - resting) // MIB
                cells = [counted(Counter(statuses)), f"{peak} MiB", f"{longest:.2f} s"]
                print(f"| {name} | {' | '.join(cells)} | {counted(beside)} |", flush=True)
        seconds = time.monotonic() - began
        for is_streamed, reader in paused.items():
            expected = readers.post(COMPLETIONS, PAUSED | {"stream": is_streamed}).finish()
            assert choices(reader.finish()) == choices(expected), "a paused reader's answer differs"
        print(f"Two readers paused for {seconds:.0f} s beside all this, and got their answers.")


if __name__ == "__main__":
    main()
