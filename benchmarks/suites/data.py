"""Files of rows and frames. Each workload has two sets of inputs and functions, "a" and "b"."""

from importlib.util import find_spec

from benchmarks.cases import SERIAL, Case, Suite, contender, cores, ours, speed
from benchmarks.suites.growth import at_both_sizes, both

POOL, DASK = "tuned Pool", "dask.bag"
SETS = {"a": "orders", "b": "visits"}
# Ray is no peer, as it asks cloud metadata addresses at its start, even with usage reporting off.
PARQUET_PEERS = ["Dask", "Daft"] if find_spec("daft") else ["Dask"]


def file_memory(kind: str, title: str, size: int, script: str = "row_files") -> Case:
    checks = at_both_sizes("caller's peak RSS", "rss", " MB", limit=200)
    key, options = f"memory-rows-{kind}", {"kind": kind}
    return Case(key, title, f"{script}.memory", size, both(repeats=1), checks, options)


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
    *(
        Case(
            f"parquet-{inputs}",
            f"Parquet to Parquet, 1,000,000 {what}, a {cost} µs function adds a column",
            "parquet_files.convert",
            1_000_000,
            [ours(), contender(POOL), *(contender(name, repeats=1) for name in PARQUET_PEERS)],
            [speed(POOL, 0.75, 0.95), *map(speed, PARQUET_PEERS), cores(12, 32)],
            {"inputs": inputs},
        )
        for inputs, what, cost in [("a", "orders", 3.5), ("b", "visits", 3), ("c", "orders", 5)]
    ),
    file_memory(
        "parquet",
        "Parquet of 1 and 10 million rows in one row group, with a store file",
        1_000_000,
        "parquet_files",
    ),
    file_memory("jsonl", "JSON Lines of 0.4 and 4 million rows, with a store file", 400_000),
    file_memory("csv", "CSV of 0.5 and 5 million rows, with a store file", 500_000),
]

SUITE = Suite("data", "Files of rows and frames", 5, FILE_CASES)
