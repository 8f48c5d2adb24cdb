"""Jobs that add a column to a Parquet file. Set "a" has 32 row groups, and set "b" has 8.

Set "c" is "a" with a longer function.
"""

import functools
import hashlib
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from harness import WORKERS, Figures, cores_fed, expect, main, shared_file
from row_files import PIECES, ROWS
from tools import TOOLS, dask_client, warm
from usage import peaks

ADDED = "added"
Convert = Callable[[Path, Path], object]


def order_score(qty, price, note):
    value = qty * price
    return sum(math.log1p(value / n) for n in range(1, 32)) * len(note.split())


def long_score(qty, price, note):
    value = qty * price
    return sum(math.log1p(value / n) for n in range(1, 46)) * len(note.split())


def visit_code(user, page, referrer):
    checksum = sum(ord(letter) * at for at, letter in enumerate(user + page)) % 997
    return referrer and f"{referrer.title()} {checksum}"


def add_score(row):
    row[ADDED] = order_score(row["qty"], row["price"], row["note"])
    return row


def add_long_score(row):
    row[ADDED] = long_score(row["qty"], row["price"], row["note"])
    return row


def with_code(row):
    return {**row, ADDED: visit_code(row["user"], row["page"], row["referrer"])}


class Work(NamedTuple):
    """One job, as a function of a row and as a function of some columns' values."""

    of_row: Callable[[Any], Any]
    of_values: Callable[..., Any]
    columns: list[str]
    result: str  # an Arrow type
    groups: int


WORKS = {
    "a": Work(add_score, order_score, ["qty", "price", "note"], "double", PIECES),
    "b": Work(with_code, visit_code, ["user", "page", "referrer"], "string", 8),
    "c": Work(add_long_score, long_score, ["qty", "price", "note"], "double", PIECES),
}


def write_source(path: Path, inputs: str, size: int, groups: int) -> None:
    rows = ROWS[inputs](size)
    parts = iter(lambda: list(islice(rows, 50_000)), [])
    table = pa.concat_tables(map(pa.Table.from_pylist, parts))
    pq.write_table(table, path, row_group_size=-(-size // groups))


def source_file(inputs: str, size: int, groups: int) -> Path:
    """Another process writes the file, as that takes more memory than any job."""

    def write(path: Path) -> None:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(write_source, (path, inputs, size, groups))

    return shared_file(f"rows-{inputs}-{size}-{groups}.parquet", write)


def added_column(work: Work, *columns: Any) -> Any:
    return pa.array(map(work.of_values, *[each.to_pylist() for each in columns]), work.result)


def with_column(work: Work, table: Any) -> Any:
    return table.append_column(ADDED, added_column(work, *table.select(work.columns).columns))


def convert_group(work: Work, source: Path, target: Path, group: int) -> None:
    table = pq.ParquetFile(source).read_row_group(group, use_threads=False)
    pq.write_table(with_column(work, table), target / f"{group:03}.parquet")


@contextmanager
def tuned_pool(work: Work) -> Iterator[Convert]:
    """Each worker reads a row group, builds no dicts, and writes a file of its own."""

    def run(source: Path, target: Path) -> None:
        target.mkdir()
        groups = range(pq.ParquetFile(source).num_row_groups)
        pool.map(functools.partial(convert_group, work, source, target), groups, 1)

    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        warm(pool.map)
        yield run


@contextmanager
def dask_frame(work: Work) -> Iterator[Convert]:
    import dask.dataframe as dd

    def on_partition(frame: Any) -> Any:
        return with_column(work, pa.Table.from_pandas(frame, preserve_index=False)).to_pandas()

    def run(source: Path, target: Path) -> None:
        frame = dd.read_parquet(source, split_row_groups=True)
        frame = frame.map_partitions(on_partition, meta=on_partition(frame._meta))
        name = "{:03}.parquet".format
        frame.to_parquet(target, write_index=False, name_function=name, schema={ADDED: work.result})

    with dask_client():
        yield run


@contextmanager
def daft_frame(work: Work) -> Iterator[Convert]:
    os.environ.update(DO_NOT_TRACK="1", DAFT_PROGRESS_BAR="0")
    import daft

    dtype = daft.DataType.from_arrow_type(pa.type_for_alias(work.result))

    @daft.cls(use_process=True, max_concurrency=WORKERS)
    class Task:
        @daft.method.batch(return_dtype=dtype, batch_size=32_768)
        def run(self, *columns):
            return added_column(work, *columns)

    def run(source: Path, target: Path) -> None:
        added = Task().run(*map(daft.col, work.columns))
        daft.read_parquet(str(source)).with_column(ADDED, added).write_parquet(str(target))

    yield run


@contextmanager
def flexiq(tool: str, work: Work) -> Iterator[Convert]:
    import flexiq_mp as fq

    with TOOLS[tool](store=True):
        yield functools.partial(fq.map_rows, work.of_row, workers=WORKERS, store="job.db")


@contextmanager
def plain_loop(work: Work) -> Iterator[Convert]:
    def run(source: Path, target: Path) -> None:
        rows = map(work.of_row, pq.read_table(source).to_pylist())
        pq.write_table(pa.Table.from_pylist(list(rows)), target)

    yield run


PEERS = {"serial": plain_loop, "tuned Pool": tuned_pool, "Dask": dask_frame, "Daft": daft_frame}


def digest_of_rows(path: Path, key: str, *, may_reorder: bool) -> str:
    """Only the values count, as some tools write text as another Arrow type."""
    table, digest = pq.read_table(path), hashlib.sha256()
    table = table.sort_by(key) if may_reorder else table
    for name in table.column_names:
        digest.update(repr((name, table[name].to_pylist())).encode())
    return digest.hexdigest()


def convert(tool: str, size: int, inputs: str) -> Figures:
    work, target = WORKS[inputs], Path("out.parquet")
    rows = "b" if inputs == "b" else "a"
    source, small = source_file(rows, size, work.groups), source_file(rows, 40_000, work.groups)
    with PEERS.get(tool, functools.partial(flexiq, tool))(work) as run:
        run(small, Path("warm.parquet"))  # Each tool's workers have then imported what they need.
        figures, _ = cores_fed(lambda: run(source, target))
    key, may_reorder = "id" if rows == "a" else "visit", tool == "Daft"
    return {**figures, "answer": digest_of_rows(target, key, may_reorder=may_reorder)}


def memory(tool: str, size: int, kind: str) -> Figures:
    source = source_file("a", size, 1)
    with flexiq(tool, WORKS["a"]) as run, peaks() as figures:
        report = run(source, Path(f"out.{kind}"))
    expect(report.rows_written == size, f"{size} rows written")
    return figures


if __name__ == "__main__":
    main(globals())
