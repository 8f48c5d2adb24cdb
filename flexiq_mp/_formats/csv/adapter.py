"""Calls the user's function in a worker, and formats what it returns as lines of CSV."""

from collections.abc import Callable, Sequence
from typing import Any

from flexiq_mp._formats.csv.formatting import has_formula, join_cells
from flexiq_mp._formats.csv.formulas import may_hold_formula
from flexiq_mp._formats.csv.outputs import NO_ROW, Formatter, Output, OutputOptions
from flexiq_mp._formats.csv.rows import CsvRows, Row, fit_cells, places_of
from flexiq_mp._formats.csv.syntax import Syntax, is_as_written
from flexiq_mp._formats.files.lines import Lines
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._worker.call_shapes import finished

_NUMBERS = frozenset({int, float, bool})


class _CsvAdapter(Adapter):
    def skips_some(self, items: Sequence[Any]) -> bool:
        """In a run of format 1, blank rows are items."""
        return isinstance(items, CsvRows) and bool(items.layout.get("keeps_blanks"))


class ValueTask(_CsvAdapter):
    """Gives `(value,)` for each row of `imap_csv`, and `()` for a blank one that is an item."""

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn = self.fn
        if self.skips_some(items):
            return items, lambda row: (finished(fn(row)),) if any(row.values()) else ()
        return items, lambda row: (finished(fn(row)),)


class RowTask(_CsvAdapter):
    """Gives an `Output` for each row."""

    safe_type = tuple

    def __init__(self, fn: Callable[[Any], Any], style: OutputOptions) -> None:
        super().__init__(fn)
        self._formatter = Formatter(style)
        self._delimiter = style["delimiter"]

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn, output = self.fn, self._output
        if self.skips_some(items):
            return items, lambda row: output(fn(row)) if any(row.values()) else NO_ROW
        if isinstance(items, CsvRows) and self._may_copy_records(items):
            return items.records, self._call_on_records(items)
        return items, lambda row: output(fn(row))

    def pack(self, snapshots: list[Any]) -> Lines | None:
        return Lines.of_outputs(snapshots, NO_ROW)

    def _output(self, result: Any) -> Output:
        """Format the usual result, one dict without formulas, and leave others to the formatter."""
        if isinstance(result, dict):
            line = join_cells(values := result.values(), self._delimiter)
            if line and not (may_hold_formula(line) and has_formula(values)):
                return self._formatter.encoded_meta(tuple(result), 1, 0), (line + "\n").encode()
        return self._formatter.output(result)

    def _may_copy_records(self, rows: CsvRows) -> bool:
        layout = rows.layout
        is_whole = layout["delimiter"] == self._delimiter and "usecols" not in layout
        return is_whole and is_as_written(rows.records, self._delimiter)

    def _call_on_records(self, rows: CsvRows) -> Callable[[str], Output]:
        """Make the call for records that are as we would write them.

        Most functions return most of a row's cells in their places, and the record already has
        those in their written form. This is one function, as every call adds 2% to a light row.
        """
        fn, output, meta_of, mark = (
            self.fn,
            self._output,
            self._formatter.encoded_meta,
            self._delimiter,
        )
        places, split = places_of(rows.layout), Syntax(mark, trim=False).cell_splitter()
        width, empty_row = len(places), dict.fromkeys(rows.layout["columns"], "")
        positions = range(width)
        records_are_suspect = may_hold_formula("\n".join(rows.records))
        usual_keys: list[object] = []
        usual_meta = ""

        def call(record: str) -> Output:
            nonlocal usual_keys, usual_meta
            cells = split(record) if '"' in record else record.split(mark)
            if has_wrong_width := len(cells) != width:
                fit_cells(cells, width)
            row = Row(empty_row)
            for position, name in places:
                row[name] = cells[position]

            result = fn(row)

            if has_wrong_width or not isinstance(result, dict) or len(result) < width:
                return output(result)
            values, line, is_suspect = [*result.values()], record, records_are_suspect
            try:
                is_unchanged = values[:width] == cells
            except (TypeError, ValueError):  # An array or pandas.NA cannot say if it is equal.
                is_unchanged = False
            if not is_unchanged:
                texts = record.split(mark) if '"' in record else cells
                if len(texts) != width:  # A quoted cell holds a delimiter.
                    return output(result)
                for position in positions:
                    if (value := values[position]) is not cells[position]:
                        if type(value) is not str or not value.isalnum():
                            value, is_suspect = join_cells((value,), mark), True
                        texts[position] = value
                line = mark.join(texts)
            for value in values[width:]:
                if type(value) in _NUMBERS:
                    line = f"{line}{mark}{value!r}"
                else:
                    line, is_suspect = f"{line}{mark}{join_cells((value,), mark)}", True
            if not line or (is_suspect and may_hold_formula(line) and has_formula(values)):
                return output(result)
            if [*result] != usual_keys:
                usual_meta, usual_keys = meta_of(tuple(result), 1, 0), [*result]
            return usual_meta, (line + "\n").encode()

        return call
