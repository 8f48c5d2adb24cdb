"""The calls on files of rows: `rows`, `map_rows`, `map_csv` and `imap_csv`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import Any, Unpack, cast

from flexiq_mp._api.call import Call
from flexiq_mp._api.options import (
    MapRowsKeywords,
    ReadingKeywords,
    RowsKeywords,
    Sources,
    WritingKeywords,
    documented,
)
from flexiq_mp._formats.rows import formats
from flexiq_mp._formats.rows.iterable import Rows
from flexiq_mp._formats.rows.paths import checked_source
from flexiq_mp._formats.rows.report import CsvReport, RowsReport
from flexiq_mp._model.options import StrPath, checked_path
from flexiq_mp._model.records import RunKind
from flexiq_mp._model.status import Failure
from flexiq_mp.errors import OptionError
from flexiq_mp.stored import public


@public
@documented
def rows(source: Sources, **options: Unpack[RowsKeywords]) -> Iterable[dict[str, Any]]:
    """Return the rows of a file, a list of files or a pattern, as a lazy iterable of dicts.

    Given to `map`, `imap`, `reduce` or `submit_map`, the workers parse the rows, and a bad one
    fails alone. A workflow's producer may return it. Each iteration reads the files anew.

    Options:
        {format options}
        {reading options}

    Example:
        import pathlib
        import flexiq_mp as fq

        pathlib.Path("orders.csv").write_text("qty,price\\n2,1.5\\n")
        counts = fq.map(lambda row: int(row["qty"]), fq.rows("orders.csv"))  # [2]
    """
    checked = formats.take_options(rest := dict(options), formats.READING)
    if rest:
        known = ", ".join(formats.READING)
        raise OptionError(f"unknown option {next(iter(rest))!r}; rows() takes {known}")
    return Rows(checked_source(source), {name: checked[name] for name in sorted(options)})


@public
@documented
def map_rows(
    fn: Callable[..., Any], source: Sources, target: StrPath, **options: Unpack[MapRowsKeywords]
) -> RowsReport:
    """Call `fn` on each row of `source`, and write what it returns to `target`.

    `source` is a file, a list of files or a pattern, and "-" is standard input or output. `fn`
    gets a dict. It returns a dict, a list of dicts, or None for no row. The target appears whole
    or not at all, in the order of the input. With on_error="collect", failed rows go to a file of
    rejects, and with "skip" they are only counted. Returns a `RowsReport`.

    Options:
        {format options}
        {reading options}
        {writing options}
        {call options}
        {run options}
        {task options}

    Example:
        import pathlib
        import flexiq_mp as fq

        pathlib.Path("orders.jsonl").write_text('{"qty": 2, "price": 1.5}\\n')

        def add_total(row):
            return {**row, "total": row["qty"] * row["price"]}

        report = fq.map_rows(add_total, "orders.jsonl", "totals.csv")
    """
    return _write(RunKind.ROWS, fn, source, target, dict(options))


@public
@documented
def map_csv(
    fn: Callable[..., Any], source: Sources, target: StrPath, **options: Unpack[WritingKeywords]
) -> CsvReport:
    """Call `fn` on each row of the CSV file `source`, and write what it returns to `target`.

    It is `map_rows` with the source read as CSV, whatever its name. `fn` gets a dict of strings.
    Returns a `CsvReport`.

    Options:
        {reading options}
        {writing options}
        {call options}
        {run options}
        {task options}

    Example:
        import pathlib
        import flexiq_mp as fq

        pathlib.Path("orders.csv").write_text("qty,price\\n2,1.5\\n")

        def add_total(row):
            return {**row, "total": int(row["qty"]) * float(row["price"])}

        report = fq.map_csv(add_total, "orders.csv", "totals.csv")
    """
    return cast(CsvReport, _write(RunKind.CSV, fn, source, target, dict(options)))


@public
@documented
def imap_csv(
    fn: Callable[..., Any],
    source: Sources,
    *,
    ordered: bool = True,
    **options: Unpack[ReadingKeywords],
) -> Generator[Any, None, None]:
    """Yield `fn(row)` for each row of the CSV file `source`, lazily and in bounded memory.

    `fn` gets a dict of strings, and may return anything.

    Options:
        ordered: False yields each result as soon as it is there.
        {reading options}
        {call options}
        {run options}
        {task options}

    Example:
        import pathlib
        import flexiq_mp as fq

        pathlib.Path("orders.csv").write_text("qty,price\\n2,1.5\\n")
        count = sum(fq.imap_csv(lambda row: int(row["qty"]), "orders.csv"))  # 2
    """
    call = Call.of_files(RunKind.CSV, fn, source, None, dict(options))
    return _row_values(call.stream(ordered=ordered))


def _write(
    kind: RunKind, fn: Any, source: Sources, target: StrPath, options: dict[str, Any]
) -> RowsReport:
    call = Call.of_files(kind, fn, source, checked_path("target", target), options)
    return cast(RowsReport, call.write())


def _row_values(results: Generator[Any, None, None]) -> Generator[Any, None, None]:
    with contextlib.closing(results):
        for result in results:
            if type(result) is Failure:
                yield result
            elif result:  # A blank row gives none.
                yield result[0]
