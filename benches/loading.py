"""The time and the memory that loading a GGUF file takes."""

import argparse
import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from tests.harness import serve

from .gguf_models import add_model_flags, models
from .workloads import THREADS, alternate, table_row


def seconds_to_read(model: Path) -> float:
    """Returns how long all cores take to do no more than read the file into new memory."""
    buffer = mmap.mmap(-1, model.stat().st_size, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    with model.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        start, view, piece = time.perf_counter(), memoryview(buffer), 16 << 20
        places = range(0, len(view), piece)
        list(pool.map(lambda at: os.preadv(file.fileno(), [view[at : at + piece]], at), places))
        return time.perf_counter() - start


def load_row(model: Path, rounds: int) -> str:
    peaks = []

    def seconds_to_serve() -> float:
        start = time.perf_counter()
        with serve(model) as node:
            while not re.search(r"router-\w+ is ready", node.log()):
                assert node.process.poll() is None, node.log()
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            peaks.append(node.memory_bytes("VmHWM") / node.memory_bytes())
        return seconds

    # The first read warms the page cache.
    seconds_to_read(model)
    found = alternate({"serve": seconds_to_serve, "read": partial(seconds_to_read, model)}, rounds)
    size = model.stat().st_size / 1e9
    rates = [size / median(seconds) / THREADS for seconds in found.values()]
    return table_row(model.stem, *(f"{it:.2f}" for it in [size, *rates, max(peaks)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| File | GB | GB/s for each core | A bare read | Peak memory over held |")
    for model in models(options):
        print(load_row(model, options.rounds), flush=True)


if __name__ == "__main__":
    main()
