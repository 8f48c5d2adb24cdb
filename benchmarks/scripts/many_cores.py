"""The caller's cost of large results, and of many workers, which sleep so that all can be busy."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import MB, WORKERS, Figures, cores_fed, expect, main
from tools import warm

import flexiq_mp as fq

RESULT_MB = 8
PAUSE_SECONDS = 0.1  # between two large results of the other run


def array_of(value):
    import numpy as np

    return np.full(RESULT_MB * MB // 8, float(value))


def nap(_):
    start = time.perf_counter()
    time.sleep(0.01)
    return time.perf_counter() - start


def large_bytes(value):
    start = time.perf_counter()
    time.sleep(PAUSE_SECONDS)
    return bytearray([value % 256]) * (RESULT_MB * MB), time.perf_counter() - start


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def large_results(tool: str, size: int) -> Figures:
    array_of(0)
    with fq.Executor("job.db", workers=WORKERS) as executor:
        warm(partial(fq.map, executor=executor))
        figures, arrays = cores_fed(lambda: fq.map(array_of, range(size), executor=executor))
        expect(all((array == at).all() for at, array in enumerate(arrays)), "each array")
    return {**figures, "rate": size * RESULT_MB / figures["cpu"]}


def sleepers(tool: str, size: int, workers: int, large_results: int = 0) -> Figures:
    """A worker counts as busy for the time that it spends in a task."""
    with fq.Executor("job.db", workers=workers) as executor, ThreadPoolExecutor(1) as thread:
        while len(set(fq.map(pid_after, [1] * workers, executor=executor))) < workers:
            pass

        def store_large_results() -> list[fq.Run]:
            runs = []
            for value in range(large_results):
                runs.append(executor.submit_map(large_bytes, [value], priority=1))
                time.sleep(PAUSE_SECONDS)
            return runs

        other = thread.submit(store_large_results)
        figures, naps = cores_fed(lambda: fq.map(nap, range(size), executor=executor))
        expect(len(naps) == size, "one time for each item")
        busy = sum(naps)
        for value, run in enumerate(other.result()):
            ((data, seconds),) = run.result()
            expect(data.count(value % 256) == RESULT_MB * MB, "each large result")
            busy += seconds
    share = 100 * busy / (workers * figures["seconds"])
    return {**figures, "cores": size * 0.01 / figures["cpu"], "busy": share}


if __name__ == "__main__":
    main(globals())
