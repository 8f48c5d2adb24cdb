"""The calls on files that need no executor, and `last_run`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Unpack

from flexiq_mp._api.call import Call, last_kept_run
from flexiq_mp._api.options import (
    ReadingKeywords,
    WritingKeywords,
    documented,
)
from flexiq_mp._api.run import Run
from flexiq_mp._model.options import StrPath
from flexiq_mp._model.records import RunKind
from flexiq_mp._model.status import Failure
from flexiq_mp.stored import public

if TYPE_CHECKING:
    from flexiq_mp._formats.csv.writing import CsvReport


@public
@documented
def map_csv(
    fn: Callable[..., Any], source: StrPath, target: StrPath, **options: Unpack[WritingKeywords]
) -> CsvReport:
    """Call `fn` on each row of the CSV file `source`, and write what it returns to `target`.

    `fn` gets a dict of strings. It returns a dict, a list of dicts, or None for no row. The target
    appears whole or not at all, in the order of the input. "-" is standard input or output.
    With on_error="collect", failed rows go to a file of rejects, and with "skip" they are only
    counted. Returns a `CsvReport`.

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
    report: CsvReport = Call.of_files(RunKind.CSV, fn, source, target, dict(options)).write()
    return report


@public
@documented
def imap_csv(
    fn: Callable[..., Any],
    source: StrPath,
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


@public
def last_run() -> Run | None:
    """Return the `Run` of the latest call in this process that failed or was interrupted.

    It is None if there was none, or if that call filled the temporary folder and lost its results.

    Example:
        import flexiq_mp as fq

        try:
            fq.map(lambda n: 12 // n, [1, 0, 4])
        except ZeroDivisionError:
            results = fq.last_run().retry(lambda n: 0).result()  # Finished items do not run again.
    """
    return last_kept_run()


def _row_values(results: Generator[Any, None, None]) -> Generator[Any, None, None]:
    with contextlib.closing(results):
        for result in results:
            if type(result) is Failure:
                yield result
            elif result:  # A blank row gives none.
                yield result[0]
