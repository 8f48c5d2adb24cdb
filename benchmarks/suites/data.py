"""Files of rows and frames. Each workload has two sets of inputs and functions, "a" and "b"."""

from benchmarks.cases import SERIAL, Case, Suite, contender, cores, ours, speed
from benchmarks.suites.growth import at_both_sizes, both

POOL, DASK = "tuned Pool", "dask.bag"
SETS = {"a": "orders", "b": "visits"}


def file_memory(kind: str, title: str, size: int) -> Case:
    checks = at_both_sizes("caller's peak RSS", "rss", " MB", limit=200)
    key, options = f"memory-rows-{kind}", {"kind": kind}
    return Case(key, title, "row_files.memory", size, both(repeats=1), checks, options)


FILE_CASES = [
    *(
        Case(
            f"jsonl-{inputs}",
            f"JSON Lines to JSON Lines, 400,000 {what}, a 5 µs function",
            "row_files.convert",
            400_000,
            [ours(), contender(POOL), contender(DASK, repeats=1)],
            [speed(POOL, 1.3, 2), speed(DASK), cores(16, 64)],
            {"kind": "jsonl", "inputs": inputs},
        )
        for inputs, what in SETS.items()
    ),
    *(
        Case(
            f"light-csv-{inputs}",
            f"CSV to CSV, 500,000 {what}, a 1 µs function",
            "row_files.convert",
            500_000,
            [ours(), contender(SERIAL)],
            [speed(SERIAL, 1.7, 2.4), cores(16, 64)],
            {"kind": "csv", "inputs": inputs},
        )
        for inputs, what in SETS.items()
    ),
    file_memory("jsonl", "JSON Lines of 0.4 and 4 million rows, with a store file", 400_000),
    file_memory("csv", "CSV of 0.5 and 5 million rows, with a store file", 500_000),
]

SUITE = Suite("data", "Files of rows and frames", 5, FILE_CASES)
