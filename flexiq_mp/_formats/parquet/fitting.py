"""Decides whether values fit a column whose type is known: a source's, or one from `schema=`."""

from __future__ import annotations

import contextlib
from decimal import Decimal
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from flexiq_mp._formats.arrow import to_array
from flexiq_mp._formats.column_types import (
    MisfitError,
    family_of,
    is_number_array,
    members_of,
    nanoseconds_of,
)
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
_EXACT_INTEGERS = {16: 1 << 11, 32: 1 << 24, 64: 1 << 53}  # by a float's width


class Declared(NamedTuple):
    """A column's known type, without dictionaries. One that is not fixed yields to its values."""

    type: Any
    is_fixed: bool

    def array(self, values: list[Any]) -> tuple[Any, bool]:
        """Return the values as this type. If they do not fit, raise if it is fixed, or give None.

        Several values fit only if each does, so the answer does not depend on batches. The flag
        says that they would come back in another form, as a dict does from a map, and so might
        settle to another type.
        """
        array, is_blurred = _exact_array(values, self.type)
        if array is None and self.is_fixed:
            array = to_array(_with_floats(values, self.type), self.type)
        if array is None or not _has_forbidden_nulls(array):
            return array, is_blurred and not self.is_fixed
        if self.is_fixed:
            raise MisfitError(
                f"a column of {self.type} cannot hold None in a field that is not null"
            )
        return None, False


def _with_floats(values: Any, kind: Any) -> Any:
    """Convert the numbers that go where a type has floats, each without regard to the others.

    Together they would first take a common type, which decides what is rounded or refused.
    """
    if pa.types.is_floating(kind):
        if is_number_array(values) and values.dtype.kind == "f":
            return values
        others = {each for each in set(map(type, values)) if family_of(each) in ("int", "decimal")}
        if not others:
            return values
        limit = _EXACT_INTEGERS[kind.bit_width]
        return [_float_of(x, limit) if type(x) in others else x for x in values]
    if not (kind.num_fields and any(word in str(kind) for word in ("float", "double"))):
        return values
    if pa.types.is_struct(kind):
        copies = [dict(x) if isinstance(x, dict) else x for x in values]
        for field in kind:
            name = field.name
            having = [x for x in copies if type(x) is dict and name in x]
            found = _with_floats([x[name] for x in having], field.type)
            for each, value in zip(having, found, strict=True):
                each[name] = value
        return copies
    if pa.types.is_map(kind):
        return [_pairs_with_floats(each, kind) for each in values]
    if pa.types.is_floating(member := kind.value_type):  # Most such lists have nothing to convert.
        members = members_of([x for x in values if family_of(x.__class__) == "list"])
        if _with_floats(members, member) is members:
            return values
    return [_with_floats(x, member) if family_of(x.__class__) == "list" else x for x in values]


def _pairs_with_floats(value: Any, kind: Any) -> Any:
    try:
        keys, items = zip(*(value.items() if isinstance(value, dict) else value), strict=True)
    except (TypeError, ValueError):  # It is empty, or `to_array` says that it is no map.
        return value
    parts = _with_floats(keys, kind.key_type), _with_floats(items, kind.item_type)
    return list(zip(*parts, strict=True))


def _float_of(number: Any, limit: int) -> Any:
    if isinstance(number, Decimal):
        is_held = number.is_finite() and number.adjusted() < 76  # `to_array` refuses any other.
        return float(number) if is_held else number
    if not -limit <= number <= limit:
        raise MisfitError(f"its floats hold integers exactly only up to {limit:,}")
    return float(number)


def _exact_array(values: list[Any], kind: Any) -> tuple[Any, bool]:
    """Return an array that would give these values again, or None, and whether in another form."""
    with contextlib.suppress(*_ERRORS):
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            exact_class = None
        else:
            exact_class = _EXACT_CLASSES.get(kind)
        if exact_class and set(map(type, values)) <= {exact_class, type(None)}:
            return pa.array(values, kind), False
        array, blurred = array_of(values, kind), set[bool]()
        if all(map(_is_same, values, values_of(array), repeat(blurred))):
            # Beside a number that does not fit, a float of any width settles to `float64`.
            return array, bool(blurred) and kind not in (pa.float32(), pa.float64())
    return None, False


def _is_same(given: Any, read: Any, blurred: set[bool]) -> bool:
    """Compare more strictly than `==`, for which 1 is 1.0 and time zones do not count.

    A difference of form alone leaves a mark in `blurred`.
    """
    if (kind := type(read)) is not type(given):
        blurred.add(True)
    if kind is dict:
        if type(given) is not dict or not given.keys() <= read.keys():
            return False
        if [*given] != [*read]:
            blurred.add(True)
        return all(_is_same(given.get(key), each, blurred) for key, each in read.items())
    if kind is list or kind is tuple:
        given = list(given.items()) if type(given) is dict else given  # for a map
        is_like = family_of(given.__class__) == "list" and len(given) == len(read)
        return is_like and all(map(_is_same, given, read, repeat(blurred)))
    family = family_of(read.__class__)
    if type(given) is not kind and family_of(given.__class__) != family:
        return False
    if family == "float":
        return bool(float(given) == read or (given != given and read != read))
    if family in ("datetime", "time", "timedelta"):
        # A time in the hour that is repeated in autumn is unequal to any of another zone object.
        return _time_parts(given) == _time_parts(read)
    if kind is Decimal and not read.same_quantum(given):
        blurred.add(True)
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
