"""The speed of this machine's memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def read_rate(threads: int) -> float:
    """Bytes per second that a plain loop gets from memory."""
    arrays = [np.ones(512 << 20, np.uint8) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda array: [array.max() for _ in range(8)], arrays))
    return 8 * sum(array.nbytes for array in arrays) / (time.perf_counter() - start)
