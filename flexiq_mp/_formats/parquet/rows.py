"""Defines the packed form of a Parquet file's rows, and how Arrow data is pickled."""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from flexiq_mp._formats.arrow import widen
from flexiq_mp._formats.files.contracts import PackedRows
from flexiq_mp._formats.parquet.nanoseconds import values_of
from flexiq_mp._pickling.packed import dicts_of
from flexiq_mp.errors import RowsError
from flexiq_mp.stored import stored_name

_BUILD_ERRORS = pa.ArrowException, ValueError, OverflowError, LookupError
# For large buffers that live briefly. Arrow's default pool would have their pages zeroed each time.
POOL = pa.system_memory_pool()


def to_stream(table: Any) -> PickleBuffer:
    """Write a table in Arrow's IPC format, which holds only the rows of a slice."""

    def write(sink: Any) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    write(counter := pa.MockOutputStream())  # A buffer that grows would be copied several times.
    write(pa.FixedSizeBufferWriter(buffer := pa.allocate_buffer(counter.size(), POOL)))
    return PickleBuffer(memoryview(buffer).toreadonly())


def from_stream(data: Any) -> Any:
    """Read what `to_stream` wrote, without a copy."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def cast_table(table: Any, schema: Any) -> Any:
    """Do as `table.cast`, which would spoil a list of nulls."""
    return type(table).from_arrays(list(map(widen, table.columns, schema.types)), schema=schema)


@stored_name
class ParquetRows(PackedRows):
    """Rows as an Arrow table, or as its IPC stream."""

    __slots__ = ("table",)

    unit = "row"

    def __init__(self, table: Any) -> None:
        self.table = table if isinstance(table, pa.Table) else from_stream(table)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetRows, (to_stream(self.table),)

    def __len__(self) -> int:
        return len(self.table)

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.table.slice(start, stop - start))

    def build(self) -> list[Any]:
        return dicts_of(self.table.column_names, self.columns(), len(self))

    def columns(self) -> list[list[Any]]:
        return list(map(column_values, self.table.column_names, self.table.columns))

    def contents(self) -> list[Any]:
        rows, errors = self.build_each()
        for at in errors:
            rows[at] = [self.shown(at)]  # A list is equal to no row.
        return rows

    def shown(self, at: int) -> dict[str, Any]:
        row = {}
        for name, cell in zip(
            self.table.column_names, self.table.slice(at, 1).columns, strict=True
        ):
            try:
                (row[name],) = column_values(name, cell)
            except RowsError:  # such as a date after 9999, or text that is not UTF-8
                row[name] = cell.combine_chunks().to_string(skip_new_lines=True)[1:-1]
        return row


def whole(column: Any) -> Any:
    """Return a table's column as a plain array, if it is in one piece."""
    return column.chunk(0) if column.num_chunks == 1 else column


def is_buildable(column: Any) -> bool:
    """Tell, without building them, that Python can surely hold all of a column's values."""
    kind = column.type
    try:
        column.validate(full=True)  # Text may not be UTF-8.
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            values_of(pa.array(pc.min_max(column).values(), kind))
            return True
    except _BUILD_ERRORS:
        return False
    # These may be out of Python's range, run a library's code, or repeat a field's name.
    return not any(
        word in str(kind) for word in ("time", "date", "duration", "extension", "struct")
    )


def column_values(name: str, column: Any) -> list[Any]:
    try:
        return values_of(column)
    except _BUILD_ERRORS as error:
        raise RowsError(f"Python cannot hold the value of column {name!r}: {error}") from None
