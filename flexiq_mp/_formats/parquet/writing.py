"""Writes Parquet in the caller: settles the columns' types in row order, and forms row groups.

No decision depends on how the results were cut into batches, so every run writes the same bytes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flexiq_mp._formats.arrow import arrow_type, to_array, widen
from flexiq_mp._formats.column_types import NULL, ColumnType, MisfitError, merge, type_of
from flexiq_mp._formats.csv.outputs import unknown_keys_error
from flexiq_mp._formats.files.output import Target
from flexiq_mp._formats.parquet.adapter import ParquetTask
from flexiq_mp._formats.parquet.fitting import declared_types
from flexiq_mp._formats.parquet.nanoseconds import values_of, with_leaves
from flexiq_mp._formats.parquet.outputs import Column, Outputs, size_of_table
from flexiq_mp._formats.parquet.range_index import labelled_rows, without_index
from flexiq_mp._formats.parquet.reading import Cursor, without_dictionaries
from flexiq_mp._formats.parquet.rows import POOL
from flexiq_mp._formats.parquet.spool import Spool
from flexiq_mp._formats.parquet.values import checked_name, misfit_in
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp.errors import RowsError

MAX_GROUP_ROWS = 131_072
MAX_GROUP_SIZE = 12 << 20  # as `size_of_table` counts
_MAX_PIECES = 256  # Further ones are joined, as each has a cost of its own.
_CONVERTED_AT_ONCE = 4_096


class _State(NamedTuple):
    """What is known of a column's values so far."""

    is_declared: bool  # whether all of them fit its declared type
    found: ColumnType | None = None  # what they need otherwise. It is worked out when first needed.


class ParquetWriter:
    """Collects the outputs of `ParquetTask`. See `Writer`.

    `sources` lend their types, `fixed` is a schema of the types that may not change, and `columns`
    names all the columns if those are given.
    """

    form: object = "Parquet"

    def __init__(
        self, target: Target, sources: Iterable[Cursor], fixed: Any, columns: Sequence[str] | None
    ) -> None:
        self.rows_written = 0
        self.misfit_columns: set[str] = set()
        self._path, self._fixed, self._columns = target.path, fixed, columns
        self._fields: dict[str, Any] = {}
        self._categories: dict[str, Any] = {}
        self._first_schema = None
        self._labelled_rows: int | None = None  # by pandas' range, while that may still hold
        for source in sources:
            self._learn(source)
        schemas = [_serialized(each) for each in (self._fields.values(), fixed)]
        self._fields |= {field.name: field for field in fixed}
        self._required = [field.name for field in fixed if not field.nullable]
        self.declared = declared_types(*schemas)
        self.adapter: Callable[[Any], Adapter] = functools.partial(
            ParquetTask, source=schemas[0], fixed=schemas[1]
        )
        self._states = {name: self._first_state(name) for name in columns or ()}
        self._pending: list[Any] = []  # tables, each with the columns and types that it came in
        self._pending_rows = self._pending_size = 0
        self._repeats_rows = False
        self._spool = Spool(target)

    def write(self, results: Sequence[Any]) -> list[tuple[int, Exception]]:
        """A result that does not fit with the rows before it leaves no trace."""
        outputs = results if isinstance(results, Outputs) else Outputs.of(results, self.declared)
        try:
            table = self._accept(outputs)
        except _MisfitRowError as error:
            if len(outputs) == 1:
                return [(0, error.args[0])]
            if misfits := self._misfits_by_class(outputs, *error.args[1:]):
                return sorted([*misfits.items(), *self.write(outputs.without(misfits))])
        else:
            if self._labelled_rows and any(b - a > 1 for a, b in pairwise(outputs.bounds or ())):
                self._repeats_rows = True
            self._append(table, outputs.size)
            return []
        middle = len(outputs) // 2
        first = self.write(outputs[:middle])
        return first + [(middle + at, error) for at, error in self.write(outputs[middle:])]

    def finish(self) -> None:
        self._flush()
        if self._repeats_rows or self.rows_written != self._labelled_rows:
            self._drop_labels()
        names = (
            self._states or self._fields
        )  # With no rows, the sources' columns are the best guess.
        self._states = {name: self._state(name) for name in [*names, *self._fixed.names]}
        schema = self._schema(is_final=True)
        self._spool.finish(schema, lambda group: self._conform([group], schema))

    def close(self) -> None:
        self._spool.close()

    def _learn(self, source: Cursor) -> None:
        """Note a source's fields. Where sources differ, take a type that holds both, if any."""
        if self._first_schema is None:
            self._first_schema, self._labelled_rows = source.schema, labelled_rows(source.schema)
        else:
            self._drop_labels()
        for field in source.schema:
            known = self._fields.setdefault(field.name, field)
            if pa.types.is_dictionary(field.type) and field.name not in self._categories:
                self._categories[field.name] = source.categories(field.name)
            if known != field:
                with contextlib.suppress(pa.ArrowException):
                    both = [pa.schema([known]), pa.schema([field])]
                    (self._fields[field.name],) = pa.unify_schemas(
                        both, promote_options="permissive"
                    )

    def _drop_labels(self) -> None:
        """pandas would give them to the target's rows by position, and those have moved."""
        if self._labelled_rows is not None:
            self._first_schema, self._labelled_rows = without_index(self._first_schema), None

    def _first_state(self, name: str) -> _State:
        return _State(True) if name in self.declared else _State(False, NULL)

    def _state(self, name: str) -> _State:
        return self._states.get(name) or self._first_state(name)

    def _accept(self, outputs: Outputs) -> Any:
        """Return a table of the outputs and widen the types for it, or change none and raise."""
        states, arrays = {}, {}
        try:
            for name in filterfalse(self._states.__contains__, outputs.columns):
                checked_name(name)
        except RowsError as error:
            raise _MisfitRowError(error) from None
        if self._columns and (unknown := unknown_keys_error(outputs.columns, self._columns)):
            raise _MisfitRowError(RowsError(str(unknown)))
        try:
            for name, column in outputs.columns.items():
                states[name], arrays[name] = self._fit(name, column)
                if len(outputs) > 1 and states[name].is_declared < self._state(name).is_declared:
                    # Values count as the declared type gives them back, up to the first that does
                    # not fit it. Halving finds that one.
                    raise _MisfitRowError(None)
            for name in self._required if outputs.rows else ():
                if name not in arrays or arrays[name].null_count:
                    raise MisfitError("it has no value, and the schema's field is not nullable")
        except MisfitError as error:
            self.misfit_columns.add(name)
            raise _MisfitRowError(misfit_in(name, error), name) from None
        self._states |= states
        return pa.Table.from_arrays(list(arrays.values()), list(arrays))

    def _misfits_by_class(self, outputs: Outputs, name: Any = None) -> dict[int, Exception]:
        """Find the outputs whose values are of a class that this column cannot take at all.

        That spares halving where many fail, as with "n/a" among numbers. Types only widen, so they
        would fail in their turn too. If the other values change the type, none is given.
        """
        if name not in outputs.columns or name not in self._states or outputs.keys is not None:
            return {}
        values = outputs.columns[name].values()
        error_for = functools.cache(functools.partial(misfit_in, name))

        def fit(some: list[Any]) -> _State | Exception:
            try:
                return self._fit(name, Column(None, some))[0]
            except MisfitError as error:
                return error_for(str(error))

        kinds = set(map(type, values))
        bad = {k for k in kinds if type(fit([x for x in values if type(x) is k])) is not _State}
        after, before = fit([x for x in values if type(x) not in bad]), self._state(name)
        if not (bad and isinstance(after, _State) and _are_alike(after, before)):
            return {}
        misfits = {}
        for at, (start, stop) in enumerate(outputs.row_spans()):
            if not bad.isdisjoint(map(type, values[start:stop])):
                if isinstance(found := fit(values[start:stop]), _State):
                    return {}
                misfits[at] = found
        return misfits

    def _fit(self, name: str, column: Column) -> tuple[_State, Any]:
        is_declared, found = self._state(name)
        if is_declared and (array := column.as_declared(self.declared[name])) is not None:
            try:
                return _State(True, found and merge(found, type_of(values_of(array)))), array
            except MisfitError:
                return _State(True), array
        if found is None:
            found = self._type_so_far(name)
            if name in self._states:
                self._states[name] = _State(True, found)
        array, needed = column.settle()
        arrow_type(found := merge(found, needed))
        return _State(False, found), array

    def _type_so_far(self, name: str) -> ColumnType:
        """Read a column's earlier values again, now that one does not fit its declared type."""
        tables = chain(self._spool.groups(), self._pending) if name in self._states else ()
        parts = (x for each in tables if name in each.column_names for x in _parts(each[name]))
        try:
            return functools.reduce(merge, map(type_of, parts), NULL)
        except MisfitError:
            raise MisfitError(f"its values so far are {self.declared[name].type}") from None

    def _append(self, table: Any, known_size: int | None) -> None:
        self.rows_written += len(table)
        while len(table):
            part = table.slice(0, MAX_GROUP_ROWS - self._pending_rows)
            room = MAX_GROUP_SIZE - self._pending_size
            size = known_size if known_size and len(part) == len(table) else size_of_table(part)
            if size >= room:
                part = _first_rows(part, room)
            self._pending.append(part)
            self._pending_rows += len(part)
            self._pending_size += size
            if self._pending_rows == MAX_GROUP_ROWS or size >= room:
                self._flush()
            elif len(self._pending) > _MAX_PIECES:
                self._pending = [self._conform(self._pending, self._schema(), is_plain=True)]
            table, known_size = table.slice(len(part)), None

    def _flush(self) -> None:
        if self._pending:
            group = self._conform(self._pending, self._schema(), is_plain=True)
            self._pending, self._pending_rows, self._pending_size = [], 0, 0
            for name in self._states.keys() & self._fields.keys():
                self._make_room(name, group[name])
            self._spool.add(self._conform([group], self._schema()))

    def _make_room(self, name: str, column: Any) -> None:
        """Let a declared field hold nulls, or more categories, if a group needs that."""
        field = self._fields[name]
        if column.null_count:
            self._fields[name] = field = field.with_nullable(True)
        if self._states[name].is_declared and without_dictionaries(field.type) != field.type:
            try:
                _encoded(column.combine_chunks(), field.type, self._categories.get(name))
            except pa.ArrowInvalid:
                self._fields[name] = field.with_type(with_leaves(field.type, _with_wide_indices))

    def _schema(self, *, is_final: bool = False) -> Any:
        fields = [
            self._fields[name]
            if is_declared
            else pa.field(name, arrow_type(_storable(found) if is_final else found or NULL))
            for name, (is_declared, found) in self._states.items()
        ]
        # Metadata, such as pandas', describes the source's columns, so it holds only if they do.
        first: Any = self._first_schema or ()
        types = {field.name: field.type for field in fields}
        is_like_source = first and all(types.get(field.name) == field.type for field in first)
        return pa.schema(
            fields, self._fixed.metadata or (first.metadata if is_like_source else None)
        )

    def _conform(self, tables: list[Any], schema: Any, *, is_plain: bool = False) -> Any:
        """Join tables into one of this schema. With `is_plain`, make no dictionaries."""
        columns = []
        for field in schema:
            name, kind = field.name, without_dictionaries(field.type)
            chunks = [chunk for table in tables for chunk in self._chunks(table, name, kind)]
            column = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks, POOL)
            if kind != field.type and not is_plain:
                column = _encoded(column, field.type, self._categories.get(name))
            columns.append(column)
        return pa.table(columns, schema.names) if is_plain else pa.table(columns, schema=schema)

    def _chunks(self, table: Any, name: str, kind: Any) -> list[Any]:
        """Return a table's column as arrays of this type."""
        if table.schema.get_field_index(name) < 0:
            return [pa.nulls(len(table), kind)]
        column = table[name]
        try:
            if column.type == kind or without_dictionaries(column.type) == kind:
                return [x if x.type == kind else widen(x, kind) for x in column.chunks]
            if name in self.declared and pa.types.is_nested(column.type):
                return [to_array(values, kind) for values in _parts(column)]
            return [widen(chunk, kind) for chunk in column.chunks]
        except MisfitError as error:  # such as a date in the year 3000, and later nanoseconds
            raise RowsError(
                f"Cannot write {self._path}: column {name!r} has values that fit no one type "
                f"({error}). Give its type with schema=."
            ) from None


class _MisfitRowError(Exception):
    """Raised where some output does not fit, with the error for a single one and any column."""


def _are_alike(one: _State, other: _State) -> bool:
    """Tell whether an error would describe two states in the same words."""
    return one.is_declared == other.is_declared and str(one.found) == str(other.found)


def _serialized(fields: Iterable[Any]) -> bytes:
    plain = [pa.field(field.name, without_dictionaries(field.type)) for field in fields]
    return bytes(pa.schema(plain).serialize())


def _parts(column: Any) -> Iterator[list[Any]]:
    for start in range(0, len(column), _CONVERTED_AT_ONCE):
        yield values_of(column.slice(start, _CONVERTED_AT_ONCE))


def _storable(found: Any) -> Any:
    """Return a `ColumnType` with a map for each dict that is always empty, as Parquet needs."""
    family, detail = found
    if family == "struct" and not detail:
        return ColumnType("map", (ColumnType("str"), NULL))
    if family == "struct":
        return ColumnType(family, {name: _storable(each) for name, each in detail.items()})
    if family == "map":
        return ColumnType(family, tuple(map(_storable, detail)))
    return ColumnType(family, _storable(detail)) if family == "list" else found


def _encoded(array: Any, kind: Any, categories: Any) -> Any:
    """Give an array a type with dictionaries. A source's `categories` keep their order."""
    if not pa.types.is_dictionary(kind):
        return array.cast(kind)
    used = array.drop_null().unique()
    if categories is not None and categories.type == used.type:
        new = used.filter(pc.invert(pc.is_in(used, categories)))
        used = pa.concat_arrays([categories, new]) if kind.ordered or not len(new) else used
    indices = pc.index_in(array, used).cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(indices, used, ordered=kind.ordered)


def _with_wide_indices(kind: Any) -> Any:
    is_dictionary = pa.types.is_dictionary(kind)
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_dictionary else kind


def _first_rows(table: Any, size: int) -> Any:
    """Return the fewest rows that have this size."""
    too_few, enough = 0, len(table)
    while (middle := (too_few + enough) // 2) > too_few:
        # Sizes add up, so each step measures only half of the rows that are in doubt.
        if (part := size_of_table(table.slice(too_few, middle - too_few))) < size:
            too_few, size = middle, size - part
        else:
            enough = middle
    return table.slice(0, enough)
