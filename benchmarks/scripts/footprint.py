"""Memory, disk and CPU that flexiq-mp holds. Sizes are large, so answers have closed forms."""

import gc
import time
from collections.abc import Iterable
from functools import partial

from csv_files import orders
from harness import WORKERS, Figures, expect, main, timed
from tools import TOOLS, warm
from usage import cpu_seconds, holdings, peaks

import flexiq_mp as fq

STALL_SECONDS = 3


def echo(stall, x):
    if stall and x == 5:
        time.sleep(STALL_SECONDS)
    return x


def keep_row(stall, row):
    echo(stall, int(row["id"]))
    return row


def consume(results: Iterable[int], size: int, slowly: bool) -> None:
    count = 0
    for count, result in enumerate(results, 1):
        if result != count - 1:
            expect(False, f"{count - 1}, not {result}")
        if slowly and count % 5000 == 1:
            time.sleep(STALL_SECONDS if count == 1 else 0.001)
    expect(count == size, f"{size} results, not {count}")


def imap(tool: str, size: int, slow: str) -> Figures:
    with TOOLS[tool](), peaks() as figures:
        fn = partial(echo, slow == "item")
        results = fq.imap(fn, (x for x in range(size)), workers=WORKERS)
        figures["seconds"], _ = timed(lambda: consume(results, size, slow == "consumer"))
    return figures


def csv_rows(tool: str, size: int, slow: str) -> Figures:
    source = orders(size)
    fn = partial(keep_row, slow == "item")

    def convert() -> None:
        if slow == "consumer":
            rows = fq.imap_csv(fn, source, workers=WORKERS)
            consume((int(row["id"]) for row in rows), size, slowly=True)
        else:
            report = fq.map_csv(fn, source, "out.csv", workers=WORKERS)
            expect(report.rows_written == size, f"{size} rows written")

    with TOOLS[tool](), peaks() as figures:
        figures["seconds"], _ = timed(convert)
    return figures


def leaks(tool: str, size: int) -> Figures:
    def call(times: int) -> None:
        for x in range(times):
            expect(run(partial(echo, False), [x, 1, 2, 3]) == [x, 1, 2, 3], "each item back")

    def settled() -> dict[str, float]:
        gc.collect()
        time.sleep(0.5)  # The last run is freed after its call returns.
        return holdings()

    with TOOLS[tool]() as run:
        call(1000)  # Fills the caches, which are not leaks.
        before = settled()
        seconds, _ = timed(lambda: call(size))
        after = settled()
    return {"seconds": seconds, **{name: after[name] - before[name] for name in before}}


def idle(tool: str, size: int, store: str | None) -> Figures:
    """`size` is the number of seconds to watch for."""
    with fq.Executor(store, workers=WORKERS) as executor:
        warm(partial(fq.map, executor=executor))
        time.sleep(0.5)
        first = cpu_seconds()
        before = cpu_seconds()
        time.sleep(size)
        used = cpu_seconds() - before - (before - first)  # Less the cost of looking.
    return {"cpu": max(0, used) / size * 1000}


if __name__ == "__main__":
    main(globals())
