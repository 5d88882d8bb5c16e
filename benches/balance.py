"""How evenly Granite's tokens fall on the nodes as the traffic changes: python -m benches.balance

The prose is wikitext-2's test split, the Chinese is MGSM's, and the code is Python's own library.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tests.harness import Cluster, Node, request

from . import granite
from .workloads import NO_CACHE_OR_DRAFTS

PROMPT_TOKENS, WINDOW_TOKENS = 500, 2000
TARGETS = {4: 0.95, 8: 0.90}
# Windows that begin after this time count as the steady state.
ALLOWED_SECONDS = 60

# Token counts by layer, node and expert.
Counts = Counter[tuple[int, int, int]]


def prompts(router: Node, text: str) -> Iterator[list[int]]:
    body = json.dumps({"prompt": text[:400_000]}).encode()
    tokens = json.loads(request(f"{router.url}/tokenize", body)[1])["tokens"]
    for start in range(0, len(tokens) - PROMPT_TOKENS, PROMPT_TOKENS):
        yield tokens[start : start + PROMPT_TOKENS]


def counts(experts: list[Node]) -> Counts:
    return Counter(
        {
            (int(sample.labels["layer"]), index, int(sample.labels["expert"])): int(sample.value)
            for index, node in enumerate(experts)
            for sample in node.samples("expert_tokens_total")
        }
    )


def balances(window: Counts, nodes: int) -> tuple[float, float]:
    """Returns the ratio of the nodes' mean tokens to the busiest node's, averaged over the layers:
    as run, and with experts placed in round robin."""
    layers = {layer for layer, _, _ in window}
    run, dealt = ({layer: [0] * nodes for layer in layers} for _ in range(2))
    for (layer, node, expert), tokens in window.items():
        run[layer][node] += tokens
        dealt[layer][expert % nodes] += tokens
    both = [[statistics.mean(x) / max(x) for x in loads.values()] for loads in [run, dealt]]
    return statistics.mean(both[0]), statistics.mean(both[1])


def follow(router: Node, experts: list[Node], text: str, windows: int) -> str:
    """Sends text until `windows` windows have begun after the allowed time. Returns the table's
    cells."""
    source, began, before = prompts(router, text), time.monotonic(), counts(experts)
    ordered, rows = router.metric("copies_ordered_total"), list[tuple[float, float, float]]()
    while len(steady := [row for row in rows if row[0] >= ALLOWED_SECONDS]) < windows:
        start = time.monotonic() - began
        for _ in range(WINDOW_TOKENS // PROMPT_TOKENS):
            granite.complete(router, next(source), 1)
        after = counts(experts)
        rows.append((start, *balances(after - before, len(experts))))
        before = after
    missed = [index for index, row in enumerate(rows) if row[1] < TARGETS[len(experts)]]
    held = rows[missed[-1] + 1 :] if missed else rows
    cells = [
        f"{statistics.mean(row[2] for row in steady):.3f}",
        f"{rows[0][1]:.3f}",
        f"{statistics.mean(row[1] for row in steady):.3f}",
        f"{min(row[1] for row in steady):.3f}",
        f"{held[0][0]:.0f}" if held else "never",
        f"{router.metric('copies_ordered_total') - ordered:.0f}",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, required=True, help="wikitext-2's test.txt")
    parser.add_argument("--chinese", type=Path, required=True, help="mgsm_zh.tsv")
    parser.add_argument("--nodes", type=int, nargs="+", default=[*TARGETS], choices=TARGETS)
    parser.add_argument("--windows", type=int, default=2)
    options = parser.parse_args()
    library = sorted(Path(argparse.__file__).parent.glob("[a-z]*.py"))
    prose, code = options.prose.read_text(), "".join(path.read_text() for path in library[:20])
    texts = [("prose", prose), ("Chinese", options.chinese.read_text()), ("code", code)]
    print("| Nodes | Text | Round robin | First window | Mean | Worst | Met from, s | Copies |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for nodes in options.nodes:
        with Cluster() as cluster:
            cluster.etcd()
            cluster.node("track", *NO_CACHE_OR_DRAFTS)
            router, experts = granite.start(cluster, nodes, 1)
            for name, text in texts:
                cells = follow(router, experts, text, options.windows)
                print(f"| {nodes} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
