"""What every measured script shares: its arguments, its clock and its report.

A script in this folder runs as a user's would, so its task functions live in `__main__`. It starts
in an empty folder and takes one JSON argument: a workload (one of its functions) and the keyword
arguments for it. The workload returns figures. One of them may be `answer`, a digest that the
runner compares with that of the serial tool.
"""

import gc
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WORKERS = 2
MB = 1_000_000

Figures = dict[str, float | str]


def main(workloads: dict[str, Any]) -> None:
    arguments = json.loads(sys.argv[1])
    figures = workloads[arguments.pop("workload")](**arguments)
    Path("figures.json").write_text(json.dumps(figures))


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def cores_fed(action: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    """Times an action on a warm pool. `cores` is the workers' CPU time over this process's `cpu`.

    That is how many cores this process could keep busy with such work.
    """
    import psutil

    def workers_cpu() -> float:
        family = psutil.Process().children(recursive=True)
        return sum(sum(child.cpu_times()[:2]) for child in family) + sum(os.times()[2:4])

    def measured() -> tuple[Any, float]:
        start = time.process_time()
        return action(), time.process_time() - start

    before = workers_cpu()
    seconds, (result, cpu) = timed(measured)
    return {"seconds": seconds, "cpu": cpu, "cores": (workers_cpu() - before) / cpu}, result


def digest(answer: object) -> str:
    return hashlib.sha256(repr(answer).encode()).hexdigest()


def expect(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(f"expected {claim}")


def shared_file(name: str, write: Callable[[Path], object]) -> Path:
    """A file that the first measurement to need it writes, and the later ones reuse."""
    path = Path(os.environ["BENCHMARK_INPUTS"], name)
    if not path.exists():
        draft = path.with_name(f"draft-{name}")
        write(draft)
        draft.rename(path)
    return path
