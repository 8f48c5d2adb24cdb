"""Turns Python values into Arrow columns without loss, and settles one type over many batches.

Give each batch to `settle`, with the `ColumnType` so far. Batches that were settled apart are
brought together by `column_types.merge`. At the end, `widen` each array to the `arrow_type` of the
last one. Where the type is fixed beforehand, use `fit`. Importing this module imports pyarrow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Any

import pyarrow as pa

from flexiq_mp._formats.column_types import (
    NULL,
    ColumnType,
    MisfitError,
    digits_of,
    family_of,
    field_of,
    is_number_array,
    keys_of,
    members_of,
    merge,
    type_of,
)

Misfits = dict[int, MisfitError]  # by position

_PLAIN_TYPES = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "str": pa.string(),
    "bytes": pa.binary(),
    "date": pa.date32(),
}
_NUMBERS = {"int", "float", "decimal"}
# By the start of an Arrow type's name, the families that may be cast to it.
_ACCEPTED = {
    ("null",): set(),
    ("bool",): {"bool"},
    ("int", "uint", "halffloat", "float", "double"): _NUMBERS,
    ("decimal",): {"int", "decimal"},
    ("string", "large_string"): {"str"},
    ("binary", "large_binary", "fixed_size_binary"): {"bytes"},
    ("date",): {"date"},
    ("time32", "time64"): {"time"},
    ("timestamp",): {"datetime"},
    ("duration",): {"timedelta"},
}
_CONVERSION_ERRORS = pa.ArrowException, OverflowError, ValueError, TypeError


def settle(values: Sequence[Any], known: ColumnType = NULL) -> tuple[Any, ColumnType, Misfits]:
    """Return an array of the values, the type that holds them and `known`, and the misfits.

    A value that does not fit with those before it is a null in the array.
    """

    def convert(part: Sequence[Any]) -> Any:
        nonlocal known
        wider = merge(known, type_of(part))
        array, known = to_array(part, arrow_type(wider)), wider
        return array

    array, misfits = _with_misfits(values, convert)
    return array, known, misfits


def fit(values: Sequence[Any], target: Any) -> tuple[Any, Misfits]:
    """Return an array of this Arrow type, with a null for each value that it cannot hold."""
    return _with_misfits(values, lambda part: to_array(part, target))


def widen(array: Any, target: Any) -> Any:
    """Convert an array from `settle` to the Arrow type that was settled later."""
    try:
        widened = array if array.type == target else array.cast(target)
        widened.validate()  # Arrow spoils a list of nulls that a cast leaves as it is.
        return widened
    except pa.ArrowException:  # Older versions of Arrow cannot add a field to a struct.
        return to_array(array.to_pylist(), target)


def arrow_type(column_type: ColumnType) -> Any:
    """Return the Arrow type for a `ColumnType`. Integers past 64 bits become decimals."""
    family, detail = column_type
    if family == "int" and detail[0] >= -(1 << 63) and detail[1] < 1 << 63:
        return pa.int64()
    if family == "int" and detail[0] >= 0 and detail[1] < 1 << 64:
        return pa.uint64()
    if family in ("int", "decimal"):
        whole, scale = digits_of(column_type)
        if whole + scale > 76:
            raise MisfitError(f"no column holds numbers of {whole + scale} digits; the most is 76")
        return pa.decimal128(38, scale) if whole + scale <= 38 else pa.decimal256(76, scale)
    if family == "float":
        return pa.float32() if detail == 32 else pa.float64()
    if family == "datetime":
        return pa.timestamp(*detail)
    if family == "time":
        return pa.time64(detail)
    if family == "timedelta":
        return pa.duration(detail)
    if family == "list":
        return pa.list_(arrow_type(detail))
    if family == "map":
        return pa.map_(*map(arrow_type, detail))
    if family == "struct":
        return pa.struct({name: arrow_type(each) for name, each in detail.items()})
    return _PLAIN_TYPES[family]


def to_array(values: Sequence[Any], target: Any) -> Any:
    """Return an array of this Arrow type, or raise `MisfitError` if that would alter a value.

    Only a float is rounded, where the type is a narrower float. Over 2 GB of text give chunks.
    """
    try:
        return _array(values, target)
    except MisfitError:
        raise
    except _CONVERSION_ERRORS as error:
        raise MisfitError(f"a column of {target} cannot hold it: {error}") from None


def _with_misfits(
    values: Sequence[Any], convert: Callable[[Sequence[Any]], Any]
) -> tuple[Any, Misfits]:
    """Convert all the values. If that fails, halve them in order until the misfits stand alone."""
    misfits: Misfits = {}

    def attempt(start: int, stop: int) -> Any:
        try:
            return convert(values if stop - start == len(values) else values[start:stop])
        except MisfitError as error:
            if stop - start <= 1:
                misfits[start] = error.with_traceback(None)
                return None
        attempt(start, (start + stop) // 2)
        attempt((start + stop) // 2, stop)
        return None

    if (array := attempt(0, len(values))) is None:
        array = convert([None if at in misfits else each for at, each in enumerate(values)])
    return array, misfits


def _array(values: Sequence[Any], target: Any) -> Any:
    if is_number_array(values) and not pa.types.is_nested(target):
        return _cast(pa.array(values), type_of(values), target)
    kinds = set(map(type, values))
    if nulls := {kind for kind in kinds - {type(None)} if family_of(kind) == "null"}:
        values = [None if type(each) in nulls else each for each in values]
    families = set(map(family_of, kinds)) - {"null"}
    if not families:
        return pa.nulls(len(values), target)
    if pa.types.is_dictionary(target):
        return _array(values, target.value_type).dictionary_encode().cast(target)
    if pa.types.is_struct(target):
        _require(families <= {"struct"}, values, target)
        return _struct_array(values, target)
    if pa.types.is_map(target) or pa.types.is_list(target) or pa.types.is_large_list(target):
        allowed = {"list", "struct"} if pa.types.is_map(target) else {"list"}
        _require(families <= allowed, values, target)
        return _list_array(values, target)
    if pa.types.is_fixed_size_list(target):
        return _array(values, pa.list_(target.value_type)).cast(target)
    if _accepted_by(target) is None:  # such as an extension type
        return pa.array(values, target)
    found = type_of(values)
    natural = arrow_type(found)
    if pa.types.is_decimal(natural):
        values = [x if x is None or isinstance(x, Decimal) else Decimal(int(x)) for x in values]
    elif any(kind.__module__ == "numpy" for kind in kinds):
        values = [_from_numpy(x, natural) if type(x).__module__ == "numpy" else x for x in values]
    if any(hasattr(kind, "total_nanoseconds") for kind in kinds):  # Arrow would drop them.
        values = [x.total_nanoseconds() if hasattr(x, "total_nanoseconds") else x for x in values]
    return _cast(pa.array(values, natural), found, target)


def _accepted_by(target: Any) -> set[str] | None:
    name = "" if pa.types.is_interval(target) else str(target)
    return next((each for names, each in _ACCEPTED.items() if name.startswith(names)), None)


def _cast(array: Any, found: ColumnType, target: Any) -> Any:
    """Cast within a family. Arrow then refuses to truncate or overflow."""
    if array.type == target:
        return array
    if found.family not in (_accepted_by(target) or ()):
        raise MisfitError(f"a column of {target} cannot hold {found} values")
    if found.family == "datetime" and (found.detail[1] is None) != (target.tz is None):
        having = "without" if target.tz else "with"
        raise MisfitError(f"a column of {target} cannot hold times {having} a time zone")
    if found.family == "int" and pa.types.is_decimal(target):
        array = array.cast(pa.decimal256(76, 0))  # Arrow would want room for any integer.
    return array.cast(target)


def _require(is_met: bool, values: Sequence[Any], target: Any) -> None:
    if not is_met:
        names = sorted({type(each).__name__ for each in values if each is not None})
        raise MisfitError(f"a column of {target} cannot hold a value of type {' or '.join(names)}")


def _from_numpy(value: Any, natural: Any) -> Any:
    """Return a NumPy scalar in a form that Arrow takes beside Python's own values."""
    if value.dtype.kind not in "Mm":
        return value.item()
    if value != value:
        return None
    converted = value.astype(f"{value.dtype.kind}8[{natural.unit}]")
    if converted.astype(value.dtype) != value:
        raise MisfitError(f"a column of {natural} cannot hold {value}")
    return int(converted.astype("int64"))


def _null_mask(values: Sequence[Any]) -> Any:
    is_null = [each is None for each in values]
    return pa.array(is_null) if any(is_null) else None


def _struct_array(values: Sequence[Any], target: Any) -> Any:
    mask, fields = _null_mask(values), list(target)
    dicts = values if mask is None else [{} if each is None else each for each in values]
    names = {field.name for field in fields}
    if unknown := [key for key in keys_of(dicts) if key not in names]:
        raise MisfitError(f"a column of {target} has no field {unknown[0]!r}")
    if not fields:
        return pa.array(values, target)
    children = [_array(field_of(dicts, field.name), field.type) for field in fields]
    return pa.StructArray.from_arrays(children, fields=fields, mask=mask)


def _list_array(values: Sequence[Any], target: Any) -> Any:
    """Build lists or maps. A map is a dict, or a list of pairs as Arrow gives it."""
    lengths = [0 if each is None else len(each) for each in values]
    offsets: list[int | None] = list(accumulate(lengths, initial=0))
    for at in [at for at, each in enumerate(values) if each is None]:
        offsets[at] = None
    present = [each for each in values if each is not None]
    if pa.types.is_map(target):
        pairs = members_of([x.items() if isinstance(x, Mapping) else x for x in present])
        keys = _array([key for key, _ in pairs], target.key_type)
        items = _array([item for _, item in pairs], target.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items).cast(target)
    builder = pa.LargeListArray if pa.types.is_large_list(target) else pa.ListArray
    return builder.from_arrays(offsets, _array(members_of(present), target.value_type), target)
