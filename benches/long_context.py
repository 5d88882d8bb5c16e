"""A long prompt and the tokens after it, beside llama.cpp and ik_llama.cpp on the same GGUF files.

benches/README.md says how to build the peers and run this.
"""

import argparse
import random
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.harness import serve

from .compare import Q8_CACHE
from .gguf_models import add_model_flags, models
from .workloads import NO_CACHE_OR_DRAFTS, THREADS, VOCABULARY, arrivals, table_row

SETTINGS = {
    "llama.cpp": ["-fa on", f"-fa on {Q8_CACHE}"],
    "ik_llama.cpp": ["-rtr -muge -mqkv", f"-rtr -muge -mqkv {Q8_CACHE}"],
}
DECODED_TOKENS = 64


@dataclass(frozen=True)
class Speeds:
    prefill: float
    decode: float

    def cells(self) -> list[str]:
        return [f"{self.prefill:.1f}", f"{self.decode:.1f}"]


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    flags: str

    def speeds(self, model: Path, tokens: int) -> Speeds | None:
        """Returns `None` if the peer cannot run the model with these flags."""
        sizes = f"-c {tokens + 256} -npp {tokens} -ntg {DECODED_TOKENS} -npl 1 -t {THREADS}"
        command: list[Path | str] = [self.programs / "llama-batched-bench", "-m", model]
        done = subprocess.run([*command, *f"{sizes} {self.flags}".split()], capture_output=True)
        lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        rows = [
            line.split("|") for line in lines if line.replace(" ", "").startswith(f"|{tokens}|")
        ]
        return Speeds(float(rows[0][6]), float(rows[0][8])) if rows else None


def own_speeds(model: Path, tokens: int, kv_format: str) -> Speeds:
    with serve(model, *NO_CACHE_OR_DRAFTS, "--kv-format", kv_format) as node:
        prompt = random.choices(range(VOCABULARY), k=tokens)
        times = arrivals(node.ready(), prompt, DECODED_TOKENS + 1, temperature=0, logprobs=0)
    return Speeds(tokens / (times[1] - times[0]), DECODED_TOKENS / (times[-1] - times[1]))


def best_peers(model: Path, peers: list[Peer], tokens: int) -> set[Peer]:
    """Returns the settings that are fastest at prefill and at decode, on a shorter prompt."""
    trials = {peer: found for peer in peers if (found := peer.speeds(model, tokens))}
    for peer, found in trials.items():
        print(
            table_row(model.stem, tokens, f"{peer.name} {peer.flags}", *found.cells()), flush=True
        )
    prefill = sorted(trials, key=lambda peer: trials[peer].prefill)
    return {*prefill[-1:], *sorted(trials, key=lambda peer: trials[peer].decode)[-1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--ik-llama-cpp", type=Path, help="its build/bin folder")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16_000])
    parser.add_argument("--trial-tokens", type=int, default=3000, help="0 runs every setting")
    parser.add_argument("--kv-formats", nargs="*", default=["f16", "q8"])
    options = parser.parse_args()
    folders = {"llama.cpp": options.llama_cpp, "ik_llama.cpp": options.ik_llama_cpp}
    peers = [Peer(name, at, it) for name, at in folders.items() if at for it in SETTINGS[name]]
    print("| File | Context | Engine | Prefill, tokens/s | Decode, tokens/s |")
    for model in models(options):
        chosen = best_peers(model, peers, options.trial_tokens) if options.trial_tokens else peers
        for tokens in options.tokens:
            row = partial(table_row, model.stem, tokens)
            for kv_format in options.kv_formats:
                own = own_speeds(model, tokens, kv_format)
                print(row(f"Trackyard {kv_format}", *own.cells()), flush=True)
            for peer in chosen:
                found = peer.speeds(model, tokens)
                cells = found.cells() if found else ["failed"]
                print(row(f"{peer.name} {peer.flags}", *cells), flush=True)


if __name__ == "__main__":
    main()
