"""Writes GGUF files with random weights."""

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.ggml import SCALES, random_tensor

# Small updates leave the choice of experts to the token, as in a trained model.
UPDATE_GAIN = 0.3
# The types that the `gguf` package quantizes slowly repeat after so many rows.
DISTINCT_ROWS = 1021
Kind = gguf.GGUFValueType
KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, list: Kind.ARRAY}


class RandomFile:
    # If this is set, all quantized tensors get it.
    only_type: Type | None = None

    def __init__(self, tokenizer: Path) -> None:
        self.fields, self.random = gguf.GGUFReader(tokenizer).fields, np.random.default_rng(0)

    def start(
        self,
        name: str,
        layers: int,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        values: int = 0,
    ) -> None:
        """Adds what all architectures have. A head has as many `values` as its width by default."""
        self.writer, self.width = gguf.GGUFWriter(None, name), width
        self.layers = [f"blk.{layer}" for layer in range(layers)]
        self.set("", block_count=layers, embedding_length=width, context_length=131_072)
        self.set("", feed_forward_length=3 * width)
        self.set("rope.", freq_base=1e6)
        self.set("attention.", head_count=heads, head_count_kv=kv_heads, key_length=head_width)
        self.set("attention.", value_length=values or head_width, layer_norm_rms_epsilon=1e-6)
        for key, field in self.fields.items():
            if key.startswith("tokenizer."):
                self.writer.add_key_value(key, field.contents(), *field.types[:2])
        vocabulary = len(self.fields["tokenizer.ggml.tokens"].data)
        self.add("token_embd", Type.Q4_K, vocabulary, width, gain=width**0.5)
        self.add("output", Type.Q6_K, vocabulary, width)

    def set(self, prefix: str, **keys: float | list[int]) -> None:
        for key, value in keys.items():
            name = f"{self.writer.arch}.{prefix}{key}"
            self.writer.add_key_value(name, value, KINDS[type(value)])

    def add(self, name: str, kind: Type, *shape: int, gain: float = 1) -> None:
        if self.only_type and kind != Type.F32:
            kind = self.only_type
        # llama.cpp's quantizer does the same for rows that are no whole number of Q4_K's blocks.
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Type.Q5_0
        if kind in SCALES or len(shape) == 1:
            data = random_tensor(self.random, kind, shape, gain)
        else:
            rows = min(DISTINCT_ROWS, math.prod(shape[:-1]))
            some = random_tensor(self.random, kind, (rows, shape[-1]), gain)
            data = np.resize(some, (*shape[:-1], some.shape[-1]))
        self.writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    def add_vectors(self, prefix: str, **lengths: int) -> None:
        for name, length in lengths.items():
            self.add(prefix + name, Type.F32, length)


def write(path: Path, fill: Callable[[RandomFile], None], tokenizer: Path) -> Path:
    """Writes a file that has the vocabulary of the GGUF file `tokenizer`."""
    fill(file := RandomFile(tokenizer))
    file.writer.write_header_to_file(path)
    file.writer.write_kv_data_to_file()
    file.writer.write_tensors_to_file()
    file.writer.close()
    return path
