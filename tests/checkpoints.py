"""Reads and writes safetensors files, with any of the types that checkpoints use."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

TYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I32": np.int32,
    "I64": np.int64,
    "I8": np.int8,
    "U8": np.uint8,
}
# A tensor's type and shape.
Layout = tuple[str, Sequence[int]]


def read_tensors(folder: Path, file: str = "model.safetensors") -> dict[str, Any]:
    data = (folder / file).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[start:][slice(*it["data_offsets"])], TYPES[it["dtype"]]).reshape(
            it["shape"]
        )
        for name, it in header.items()
    }


def write_files(
    folder: Path,
    layouts: Mapping[str, Layout],
    content: Callable[[str], Iterable[Any]],
    files: int = 1,
) -> None:
    """Writes `files` files, with an index if several. `content` gives a tensor's bytes."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    sizes = {
        name: math.prod(shape) * np.dtype(TYPES[kind]).itemsize
        for name, (kind, shape) in layouts.items()
    }
    total, done, places = sum(sizes.values()), 0, {}
    for name, size in sizes.items():
        part = f"-{done * files // total + 1:05}-of-{files:05}" * (files > 1)
        places[name], done = f"model{part}.safetensors", done + size
    for place in set(places.values()):
        header, end = {}, 0
        for name in (name for name in layouts if places[name] == place):
            (kind, shape), offsets = layouts[name], [end, end := end + sizes[name]]
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with (folder / place).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(piece for name in header for piece in content(name))
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_tensors(folder: Path, tensors: Mapping[str, Any], files: int = 1) -> None:
    kinds = {np.dtype(dtype): kind for kind, dtype in TYPES.items()}
    layouts = {name: (kinds[values.dtype], values.shape) for name, values in tensors.items()}
    write_files(folder, layouts, lambda name: [tensors[name].tobytes()], files)
