"""What parallel tracks, shared KV and windows save, on models with random weights.

Needs torch, tamm and matplotlib beside the tests' packages: python -m benches.tracks
"""

import argparse
import shutil
import statistics
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import safetensors.torch
import tamm.utils.json
from tamm.models.afm_text import AFMParallelTrackMoEConfig, AFMTextV7

from tests.harness import ROOT, Cluster, Node, serve

from .granite import behind_delay, complete
from .workloads import NO_CACHE_OR_DRAFTS

# The client calls /v1/completions deprecated.
warnings.filterwarnings("ignore", "deprecated")

LAYERS = 16
DEPTHS = [1, 2, 4, 8]
DELAYS_MS = [0, 1]
DECODE_TOKENS = 32
SPLIT = "split"


def checkpoint(folder: Path, config: Any) -> Path:
    folder.mkdir()
    weights = {name: t.bfloat16() for name, t in config.create_model().state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(tamm.utils.json.dumps(config))
    shutil.copy(ROOT / "tests/fixtures/pt-moe/tokenizer.json", folder)
    return folder


def parallel(depth: int, **options: object) -> Any:
    """Returns a parallel-track config. It is dense, so that no dispatch blurs the syncs."""
    return AFMParallelTrackMoEConfig(
        vocab_size=258,
        num_tracks=2,
        num_layers_per_track=LAYERS,
        num_layers_per_track_per_sync_point=depth,
        hidden_dim=256,
        attention_hidden_dim=128,
        num_heads=2,
        dense_feed_forward_hidden_dim=256,
        feed_forward_layer_pattern=("dense",),
        **options,
    )


def ordinary() -> Any:
    """Returns a config of `parallel`'s size: one track with the heads and inner width of both."""
    shape = {"vocab_size": 258, "hidden_dim": 256, "hidden_dim_scale_factor": 2}
    heads = {"num_heads": 4, "num_kv_heads": 4}
    return AFMTextV7.Config(num_layers=LAYERS, num_kv_reuse_layers=0, **shape, **heads)


def two_track_nodes(stack: ExitStack, model: Path, delay_ms: int) -> tuple[Node, Node]:
    """Starts a group of two track nodes. Returns the router and the lead."""
    cluster = stack.enter_context(Cluster())
    cluster.etcd()
    router, lead = (
        cluster.router(model, "--tracks=2"),
        cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1"),
    )
    lead.wait_for_log("waiting for a place")
    addresses = behind_delay(cluster, delay_ms) if delay_ms else []
    cluster.node("track", *NO_CACHE_OR_DRAFTS, "--threads=1", *addresses)
    return router.ready(), lead


def time_syncs(models: dict[str, Path], delay_ms: int, rounds: int) -> dict[str, list[float]]:
    """Returns each model's milliseconds per token: in all, and those of the lead in syncs."""
    samples: dict[str, list[list[float]]] = {name: [] for name in models}
    with ExitStack() as stack:
        groups = {name: two_track_nodes(stack, path, delay_ms) for name, path in models.items()}
        for _ in range(rounds):
            for name, (router, lead) in groups.items():
                before = lead.metric("sync_seconds_sum")
                times = [
                    complete(router, [65], DECODE_TOKENS),
                    lead.metric("sync_seconds_sum") - before,
                ]
                samples[name].append([1000 * value / DECODE_TOKENS for value in times])
    return {
        n: [statistics.median(side) for side in zip(*s, strict=True)] for n, s in samples.items()
    }


def plot(results: dict[int, dict[str, list[float]]], path: Path) -> None:
    figure, panels = plt.subplots(1, len(results), figsize=(8, 3), layout="constrained")
    for panel, (delay_ms, times) in zip(panels, results.items(), strict=True):
        panel.bar(
            [*times], [whole for whole, _ in times.values()], color="#b8c4d0", label="the rest"
        )
        panel.bar([*times], [sync for _, sync in times.values()], color="#c2452d", label="in syncs")
        panel.set_title(f"{delay_ms} ms added each way" if delay_ms else "loopback")
        panel.set_ylabel("ms per token")
    panels[-1].legend()
    figure.savefig(path, dpi=100)


def syncs(folder: Path, rounds: int, plot_path: Path) -> None:
    configs = {SPLIT: ordinary()} | {f"D = {d}": parallel(d) for d in DEPTHS}
    models = {name: checkpoint(folder / name, config) for name, config in configs.items()}
    results = {delay_ms: time_syncs(models, delay_ms, rounds) for delay_ms in DELAYS_MS}
    print("| Added each way | Model | ms per token | In syncs | Times less than split |")
    print("| --- | --- | --- | --- | --- |")
    for delay_ms, times in results.items():
        for name, (whole, sync) in times.items():
            ratio = times[SPLIT][1] / sync
            print(f"| {delay_ms} ms | {name} | {whole:.2f} | {sync:.2f} | {ratio:.1f} |")
    plot(results, plot_path)


def cache_bytes(node: Node, prompt_tokens: int) -> float:
    """Returns the bytes of KV cache in use once the prompt has run."""
    options: Any = {"max_tokens": 10_000, "stream": True, "extra_body": {"ignore_eos": True}}
    with node.client().completions.create(model="m", prompt=[65] * prompt_tokens, **options):
        node.wait(lambda: node.metric("track_tokens_total") > prompt_tokens, "a decode step", 600)
        return node.metric("kv_pages_used") * node.metric("kv_page_bytes")


def shared_kv(folder: Path, rounds: int) -> None:
    shape = {"vocab_size": 258, "hidden_dim": 512, "num_layers": 8, "num_heads": 8}
    configs = [AFMTextV7.Config(num_kv_reuse_layers=count, **shape) for count in [3, 0]]
    models = [checkpoint(folder / f"shared-{i}", config) for i, config in enumerate(configs)]
    with (
        serve(models[0], *NO_CACHE_OR_DRAFTS) as shared,
        serve(models[1], *NO_CACHE_OR_DRAFTS) as plain,
    ):
        memory = shared.ready().metric("kv_page_bytes") / plain.ready().metric("kv_page_bytes")
        ratios = [
            complete(shared, [65] * 1024, 1) / complete(plain, [65] * 1024, 1)
            for _ in range(rounds)
        ]
    sooner = 1 - statistics.median(ratios)
    print(
        f"3 of 8 layers share KV: {1 - memory:.1%} less KV memory, first token {sooner:.0%} sooner"
    )


def windows(folder: Path) -> None:
    used = []
    for pattern in [("local_rope",) * 3 + ("global_nope",), ("global_nope",)]:
        options = {"attention_layer_pattern": pattern, "local_attention_window_size": 512}
        with serve(checkpoint(folder / pattern[0], parallel(4, **options))) as node:
            used.append(cache_bytes(node.ready(), 8192))
    print(f"three windows of 512 per global layer, at 8,192 tokens: {used[0] / used[1]:.1%} of KV")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/tracks.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        syncs(Path(folder), options.rounds, options.plot)
        shared_kv(Path(folder), options.rounds)
        windows(Path(folder))


if __name__ == "__main__":
    main()
