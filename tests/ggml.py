"""Random tensors in any of llama.cpp's types."""

from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# The `gguf` package cannot quantize to these types, so their blocks are random bytes. An entry has
# the offset of a block's f16 scale, and the mean level if a scale for the offsets follows that one.
SCALES: dict[Type, tuple[int, float | None]] = {
    Type.Q2_K: (80, 1.5),
    Type.Q3_K: (108, None),
    Type.Q4_K: (0, 7.5),
    Type.Q5_K: (0, 15.5),
    Type.Q6_K: (208, None),
    Type.IQ1_M: (48, None),
} | {
    Type[f"IQ{name}"]: (0, None) for name in ["1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S", "4_XS"]
}


def set_scales(blocks: Any, kind: Type, scales: Any) -> None:
    at = SCALES[kind][0]
    if kind == Type.IQ1_M:
        # Its scale is the top nibbles of four words.
        nibbles = int(scales.view(np.uint16)[0]) >> np.arange(0, 16, 4) & 0xF
        blocks[:, at + 1 :: 2] = blocks[:, at + 1 :: 2] & 0xF | nibbles << 4
    else:
        blocks[:, at : at + 2 * len(scales)] = scales.view(np.uint8)


def random_tensor(random: Any, kind: Type, shape: Sequence[int], gain: float = 1) -> Any:
    """Returns a matrix whose outputs are about `gain` times its inputs, or a vector near one."""
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    deviation = gain * shape[-1] ** -0.5
    if kind not in SCALES:
        return gguf.quants.quantize(random.normal(0, deviation, shape).astype(np.float32), kind)
    mean, (length, size) = SCALES[kind][1], gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(np.prod(shape) // length, size), dtype=np.uint8)
    scales, sample = np.array([1.0, mean] if mean else [1.0], np.float16), blocks[:4096]
    set_scales(sample, kind, scales)
    factor = deviation / gguf.quants.dequantize(sample, kind).std()
    set_scales(blocks, kind, (scales.astype(float) * factor).astype(np.float16))
    return blocks.reshape(*shape[:-1], -1)
