"""The GGUF files that a benchmark times: the user's own, and shapes with random weights."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import GGMLQuantizationType as Type

from .gguf_families import FAMILIES
from .gguf_shape import MIXES
from .random_gguf import RandomFile, write

SHAPES: dict[str, Callable[[RandomFile], None]] = {**MIXES, **FAMILIES}


def in_8_bits(name: str, file: RandomFile) -> None:
    file.only_type = Type.Q8_0
    SHAPES[name](file)


SHAPES["qwen3-Q8_0"] = partial(in_8_bits, "qwen3-Q4_K_M")
SHAPES |= {f"{name}-Q8_0": partial(in_8_bits, name) for name in ["qwen3-next", "deepseek-v3"]}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=[])
    parser.add_argument("--tokenizer", type=Path, help="a GGUF file, for the shapes")


def models(options: argparse.Namespace) -> Iterator[Path]:
    """A shape's file lasts until the next one is asked for."""
    yield from options.files
    for name in options.shapes:
        with TemporaryDirectory() as folder:
            yield write(Path(folder) / f"{name}.gguf", SHAPES[name], options.tokenizer)
