"""Finds the type of column that holds some Python values without loss, for any table library.

The libraries' own inference looks at a sample, or rounds large integers, or reads a bool as a
number and a naive time as UTC. A `ColumnType` comes from all the values, and those of separate
batches can be merged in any grouping. This module imports no such library.
"""

from __future__ import annotations

import datetime as dt
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

MAX_EXACT_INTEGER = 1 << 53  # in a float
_MAX_DEPTH = 60  # Arrow's readers stop at 64.
_FAMILIES: list[tuple[Any, str]] = [
    *[(type(None), "null"), (bool, "bool"), (int, "int"), (float, "float"), (str, "str")],
    *[(bytes | bytearray, "bytes"), (Decimal, "decimal"), (dt.datetime, "datetime")],
    *[(dt.date, "date"), (dt.time, "time"), (dt.timedelta, "timedelta"), (Mapping, "struct")],
    (list | tuple | set | frozenset | range, "list"),
]
_NUMPY_FAMILIES = {  # A `timedelta64` is an integer too, so it comes first.
    "timedelta64": "timedelta",
    "datetime64": "datetime",
    "bool_": "bool",
    "integer": "int",
    "float16": "float",
    "float32": "float",
    "ndarray": "list",
}
_WORDS = {"str": "text", "struct": "dict", "map": "dict"}


class MisfitError(ValueError):
    """Some values do not fit in one column."""


class ColumnType(NamedTuple):
    """A family of values, with what else decides their column's type. It can be pickled.

    | `family` | `detail` |
    |---|---|
    | null, bool, str, bytes, date | None |
    | int | The least and the greatest |
    | float | 32 or 64 |
    | decimal | The most digits before the point, and after it |
    | datetime | "us" or "ns", and the zone's name or None. Mixed zones give UTC |
    | time, timedelta | "us" or "ns" |
    | list | The members' type |
    | struct | Each key's type, for dicts whose keys are strings. An absent key is a null |
    | map | The keys' type and the values', for other dicts |
    """

    family: str
    detail: Any = None

    def __str__(self) -> str:
        return _WORDS.get(self.family, self.family)


NULL = ColumnType("null")


@functools.lru_cache(256)
def family_of(kind: type) -> str | None:
    """Return the family of a class's instances, or None if no column holds them."""
    if kind.__name__ in ("NAType", "NaTType") and kind.__module__.startswith("pandas"):
        return "null"
    if numpy := sys.modules.get("numpy"):
        for name, family in _NUMPY_FAMILIES.items():
            if issubclass(kind, getattr(numpy, name)):
                return family
    return next((family for base, family in _FAMILIES if issubclass(kind, base)), None)


def type_of(values: Sequence[Any], depth: int = 0) -> ColumnType:
    """Return the type that holds all these values, or raise `MisfitError`."""
    if depth > _MAX_DEPTH:
        raise MisfitError(f"it is nested more than {_MAX_DEPTH} levels deep")
    if is_number_array(values):
        return _type_of_numbers(values)
    by_family: dict[str, set[type]] = {}
    for kind in sorted(set(map(type, values)), key=attrgetter("__name__")):
        if (family := family_of(kind)) is None:
            raise MisfitError(f"no column holds a value of type {kind.__name__}")
        by_family.setdefault(family, set()).add(kind)
    found = NULL
    for family, kinds in by_family.items():
        members = values
        if len(by_family) > 1:
            members = list(compress(values, map(kinds.__contains__, map(type, values))))
        found = merge(found, _type_in_family(family, members, kinds, depth + 1))
    return found


def merge(one: ColumnType, other: ColumnType) -> ColumnType:
    """Return the type that holds the values of both, or raise `MisfitError` about `other`."""
    if NULL in (one, other) or one == other:
        return other if one == NULL else one
    if one.family != other.family:
        return _merge_families(one, other)
    family, mine, theirs = one.family, one.detail, other.detail
    if family == "int":
        return ColumnType(family, (min(mine[0], theirs[0]), max(mine[1], theirs[1])))
    if family == "float":
        return ColumnType(family, 64)
    if family == "decimal":
        return ColumnType(family, tuple(map(max, mine, theirs)))
    if family in ("time", "timedelta"):
        return ColumnType(family, "ns")
    if family == "datetime":
        if (mine[1] is None) != (theirs[1] is None):
            raise MisfitError("times with and without a time zone do not fit in one column")
        unit = mine[0] if mine[0] == theirs[0] else "ns"
        return ColumnType(family, (unit, mine[1] if mine[1] == theirs[1] else "UTC"))
    if family == "list":
        return ColumnType(family, merge(mine, theirs))
    if family == "map":
        return ColumnType(family, tuple(map(merge, mine, theirs)))
    fields = {name: merge(mine.get(name, NULL), each) for name, each in theirs.items()}
    return ColumnType(family, mine | fields)


def digits_of(column_type: ColumnType) -> tuple[int, int]:
    """Return the most digits before and after the point, of integers or decimals."""
    if column_type.family == "decimal":
        return column_type.detail  # type: ignore[no-any-return]
    return Decimal(max(map(abs, column_type.detail))).adjusted() + 1, 0


def nanoseconds_of(moment: object) -> int:
    """Return the nanoseconds that a subclass of a time or a duration, such as pandas', adds."""
    return getattr(moment, "nanosecond", 0) or getattr(moment, "nanoseconds", 0)


def is_number_array(values: object) -> bool:
    """Tell whether this is a plain NumPy vector of bools, integers or floats."""
    array: Any = values
    is_array = type(values) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and array.ndim == 1 and array.dtype.char in "?bBhHiIlLqQfd"


def members_of(lists: Sequence[Any]) -> Sequence[Any]:
    """Return the members of all these lists. Those of like NumPy vectors stay in one."""
    are_alike = all(map(is_number_array, lists)) and len({each.dtype for each in lists}) == 1
    if are_alike and any(map(len, lists)):  # Empty ones give no type, as among other lists.
        return sys.modules["numpy"].concatenate(lists)  # type: ignore[no-any-return]
    try:
        return list(chain.from_iterable(lists))
    except TypeError as error:  # an array with no dimensions
        raise MisfitError(str(error)) from None


def keys_of(dicts: Iterable[Mapping[Any, Any]]) -> list[Any]:
    """Return the keys of all these dicts, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(dicts)))


def field_of(dicts: Iterable[Mapping[Any, Any]], key: object) -> list[Any]:
    """Return each dict's value for a key, or None where it has none."""
    return list(map(methodcaller("get", key), dicts))


def _type_of_numbers(array: Any) -> ColumnType:
    if array.dtype.kind == "f":
        return ColumnType("float", 8 * array.dtype.itemsize)
    if array.dtype.kind == "b":
        return ColumnType("bool")
    return ColumnType("int", (int(array.min(initial=0)), int(array.max(initial=0))))


def _type_in_family(family: str, values: Sequence[Any], kinds: set[type], depth: int) -> ColumnType:
    if family == "int":
        integers = values if kinds == {int} else list(map(int, values))
        return ColumnType(family, (min(integers), max(integers)))
    if family == "float":
        return ColumnType(family, 64 if any(issubclass(kind, float) for kind in kinds) else 32)
    if family == "decimal":
        if not all(map(Decimal.is_finite, values)):
            raise MisfitError("no column holds a Decimal that is infinite or not a number")
        scale = -min(map(attrgetter("exponent"), map(Decimal.as_tuple, values)))
        return ColumnType(family, (max(0, max(map(Decimal.adjusted, values)) + 1), max(0, scale)))
    if family == "time" and any(map(attrgetter("tzinfo"), values)):
        raise MisfitError("no column holds a time of day with a time zone")
    if family in ("datetime", "time", "timedelta"):
        is_plain = kinds <= {dt.datetime, dt.time, dt.timedelta}
        unit = "us" if is_plain or not any(map(_has_nanoseconds, values)) else "ns"
        if family != "datetime":
            return ColumnType(family, unit)
        zones = {id(zone := getattr(each, "tzinfo", None)): zone for each in values}.values()
        return functools.reduce(merge, [ColumnType(family, (unit, _name_of(z))) for z in zones])
    if family == "list":
        return ColumnType(family, type_of(members_of(values), depth))
    if family == "struct":
        keys = keys_of(values)
        if all(isinstance(key, str) for key in keys):
            return ColumnType(family, {key: type_of(field_of(values, key), depth) for key in keys})
        parts = members_of(values), members_of([each.values() for each in values])
        return ColumnType("map", tuple(type_of(each, depth) for each in parts))
    return ColumnType(family)


def _merge_families(one: ColumnType, other: ColumnType) -> ColumnType:
    by_family = {one.family: one, other.family: other}
    if by_family.keys() == {"int", "float"}:
        if (largest := max(by_family["int"].detail, key=abs)) not in range(
            -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER + 1
        ):
            raise MisfitError(f"an integer of {largest.bit_length()} bits is rounded beside floats")
        return ColumnType("float", 64)
    if by_family.keys() == {"int", "decimal"}:
        return ColumnType("decimal", tuple(map(max, digits_of(one), digits_of(other))))
    if by_family.keys() == {"struct", "map"} and not by_family["struct"].detail:
        return by_family["map"]
    raise MisfitError(f"{other} and {one} values do not fit in one column")


def _has_nanoseconds(moment: Any) -> bool:
    if hasattr(moment, "dtype"):  # NumPy's
        return str(moment.dtype).endswith(("[ns]", "[ps]", "[fs]", "[as]"))
    return bool(nanoseconds_of(moment))


def _name_of(zone: dt.tzinfo | None) -> str | None:
    """Name a time zone as Arrow does. One that has no such name gives UTC."""
    if zone is None:
        return None
    if isinstance(zone, dt.timezone):
        name = dt.time(tzinfo=zone).isoformat()[len("00:00:00") :]
        return name if len(name) == len("+00:00") and name != "+00:00" else "UTC"
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or "UTC"
