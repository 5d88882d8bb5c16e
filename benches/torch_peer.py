"""What PyTorch and transformers reach on the same device. gpu.py runs this and reads its JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers


def seconds(device: str, call: Callable[[], object], calls: int, rounds: int = 7) -> float:
    """Returns the seconds of one call, in the median round."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def copy_bytes_per_second(device: str) -> float:
    """Counts the bytes read and those written."""
    source = torch.ones(1 << 30, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return float(2 * source.numel() / seconds(device, lambda: target.copy_(source), 10))


def grouped_seconds(device: str, shape: dict[str, int], tokens: int) -> float:
    """Times the two bare products, on rows that are already sorted: no gather, SwiGLU or
    combine."""
    experts, width, inner = shape["experts"], shape["width"], shape["inner"]
    chosen = torch.rand(tokens, experts, device=device).topk(shape["top_k"]).indices.flatten()
    ends = chosen.bincount(minlength=experts).cumsum(0).int()

    def product(inputs: int, outputs: int) -> float:
        rows = torch.randn(len(chosen), inputs, dtype=torch.bfloat16, device=device)
        weights = torch.randn(experts, outputs, inputs, dtype=torch.bfloat16, device=device).mT
        return seconds(device, lambda: torch._grouped_mm(rows, weights, offs=ends), 10)

    return product(width, 2 * inner) + product(inner, width)


def decode_tokens_per_second(device: str, config_path: Path, tokens: int) -> float:
    config = transformers.AutoConfig.for_model(**json.loads(config_path.read_text()))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.tensor([[5]], device=device)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return tokens / seconds(device, lambda: model.generate(prompt, **options), 1, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parts = parser.add_subparsers(dest="part", required=True)
    products, decode = parts.add_parser("products"), parts.add_parser("decode")
    products.add_argument("shape", type=json.loads)
    products.add_argument("tokens", type=int, nargs="+")
    decode.add_argument("config", type=Path)
    decode.add_argument("tokens", type=int)
    options = parser.parse_args()
    device, tokens = options.device, options.tokens
    report: dict[str, object] = {}
    if options.part == "products":
        report["copy"] = copy_bytes_per_second(device)
        report["grouped"] = {n: grouped_seconds(device, options.shape, n) for n in tokens}
    else:
        report["versions"] = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
        report["decode"] = decode_tokens_per_second(device, options.config, tokens)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
