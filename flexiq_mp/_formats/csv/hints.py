"""Words the notices about rows that are read as they stand, but may not be data."""

import re
from collections.abc import Iterator, Sequence

from flexiq_mp._formats.csv.cutting import RecordCutter
from flexiq_mp._formats.csv.detect import FIGURE, SampleRow, heads_figures

_TOTAL = re.compile(
    r"\W*(?:(?:grand|sub|overall)[- ]?)?"
    r"(?:totals?|totale|totaal|totalt|totaux|sum|summe|suma|gesamt|gesamtsumme|合計|合计|总计|итого)"
    r"\b(?P<more>.*)",
    re.IGNORECASE,
)


def header_hint(rows: Sequence[SampleRow], skipped: int) -> str | None:
    """Say what is odd, if anything, about the header (`rows[0]`) or the row below it."""
    if len(rows) > 2 and (heads_figures(rows[1:]) or _has_only_units(rows[1], rows[2])):
        above = skipped + rows[1].lines_above
        return (
            f"line {above + 1} has text where the rows below have numbers, and is read as a row. "
            f"If it holds units, return None for it; if it is the header, give skip_rows={above} "
            "(--skip-rows)."
        )
    if len(rows) > 1 and rows[0].has_figures and _figures(rows[0]) == _figures(rows[1]):
        return (
            f"line {skipped + rows[0].lines_above + 1} has numbers like the row below, and is read "
            "as the header. If the file has none, give header=False (--no-header)."
        )
    return None


def total_label(cells: Sequence[str]) -> str | None:
    """Return the row's first value if it marks a row of totals, and else None."""
    label = next(filter(None, map(str.strip, cells)), "")
    if not (match := _TOTAL.match(label)):
        return None
    # `Total sales` is a label where it leaves cells empty. `Total Recall` is a film.
    is_bare = not re.search(r"\w", re.sub(r"\(.*\)|\d", "", match["more"]))
    return label if is_bare or label.endswith(":") or not all(cells) else None


def quoting_hints(cutter: RecordCutter, width: int) -> Iterator[str]:
    """Yield notices about doubtful quotes in the text that has been cut so far."""
    line, cell = cutter.first_quoted
    if cutter.delimiter == "\t" and cell.count("\t") >= width - 1 > 0 and "\n" in cell:
        yield (
            f"line {line} starts a quoted cell that holds tabs and line ends. If those are rows, "
            "its quotes are stray: give quoting=False (--no-quoting)."
        )
    if cutter.stray_line and cutter.quoting:
        result = (
            "quoting is off for this file, and every quote is text"
            if cutter.is_quoting_off
            else "such cells are read as plain text"
        )
        yield (
            f"line {cutter.stray_line} has a cell that starts with a quote and does not close "
            f"like a quoted cell, so {result}."
        )


def _has_only_units(row: SampleRow, below: SampleRow) -> bool:
    """Whether the row has fewer values than the one below, all of them text above figures."""
    pairs = zip(row.cells, _figures(below), strict=False)
    is_sparse = not row.has_figures and row.filled < below.filled
    return is_sparse and all(is_figure for cell, is_figure in pairs if cell)


def _figures(row: SampleRow) -> list[bool]:
    return [FIGURE.fullmatch(cell) is not None for cell in row.cells[: row.extent]]
