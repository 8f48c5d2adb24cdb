"""The CPU time that the calling process, where the coordinator lives, spends feeding workers."""

import time
from typing import Any

from harness import MB, WORKERS, Figures, expect, main, timed
from tools import TOOLS, Task


def echo(x):
    return x


def nap(x):
    time.sleep(0.01)
    return x


def cost(tool: str, fn: Task, items: list[Any], **settings: Any) -> tuple[float, float]:
    """Wall seconds and this process's CPU seconds, for a function that returns its item."""

    def call() -> tuple[list[Any], float]:
        start = time.process_time()
        return run(fn, items), time.process_time() - start

    with TOOLS[tool](**settings) as run:
        seconds, (results, cpu) = timed(call)
    expect(results == items, "each item back")
    return seconds, cpu


def per_batch(tool: str, size: int, pool: str) -> Figures:
    # With no room to queue, a parent of one slot holds one item, so each batch is one item.
    seconds, cpu = cost(tool, echo, list(range(size)), pool=pool, throttle=[WORKERS, 1, 0])
    return {"seconds": seconds, "cpu": cpu / size * 1e6}


def per_byte(tool: str, size: int, pool: str) -> Figures:
    item_bytes = 4 * MB
    items = [bytes([index % 256]) * item_bytes for index in range(size)]
    seconds, cpu = cost(tool, echo, items, pool=pool)
    return {"seconds": seconds, "cpu": cpu / (2 * size * item_bytes) * 1e9}


def per_busy_core(tool: str, size: int, pool: str) -> Figures:
    seconds, cpu = cost(tool, nap, list(range(size)), pool=pool)
    return {"seconds": seconds, "cores": size * 0.01 / cpu}


if __name__ == "__main__":
    main(globals())
