"""What schemas and adapters cost on Granite: python -m benches.features"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
from safetensors.numpy import save_file

from tests.harness import GRANITE, Node, request, serve
from tests.schemas import SCHEMAS, Schema

from .workloads import NO_CACHE_OR_DRAFTS, Comparison, alternate, arrivals, passages

ADAPTERS, RANK, LAYERS, WIDTH, KEYS, EXPERTS, INNER = 8, 16, 24, 1024, 512, 32, 512
TOKENS = 48


def count_valid(node: Node) -> None:
    def ask(case: tuple[str, Schema]) -> list[bool]:
        topic, schema = case
        messages = [{"role": "user", "content": f"Make up {topic}, as JSON."}]
        answers = []
        for seed in range(10):
            body = {"messages": messages, "guided_json": schema, "seed": seed, "max_tokens": 200}
            reply = request(f"{node.url}/v1/chat/completions", json.dumps(body).encode())[1]
            answers += json.loads(reply)["choices"]
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        ended = [each["message"]["content"] for each in answers if each["finish_reason"] == "stop"]
        return [validator.is_valid(json.loads(text)) for text in ended]

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        valid = [each for results in pool.map(ask, SCHEMAS.items()) for each in results]
    print(f"Of {10 * len(SCHEMAS)} answers, {len(valid)} stopped: {sum(valid)} valid.")


def decode_speeds(node: Node) -> tuple[float, float]:
    """Returns tokens per second with the schemas, and right after each for as many without."""
    tokens, seconds = 0, [0.0, 0.0]
    for topic, schema in SCHEMAS.items():
        prompt, options = f"{topic}, as JSON:", {"seed": 1, "logprobs": 0}
        bound = arrivals(node, prompt, TOKENS, guided_json=schema, ignore_eos=False, **options)
        # The first time is the request's, and the last that of the end.
        count = len(bound) - 2
        for side, times in enumerate([bound, arrivals(node, prompt, count, **options)]):
            seconds[side] += times[-1] - times[1]
        tokens += count - 1
    return tokens / seconds[0], tokens / seconds[1]


def write_adapter(folder: Path, seed: int, with_experts: bool) -> None:
    sides = {"q": WIDTH, "k": KEYS, "v": KEYS, "o": WIDTH}
    modules = {f"self_attn.{name}_proj": (RANK, WIDTH, outputs) for name, outputs in sides.items()}
    if with_experts:
        modules["block_sparse_moe.experts.base_layer"] = (EXPERTS * RANK, WIDTH, 2 * INNER)
        modules["block_sparse_moe.experts"] = (EXPERTS * RANK, INNER, WIDTH)
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(LAYERS):
        for name, (ranks, inputs, outputs) in modules.items():
            for factor, shape in {"A": (ranks, inputs), "B": (outputs, ranks)}.items():
                values = random.standard_normal(shape, np.float32) * 0.005
                tensors[f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"] = (
                    values.astype(np.float16)
                )
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": "0.22.0", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def throughput(node: Node, models: list[str]) -> float:
    prompts, began = passages(len(models), 4), time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda p, model: arrivals(node, p, TOKENS, model=model), prompts, models))
    return len(models) * TOKENS / (time.perf_counter() - began)


def time_adapters(rounds: int) -> None:
    kinds = {"attention": False, "experts": True}
    with tempfile.TemporaryDirectory() as folder:
        names = {kind: [f"{kind}{index}" for index in range(ADAPTERS)] for kind in kinds}
        for kind, with_experts in kinds.items():
            for seed, name in enumerate(names[kind]):
                write_adapter(Path(folder, name), seed, with_experts)
        flags = [f"--adapter={name}={folder}/{name}" for each in names.values() for name in each]
        with serve(GRANITE, *NO_CACHE_OR_DRAFTS, *flags) as node:
            for name in sorted(names["attention"] + names["experts"]):
                arrivals(node.ready(), [1], 1, model=name)
            for copies in [1, 2]:
                mixes = names | {"none": ["m"] * ADAPTERS}
                runs = {
                    kind: partial(throughput, node, mix * copies) for kind, mix in mixes.items()
                }
                found = alternate(runs, rounds)
                for kind in kinds:
                    comparison = Comparison(found[kind], found["none"])
                    print(
                        f"| Adapters of {kind}, {copies * ADAPTERS} streams | {comparison} |",
                        flush=True,
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["schemas", "adapters"])
    options = parser.parse_args()
    print("| Tokens/s | With | Without | Ratio | Range |")
    if options.only != "schemas":
        time_adapters(options.rounds)
    if options.only != "adapters":
        with serve(GRANITE, *NO_CACHE_OR_DRAFTS) as node:
            bound, free = zip(
                *(decode_speeds(node.ready()) for _ in range(options.rounds)), strict=True
            )
            print(f"| A schema, one stream | {Comparison(bound, free)} |")
            count_valid(node)


if __name__ == "__main__":
    main()
