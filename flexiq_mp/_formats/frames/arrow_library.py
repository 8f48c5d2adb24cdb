"""Arrow's tables, record batches, arrays and group-bys. pandas' text columns are Arrow's too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flexiq_mp._formats.arrow import settle
from flexiq_mp._formats.frames.columns import CODES, LibraryColumn, Numbers, Text
from flexiq_mp._formats.frames.library import Grouping, Library, UnfitResultsError
from flexiq_mp._pickling.packed import Packed

_POSITION = "__flexiq_mp_position"
_NUMBER_CODES = {
    pa.type_for_alias(f"{name}{8 * size}"): code
    for (kind, size), code in CODES.items()
    if (name := {"i": "int", "u": "uint", "f": "float"}.get(kind))
}
_NUMBER_TYPES = {code: kind for kind, code in _NUMBER_CODES.items()}
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()
# Arrow cannot take from a view, nor from over 2 GB of text with 32-bit offsets.
_TAKEN_AS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_TAKEN_AS |= {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


def plain_column(column: Any, missing: object) -> Packed | None:
    """Pack numbers or text as plain buffers. Return None for a column of another type."""
    kind = column.type
    is_text, is_bool = kind in _TEXT_TYPES, pa.types.is_boolean(kind)
    if not len(column) or not (is_text or pa.types.is_primitive(kind)):
        return None
    if not (is_text or is_bool or kind in _NUMBER_CODES):
        return None
    column = column.cast(pa.large_string()) if is_text else column
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    nulls = _fixed_bytes(column.is_null().cast(pa.uint8())) if column.null_count else None
    if is_bool:
        return Numbers("?", _fixed_bytes(column.cast(pa.uint8())), nulls, missing)
    if not is_text:
        return Numbers(_NUMBER_CODES[kind], _fixed_bytes(column), nulls, missing)
    _, offsets, data = column.buffers()
    bounds = pa.Array.from_buffers(pa.int64(), len(column) + 1, [None, offsets], 0, column.offset)
    text = memoryview(data or b"")[bounds[0].as_py() : bounds[-1].as_py()]
    return Text(_fixed_bytes(pc.subtract(bounds, bounds[0])), text, nulls, missing)


def large_strings(pieces: Sequence[Text]) -> Any:
    """Copy strings, of which none is missing, into one array."""
    buffers = ([None, pa.py_buffer(each.offsets), pa.py_buffer(each.data)] for each in pieces)
    view = functools.partial(pa.Array.from_buffers, pa.large_string())
    return pa.concat_arrays(list(map(view, map(len, pieces), buffers)))


def _fixed_bytes(array: Any) -> Any:
    width = array.type.byte_width
    return memoryview(array.buffers()[1])[array.offset * width :][: len(array) * width]


class ArrowLibrary(Library):
    name = "pyarrow"
    frame_types = pa.Table, pa.RecordBatch
    series_types = pa.Array, pa.ChunkedArray
    grouped_types = pa.TableGroupBy

    def concat(self, pieces: list[Any]) -> Any:
        first = pieces[0]
        if isinstance(first, pa.Table):
            return pa.concat_tables(pieces)
        if isinstance(first, pa.RecordBatch):
            columns = zip(*[piece.columns for piece in pieces], strict=True)
            return pa.record_batch([pa.concat_arrays(x) for x in columns], schema=first.schema)
        if all(isinstance(piece, pa.Array) for piece in pieces):
            return pa.concat_arrays(pieces)
        chunks = [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
        return pa.chunked_array(chunks, first.type)

    def names(self, frame: Any) -> list[Any]:
        return list(frame.schema.names)

    def columns(self, data: Any) -> list[Any]:
        return list(data.columns) if isinstance(data, self.frame_types) else [data]

    def pack(self, column: Any, in_record: bool) -> Packed:
        return plain_column(column, None) or LibraryColumn(self.name, column, in_record)

    def values(self, column: Any, in_record: bool) -> list[Any]:
        return column.to_pylist()  # type: ignore[no-any-return]

    def instants(self, column: Any) -> list[int | None] | None:
        if not pa.types.is_temporal(column.type) or pa.types.is_interval(column.type):
            return None
        return self.values(column.cast(f"int{column.type.bit_width}"), False)

    def type_of(self, column: Any) -> Any:
        return column.type

    def schema(self, data: Any) -> Any:
        if isinstance(data, self.series_types):
            return [type(data).__name__, str(data.type)]
        fields = [(field.name, str(field.type), field.nullable) for field in data.schema]
        # pandas' metadata records the number of rows, which would make every row a new one.
        metadata = {k: v for k, v in (data.schema.metadata or {}).items() if k != b"pandas"}
        return [type(data).__name__, fields, metadata]

    def select(self, data: Any, positions: list[int] | None) -> Any:
        return data if positions is None else data.select(positions)

    def take(self, data: Any, positions: Any) -> Any:
        positions = pa.array(positions, pa.int64()) if type(positions) is list else positions
        try:
            return data.take(positions)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            large = pa.schema([x.with_type(_TAKEN_AS.get(x.type, x.type)) for x in data.schema])
            return data.cast(large).take(positions).cast(data.schema)

    def grouping(self, grouped: Any) -> Grouping:
        table, keys = grouped._table, grouped.keys
        keys = [keys] if isinstance(keys, str) else list(keys)
        positions = pc.indices_nonzero(pa.repeat(True, len(table)))
        # One thread keeps each group's rows in order. The groups go by their first rows.
        numbered = table.select(keys).unify_dictionaries().append_column(_POSITION, positions)
        found = numbered.group_by(keys, False)
        found = found.aggregate([(_POSITION, "list"), (_POSITION, "min")])
        found = self.take(found, pc.sort_indices(found[f"{_POSITION}_min"]))
        members = found[f"{_POSITION}_list"]
        bounds = [0, *pc.cumulative_sum(pc.list_value_length(members)).to_pylist()]
        key_frame = found.select(keys)
        values = list(zip(*[column.to_pylist() for column in key_frame.columns], strict=True))
        values = [each[0] for each in values] if len(keys) == 1 else values
        return Grouping(table, pc.list_flatten(members), bounds, key_frame, values)

    def column(self, values: Sequence[Any]) -> Any:
        if isinstance(values, Numbers) and values.code in _NUMBER_TYPES:
            buffers = [None, pa.py_buffer(values.view)]
            return pa.Array.from_buffers(_NUMBER_TYPES[values.code], len(values), buffers)
        values = list(values)
        if any(kind.__module__.startswith("pyarrow") for kind in set(map(type, values))):
            values = list(map(_as_python, values))
        array, _, misfits = settle(values)
        if misfits:
            raise UnfitResultsError(misfits)
        return array

    @property
    def has_arrow_text(self) -> bool:
        return True

    def text_column(self, pieces: Sequence[Any]) -> Any:
        try:
            return large_strings(pieces).cast(pa.string())
        except pa.ArrowInvalid:  # Over 2 GB of text need chunks.
            return self.column([value for piece in pieces for value in piece.build()])

    def frame(self, names: list[Any], columns: list[Any]) -> Any:
        return pa.table(columns, names=list(map(str, names)))

    def by_row(
        self, data: Any, dropped: list[int], names: list[Any] | None, columns: list[Any]
    ) -> Any:
        if names is not None:
            return self.frame(names, columns)
        is_chunked = isinstance(data, pa.Table | pa.ChunkedArray)
        needs_chunks = is_chunked and isinstance(columns[0], pa.Array)
        return pa.chunked_array(columns) if needs_chunks else columns[0]


def _as_python(value: Any) -> Any:
    """Return the value of what Arrow's compute functions give."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.to_pylist() if isinstance(value, pa.Array | pa.ChunkedArray) else value


LIBRARY = ArrowLibrary()
