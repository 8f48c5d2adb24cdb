"""Maps over NumPy arrays."""

import os
import time
import zlib
from functools import partial
from typing import Any

import numpy as np
import psutil
from harness import MB, WORKERS, Figures, expect, main
from tools import TOOLS, race

FLOATS_PER_MB = MB // 8


def total(array):
    return float(array.sum())


def double(array):
    return array * 2


def window_total(table, start):
    return float(table[start : start + 1000].sum())


def memory_after_reading(table, _):
    table.sum()
    time.sleep(0.1)  # Lets the other worker read it too.
    memory = psutil.Process().memory_full_info()
    return os.getpid(), (memory.pss, memory.uss)


def filled(count: int, length: int) -> list[np.ndarray]:
    ramp = np.arange(length, dtype=float)
    return [ramp + index for index in range(count)]


def checksums(arrays: list[np.ndarray]) -> list[int]:
    return [zlib.crc32(array) for array in arrays]


def large_in(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, total, lambda: filled(size, 8 * FLOATS_PER_MB), **settings)


def large_in_and_out(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, double, lambda: filled(size, 8 * FLOATS_PER_MB), checksums, **settings)


def small(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, double, lambda: filled(size, 16), checksums, **settings)


def captured(tool: str, size: int, **settings: Any) -> Figures:
    """`size` is the table's megabytes. A partial is the one capture that every pool can send."""
    table = np.arange(size * FLOATS_PER_MB, dtype=float)
    starts = list(range(0, len(table), len(table) // 2000))
    return race(tool, partial(window_total, table), lambda: starts, **settings)


def copies_of_captured(tool: str, size: int) -> Figures:
    """How much the workers grow, in copies of the table, once each has read all of it."""
    table = np.arange(size * FLOATS_PER_MB, dtype=float)
    with TOOLS[tool]() as run:
        before = dict(run(partial(memory_after_reading, np.zeros(1)), range(8)))
        after = dict(run(partial(memory_after_reading, table), range(8)))
    expect(len(after) == WORKERS and after.keys() == before.keys(), "the same two workers")
    pss, uss = (np.sum([*after.values()], 0) - np.sum([*before.values()], 0)) / table.nbytes
    return {"pss": pss, "uss": uss}


if __name__ == "__main__":
    main(globals())
