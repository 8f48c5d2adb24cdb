"""Calls the user's function in a worker, and packs what it returns as `Outputs`.

Most functions hand back most of a Parquet row as they got it. So the adapter learns the results'
shape, and compiles a call for it that keeps only the new values. The other columns are then
slices of the source. That saves about half of the work for each row.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from gc import get_referents
from itertools import accumulate, count
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from flexiq_mp._formats.files.contracts import rows_in
from flexiq_mp._formats.parquet.fitting import declared_types
from flexiq_mp._formats.parquet.nanoseconds import values_of
from flexiq_mp._formats.parquet.outputs import Column, Output, Outputs, output_of
from flexiq_mp._formats.parquet.rows import ParquetRows
from flexiq_mp._formats.parquet.values import IMMUTABLE, plain_cell, plain_row
from flexiq_mp._ipc.messages import Adapter

# `()` for no row, `(None, output)`, or `(block, position, *new values)` for the usual shape.
Snapshot = tuple[Any, ...]
_is_flat = IMMUTABLE.issuperset


class _Shape(NamedTuple):
    """A result's keys, and those of them whose values are the very objects that the row had."""

    keys: tuple[str, ...] = ()
    kept: frozenset[str] = frozenset()

    @property
    def new(self) -> list[str]:
        return [key for key in self.keys if key not in self.kept]


class _Block(NamedTuple):
    table: Any
    shape: _Shape


class _Cells(ParquetRows):
    """Rows that are built as tuples: the position in their block, then the values."""

    __slots__ = ("_first",)

    def __init__(self, table: Any, first: int = 0) -> None:
        self.table, self._first = table, first

    def cut(self, start: int, stop: int) -> _Cells:
        return _Cells(self.table.slice(start, stop - start), self._first + start)

    def build(self) -> list[Any]:
        return list(zip(count(self._first), *self.columns()))


class ParquetTask(Adapter):
    """Gives a `Snapshot` for each row."""

    safe_type = tuple

    def __init__(self, fn: Callable[[Any], Any], source: bytes, fixed: bytes) -> None:
        super().__init__(fn)
        self._declared = declared_types(source, fixed)
        self._shape = _Shape()

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn = self.fn
        if not (isinstance(items, ParquetRows) and items.table.num_columns):
            return items, lambda row: _snapshot(fn(row))
        table, names = items.table, tuple(items.table.column_names)
        # A list or a dict may have been changed in place.
        flat = {field.name for field in table.schema if not _may_be_mutable(field.type)}
        shape = self._shape = self._shape._replace(kept=self._shape.kept & flat)

        def learn(result: Any, cells: tuple[Any, ...]) -> Snapshot:
            snapshot = _snapshot(result)
            if snapshot and type(result) is dict and all(type(key) is str for key in result):
                keys, known = tuple(result), self._shape
                pairs = zip(names, cells[1:], strict=True)
                kept = {name for name, cell in pairs if result.get(name, result) is cell} & flat
                self._shape = _Shape(
                    keys, frozenset(known.kept & kept if known.keys == keys else kept)
                )
            return snapshot

        keys = list(shape.keys) or None
        call = _call_maker(names, shape)(fn, _Block(table, shape), keys, learn)
        return _Cells(table), call

    def pack(self, snapshots: list[Any]) -> Outputs:
        given = list(filter(None, snapshots))
        blocks = {id(block): block for block in map(itemgetter(0), given)}
        if len(blocks) == 1 and (block := given[0][0]):
            bounds = None
            if len(given) < len(snapshots):
                bounds = list(accumulate(map(bool, snapshots), initial=0))
            with contextlib.suppress(pa.ArrowNotImplementedError):  # It cannot take from views.
                return Outputs(self._columns(block, given), len(given), bounds, None)
        rows = {key: ParquetRows(x.table).build_each()[0] for key, x in blocks.items() if x}
        return Outputs.of([each and _output(each, rows) for each in snapshots], self._declared)

    def _columns(self, block: _Block, given: list[Snapshot]) -> dict[str, Column]:
        table, shape = block
        first, last = given[0][1], given[-1][1]
        kept = table.select(list(shape.kept)).slice(first, last + 1 - first)
        if shape.kept and len(kept) > len(given):
            kept = kept.take([each[1] - first for each in given])
        columns = {
            key: Column.of(list(map(itemgetter(at), given)), self._declared.get(key))
            for at, key in enumerate(shape.new, 2)
        }
        for key in shape.kept:
            array, declared = kept[key].chunk(0), self._declared.get(key)
            is_as_declared = declared and declared.type == array.type
            columns[key] = (
                Column(array) if is_as_declared else Column.of(values_of(array), declared)
            )
        return {key: columns[key] for key in shape.keys}


def _may_be_mutable(kind: Any) -> bool:
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _snapshot(result: Any) -> Snapshot:
    # The copy is checked, because an object's own `__dict__` may show no referents.
    copy = result.copy() if type(result) is dict else None
    if copy and _is_flat(map(type, get_referents(copy))):
        return None, copy
    rows = rows_in(result)
    return (None, output_of(list(map(plain_row, rows)))) if rows else ()


def _output(snapshot: Snapshot, rows: dict[int, list[Any]]) -> Output:
    """Return the output that a snapshot stands for. `rows` has each block's, by its id."""
    block, second, *values = snapshot
    if block is None:
        return second  # type: ignore[no-any-return]
    row = rows[id(block)][second] | dict(zip(block.shape.new, values, strict=True))
    return {key: row[key] for key in block.shape.keys}


_CALL = """
def make(fn, block, keys, learn):
    def call(cells):
        at, {cells}, = cells
        result = fn({{{row}}})
        if type(result) is dict and [*result] == keys:
            [{values}] = result.values()
            if {is_kept}:
                return block, at, {new}
        return learn(result, cells)
    return call
"""


@functools.lru_cache(32)
def _call_maker(names: tuple[str, ...], shape: _Shape) -> Callable[..., Callable[[Any], Snapshot]]:
    """Compile the call for rows with these names. Names enter the code only through `repr`."""
    cells = {name: f"c{at}" for at, name in enumerate(names)}
    values = {key: f"v{at}" for at, key in enumerate(shape.keys)}
    copy = "{0} if type({0}) in IMMUTABLE else plain_cell({1!r}, {0})"
    source = _CALL.format(
        cells=", ".join(cells.values()),
        row=", ".join(f"{name!r}: {cell}" for name, cell in cells.items()),
        values=", ".join(values.values()),
        is_kept=" and ".join(f"{values[key]} is {cells[key]}" for key in shape.kept) or "True",
        new=", ".join(copy.format(values[key], key) for key in shape.new),
    )
    scope: dict[str, Any] = {"IMMUTABLE": IMMUTABLE, "plain_cell": plain_cell, "__name__": __name__}
    exec(compile(source, __file__, "exec"), scope)  # Tracebacks leave out frames of our files.
    return scope["make"]  # type: ignore[no-any-return]
