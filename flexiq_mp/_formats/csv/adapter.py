"""Calls the user's function in a worker, and formats what it returns as lines of CSV."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import is_not
from sys import intern
from textwrap import indent
from typing import Any

from flexiq_mp._formats.csv.formatting import has_formula, join_cells
from flexiq_mp._formats.csv.formulas import may_hold_formula
from flexiq_mp._formats.csv.outputs import NO_ROW, Formatter, Output, OutputOptions
from flexiq_mp._formats.csv.rows import CsvRows, Layout, Row, fit_cells
from flexiq_mp._formats.csv.syntax import CELL_END, TidyRecords
from flexiq_mp._formats.files.lines import Lines
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._worker.call_shapes import finished

_NUMBERS = frozenset({int, float, bool})


class _Forms(CsvRows):
    """Builds each record with its `TidyRecords` forms, or as a row unless we would write it so.

    It is built strip by strip, so an odd record slows only its neighbours.
    """

    __slots__ = ()

    def build(self) -> list[Any]:
        tidy = TidyRecords.of(self.records, self.layout["delimiter"])
        if tidy and (written := tidy.written()):
            return list(zip(self.records, written, tidy.plain(), strict=True))
        return super().build()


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
    learns = True

    def __init__(self, fn: Callable[[Any], Any], style: OutputOptions) -> None:
        super().__init__(fn)
        self._formatter = Formatter(style)
        self._delimiter = style["delimiter"]
        self._usual_keys: tuple[object, ...] = ()  # of the last result that `_output` formatted

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn, output = self.fn, self._output
        if self.skips_some(items):
            return items, lambda row: output(fn(row)) if any(row.values()) else NO_ROW
        if isinstance(items, CsvRows) and self._may_copy_cells(items.layout):
            return _Forms(items.layout, items.records), self._call_on_records(items)
        return items, lambda row: output(fn(row))

    def pack(self, snapshots: list[Any]) -> Lines | None:
        return Lines.of_outputs(snapshots, NO_ROW)

    def _output(self, result: Any) -> Output:
        """Format the usual result, one dict without formulas, and leave others to the formatter."""
        if isinstance(result, dict):
            line = join_cells(values := result.values(), self._delimiter)
            if line and not (may_hold_formula(line) and has_formula(values)):
                meta = self._formatter.encoded_meta(keys := tuple(result), 1, 0)
                self._usual_keys = keys
                return meta, (line + "\n").encode()
        return self._formatter.output(result)

    def _may_copy_cells(self, layout: Layout) -> bool:
        is_whole = layout["delimiter"] == self._delimiter and "usecols" not in layout
        return is_whole and len(self._usual_keys) >= len(layout["columns"])

    def _call_on_records(self, rows: CsvRows) -> Callable[[Any], Output]:
        mark, keys = self._delimiter, self._usual_keys
        return _call_maker(tuple(rows.layout["columns"]), len(keys), mark)(
            self.fn,
            self._output,
            [intern(key) if type(key) is str else key for key in keys],
            self._formatter.encoded_meta(keys, 1, 0),
            may_hold_formula("\n".join(rows.records)),
        )


# Most functions return most of a row's cells in their places, and the record already has those in
# their written form. Loops over the cells, or further calls, would add a third to a light row.
_CALL = """
def make(fn, output, keys, meta, records_are_suspect):
    def call(forms):
        if type(forms) is Row:
            return output(fn(forms))
        line, written, plain = forms
        cells = plain.split(CELL_END)
        if has_wrong_width := len(cells) != width:
            fit_cells(cells, width)
        {cells}, = cells
        row = Row(empty_row)  # Filling a copy is faster than growing a dict.
        {filling}
        result = fn(row)
        if has_wrong_width or not isinstance(result, dict) or [*result] != keys:
            return output(result)
        {values}, = result.values()
        is_suspect = records_are_suspect
        if not ({is_unchanged}):
            texts = written.split(CELL_END) if '"' in written else cells
{changed}
            line = mark.join(texts)
{added}
        line = f"{{line}}{tail}\\n"
        if is_suspect and may_hold_formula(line) and has_formula(result.values()):
            return output(result)
        if line == "\\n":
            return output(result)
        return meta, line.encode()

    return call
"""
_FORMATTED = """
if type(v{0}) in NUMBERS:
    v{0} = repr(v{0})
elif type(v{0}) is not str or not v{0}.isalnum():
    v{0} = join_cells((v{0},), mark)
    is_suspect = is_suspect or may_hold_formula(v{0})
"""
_CHANGED = "if v{0} is not c{0}:" + indent(_FORMATTED + "texts[{0}] = v{0}\n", " " * 4)
_MAX_UNROLLED = 32  # The cases for a wider row would take longer to compile than they save.
_CHANGED_IN_LOOP = """
values = [*result.values()]
for at in compress(count(), map(is_not, values, cells)):
    v = values[at]""" + indent(_FORMATTED.format("") + "texts[at] = v\n", " " * 4)


@functools.lru_cache(32)
def _call_maker(
    names: tuple[str, ...], result_width: int, mark: str
) -> Callable[..., Callable[[Any], Output]]:
    """Compile the call for records with these columns. Names enter the code only through `repr`."""
    old, new = range(len(names)), range(len(names), result_width)
    changed = "".join(map(_CHANGED.format, old)) if len(old) <= _MAX_UNROLLED else _CHANGED_IN_LOOP
    source = _CALL.format(
        cells=", ".join(f"c{at}" for at in old),
        filling="; ".join(f"row[{name!r}] = c{at}" for at, name in enumerate(names)),
        values=", ".join(f"v{at}" for at in range(result_width)),
        is_unchanged=" and ".join(f"v{at} is c{at}" for at in old),
        changed=indent(changed, " " * 12),
        added=indent("".join(map(_FORMATTED.format, new)), " " * 8),
        tail="".join(f"{{mark}}{{v{at}}}" for at in new),
    )
    used = Row, compress, count, is_not, fit_cells, has_formula, join_cells, may_hold_formula
    scope: dict[str, Any] = {each.__name__: each for each in used}
    scope |= {"CELL_END": CELL_END, "NUMBERS": _NUMBERS, "__name__": __name__}
    # Interned like the literals that look them up, names need no comparing.
    scope |= {"mark": mark, "width": len(names), "empty_row": dict.fromkeys(map(intern, names), "")}
    exec(compile(source, __file__, "exec"), scope)  # Tracebacks leave out frames of our files.
    return scope["make"]  # type: ignore[no-any-return]
