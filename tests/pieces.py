"""Reads a compressed checkpoint by `docs/compression.md` alone, so that version 1 cannot drift."""

import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from blake3 import blake3

from .checkpoints import read_tensors

CHUNK_BYTES = 1 << 20


def read_checked(folder: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    sums = {}
    for file in set(
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    ):
        own, data = read_tensors(folder, file), (folder / file).read_bytes()
        for name, values in own.items():
            raw = values.tobytes()
            chunks = enumerate(raw[at : at + CHUNK_BYTES] for at in range(0, len(raw), CHUNK_BYTES))
            sums[name] = "".join(
                blake3(f"{name} {n}\n".encode() + it).hexdigest(8) for n, it in chunks
            )
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        assert header["__metadata__"]["trackyard_checksums"] == "".join(
            map(sums.__getitem__, sorted(own))
        )
        tensors |= own
    section = json.loads((folder / "config.json").read_text())["trackyard_compression"]
    digest = blake3("".join(map(sums.__getitem__, sorted(sums))).encode()).hexdigest()
    assert (section["version"], section["digest"]) == (1, digest)
    return tensors


def fields(rows: Any, bits: int, count: int) -> Any:
    unpacked = np.unpackbits(rows, axis=1, bitorder="little")[:, : bits * count]
    return unpacked.reshape(len(rows), count, bits) @ (1 << np.arange(bits))


def decode(kind: str, rows: Any, inputs: int, palette: Any) -> Any:
    if kind == "floats":
        return rows.astype(np.float32)
    bits, spans = int(kind[-1]), -(-inputs // 32)
    codes, rest = fields(rows, bits, 32 * spans), rows[:, 4 * bits * spans :].copy()
    if palette is None:
        levels = codes.astype(np.int8) if kind == "q8" else codes - 8
        scales = rest.view(np.float16).astype(np.float32)
    else:
        row_scales = rest[:, -2:].copy().view(ml_dtypes.bfloat16).astype(np.float32)
        levels, scales = palette[0][codes], palette[1][fields(rest, 4, spans)] * row_scales
    return (levels * scales.repeat(32, axis=1))[:, :inputs]


def as_floats(folder: Path, shapes: dict[str, Any]) -> dict[str, Any]:
    """Decodes the weights and merges any recovery adapter into them. The gate and up projections
    must be neighbours in one tensor."""
    stored = read_checked(folder)
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name, rows in stored.items():
        parts = re.fullmatch(r"((.+)\[(\d+):\d+,0:(\d+)\]):(\w+)", name)
        assert parts, name
        piece, tensor, first, inputs, kind = parts.groups()
        if kind == "expand":
            values = rows.astype(np.float32) @ stored[f"{piece}:shrink"].astype(np.float32)
        elif kind in ("shrink", "palette"):
            continue
        else:
            values = decode(kind, rows, int(inputs), stored.get(f"{piece}:palette"))
        tensors[tensor].reshape(-1, int(inputs))[int(first) :][: len(values)] += values
    return tensors
