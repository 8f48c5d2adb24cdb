"""Every interface, size, kind of item and option, one at a time, each beside the best peer."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.cases import BEST_PEER, Case, Contender, Suite, contender, ours, speed

MILLION = 1_000_000
FORMATS = ("csv", "jsonl", "parquet")
SIZES = (10, 10_000, MILLION)
SLOW_SIZES = (10, 10_000, 100_000)  # For what costs ten microseconds an item, or more.

Peers = Callable[[int], list[Contender]]


def chunk_for(size: int) -> int:
    """Pool.map's own rule, for the calls whose default is a chunk of one item."""
    return max(1, size // 8)


def pool(call: str) -> Peers:
    return lambda size: [contender(f"Pool.{call}", "Pool", call=call, chunk=chunk_for(size))]


def plain(name: str, tool: str = "", **settings: Any) -> Peers:
    return lambda size: [contender(name, tool, **settings)]


def pool_and_joblib(size: int) -> list[Contender]:
    return [contender("Pool.map", "Pool"), contender("joblib", chunk=chunk_for(size))]


def executor_map(size: int) -> list[Contender]:
    return [contender("ProcessPoolExecutor", call="map", chunk=chunk_for(size))]


def futures(size: int) -> list[Contender]:
    scale = min(1, 20_000 / size)
    return [contender("ProcessPoolExecutor", call="submit", scale=scale)]


POOL_MAP = plain("Pool.map", "Pool")
STREAMING = plain("Pool.imap", "streaming Pool")
PANDAS = plain("pandas", "plain loop")


def sized(
    name: str,
    us: Contender,
    peers: Peers = POOL_MAP,
    workload: str = "maps.squares",
    sizes: tuple[int, ...] = SIZES,
    **options: Any,
) -> Iterator[Case]:
    for size in sizes:
        contenders = [us, *peers(size)]
        title = f"{name}, {size:,} items"
        yield Case(f"{name}-{size}", title, workload, size, contenders, [speed(BEST_PEER)], options)


def command(words: str, prints: str = "", leaves: str = "pending") -> Case:
    return Case(
        f"command-{words.split()[0]}",
        f"`flexiq-mp {words}`, on three runs of 10,000 items",
        "programs.store_command",
        10_000,
        [ours(), contender("bare click and sqlite3")],
        [speed(BEST_PEER)],
        {"words": words, "prints": prints, "leaves": leaves},
    )


def varied(
    name: str,
    workload: str,
    most: int | None = None,
    peers: Peers = POOL_MAP,
    keep: str = "",
    **options: Any,
) -> Iterator[Case]:
    """A workload of variety.py on 10 and 10,000 items, and on `most` if that is given."""
    sizes = (*SIZES[:2], most) if most else SIZES[:2]
    us = ours(keep=keep) if keep else ours()
    return sized(name, us, peers, f"variety.{workload}", sizes, **options)


def kept(name: str, workload: str, **options: Any) -> Iterator[Case]:
    """With a store, a `run_id`, a rerun and failures. The peer starts afresh each time."""
    for keep in ("store", "run_id", "rerun"):
        cases = varied(f"{name}-{keep}", workload, keep=keep, **options)
        yield from (case for case in cases if keep == "rerun" or case.size == 10_000)
    yield from list(varied(f"{name}-skip", workload, failing=True, **options))[1:]


def apply(library: str, way: str, most: int | None = None, **options: Any) -> Iterator[Case]:
    name = "-".join([library, way, *filter(None, [options.get("shape")])])
    return varied(name, "frames", most, library=library, way=way, **options)


def convert(source: str, target: str, most: int | None = None, **options: Any) -> Iterator[Case]:
    name = "-".join([source, "to", target or "map", *filter(None, [options.get("shape")])])
    return varied(name, "files", most, STREAMING, source=source, target=target, **options)


def on_many_runs(words: str) -> Case:
    return Case(
        f"command-{words.split()[0]}-many",
        f"`flexiq-mp {words}`, on 10,000 runs",
        "programs.many_runs",
        10_000,
        [ours(), contender("bare click and sqlite3")],
        [speed(BEST_PEER)],
        {"words": words},
    )


INTERFACES = [
    *sized("map", ours()),
    *sized("starmap", ours(), plain("Pool.starmap", "Pool"), "maps.pairs"),
    *sized("imap", ours(call="imap"), pool("imap")),
    *sized("imap-unordered", ours(call="imap_unordered"), pool("imap_unordered")),
    *sized("submit", ours("fq.Executor", call="submit"), futures, sizes=SLOW_SIZES),
    *sized("Executor.map", ours("fq.Executor", call="map"), executor_map),
    *sized("submit_map", ours("fq.Executor", call="submit_map")),
    *sized("workflow", ours(), workload="maps.workflow"),
    *sized("csv", ours(), plain("Pool.imap", "Pool"), "tables.csv_to_csv", SLOW_SIZES),
    *sized("client", ours("fq.Client")),
    *sized("joblib", ours("joblib", backend="flexiq_mp"), plain("joblib"), sizes=SLOW_SIZES),
]
KINDS = [
    *sized("strings", ours(), workload="maps.strings"),
    *sized("dataclasses", ours(), workload="maps.dataclasses", sizes=SLOW_SIZES),
    *sized("arrays", ours(), pool_and_joblib, "arrays.small", SLOW_SIZES),
    *sized("frames", ours(), pool_and_joblib, "frames.frames", (10, 2000)),
    *sized("generator", ours(), workload="maps.generator"),
]
VARIATIONS = [
    *sized("store", ours(store=True)),
    *sized("task_timeout", ours(task_timeout=60)),
    *sized("throttle-1000", ours("fq.Executor", call="submit_map", throttle=[1, 2, 1000])),
    *sized(
        "throttle-10", ours("fq.Executor", call="submit_map", throttle=[1, 2, 10]), sizes=(10_000,)
    ),
    *sized("failing-1%", ours(), workload="maps.failing", sizes=SIZES[1:], every=100),
    *sized("failing-100%", ours(), workload="maps.failing", sizes=SLOW_SIZES, every=1),
]
FUNCTIONS = [
    *varied("dates", "dates", MILLION, way="plain"),
    *varied("batch_size", "dates", MILLION, way="batch_size"),
    *(
        case
        for way in ("kwargs", "iterables", "yield", "async", "memory", "memory-function")
        for case in varied(way, "dates", way=way)
    ),
    *varied("records", "records"),
    *varied("records-wide", "records", shape="wide"),
    *kept("records", "records"),
    *sized("records-edited", ours(keep="edited"), workload="variety.records", sizes=(10_000,)),
]
FRAMES = [
    *apply("pandas", "rows"),
    *apply("pandas", "rows", shape="wide"),
    *apply("pandas", "dicts"),
    *apply("pandas", "values"),
    *apply("pandas", "groups"),
    *apply("pandas", "engine", peers=PANDAS),
    *apply("pandas", "engine-values", peers=PANDAS),
    *apply("polars", "rows", 100_000),
    *apply("polars", "dicts"),
    *apply("polars", "values", MILLION),
    *apply("polars", "groups", peers=plain("a loop over the groups", "plain loop")),
    *apply("pyarrow", "dicts"),
    *apply("pyarrow", "values"),
    *kept("pandas", "frames", library="pandas", way="rows"),
]
FILES = [
    *(case for a in FORMATS for b in (*FORMATS, "") for case in convert(a, b)),
    *convert("jsonl.gz", "csv.gz", 100_000),
    *convert("parquet", "parquet", shape="wide"),
    *(
        case
        for kind in ("csv", "parquet")
        for case in varied(
            f"{kind}-skip", "files", None, STREAMING, source=kind, target=kind, failing=True
        )
    ),
    *kept("jsonl", "files", peers=STREAMING, source="jsonl", target="jsonl"),
]
TOTALS = [
    *varied("reduce-sum", "totals", MILLION),
    *varied("reduce-count", "totals", way="count"),
    *kept("reduce", "totals"),
    *varied("flatten-5", "workflow", length=5),
    *varied("flatten-500", "workflow", MILLION, length=500),
]
COMMANDS = [
    *sized(
        "command-rows",
        ours(command="rows"),
        plain("Pool.imap", "Pool"),
        "programs.csv_command",
        SIZES[:2],
    ),
    *sized("command-csv", ours(), plain("Pool.imap", "Pool"), "programs.csv_command", SIZES[:2]),
    command("runs", prints="done"),
    command("status done", prints="completed"),
    command("failures broken", prints="ValueError"),
    command("report done -o run.html"),
    command("resume waiting", leaves="completed"),
    command("worker --drain", leaves="completed"),
    command("cancel waiting", leaves="cancelled"),
    command("delete waiting", leaves="deleted"),
    command("prune --older-than 7d"),
    on_many_runs("runs"),
    on_many_runs("prune --older-than 0s"),
]

CASES = [*INTERFACES, *KINDS, *VARIATIONS, *FUNCTIONS, *FRAMES, *FILES, *TOTALS, *COMMANDS]
SUITE = Suite("sweep", "Every interface", 1, CASES)
