"""Decides whether values fit a column whose type is known: a source's, or one from `schema=`."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import pyarrow as pa

from flexiq_mp._formats.arrow import to_array
from flexiq_mp._formats.column_types import MisfitError, family_of, nanoseconds_of
from flexiq_mp._formats.parquet.nanoseconds import array_of, map_parts, values_of

_ERRORS = pa.ArrowException, ArithmeticError, AttributeError, LookupError, TypeError, ValueError
# The types to which Arrow converts values of one class exactly, or else raises.
_EXACT_CLASSES = {
    **dict.fromkeys([pa.string(), pa.large_string()], str),
    **dict.fromkeys([pa.binary(), pa.large_binary()], bytes),
    **{pa.type_for_alias(f"{u}int{bits}"): int for u in ("", "u") for bits in (8, 16, 32, 64)},
    pa.float64(): float,
    pa.bool_(): bool,
}


class Declared(NamedTuple):
    """A column's known type, without dictionaries. One that is not fixed yields to its values."""

    type: Any
    is_fixed: bool

    def array(self, values: list[Any]) -> Any:
        """Return the values as this type. If they do not fit, raise if it is fixed, or give None.

        Several values fit if and only if each does, so the answer does not depend on batches.
        """
        if (array := _exact_array(values, self.type)) is None and self.is_fixed:
            array = to_array(values, self.type)
        if array is None or not _has_forbidden_nulls(array):
            return array
        if self.is_fixed:
            raise MisfitError(
                f"a column of {self.type} cannot hold None in a field that is not null"
            )
        return None


def _exact_array(values: list[Any], kind: Any) -> Any:
    """Return an array from which these very values would be read again, or else None."""
    with contextlib.suppress(*_ERRORS):
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            exact_class = None
        else:
            exact_class = _EXACT_CLASSES.get(kind)
        if exact_class and set(map(type, values)) <= {exact_class, type(None)}:
            return pa.array(values, kind)
        array = array_of(values, kind)
        return array if all(map(_is_same, values, values_of(array))) else None
    return None


def _is_same(given: Any, read: Any) -> bool:
    """Compare more strictly than `==`, for which 1 is 1.0 and time zones do not count."""
    if type(read) is dict:
        is_like = type(given) is dict and given.keys() <= read.keys()
        return is_like and all(_is_same(given.get(key), each) for key, each in read.items())
    if type(read) in {list, tuple}:
        given = list(given.items()) if type(given) is dict else given  # for a map
        is_like = family_of(given.__class__) == "list" and len(given) == len(read)
        return is_like and all(map(_is_same, given, read))
    family = family_of(read.__class__)
    if type(given) is not type(read) and family_of(given.__class__) != family:
        return False
    if family == "float":
        return bool(float(given) == read or (given != given and read != read))
    if family in ("datetime", "time", "timedelta"):
        # A time in the hour that is repeated in autumn is unequal to any of another zone object.
        return _time_parts(given) == _time_parts(read)
    return bool(given == read)


def _time_parts(value: Any) -> tuple[Any, ...]:
    if zone := getattr(value, "tzinfo", None):
        return value.isoformat(), str(zone)
    return value, nanoseconds_of(value)


def _has_forbidden_nulls(array: Any) -> bool:
    kind = array.type
    if not pa.types.is_nested(kind) or "not null" not in str(kind):
        return False
    if pa.types.is_struct(kind):
        parts = zip(kind, array.drop_null().flatten(), strict=True)
    elif pa.types.is_map(kind):
        parts = zip([kind.key_field, kind.item_field], map_parts(array), strict=True)
    else:
        parts = zip([kind.value_field], [array.flatten()], strict=True)
    return any(
        (part.null_count and not field.nullable) or _has_forbidden_nulls(part)
        for field, part in parts
    )


def declared_types(source: bytes, fixed: bytes) -> dict[str, Declared]:
    """Read the serialized schemas of the sources and of `schema=`."""
    return {
        field.name: Declared(field.type, is_fixed)
        for schema, is_fixed in ((source, False), (fixed, True))
        for field in pa.ipc.read_schema(pa.py_buffer(schema))
    }
