"""The speed of common workloads on local workers, against peers.

A peer's `chunk` is its chunk or batch size, where one that is set beats its default. A peer that no
target depends on, or that is far from the best, runs fewer times to keep the suite short.
"""

from typing import Any

from benchmarks.cases import (
    BEST_PEER,
    OURS,
    SERIAL,
    Case,
    Check,
    Contender,
    Suite,
    amount,
    contender,
    efficiency,
    ours,
    speed,
)

STORED = ours(store=True)


def pool_map(**settings: Any) -> Contender:
    return contender("Pool.map", "Pool", **settings)


def joblib(**settings: Any) -> Contender:
    return contender("joblib", **settings)


# Its manual calls `delayed` for each item, which on trivial items takes half of joblib's time.
WRAPS_EACH = "joblib, `delayed` for each item"
BOTH_JOBLIBS = [joblib(chunk=1000), contender(WRAPS_EACH, "joblib", chunk=1000, wraps_each=True)]


def even_work(milliseconds: float) -> Case:
    size = round(3000 / milliseconds)
    return Case(
        f"items-{milliseconds}ms",
        f"{size:,} items of {milliseconds} ms, with a store file",
        "maps.even_work",
        size,
        [STORED, contender(SERIAL), pool_map(repeats=2), joblib(chunk=size // 30, repeats=2)],
        [efficiency(95, 99), speed(BEST_PEER)],
        {"item_seconds": milliseconds / 1000},
    )


def backend(key: str, what: str, workload: str, size: int, **options: Any) -> Case:
    """Both backends get joblib's defaults, as they do under scikit-learn."""
    contenders = [ours("joblib", backend="flexiq_mp"), joblib()]
    title = f"As joblib's backend: {what}"
    return Case(key, title, workload, size, contenders, [speed("joblib", 1)], options)


def csv_shape(key: str, what: str, size: int, **options: Any) -> Case:
    peers = [contender("Pool.imap", "Pool", repeats=2), contender(SERIAL, repeats=1)]
    checks = [speed("Pool.imap"), speed(SERIAL)]
    return Case(key, f"CSV: {what}", "tables.csv_to_csv", size, [ours(), *peers], checks, options)


CASES = [
    Case(
        "trivial-items",
        "`x * x` over 2,000,000 items, with a store file",
        "maps.squares",
        2_000_000,
        [
            STORED,
            pool_map(),
            *BOTH_JOBLIBS,
            contender("mpire", scale=0.1, repeats=2),
        ],
        [
            speed("Pool.map", 0.7, 1),
            speed("joblib", 14),
            speed(WRAPS_EACH, 14),
            speed("mpire"),
        ],
    ),
    Case(
        "small-dicts",
        "300,000 small dicts in and out, with a store file",
        "maps.dicts",
        300_000,
        [STORED, pool_map(), *BOTH_JOBLIBS],
        [speed("Pool.map", 0.7, 1), speed("joblib", 2), speed(WRAPS_EACH, 2)],
    ),
    even_work(0.1),
    even_work(10),
    Case(
        "heavy-tail",
        "20,000 instant items, then 24 of 0.1 s",
        "maps.heavy_tail",
        20_000,
        # Small chunks split the tail between the workers. The defaults leave it to one.
        [
            ours(),
            contender(SERIAL),
            pool_map(chunk=12, repeats=2),
            contender("mpire", chunk=12, repeats=1),
            joblib(chunk=12, repeats=1),
        ],
        [efficiency(88, 97), speed(BEST_PEER)],
    ),
    Case(
        "workflow",
        "Workflow: producer, 10,000 trivial children, fan-in, with a store file",
        "maps.workflow",
        10_000,
        [ours(), contender("Dask, one task for each child", "client.map")],
        [speed("Dask, one task for each child", 100, 500)],
    ),
    Case(
        "csv",
        "CSV to CSV, 500,000 rows of 7 columns",
        "tables.csv_to_csv",
        500_000,
        [ours(), contender("Pool.imap", "Pool"), contender(SERIAL, repeats=1), joblib(repeats=1)],
        [speed("Pool.imap", 2.5, 3.5), speed(SERIAL), speed("joblib")],
    ),
    Case(
        "arrays-in",
        "100 arrays of 8 MB in, a float out",
        "arrays.large_in",
        100,
        [ours(), joblib(), pool_map(chunk=1, repeats=2)],
        [speed(BEST_PEER, 2, 3)],
    ),
    Case(
        "arrays-in-out",
        "100 arrays of 8 MB in and out",
        "arrays.large_in_and_out",
        100,
        [ours(), joblib(), contender("mpire", repeats=2), pool_map(chunk=1, repeats=1)],
        [speed(BEST_PEER, 2, 4)],
    ),
    Case(
        "captured-array",
        "One captured 200 MB array, 2,000 items",
        "arrays.captured",
        200,
        # Pool sends the array with each chunk, so it gets one chunk for each worker.
        [ours(), joblib(chunk=250), pool_map(chunk=1000, repeats=1)],
        [speed("joblib", 1, 2), speed("Pool.map")],
    ),
    Case(
        "captured-array-copies",
        "Copies of a captured 200 MB array in the two workers",
        "arrays.copies_of_captured",
        200,
        [ours(repeats=1)],
        [
            amount("copies in all (PSS)", OURS, "pss", "", 1.1),
            amount("private copies (USS)", OURS, "uss", "", 0.1),
        ],
        least_size=50,
    ),
    Case(
        "tiny-calls",
        "200 calls of four items",
        "maps.small_calls",
        200,
        [ours(), pool_map(), joblib()],
        [speed("joblib", 5), speed("Pool.map", 0.5, 1)],
    ),
    Case(
        "futures",
        "20,000 `submit` calls, then their results",
        "maps.squares",
        20_000,
        [
            ours("fq.Executor", call="submit"),
            contender("ProcessPoolExecutor", call="submit"),
            contender("loky", call="submit", repeats=1),
        ],
        [speed("ProcessPoolExecutor", 2, 5), speed("loky")],
    ),
    Case(
        "cold-start",
        "Cold start: a whole script that maps 100 items",
        "programs.cold_script",
        100,
        [ours(), contender("Pool (spawn)", "Pool"), contender("loky"), joblib()],
        [speed("joblib", 2.5), speed("Pool (spawn)", aim=1), speed("loky")],
    ),
    Case(
        "many-workers",
        "64 workers, 19,200 items that sleep 10 ms",
        "maps.many_workers",
        19_200,
        [ours(workers=64)],
        [Check("share of ideal", (OURS, "ideal"), (OURS, "seconds"), 90, 97, unit="%", factor=100)],
    ),
    Case(
        "resume",
        "Resuming a finished run of 2,000,000 items in a new process",
        "maps.named_run",
        2_000_000,
        [ours(finished=True), contender("first run", OURS)],
        [speed("first run", 1)],
    ),
    Case(
        "progress-bar",
        "`x * x` over 2,000,000 items, with a progress bar in a terminal",
        "maps.in_terminal",
        2_000_000,
        [ours(store=True, progress=True), contender("no bar", OURS, store=True, progress=False)],
        [
            Check(
                "time, as a share of that with no bar",
                (OURS, "seconds"),
                ("no bar", "seconds"),
                must=105,
                at_most=True,
                unit="%",
                factor=100,
            )
        ],
    ),
    backend("joblib-trivial", "100,000 trivial items", "maps.squares", 100_000),
    backend("joblib-10ms", "150 items of 10 ms", "maps.even_work", 150, item_seconds=0.01),
    backend(
        "joblib-clocked",
        "150 items that each use 10 ms by the CPU clock",
        "maps.clocked_work",
        150,
        item_seconds=0.01,
    ),
    backend("joblib-tail", "20,000 instant items, then 24 of 0.1 s", "maps.heavy_tail", 20_000),
    backend("joblib-grid", "GridSearchCV, 60 fits of an SVC", "grid_search.grid_search", 12),
    backend(
        "joblib-large", "GridSearchCV, 30 fits on 40 MB", "grid_search.grid_search", 6, large=True
    ),
    csv_shape("csv-wide", "10,000 rows of 200 columns", 10_000, columns=200, chunk=100),
    csv_shape("csv-cells", "40 rows with a 1 MB cell", 40, note_bytes=1_000_000, chunk=1),
    csv_shape("csv-gz", "150,000 rows, .gz in and out", 150_000, suffix=".csv.gz"),
]

SUITE = Suite("speed", "Speed", 5, CASES)
