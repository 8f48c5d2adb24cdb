"""Maps over plain Python items."""

import json
import os
import select
import subprocess
import sys
import termios
import time
import timeit
import traceback
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness import WORKERS, Figures, digest, expect, main, shared_file, timed
from tools import TOOLS, Task, executor_on, race, warm


@dataclass
class Point:
    name: str
    x: float
    y: float


def square(x):
    return x * x


def multiply(x, y):
    return x * y


def price(order):
    return {"id": order["id"], "name": order["name"].upper(), "total": order["count"] * 2.5}


def shout(text):
    return text.upper()


def mirror(point):
    return Point(point.name, point.y, point.x)


def spin(loops):
    total = 0
    for step in range(loops):
        total = (total + step) % 1009
    return total


def burn(seconds):
    """As long in any process. `spin` takes up to a tenth more or less from one to the next."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        spin(500)
    return seconds


def nap(x):
    time.sleep(0.01)
    return x


def square_or_raise(every, x):
    if x % every == 0:
        raise ValueError(f"cannot square {x}")
    return x * x


def caught(fn, x):
    """What a user of a pool without `on_error` writes, to keep the error and its traceback."""
    try:
        return fn(x)
    except ValueError as error:
        return error, traceback.format_exc()


def numbers(count):
    return list(range(count))


def loops_for(seconds: float) -> int:
    """How far `spin` counts in that time. It is measured once, so all contenders get equal work."""

    def calibrate(path):
        best = min(timeit.repeat(partial(spin, 100_000), number=1, repeat=30))
        path.write_text(str(100_000 / best))

    return round(seconds * float(shared_file("loops-a-second", calibrate).read_text()))


def squares(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, square, lambda: numbers(size), **settings)


def generator(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, square, lambda: (x for x in range(size)), **settings)


def pairs(tool: str, size: int) -> Figures:
    return race(tool, multiply, lambda: [(x, x + 1) for x in range(size)], call="starmap")


def dicts(tool: str, size: int, **settings: Any) -> Figures:
    def orders() -> list[dict[str, Any]]:
        return [{"id": x, "name": f"item {x}", "count": x % 7} for x in range(size)]

    return race(tool, price, orders, **settings)


def strings(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, shout, lambda: [f"line {x} of some text" for x in range(size)], **settings)


def dataclasses(tool: str, size: int, **settings: Any) -> Figures:
    return race(tool, mirror, lambda: [Point(f"p{x}", x, x / 2) for x in range(size)], **settings)


def even_work(tool: str, size: int, item_seconds: float, **settings: Any) -> Figures:
    loops = loops_for(item_seconds)
    return race(tool, spin, lambda: [loops + x % 7 for x in range(size)], **settings)


def clocked_work(tool: str, size: int, item_seconds: float, **settings: Any) -> Figures:
    return race(tool, burn, lambda: [item_seconds] * size, **settings)


def heavy_tail(tool: str, size: int, **settings: Any) -> Figures:
    heavy = [loops_for(0.1)] * max(WORKERS, size * 24 // 20_000)
    return race(tool, spin, lambda: [x % 3 for x in range(size)] + heavy, **settings)


def failing(tool: str, size: int, every: int) -> Figures:
    fn: Task = partial(square_or_raise, every)

    def successes(results: list[Any]) -> list[int | None]:
        return [result if isinstance(result, int) else None for result in results]

    if tool == "flexiq-mp":
        return race(tool, fn, lambda: numbers(size), successes, on_error="collect")
    return race(tool, partial(caught, fn), lambda: numbers(size), successes)


def small_calls(tool: str, size: int, **settings: Any) -> Figures:
    calls = [[x, x + 1, x + 2, x + 3] for x in range(size)]
    with TOOLS[tool](**settings) as run:
        seconds, results = timed(lambda: [run(square, items) for items in calls])
    return {"seconds": seconds, "answer": digest(results)}


def many_workers(tool: str, size: int, workers: int) -> Figures:
    items = numbers(size)
    with TOOLS[tool](workers=workers) as run:
        seconds, results = timed(lambda: run(nap, items))
    expect(results == items, "each item back")  # A serial run would sleep for minutes.
    return {"seconds": seconds, "ideal": size * 0.01 / workers}


def workflow(tool: str, size: int) -> Figures:
    if tool != "flexiq-mp":
        with TOOLS[tool]() as run:
            seconds, total = timed(lambda: sum(run(square, numbers(size))))
        return {"seconds": seconds, "answer": digest(total)}

    import flexiq_mp as fq

    steps = (
        fq.Workflow("squares")
        .step("numbers", numbers, args=(size,))
        .fan_out("square", square, after="numbers", max_children=None)
        .fan_in("sum", sum, after="square")
    )
    # An executor opens its store before it has workers, so here the store's creation is not timed.
    with executor_on("local") as executor:
        warm(partial(fq.map, executor=executor))
        seconds, total = timed(lambda: executor.submit_workflow(steps).result())
    return {"seconds": seconds, "answer": digest(total)}


def named_run(tool: str, size: int, finished: bool = False) -> Figures:
    if tool == "serial":
        return squares(tool, size)
    if finished:
        first_run = json.dumps({"workload": "named_run", "tool": tool, "size": size})
        subprocess.run([sys.executable, __file__, first_run], check=True)

    import flexiq_mp as fq

    run = partial(fq.map, workers=WORKERS)
    warm(partial(run, store="warm.db"))
    items = numbers(size)
    seconds, results = timed(lambda: run(square, items, store="job.db", run_id="squares"))
    return {"seconds": seconds, "answer": digest(results)}


def in_terminal(tool: str, size: int, **settings: Any) -> Figures:
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(terminal, "w") as stderr, redirect_stderr(stderr):
        figures = squares(tool, size, **settings)
        drawn = bool(select.select([screen], [], [], 0.1)[0])
    expect(drawn == settings.get("progress", False), "a bar when asked for, and only then")
    return figures


if __name__ == "__main__":
    main(globals())
