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
