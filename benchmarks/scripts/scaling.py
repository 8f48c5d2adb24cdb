"""Time per item, `status()` and `runs()` as a store's contents grow."""

import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from harness import WORKERS, Figures, expect, main, timed
from tools import executor_on, warm

import flexiq_mp as fq


def square(x):
    return x * x


def refuse(x):
    raise ValueError(x)


def add_one(x):
    return x + 1


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


@contextmanager
def warm_executor(**options: Any) -> Iterator[fq.Executor]:
    with executor_on("local", **options) as executor:
        warm(partial(fq.map, executor=executor))
        for run in executor.runs():
            executor.delete_run(run.id)
        yield executor


def microseconds(query: Callable[[], object]) -> float:
    return min(timeit.repeat(query, number=1, repeat=25)) * 1e6


def figures(seconds: float, size: int, executor: fq.Executor, run: fq.Run) -> dict[str, float]:
    return {
        "seconds": seconds,
        "each": seconds / size * 1e6,
        "status": microseconds(run.status),
        "runs": microseconds(executor.runs),
    }


def items(tool: str, size: int) -> Figures:
    numbers = list(range(size))
    with warm_executor() as executor:
        call = partial(fq.map, square, numbers, executor=executor, run_id="job")
        seconds, results = timed(call)
        expect(results == list(map(square, numbers)), "the squares")
        return figures(seconds, size, executor, executor.run("job"))


def failures(tool: str, size: int) -> Figures:
    with warm_executor() as executor:
        options = {"executor": executor, "run_id": "job", "on_error": "collect"}
        seconds, results = timed(lambda: fq.map(refuse, range(size), **options))
        expect([failure.index for failure in results] == list(range(size)), "each to fail")
        return figures(seconds, size, executor, executor.run("job"))


def steps(tool: str, size: int) -> Figures:
    chain = fq.Workflow("chain").step("step0", add_one, args=(0,))
    for index in range(1, size):
        chain = chain.step(f"step{index}", add_one, args=(fq.result_of(f"step{index - 1}"),))
    with warm_executor() as executor:
        seconds, result = timed(lambda: executor.submit_workflow(chain, run_id="job").result())
        expect(result == size, "one for each step")
        found = figures(seconds, size, executor, executor.run("job"))
    return {**found, "status": found["status"] / size}  # A status lists every step.


def requests(tool: str, size: int) -> Figures:
    """Holds both slots until all requests are buffered, then lets them drain."""
    gate = Path("gate").absolute()
    with warm_executor(throttle=fq.Throttle(1, WORKERS, 2)) as executor:
        executor.submit_map(wait_for, [gate] * WORKERS)
        submit = partial(executor.submit_map, square)
        submitting, runs = timed(lambda: [submit([x, 2]) for x in range(size)])
        expect(executor.stats().buffered_requests >= size - 2, "the requests to be buffered")
        found = figures(submitting, size, executor, runs[-1])
        gate.touch()
        draining, results = timed(lambda: [run.result() for run in runs])
    expect(results == [[x * x, 4] for x in range(size)], "the squares")
    seconds = submitting + draining
    # Each request is a run, and `runs()` lists every run.
    return {**found, "seconds": seconds, "each": seconds / size * 1e6, "runs": found["runs"] / size}


if __name__ == "__main__":
    main(globals())
