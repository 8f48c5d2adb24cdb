"""What a worker does with one record: parse it, call the user's function, format the result."""

from collections.abc import Callable
from typing import Any

from flexiq_mp.tabular.formatting import is_formula, join_cells, may_hold_formula, quoting_check
from flexiq_mp.tabular.outputs import BLANK, Formatter, Style
from flexiq_mp.tabular.rows import Layout, Row, cell_splitter, fit_cells


def row_task(
    fn: Callable[[Row], Any], layout: Layout, style: Style | None = None
) -> Callable[[str], Any]:
    """The function that a worker calls for each record.

    With a `style` it gives an `Output` for `CsvWriter`. Without, it gives `(value,)`, or `()` for
    a blank row, so that `chain.from_iterable` leaves just the values.
    """
    split, width = cell_splitter(layout), len(layout["columns"])
    # Filling a copy is faster than growing a dict from pairs.
    empty_row, places = dict.fromkeys(layout["columns"], ""), list(enumerate(layout["columns"]))
    formatter = Formatter(style) if style else None
    delimiter = style["delimiter"] if style else ""
    same_delimiter = delimiter == layout["delimiter"]
    is_well_quoted = quoting_check(layout["delimiter"])
    usual_keys: list[object] = []
    usual_shape = ""

    # One function, because every further call adds 2% to a light row. It formats only the usual
    # result, a single dict without formulas, and leaves the rest to the formatter.
    def run(record: str) -> Any:
        nonlocal usual_keys, usual_shape
        cells, is_verbatim = split(record)
        if not cells[0] and not any(cells):
            return BLANK if formatter else ()
        padded = False
        if len(cells) != width:
            padded, is_verbatim = fit_cells(cells, width), False
        row = Row(empty_row)
        for position, name in places:
            row[name] = cells[position]

        result = fn(row)

        if formatter is None:
            return (result,)
        if padded or not isinstance(result, dict):
            return formatter.output(result, padded)
        values = [*result.values()]
        # A function that adds columns returns the row's own cells first, and the record already
        # has those in their written form.
        try:
            is_kept = same_delimiter and is_verbatim and values[:width] == cells
        except (TypeError, ValueError):  # An array or pandas.NA cannot say whether it is equal.
            is_kept = False
        if not is_kept or ('"' in record and not is_well_quoted(record)):
            line = join_cells(values, delimiter) + "\n"
        elif len(values) > width:
            line = f"{record}{delimiter}{join_cells(values[width:], delimiter)}\n"
        else:
            line = record + "\n"
        if line == "\n" or (may_hold_formula(line) and any(map(is_formula, values))):
            return formatter.output(result, padded)
        if [*result] != usual_keys:
            usual_keys, usual_shape = [*result], formatter.shape(tuple(result), 1, 0, 0)
        return usual_shape, line.encode()

    if formatter:
        run.gives = tuple  # type: ignore[attr-defined]  # of a str and bytes, so immutable
    return run
