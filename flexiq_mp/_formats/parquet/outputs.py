"""Defines the form in which a worker hands results to the Parquet writer."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Container, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from flexiq_mp._formats.arrow import arrow_type, to_array
from flexiq_mp._formats.column_types import (
    ColumnType,
    MisfitError,
    field_of,
    keys_of,
    type_of,
)
from flexiq_mp._formats.parquet.fitting import Declared
from flexiq_mp._formats.parquet.nanoseconds import map_parts, values_of
from flexiq_mp._formats.parquet.rows import from_stream, to_stream, whole
from flexiq_mp._model.ranges import IndexSet, Span
from flexiq_mp._pickling.packed import Packed
from flexiq_mp.stored import stored_name

# An output is a row, or else a list of any number of rows under the key `_SEVERAL`.
Output = dict[Any, Any]
_SEVERAL = ...
_BINARY_TYPES = {"string": pa.binary(), "large_string": pa.large_binary()}


def output_of(rows: list[Output]) -> Output:
    return rows[0] if len(rows) == 1 else {_SEVERAL: rows}


class Column:
    """The values of one key. Without `exact`, `array` gives them back.

    Otherwise `exact` is the values or their pickle, since an array makes 1.0 of a 1 beside floats.
    With `found`, that and `array` are what they settle to by themselves, and without it `array` has
    a declared type. `refused` names a declared type that they do not fit.
    """

    __slots__ = ("array", "exact", "found", "refused")

    def __init__(
        self, array: Any, exact: Any = None, found: ColumnType | None = None, refused: str = ""
    ) -> None:
        self.array, self.exact, self.found, self.refused = array, exact, found, refused

    @classmethod
    def of(cls, values: list[Any], declared: Declared | None) -> Self:
        column = cls(None, values)
        with contextlib.suppress(MisfitError):  # The writer finds out which rows are at fault.
            array, is_blurred = declared.array(values) if declared else (None, False)
            if array is not None:
                return cls(array, values if is_blurred else None)
            column.refused = str(declared.type) if declared else ""
            if found := _plain_type_of(values):
                with contextlib.suppress(UnicodeError):
                    return cls(pa.array(values, arrow_type(found)), None, found, column.refused)
            column.settle()
        return column

    def values(self) -> list[Any]:
        if self.exact is None:
            return values_of(self.array)
        if type(self.exact) is not list:
            self.exact = pickle.loads(self.exact)
        return self.exact

    def as_declared(self, declared: Declared) -> Any:
        """Return the array that `Declared.array` gives."""
        is_exact = self.exact is None or (self.array is not None and self.found is None)
        if is_exact and self.array.type == declared.type:
            return self.array
        return None if self.refused == str(declared.type) else declared.array(self.values())[0]

    def settle(self) -> tuple[Any, ColumnType]:
        """Return the array and the type that the values need, or raise `MisfitError`."""
        if self.exact is None:
            return self.array, self.found or type_of(self.values())
        if self.found is None:
            found = type_of(self.values())
            self.array, self.found = to_array(self.values(), arrow_type(found)), found
        return self.array, self.found

    def within(self, spans: Sequence[Span]) -> Column:
        if self.exact is not None:
            values = self.values()
            return Column(None, [each for start, stop in spans for each in values[start:stop]])
        parts = [self.array.slice(start, stop - start) for start, stop in spans or [(0, 0)]]
        part = pa.concat_arrays(parts) if parts[1:] else parts[0]
        return Column(None, values_of(part)) if self.found else Column(part)


def _plain_type_of(values: list[Any]) -> ColumnType | None:
    """Return the type of values that are None or of one class, which an array holds exactly."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) != 1 or not kinds <= {bool, float, str}:
        return None
    return type_of([kinds.pop()()])


@stored_name
class Outputs(Packed):
    """Outputs as columns.

    Output `n` has the rows from `bounds[n]` to `bounds[n + 1]`, and row `n` has the keys `keys[n]`.
    Each is None in the usual case: one row for each output, and all the keys in each row.
    """

    __slots__ = ("bounds", "columns", "keys", "rows", "size")

    def __init__(
        self,
        columns: dict[Any, Any],
        rows: int,
        bounds: list[int] | None,
        keys: list[tuple[Any, ...]] | None,
        arrays: Any = None,
        size: int | None = None,
    ) -> None:
        """With `arrays`, the columns are as `__reduce__` gives them."""
        if arrays is not None:
            found = iter(from_stream(arrays).columns)
            columns = {
                name: Column(whole(next(found)) if has_array else None, *rest)
                for name, (has_array, *rest) in columns.items()
            }
        self.columns: dict[Any, Column] = columns
        self.rows, self.bounds, self.keys = rows, bounds, keys
        self.size = size  # by `size_of_table`, if a worker has spared the writer that work

    @classmethod
    def of(cls, outputs: Sequence[Output | None], declared: Mapping[str, Declared]) -> Self:
        """Pack outputs. None gives no row."""
        rows: Any = outputs
        bounds = keys = None
        if not all(outputs) or _SEVERAL in (names := keys_of(rows)):
            groups = [each.get(_SEVERAL, [each]) if each else () for each in outputs]
            bounds = list(accumulate(map(len, groups), initial=0))
            names = keys_of(rows := list(chain.from_iterable(groups)))
        if sum(map(len, rows)) == len(rows) * len(names):
            values = [list(map(itemgetter(name), rows)) for name in names]
        else:
            values = [field_of(rows, name) for name in names]
        if any(map(names.__ne__, map(list, rows))):
            shared: dict[tuple[Any, ...], tuple[Any, ...]] = {}
            keys = [shared.setdefault(each, each) for each in map(tuple, rows)]
        columns = map(Column.of, values, map(declared.get, names))
        return cls(dict(zip(names, columns, strict=True)), len(rows), bounds, keys)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = [each.array for each in self.columns.values() if each.array is not None]
        columns = {
            name: (each.array is not None, _pickled(each), each.found, each.refused)
            for name, each in self.columns.items()
        }
        table = pa.Table.from_arrays(arrays, [""] * len(arrays))
        is_final = all(each.exact is None or each.found for each in self.columns.values())
        size = size_of_table(table) if is_final else None
        return Outputs, (columns, self.rows, self.bounds, self.keys, to_stream(table), size)

    def __len__(self) -> int:
        return self.rows if self.bounds is None else len(self.bounds) - 1

    def cut(self, start: int, stop: int) -> Self:
        if stop - start == len(self):
            return self
        if bounds := self.bounds and self.bounds[start : stop + 1]:
            start, stop = bounds[0], bounds[-1]
            bounds = [bound - start for bound in bounds]
        keys = self.keys and self.keys[start:stop]
        names = self.columns if keys is None and start < stop else keys_of(keys or ())  # type: ignore[arg-type]
        columns = {name: self.columns[name].within([(start, stop)]) for name in names}
        return type(self)(columns, stop - start, bounds, keys)

    def row_spans(self) -> list[Span]:
        """Return the rows that each output has."""
        return list(pairwise(self.bounds or range(self.rows + 1)))

    def without(self, positions: Container[int]) -> Self:
        """Return these outputs with no rows at some positions. All rows must have all the keys."""
        assert self.keys is None
        spans = [(0, 0) if at in positions else each for at, each in enumerate(self.row_spans())]
        bounds = list(accumulate((stop - start for start, stop in spans), initial=0))
        kept = list(IndexSet(spans))
        columns = {name: each.within(kept) for name, each in self.columns.items() if kept}
        return type(self)(columns, bounds[-1], bounds, None)

    def build(self) -> list[Output]:
        values = {name: column.values() for name, column in self.columns.items()}
        keys = self.keys or [tuple(values)] * self.rows
        rows = [{name: values[name][at] for name in names} for at, names in enumerate(keys)]
        if self.bounds is None:
            return rows
        return [output_of(rows[start:stop]) for start, stop in pairwise(self.bounds)]


def _pickled(column: Column) -> Any:
    """Pickle exact values apart, so that the caller loads them only if it needs them."""
    # A time zone may be of the user's own class, which only the run's pickler can handle.
    is_plain = column.array is not None and "time" not in str(column.array.type)
    return (
        pickle.dumps(column.exact, 5) if is_plain and type(column.exact) is list else column.exact
    )


def size_of_table(table: Any) -> int:
    """Estimate a table's bytes, as a sum over its values that does not depend on their types."""
    return sum(_size_of(chunk) for column in table.columns for chunk in column.chunks)


def _size_of(array: Any) -> int:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _size_of(array.storage)
    if pa.types.is_struct(kind):
        return sum(map(_size_of, array.flatten()))
    if pa.types.is_map(kind):
        return sum(map(_size_of, map_parts(array)))
    if pa.types.is_nested(kind):
        return _size_of(array.flatten())
    size = 8 * (len(array) - array.null_count)
    if size and (binary := _BINARY_TYPES.get(name := str(kind))):
        size += array.view(binary).total_values_length  # Our arrays have no text behind a null.
    elif size and ("string" in name or "binary" in name):
        sized = array.cast(pa.large_binary()) if name.endswith("view") else array
        size += pc.sum(pc.binary_length(sized)).as_py()
    return int(size)
