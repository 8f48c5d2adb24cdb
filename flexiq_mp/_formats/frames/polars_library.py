"""polars' frames, series and group-bys. It needs neither NumPy nor pyarrow."""

from __future__ import annotations

import copy
import datetime as dt
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import polars as pl
from polars.dataframe.group_by import DynamicGroupBy, GroupBy, RollingGroupBy

from flexiq_mp._formats.column_types import ColumnType, MisfitError, family_of, type_of
from flexiq_mp._formats.frames.columns import LibraryColumn, Numbers, Objects
from flexiq_mp._formats.frames.library import Grouping, Library
from flexiq_mp._pickling.packed import Packed

_POSITION = "__flexiq_mp_position"
_NUMBER_TYPES = {"d": pl.Float64, "q": pl.Int64, "?": pl.Boolean}
_PLAIN_TYPES = {
    "null": pl.Null,
    "bool": pl.Boolean,
    "str": pl.String,
    "bytes": pl.Binary,
    "date": pl.Date,
    "time": pl.Time,
}
_INTEGER_TYPES = [
    (-(1 << 63), 1 << 63, "Int64"),
    (0, 1 << 64, "UInt64"),
    (-(1 << 127), 1 << 127, "Int128"),
]
_CONVERTERS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "bytes": bytes}


class PolarsLibrary(Library):
    name = "polars"
    frame_types = pl.DataFrame
    series_types = pl.Series
    grouped_types = GroupBy, DynamicGroupBy, RollingGroupBy

    def slice(self, data: Any, start: int, stop: int) -> Any:
        return data.slice(start, stop - start)

    def concat(self, pieces: list[Any]) -> Any:
        return pl.concat(pieces)

    def columns(self, data: Any) -> list[Any]:
        return list(data.get_columns()) if isinstance(data, pl.DataFrame) else [data]

    def pack(self, column: Any, in_record: bool) -> Packed:
        if column.dtype == pl.Object:
            return Objects(column.to_list())
        return LibraryColumn(self.name, column, in_record)

    def values(self, column: Any, in_record: bool) -> list[Any]:
        return column.to_list()  # type: ignore[no-any-return]

    def instants(self, column: Any) -> list[int | None] | None:
        return self.values(column.to_physical(), False) if column.dtype.is_temporal() else None

    def schema(self, data: Any) -> Any:
        columns = self.columns(data)
        enums = [each.dtype.categories.to_list() for each in columns if each.dtype == pl.Enum]
        return [type(data).__name__, [(each.name, str(each.dtype)) for each in columns], enums]

    def detach(self, data: Any) -> tuple[Any, dict[int, list[Any]]]:
        columns = self.columns(data)
        objects = {at: x.to_list() for at, x in enumerate(columns) if x.dtype == pl.Object}
        for at in objects:
            columns[at] = columns[at].is_null()
        return (_like(data, columns) if objects else data), objects

    def attach(self, data: Any, objects: dict[int, list[Any]]) -> Any:
        columns = self.columns(data)
        for at, cells in objects.items():
            columns[at] = _objects(cells).alias(columns[at].name)
        return _like(data, columns)

    def select(self, data: Any, positions: list[int] | None) -> Any:
        return data.clone() if positions is None else data[:, positions]

    def take(self, data: Any, positions: Any) -> Any:
        return data[pl.Series(positions, dtype=pl.get_index_type())]

    def grouping(self, grouped: Any) -> Grouping:
        numbered = copy.copy(grouped)
        if isinstance(grouped, GroupBy):  # A selector among its keys would select the positions.
            by = grouped.df.select(*grouped.by, **grouped.named_by).get_columns()
            numbered.by, numbered.named_by = tuple(by), {}
        position = pl.int_range(pl.len(), dtype=pl.get_index_type()).alias(_POSITION)
        numbered.df = grouped.df.with_columns(position)
        numbered.maintain_order = True  # Any order will do, but a seed needs the same each time.
        found = numbered.agg(_POSITION)
        members, keys = found[_POSITION], found.drop(_POSITION)
        lengths = members.list.len()
        order = members.filter(lengths > 0).explode()
        values = keys.to_series().to_list() if keys.width == 1 else keys.rows()
        return Grouping(grouped.df, order, [0, *lengths.cum_sum().to_list()], keys, values)

    def column(self, values: Sequence[Any]) -> Any:
        if isinstance(values, Numbers):
            return pl.Series(values.view.tolist(), dtype=_NUMBER_TYPES[values.code])
        values = list(values)
        kinds = set(map(type, values)) - {type(None)}
        if pl.Series in kinds:
            values = [each.to_list() if type(each) is pl.Series else each for each in values]
        # polars raises all kinds of errors for a value that it cannot hold.
        with suppress(Exception):
            found = type_of(values)
            is_plain = len(kinds) == 1 and kinds <= {bool, int, float, str, bytes, dt.date}
            plain = values if is_plain else [_plain(each, found) for each in values]
            return pl.Series(plain, dtype=_polars_type(found))
        return _objects(values)

    def frame(self, names: list[Any], columns: list[Any]) -> Any:
        named = zip(names, columns, strict=True)
        return pl.DataFrame([column.alias(str(name)) for name, column in named])

    def by_row(
        self, data: Any, dropped: list[int], names: list[Any] | None, columns: list[Any]
    ) -> Any:
        if names is not None:
            return self.frame(names, columns)
        return columns[0].alias(data.name) if isinstance(data, pl.Series) else columns[0]


def _like(data: Any, columns: list[Any]) -> Any:
    return pl.DataFrame(columns) if isinstance(data, pl.DataFrame) else columns[0]


def _objects(values: list[Any]) -> Any:
    return pl.Series(list(values), dtype=pl.Object)


def _polars_type(column_type: ColumnType) -> Any:
    """Return polars' type for a `ColumnType`, or raise `MisfitError` if it has none."""
    family, detail = column_type
    if family in _PLAIN_TYPES:
        return _PLAIN_TYPES[family]
    for low, high, name in _INTEGER_TYPES if family == "int" else ():
        if low <= detail[0] and detail[1] < high:
            return getattr(pl, name)
    if family == "float":
        return pl.Float32 if detail == 32 else pl.Float64
    if family == "decimal" and sum(detail) <= 38:
        return pl.Decimal(38, detail[1])
    if family == "datetime" and detail[0] == "us":
        zone = detail[1]
        return pl.Datetime("us", "UTC" if zone and zone[0] in "+-" else zone)
    if family == "timedelta" and detail == "us":
        return pl.Duration("us")
    if family == "list":
        return pl.List(_polars_type(detail))
    if family == "struct" and detail:
        return pl.Struct({name: _polars_type(each) for name, each in detail.items()})
    raise MisfitError(f"polars has no type for these {column_type} values")


def _plain(value: Any, column_type: ColumnType) -> Any:
    """Return a value as the one Python type that polars reads for its column."""
    family, detail = column_type
    if family_of(type(value)) == "null":  # type: ignore[arg-type]
        return None
    if family == "list":
        return [_plain(each, detail) for each in value]
    if family == "struct":
        return {name: _plain(value.get(name), each) for name, each in detail.items()}
    if family == "decimal":
        return value if isinstance(value, Decimal) else Decimal(int(value))
    if family == "datetime" and detail[1]:
        return value.astimezone(dt.UTC)
    if family in ("datetime", "timedelta") and hasattr(value, "dtype"):  # NumPy's
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return _CONVERTERS[family](value) if family in _CONVERTERS else value


LIBRARY = PolarsLibrary()
