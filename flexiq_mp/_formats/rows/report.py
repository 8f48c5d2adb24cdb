"""Defines the reports that file jobs return."""

from dataclasses import dataclass, field

from flexiq_mp._model.html import ShownAsHtml
from flexiq_mp.stored import public

_ATTRIBUTES = """Attributes:
        rows_read: Input rows, with the rejected ones and without the blank ones.
        rows_written: Output rows, without a header.
        rows_rejected: Input rows that failed.
        rows_blank: Blank lines, and CSV rows in which every cell is empty. They are skipped.
        rows_padded: Short CSV rows that were filled with "" and did not fail.
        rejects: The path of the file of rejected rows, or None if there are none."""


@public
@dataclass(frozen=True)
class RowsReport(ShownAsHtml):
    __doc__ = f"""A report counts what became of a job's rows. `map_rows` returns one.

    {_ATTRIBUTES}

    Example:
        with open("in.csv", "w") as file:
            print("a,b", "1,2", "3,4", sep="\\n", file=file)
        report = fq.map_rows(lambda row: [row, row], "in.csv", "out.tsv")
        assert (report.rows_read, report.rows_written) == (2, 4)
    """

    rows_read: int = 0
    rows_written: int = 0
    rows_rejected: int = 0
    rows_blank: int = 0
    rows_padded: int = 0
    rejects: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        counts = [
            f"{name}={count}"
            for name, count in vars(self).items()
            if name != "rejects" and (count or name in ("rows_read", "rows_written"))
        ]
        return f"{type(self).__name__}({', '.join(counts)})"


@public
class CsvReport(RowsReport):
    __doc__ = f"""The `RowsReport` that `map_csv` returns.

    {_ATTRIBUTES}

    Example:
        with open("in.csv", "w") as file:
            print("a,b", "1,2", ",", "3,4", sep="\\n", file=file)
        report = fq.map_csv(dict, "in.csv", "out.csv")
        assert (report.rows_read, report.rows_written, report.rows_blank) == (2, 2, 1)
    """
