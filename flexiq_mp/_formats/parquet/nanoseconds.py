"""Carries nanoseconds between Arrow and Python where `to_pylist` would raise, or drop them.

With pandas, timestamps and durations are pandas' own. Times of day are never.
"""

from __future__ import annotations

import datetime as dt
import functools
from collections.abc import Callable
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa

from flexiq_mp._formats.column_types import nanoseconds_of
from flexiq_mp._pickling.packed import dicts_of
from flexiq_mp.stored import stored_name

_MICROSECOND = dt.timedelta(microseconds=1)
_EPOCH = dt.datetime(1970, 1, 1)


class _Nanoseconds:
    """Adds `nanosecond` to a class of `datetime`. The result of arithmetic has none."""

    nanosecond: int = 0

    def total_nanoseconds(self) -> int:
        """Return the number by which Arrow stands for this value."""
        return _to_count(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *super().__reduce_ex__(protocol)[:2], vars(self)


class _Moment(_Nanoseconds):
    def isoformat(self, *args: Any, **kwargs: Any) -> str:
        plain: Callable[..., str] = super().isoformat  # type: ignore[misc]
        if not self.nanosecond or kwargs or len(args) > isinstance(self, dt.datetime):
            return plain(*args, **kwargs)
        whole, _, rest = plain(*args, timespec="microseconds").partition(".")
        return f"{whole}.{rest[:6]}{self.nanosecond:03}{rest[6:]}"


@stored_name
class NanoDatetime(_Moment, dt.datetime):
    """A `datetime` with a `nanosecond` from 0 to 999."""


@stored_name
class NanoTime(_Moment, dt.time):
    """A `time` with a `nanosecond` from 0 to 999."""


@stored_name
class NanoTimedelta(_Nanoseconds, dt.timedelta):
    """A `timedelta` with a further `nanosecond` from 0 to 999."""

    def __str__(self) -> str:
        text = super().__str__() + ("" if self.microseconds else ".000000")
        return f"{text}{self.nanosecond:03}"


def with_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Return an Arrow type with `change` applied to each type in it that is not nested."""

    def changed(field: Any) -> Any:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(changed(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def map_parts(array: Any) -> list[Any]:
    """Return the keys and the items of an array of maps, which may be a slice."""
    first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
    return [each.slice(first, last - first) for each in (array.keys, array.items)]


def values_of(array: Any) -> list[Any]:
    """Return `array.to_pylist()`, but with all nanoseconds."""
    if not _needs_counts(kind := array.type):
        return array.to_pylist()  # type: ignore[no-any-return]
    if isinstance(array, pa.ChunkedArray):
        return [each for chunk in array.chunks for each in values_of(chunk)]
    if _is_counted(kind):
        counts = array.cast(pa.int64()).to_pylist()
        return [None if each is None else _from_count(each, kind) for each in counts]
    is_valid = array.is_valid().to_pylist()
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        values = dicts_of(names, list(map(values_of, array.flatten())), len(array))
    elif pa.types.is_fixed_size_list(kind):
        members = iter(values_of(array.flatten()))
        values = [each and list(islice(members, kind.list_size)) for each in is_valid]
    else:
        offsets = array.offsets.to_pylist()
        if pa.types.is_map(kind):
            members = zip(*map(values_of, map_parts(array)), strict=True)
        else:
            members = iter(values_of(array.values[offsets[0] : offsets[-1]]))
        values = [list(islice(members, stop - start)) for start, stop in pairwise(offsets)]
    return [value if each else None for value, each in zip(values, is_valid, strict=True)]


def array_of(values: list[Any], kind: Any) -> Any:
    """Undo `values_of`. Like `pyarrow.array`, this may alter other values without a word."""
    # On None among a map's pairs, `_counted` raises, where Arrow would abort the process.
    is_walked = _needs_counts(kind) or "map<" in str(kind)
    return pa.array([_counted(x, kind) for x in values] if is_walked else values, kind)


@functools.cache
def _has_pandas() -> bool:
    try:
        import pandas  # noqa: F401
    except ImportError:
        return False
    return True


def _is_counted(kind: Any) -> bool:
    return getattr(kind, "unit", "") == "ns" and (pa.types.is_time(kind) or not _has_pandas())


def _needs_counts(kind: Any) -> bool:
    """Tell whether a type has times that only our classes can hold."""
    if not kind.num_fields:
        return _is_counted(kind)
    if "[ns" not in str(kind):
        return False
    return bool(with_leaves(kind, lambda leaf: pa.int64() if _is_counted(leaf) else leaf) != kind)


def _counted(value: Any, kind: Any) -> Any:
    """Return a value with an integer in the place of each such time."""
    if value is None:
        return None
    if _is_counted(kind):
        return _to_count(value)
    if pa.types.is_struct(kind):
        return {field.name: _counted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_map(kind):
        pairs = value.items() if isinstance(value, dict) else value
        return [(_counted(key, kind.key_type), _counted(x, kind.item_type)) for key, x in pairs]
    if pa.types.is_nested(kind):
        return [_counted(each, kind.value_type) for each in value]
    return value


def _from_count(count: int, kind: Any) -> Any:
    microseconds, rest = divmod(count, 1000)
    value: Any = microseconds * _MICROSECOND
    if pa.types.is_time(kind):
        value = (_EPOCH + value).time()
    elif pa.types.is_timestamp(kind):
        value = pa.scalar(microseconds, pa.timestamp("us", kind.tz)).as_py()
    if not rest:
        return value
    classes = {dt.time: NanoTime, dt.datetime: NanoDatetime, dt.timedelta: NanoTimedelta}
    exact = classes[type(value)](*value.__reduce_ex__(5)[1])
    exact.nanosecond = rest
    return exact


def _to_count(value: Any) -> int:
    span = value
    if isinstance(value, dt.time):
        span = dt.datetime.combine(_EPOCH, value) - _EPOCH
    elif isinstance(value, dt.datetime):
        span = value - _EPOCH.replace(tzinfo=value.tzinfo and dt.UTC)
    return int(span // _MICROSECOND * 1000 + nanoseconds_of(value))
