"""Handles a record in a worker: parses it, calls the user's function and formats the result."""

from collections.abc import Callable, Sequence
from typing import Any

from flexiq_mp._formats.csv.formatting import has_formula, join_cells
from flexiq_mp._formats.csv.formulas import may_hold_formula
from flexiq_mp._formats.csv.outputs import BLANK, Formatter, Output, OutputOptions
from flexiq_mp._formats.csv.rows import Layout, Row, fit_cells
from flexiq_mp._formats.csv.syntax import Syntax
from flexiq_mp._ipc.messages import Adapter


class RowTask(Adapter):
    """Wraps the user's function for the engine.

    With a `style` a record gives an `Output` for `CsvWriter`. Without, it gives `(value,)`, or `()`
    for a blank row.
    """

    def __init__(
        self, fn: Callable[[Row], Any], layout: Layout, style: OutputOptions | None = None
    ) -> None:
        # Results of this type need no snapshot. An `Output` cannot change, and nor can an int.
        self.safe_type = tuple if style else int
        super().__init__(fn)
        self._columns = layout["columns"]
        self._syntax = Syntax(layout["delimiter"], layout["trim"])
        self._formatter = Formatter(style) if style else None
        self._delimiter = style["delimiter"] if style else layout["delimiter"]
        self._has_one_delimiter = self._delimiter == layout["delimiter"]

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        return items, self.call_for([record for record in items if record is not None])

    def call_for(self, records: Sequence[str]) -> Callable[[str], Any]:
        """Make the function to call once for each of these records, in their order."""
        all_cells, is_as_written = self._syntax.split_all(records)
        fn, columns, width, formatter = self.fn, self._columns, len(self._columns), self._formatter
        delimiter, may_reuse = self._delimiter, is_as_written and self._has_one_delimiter
        records_have_no_formula = (
            may_reuse and formatter and not may_hold_formula("\n".join(records))
        )
        # Filling a copy is faster than growing a dict from pairs.
        empty_row, places = dict.fromkeys(columns, ""), list(enumerate(columns))
        usual_keys: list[object] = []
        usual_meta = ""

        # One function, because every further call adds 2% to a light row. It formats only the
        # usual result, a single dict without formulas, and leaves the rest to the formatter.
        def call(record: str) -> Output | tuple[Any, ...]:
            nonlocal usual_keys, usual_meta
            cells = next(all_cells)
            if not cells[0] and not any(cells):
                return BLANK if formatter else ()
            has_wrong_width = len(cells) != width
            padded = has_wrong_width and fit_cells(cells, width)
            row = Row(empty_row)
            for position, name in places:
                row[name] = cells[position]

            result = fn(row)

            if formatter is None:
                return (result,)
            if has_wrong_width or not isinstance(result, dict):
                return formatter.output(result, padded)
            values = [*result.values()]
            # A function that adds columns returns the row's own cells first, and the record
            # already has those in their written form.
            try:
                can_reuse_record = may_reuse and values[:width] == cells
            except (TypeError, ValueError):  # An array or pandas.NA cannot say if it is equal.
                can_reuse_record = False
            if not can_reuse_record:
                line = new = join_cells(values, delimiter)
            elif added := values[width:]:
                new = join_cells(added, delimiter)
                line = f"{record}{delimiter}{new}"
            else:
                line, new = record, ""
            if not line or (
                may_hold_formula(new if records_have_no_formula else line) and has_formula(values)
            ):
                return formatter.output(result, padded)
            if [*result] != usual_keys:
                usual_keys, usual_meta = [*result], formatter.encoded_meta(tuple(result), 1, 0, 0)
            return usual_meta, (line + "\n").encode()

        return call
