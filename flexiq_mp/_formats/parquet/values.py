"""Copies a result's values as they are when the function returns."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from flexiq_mp._formats.column_types import MisfitError, family_of
from flexiq_mp.errors import RowsError

IMMUTABLE = frozenset(
    [
        type(None),
        bool,
        int,
        float,
        str,
        bytes,
        Decimal,
        UUID,
        dt.date,
        dt.time,
        dt.datetime,
        dt.timedelta,
    ]
)
_BASES: dict[str, Callable[[Any], Any]] = {
    "null": lambda _: None,
    "bool": bool,
    "int": int,
    "str": str.__str__,
    "bytes": bytes,
    "decimal": Decimal,
}
_MAX_DEPTH = 30  # A list takes two levels in Parquet's schema, and readers stop at 100.


def plain_row(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy a row in depth, into classes that the caller can load without the user's code."""
    return {checked_name(key): plain_cell(key, value) for key, value in row.items()}


def plain_cell(name: str, value: Any) -> Any:
    try:
        return plain(value)
    except MisfitError as error:
        raise misfit_in(name, error) from None


def checked_name(key: object) -> str:
    if not isinstance(key, str) or key.encode(errors="ignore").decode() != key:
        raise RowsError(f"the result has the key {key!r}, but a column's name must be text")
    return str.__str__(key)


def misfit_in(name: str, error: object) -> RowsError:
    return RowsError(f"the result does not fit column {name!r}: {error}")


def plain(value: Any, depth: int = 0) -> Any:
    """Copy a value as `plain_row` does, or raise `MisfitError` if no column holds its kind."""
    kind: type = type(value)
    if kind in IMMUTABLE:
        return value
    if depth > _MAX_DEPTH:
        raise MisfitError(f"it holds itself, or is nested more than {_MAX_DEPTH} levels deep")
    if (family := family_of(kind)) is None:
        raise MisfitError(f"no column holds a value of type {kind.__name__}")
    if family == "struct":
        return {plain(key, depth + 1): plain(each, depth + 1) for key, each in value.items()}
    if family == "list":
        if kind.__module__ == "numpy" and not value.ndim:
            return plain(value[()], depth + 1)
        if kind.__module__ == "numpy" and value.dtype.kind in "biuf":
            return value.copy()
        members = [each if type(each) in IMMUTABLE else plain(each, depth + 1) for each in value]
        return tuple(members) if isinstance(value, tuple) else members
    if family in _BASES:
        return _BASES[family](value)
    if kind.__module__.startswith(("numpy", "pandas", "flexiq_mp")) and not isinstance(
        value, float
    ):
        return value  # It is a narrow float, or may have nanoseconds.
    if family == "float":
        return float(value)
    if family == "datetime":
        return dt.datetime.combine(dt.datetime.date(value), dt.datetime.timetz(value))
    base: Any = {"date": dt.date, "time": dt.time, "timedelta": dt.timedelta}[family]
    return base(*base.__reduce__(value)[1])
