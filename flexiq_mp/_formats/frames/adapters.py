"""What workers put around a function whose items come from a frame. A retry does without."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from flexiq_mp._formats.frames.columns import Numbers, Objects, Records, Text, keeping_nan
from flexiq_mp._formats.frames.slices import SeriesRows
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._pickling.packed import Packed
from flexiq_mp._pickling.serializer import SCALARS

_RESULT_CODES = {
    "builtins.float": "d",
    "builtins.int": "q",
    "builtins.bool": "?",
    "numpy.float64": "d",
    "numpy.int64": "q",
    "numpy.bool": "?",
}
_ALWAYS_READABLE = "datetime", "decimal", "numpy"  # the modules of results that surely unpickle


class PackingAdapter(Adapter):
    """Sends results as columns where they are numbers of one type, or dicts with the same keys."""

    def pack(self, snapshots: list[Any]) -> Packed | None:
        kinds = set(map(type, snapshots))
        if kinds != {dict}:
            return _numbers(snapshots, kinds)
        names = tuple(snapshots[0])
        if set(map(type, names)) != {str} or not all(map(names.__eq__, map(tuple, snapshots))):
            return None
        columns: list[Packed] = []
        for name in names:
            values = [each[name] for each in snapshots]
            kinds = set(map(type, values))
            if any(kind.__module__ not in _ALWAYS_READABLE for kind in kinds - SCALARS):
                return None
            columns.append(_numbers(values, kinds) or Objects(values))
        return Records(list(names), columns, len(snapshots))


def _numbers(values: list[Any], kinds: set[type]) -> Numbers | None:
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if code := _RESULT_CODES.get(f"{kind.__module__}.{kind.__name__}"):
        with suppress(OverflowError):
            data = bytes(map(bool, values)) if code == "?" else array(code, values)
            return Numbers(code, data, is_numpy=kind.__module__ == "numpy")
    return None


class TextAdapter(PackingAdapter):
    """Also sends strings as one buffer, for a library that can make its column of those."""

    def pack(self, snapshots: list[Any]) -> Packed | None:
        if type(snapshots[0]) is str and set(map(type, snapshots)) == {str}:
            with suppress(UnicodeError):
                return Text.of(snapshots)
        return super().pack(snapshots)


class SeriesRowAdapter(PackingAdapter):
    """Spares each row a `Series` of its own, which costs more than most functions do."""

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        if not isinstance(items, SeriesRows) or items.broken:
            return items, self.fn
        fn, rows = self.fn, items.refilled()
        return range(len(items)), lambda _: fn(next(rows))


class CategoryAdapter(Adapter):
    """Keeps a returned `numpy.nan` itself. Only then does `Series.map` give a categorical."""

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        return items, lambda value: keeping_nan(self.fn(value))


class WithArguments:
    """Calls a function with further arguments after the item, as pandas' `args` asks."""

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.func, self.args = func, args

    def __call__(self, item: Any, /, **kwargs: Any) -> Any:
        return self.func(item, *self.args, **kwargs)
