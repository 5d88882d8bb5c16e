"""A GPU on the host, for tests only.

It stands in for NVIDIA's driver, NVRTC and NCCL, so that the unchanged binary runs its `.cu`
files and its launch code. It knows nothing of speed, nor of how tensor cores round.
"""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from ..harness import BINARY

SOURCES = Path(__file__).parent


def build(library: Path, *arguments: object) -> None:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = "-std=c++17 -O2 -Wall -Werror -U_FORTIFY_SOURCE -fno-semantic-interposition -fPIC"
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["c++", *flags.split(), "-shared", f"-Wl,-soname,{library.name}", "-o", partial]
        subprocess.run([*map(str, command), *map(str, arguments)], check=True)
        partial.rename(library)


@cache
def folder() -> Path:
    """Builds the current sources, and returns the folder with `driver/`, `nvrtc/` and `nccl/`."""
    texts = [path.read_bytes() for path in sorted(SOURCES.glob("*.*"))]
    built = BINARY.parents[1] / "emulator" / hashlib.sha256(b"".join(texts)).hexdigest()[:12]
    driver = built / "driver" / "libcuda.so"
    build(driver, *(SOURCES / f"{name}.cpp" for name in ["driver", "memory", "threads"]))
    paths = [f'-DSOURCES="{SOURCES}"', f'-DDRIVER="{driver}"']
    build(built / "nvrtc" / "libnvrtc.so", SOURCES / "nvrtc.cpp", *paths)
    build(built / "nccl" / "libnccl.so", SOURCES / "nccl.cpp", driver)
    return built


def emulated(**settings: object) -> dict[str, str]:
    """The environment of a process that finds this GPU. driver.cpp reads the settings."""
    return {
        "LD_LIBRARY_PATH": ":".join(f"{folder()}/{name}" for name in ["driver", "nvrtc", "nccl"]),
        "TRACKYARD_KERNEL_CACHE": f"{folder()}/kernels",
        **{f"EMULATOR_{name.upper()}": str(value) for name, value in settings.items()},
    }
