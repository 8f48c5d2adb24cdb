"""Freezes a value as it is now, to be pickled later with its batch.

A snapshot is the value itself if that is immutable, a copy if it is small and plain, and else a
pickle: a bytearray, or a `LargeSnapshot` if it fills a block.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from gc import get_referents
from typing import Any

from flexiq_mp._model.payloads import WithPayloads
from flexiq_mp._pickling import item_globals
from flexiq_mp._pickling.by_value.standard import is_small_plain_array
from flexiq_mp._pickling.generators import ITEM
from flexiq_mp._pickling.layout import LARGE
from flexiq_mp._pickling.module_objects import has_instances_in_modules
from flexiq_mp._pickling.pickler import LargeSnapshot, ValuePickler, is_importable
from flexiq_mp._pickling.reading import PICKLING_ERRORS, failure
from flexiq_mp._pickling.registry import DefinitionRegistry

SCALARS: frozenset[type] = frozenset({type(None), bool, int, float, complex, str, bytes})

_IMMUTABLE = {"datetime.date", "datetime.timedelta", "decimal.Decimal", "fractions.Fraction"}
_NAIVE_IS_IMMUTABLE = {"datetime.datetime", "datetime.time"}
_HOOKS = {
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__", "__new__", "__del__"),
    *("__slots__", "__getattr__", "__getattribute__"),
}
_MAX_LEARNED_TYPES = 256
_MAX_NESTED_PARTS = 16  # beyond that, the C pickler is quicker than a loop
_MAX_BYTES_TO_REUSE_PICKLER = (
    4 << 10
)  # clearing a memo costs as much as the largest pickle that it has held


class Snapshotter:
    """Takes snapshots for one serializer, and learns the quickest safe way for each type."""

    def __init__(self, registry: DefinitionRegistry) -> None:
        self._registry = registry
        self._immutable = set(SCALARS)
        self._all_immutable = self._immutable.issuperset
        self._copiers: dict[type, Callable[[Any, Any], Any] | None] = {}
        self._idle: list[ValuePickler] = []
        self.has_pickles = False

    def snapshot(self, value: Any) -> object:
        """Return a snapshot of `value`, which later changes to the value do not affect."""
        kind = type(value)
        if kind is dict or kind is list:
            # The copy is checked, because an object's own `__dict__` may show no referents.
            copy = value.copy()
            immutable = self._immutable
            for part in get_referents(copy):  # for a few parts, quicker than `issuperset`
                if type(part) not in immutable:
                    places = value.items() if kind is dict else enumerate(value)
                    return self._copy_nested(value, copy, places)
            return copy
        if kind is tuple:
            if self._registry.lookups and self._registry.streams.is_for_futures:
                item_globals.send(self._registry, value)  # as they are at `submit`
            immutable = self._immutable
            for part in value:
                if type(part) not in immutable:
                    return self._copy_nested(value, list(value), enumerate(value))
            return value
        if kind in self._immutable:
            return value
        if kind not in self._copiers:
            frozen = self.freeze(value)
            self._learn(kind)  # only now: its definition is recorded, and known to pickle
            return frozen
        if (copier := self._copiers[kind]) and (
            copy := copier(value, self._all_immutable)
        ) is not None:
            return copy
        return self.freeze(value)

    def _copy_nested(self, value: Any, copy: Any, places: Iterable[tuple[Any, Any]]) -> object:
        """Copy a small container of flat parts into `copy`, or else pickle `value`.

        For values such as `(index, dict)` or `(index, array)`, this saves about a third of the
        time.
        """
        if len(copy) > _MAX_NESTED_PARTS:
            return self.freeze(value)
        immutable = self._immutable
        copies: dict[int, object] = {}  # a part that appears twice stays one object
        for key, part in places:
            kind = type(part)
            if type(key) not in immutable:
                return self.freeze(value)
            if kind in immutable:
                continue
            if kind is dict or kind is list or kind is tuple:
                flat = part if kind is tuple else part.copy()
                for inner in get_referents(flat):
                    if type(inner) not in immutable:
                        return self.freeze(value)
            elif (
                not (copier := self._copiers.get(kind))
                or (flat := copier(part, self._all_immutable)) is None
            ):
                frozen = self.freeze(value)
                self._learn(kind)
                return frozen
            copy[key] = copies.setdefault(id(part), flat)
        return tuple(copy) if type(value) is tuple else copy

    def freeze(self, value: object) -> bytearray | LargeSnapshot:
        """Take a snapshot by pickling."""
        self.has_pickles = True
        attached = None
        if type(value) is WithPayloads:
            value, attached = value.value, value.payloads
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = ValuePickler(self._registry)
        sink, pickler.holder = pickler.sink, (ITEM, value)
        try:
            pickler.dump([value])
            if self._registry.lookups:
                item_globals.send(self._registry, [value])
            if sink.size >= LARGE or attached is not None:
                return LargeSnapshot(sink.block_payload()._replace(attached=attached))
        except PICKLING_ERRORS as cause:
            raise failure(f"pickle a value of type {type(value).__name__}", cause) from cause
        frozen = bytearray().join(sink.chunks)
        if sink.size < _MAX_BYTES_TO_REUSE_PICKLER:
            pickler.reset()
            pickler.holder = pickler.found_generators = None
            self._idle.append(pickler)
        return frozen

    def _learn(self, kind: type) -> None:
        """Record whether values of this type are immutable, can be copied, or must be pickled."""
        if kind in self._copiers or len(self._copiers) >= _MAX_LEARNED_TYPES:
            return
        # A class that was born in a worker travels by value, as it is at that moment.
        is_settled = is_importable(kind) or id(kind) in self._registry.references
        is_settled &= kind not in copyreg.dispatch_table
        is_settled &= not has_instances_in_modules(self._registry, kind)
        if is_settled and _is_immutable(kind):
            self._immutable.add(kind)
        self._copiers[kind] = _copier_for(kind) if is_settled else None


def _is_immutable(kind: type) -> bool:
    if kind.__module__ == "numpy":
        return issubclass(kind, sys.modules["numpy"].number | sys.modules["numpy"].bool_)
    return f"{kind.__module__}.{kind.__name__}" in _IMMUTABLE or issubclass(kind, Enum)


def _copier_for(kind: Any) -> Callable[[Any, Any], Any] | None:
    """Choose a function that copies a type's values, and gives None for one that it cannot."""
    if f"{kind.__module__}.{kind.__name__}" in _NAIVE_IS_IMMUTABLE:
        return _keep_naive
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _copy_array
    if has_only_attributes(kind):
        return _copy_instance
    return _keep_flat if is_named_tuple(kind) else None


def has_only_attributes(kind: Any) -> bool:
    """Whether an instance's pickle is its class and its `__dict__`."""
    is_plain = kind.__new__ is object.__new__ and kind.__dictoffset__ and not _hooks_of(kind)
    return bool(is_plain) and kind.__module__ not in sys.stdlib_module_names


def is_named_tuple(kind: Any) -> bool:
    """Whether an instance is no more than its fields."""
    is_named = kind.__bases__ == (tuple,) and "_fields" in vars(kind) and not kind.__dictoffset__
    return is_named and _hooks_of(kind) <= {
        "__new__",
        "__getnewargs__",
        "__slots__",
        "__getattribute__",
    }


def _hooks_of(kind: type) -> set[str]:
    bases = (base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing"))
    return _HOOKS.intersection(name for base in bases for name in vars(base))


def _keep_naive(moment: Any, all_immutable: Any) -> Any:
    return moment if moment.tzinfo is None else None


def _keep_flat(fields: Any, all_immutable: Any) -> Any:
    return fields if all_immutable(map(type, tuple.__iter__(fields))) else None


def _copy_array(array: Any, all_immutable: Any) -> Any:
    return array.copy("A") if is_small_plain_array(array) else None


def _copy_instance(instance: Any, all_immutable: Any) -> Any:
    attributes = instance.__dict__
    if not all_immutable(map(type, attributes.values())):
        return None
    copy = object.__new__(type(instance))
    copy.__dict__.update(attributes)
    return copy
