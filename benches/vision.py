"""The first token for one image, beside transformers and llama.cpp: python -m benches.vision

benches/README.md says how to run this. Every round has a new image, so that no cache helps.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import openai
import torch
import transformers
from PIL import Image

from tests.harness import SMOLVLM, Node, Process, free_port, serve
from tests.pictures import for_transformers, message, noise

from .workloads import Comparison, alternate, arrivals

QUESTION = "What is in this image?"
SEEDS = itertools.count()
Prompt = Callable[[Image.Image], int]


def through(client: openai.OpenAI, image: Image.Image) -> int:
    turns = message(image, QUESTION)
    reply = client.chat.completions.create(model="m", messages=turns, max_tokens=1, temperature=0)
    assert reply.usage
    return reply.usage.prompt_tokens


def in_transformers(dtype: Any) -> Prompt:
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)

    def prompt(image: Image.Image) -> int:
        inputs = for_transformers(processor, [image, QUESTION], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return int(inputs.input_ids.shape[1])

    return prompt


def in_llama_cpp(stack: ExitStack, options: argparse.Namespace) -> Prompt:
    flags = ("-m", options.gguf, "--mmproj", options.mmproj, "--port", port := free_port())
    server = Process(options.llama_cpp / "llama-server", *flags, "-t", os.cpu_count())
    stack.enter_context(server).wait_for_log("listening on")
    time.sleep(5)
    return partial(through, openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"))


def photo() -> Image.Image:
    return noise(1024, 768, next(SEEDS))


def seconds(prompt: Prompt) -> float:
    image, began = photo(), time.perf_counter()
    prompt(image)
    return time.perf_counter() - began


def longest_pause(node: Node) -> float:
    """Returns the longest pause of a stream that outlasts a request with an image."""
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(arrivals, node, "Once", 1500)
        through(node.client(), photo())
        assert not stream.done()
        return max(b - a for a, b in itertools.pairwise(stream.result()[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="the folder with its programs"
    )
    parser.add_argument("--gguf", type=Path, required=True, help="SmolVLM's text model")
    parser.add_argument("--mmproj", type=Path, required=True, help="its encoder")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        node = stack.enter_context(serve(SMOLVLM, "--draft-tokens=0")).ready()
        prompts: dict[str, Prompt] = {
            "Trackyard": partial(through, node.client()),
            "transformers, float32": in_transformers(torch.float32),
            "transformers, bfloat16": in_transformers(torch.bfloat16),
            "llama.cpp": in_llama_cpp(stack, options),
        }
        tokens = {name: prompt(photo()) for name, prompt in prompts.items()}
        runs = {name: partial(seconds, prompt) for name, prompt in prompts.items()}
        times = alternate(runs, options.rounds)
        for name, own in times.items():
            ratios = Comparison(own, times["Trackyard"]).ratios
            spread = f"{median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f})"
            print(f"| {name} | {tokens[name]} | {median(own):.1f} | {spread} |", flush=True)
        print(f"another stream's longest pause: {longest_pause(node):.2f} s")


if __name__ == "__main__":
    main()
