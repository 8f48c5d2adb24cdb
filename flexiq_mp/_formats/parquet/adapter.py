"""Calls the user's function in a worker, and packs what it returns as `Outputs`.

Most functions hand back most of a Parquet row as they got it. So the adapter learns the results'
shape, and compiles a call for it that keeps only the new values. The other columns are then
slices of the source. That saves about half of the work for each row.

Columns that the function cannot see (`projection`) do not even become Python's values. In the row,
one key stands for them all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from gc import get_referents
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from flexiq_mp._formats.files.contracts import rows_in
from flexiq_mp._formats.parquet.fitting import declared_types
from flexiq_mp._formats.parquet.nanoseconds import values_of
from flexiq_mp._formats.parquet.outputs import Column, Output, Outputs, output_of
from flexiq_mp._formats.parquet.projection import keys_seen_by
from flexiq_mp._formats.parquet.rows import ParquetRows, column_values, is_buildable, whole
from flexiq_mp._formats.parquet.values import IMMUTABLE, plain_cell, plain_row
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._pickling.packed import Packed

# For a result of the usual shape, its row's position in the block. Otherwise its output, or `()`.
Snapshot = int | Output | tuple[()]
_is_flat = IMMUTABLE.issuperset
_UNSEEN = "\0unseen columns"  # the key that stands for them in a row


class _Shape(NamedTuple):
    """A result's keys, and those of them whose values are the very objects that the row had."""

    keys: tuple[str, ...] = ()
    kept: frozenset[str] = frozenset()

    @property
    def new(self) -> list[str]:
        return [key for key in self.keys if key not in self.kept]

    def with_unseen(self, names: list[str]) -> _Shape:
        """The shape that the result would have had, from a row with all these columns."""
        if _UNSEEN not in self.keys:
            return self
        keys = tuple(dict.fromkeys([*names, *self.keys[1:]]))
        return _Shape(keys, frozenset(keys).difference(self.new))


class _Block(NamedTuple):
    """Some rows, and for each of the shape's new keys the values so far, by the row's position."""

    table: Any
    shape: _Shape
    new: dict[str, list[Any]]


class _Cells(Packed):
    """Rows that are built as tuples: the position in their block, then the values."""

    __slots__ = ("_columns", "_positions")

    def __init__(self, columns: dict[str, Any], positions: range) -> None:
        self._columns, self._positions = columns, positions

    def __len__(self) -> int:
        return len(self._positions)

    def cut(self, start: int, stop: int) -> _Cells:
        return _Cells(self._columns, self._positions[start:stop])

    def build(self) -> list[Any]:
        start, count = self._positions.start, len(self)
        values = [column_values(name, x.slice(start, count)) for name, x in self._columns.items()]
        return list(zip(self._positions, *values, strict=True))


class ParquetTask(Adapter):
    """Gives a `Snapshot` for each row."""

    safe_type = int
    learns = True
    _block: _Block

    def __init__(self, fn: Callable[[Any], Any], source: bytes, fixed: bytes) -> None:
        super().__init__(fn)
        self._declared = declared_types(source, fixed)
        self._seen = keys_seen_by(fn)
        self._shape, self._last_unseen = _Shape(), set[str]()

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn = self.fn
        if not (isinstance(items, ParquetRows) and items.table.num_columns):
            return items, lambda row: _output_of(fn(row))
        table, unseen = items.table, self._unseen(items.table)
        columns = {name: whole(table[name]) for name in table.column_names if name not in unseen}
        # A list or a dict may have been changed in place.
        flat = {name for name, each in columns.items() if not _may_be_mutable(each.type)}
        # The key for the unseen columns comes first, and has the row's position as its value.
        names = (_UNSEEN if unseen else None, *columns)
        flat.update([_UNSEEN] if unseen else [])
        if unseen != self._last_unseen:
            self._shape, self._last_unseen = _Shape(), unseen
        shape = self._shape = self._shape._replace(kept=self._shape.kept & flat)
        blank = dict.fromkeys(table.column_names)
        unseen_rows = functools.cache(lambda: ParquetRows(table.select(list(unseen))).build())

        def learn(result: Any, cells: tuple[Any, ...]) -> Snapshot:
            full = result
            if unseen and type(result) is dict and _UNSEEN in result:
                full = blank | unseen_rows()[cells[0]] | result
                del full[_UNSEEN]
            output = _output_of(full)
            if output and type(result) is dict and all(type(key) is str for key in result):
                keys, known = tuple(result), self._shape
                pairs = zip(names, cells, strict=True)
                kept = flat.intersection(n for n, cell in pairs if result.get(n, result) is cell)
                self._shape = _Shape(
                    keys, frozenset(known.kept & kept if known.keys == keys else kept)
                )
            return output

        new = {key: [None] * len(table) for key in shape.new}
        self._block = _Block(table, shape.with_unseen(table.column_names), new)
        call = _call_maker(names, shape)(fn, list(shape.keys) or None, learn, *new.values())
        return _Cells(columns, range(len(table))), call

    def _unseen(self, table: Any) -> set[str]:
        """The columns that need not be built. One whose building would fail its row is built."""
        if self._seen is None or _UNSEEN in table.column_names:
            return set()
        return {n for n in table.column_names if n not in self._seen and is_buildable(table[n])}

    def pack(self, snapshots: list[Any]) -> Outputs:
        if type(first := snapshots[0]) is int and snapshots == [
            *range(first, first + len(snapshots))
        ]:
            positions = snapshots
        else:
            positions = [each for each in snapshots if type(each) is int]
        if not positions:
            return Outputs.of(snapshots, self._declared)
        if positions is snapshots or dict not in map(type, snapshots):
            bounds = None
            if len(positions) < len(snapshots):
                bounds = list(accumulate((type(each) is int for each in snapshots), initial=0))
            with contextlib.suppress(pa.ArrowNotImplementedError):  # It cannot take from views.
                return Outputs(self._columns(positions), len(positions), bounds, None)
        table, shape, new = self._block
        rows = ParquetRows(table.select(list(shape.kept))).build_each()[0]

        def output_at(at: int) -> Output:
            return {key: new[key][at] if key in new else rows[at][key] for key in shape.keys}

        outputs = [output_at(each) if type(each) is int else each for each in snapshots]
        return Outputs.of(outputs, self._declared)

    def _columns(self, positions: list[int]) -> dict[str, Column]:
        table, shape, new = self._block
        first, stop = positions[0], positions[-1] + 1
        kept = table.select(list(shape.kept)).slice(first, stop - first)
        if stop - first == len(positions):
            values = {key: each[first:stop] for key, each in new.items()}
        else:
            values = {key: [each[at] for at in positions] for key, each in new.items()}
            kept = kept.take([at - first for at in positions]) if shape.kept else kept
        columns = {key: Column.of(each, self._declared.get(key)) for key, each in values.items()}
        for key in shape.kept:
            array, declared = kept[key].chunk(0), self._declared.get(key)
            is_as_declared = declared and declared.type == array.type
            columns[key] = (
                Column(array) if is_as_declared else Column.of(values_of(array), declared)
            )
        return {key: columns[key] for key in shape.keys}


def _may_be_mutable(kind: Any) -> bool:
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _output_of(result: Any) -> Output | tuple[()]:
    # The copy is checked, because an object's own `__dict__` may show no referents.
    copy = result.copy() if type(result) is dict else None
    if copy and _is_flat(map(type, get_referents(copy))):
        return copy
    rows = rows_in(result)
    return output_of(list(map(plain_row, rows))) if rows else ()


_CALL = """
def make(fn, keys, learn, {lists}):
    def call(cells):
        {cells}, = cells
        result = fn({{{row}}})
        try:
            if type(result) is dict and {has_keys} and {is_kept}:
                {keeping}
                return c0
        except KeyError:
            pass
        return learn(result, cells)
    return call
"""


@functools.lru_cache(32)
def _call_maker(
    names: tuple[str | None, ...], shape: _Shape
) -> Callable[..., Callable[[Any], Snapshot]]:
    """Compile the call for `_Cells` with these names. Names enter the code only through `repr`."""
    cells = {name: f"c{at}" for at, name in enumerate(names)}
    lists = {key: f"new{at}" for at, key in enumerate(shape.new)}
    copy = "v = result[{1!r}]; {0}[c0] = v if type(v) in IMMUTABLE else plain_cell({1!r}, v)"
    # With the key for the unseen columns, the row's keys are all there, and in order.
    is_ordered = _UNSEEN in shape.keys and len(set(shape.keys) - cells.keys()) < 2
    source = _CALL.format(
        cells=", ".join(cells.values()),
        row=", ".join(f"{name!r}: {cell}" for name, cell in cells.items() if name is not None),
        has_keys=f"len(result) == {len(shape.keys)}" if is_ordered else "[*result] == keys",
        is_kept=" and ".join(f"result[{key!r}] is {cells[key]}" for key in shape.kept) or "True",
        lists=", ".join(lists.values()),
        keeping="; ".join(copy.format(name, key) for key, name in lists.items()),
    )
    scope: dict[str, Any] = {"IMMUTABLE": IMMUTABLE, "plain_cell": plain_cell, "__name__": __name__}
    exec(compile(source, __file__, "exec"), scope)  # Tracebacks leave out frames of our files.
    return scope["make"]  # type: ignore[no-any-return]
