"""Lets an item be the very object that the function holds too, as `other is not body` needs.

The code's pickles end with a numbered table of their objects. An item that is among those travels
as its number, with a copy for readers that have no such code.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from gc import get_referents
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.origins import attributes, is_user_module
from flexiq_mp._pickling.reconstructors import ReconstructorCall, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp.errors import SerializationError

_MAX_PARTS = 16  # of an item such as a pair, which holds captured objects
_NO_ITEMS = str, bytes, type, ModuleType, FunctionType, BuiltinFunctionType, CellType, CodeType


class CapturedItems:
    """The objects in a run's code that its items may be, on the caller's side."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        self.tests_identity = False  # whether some of the code has `a is b`
        self.unpickled: list[Any] = []  # code that runs in this process, and so has no table yet
        self.objects: list[Any] = []  # by number
        self.changed: set[int] = set()  # the numbers of those that the input has changed
        self.known: dict[int, tuple[int, Any, tuple[Any, ...]]] = {}  # see `add`, by id

    def add(self, obj: Any, number: int | None = None) -> int:
        """Note an object's number, and what it holds now."""
        if number is None and id(obj) not in self.known:
            number = len(self.objects)
            self.objects.append(obj)
        number = self.known[id(obj)][0] if number is None else number
        self.known[id(obj)] = number, obj, _parts_of(obj)
        return number

    def table_for(self, pickler: Any) -> list[ReconstructorCall]:
        """Make the call that lists what a pickler has pickled, if any of that could matter."""
        found = [*pickler.by_identity]
        if self.tests_identity:
            held = (obj for _, obj in pickler.memo.copy().values())
            found = [obj for obj in held if not issubclass(type(obj), _NO_ITEMS)]
        numbers = [*map(self.add, found)]
        return [ReconstructorCall("captured", self.name, numbers, found)] if found else []

    def refer(self, item: Any) -> Any:
        """Return what to pickle for an item."""
        kind = type(item)
        if id(item) in self.known:
            return self._refer(item)
        parts = parts_of_item(item)
        if self.known.keys().isdisjoint(map(id, parts)):
            return item
        referred = map(self._refer, parts)
        return dict(zip(item, referred, strict=True)) if kind is dict else kind(referred)

    def _refer(self, obj: Any) -> Any:
        if (entry := self.known.get(id(obj))) is None:
            return obj
        number, _, before = entry
        # An iterator may change it before yielding it, and the item is its value then.
        if len(now := _parts_of(obj)) == len(before) and all(map(is_, now, before)):
            return ReconstructorCall("captured item", self.name, number, obj)
        self.changed.add(number)
        return obj


def parts_of_item(item: Any) -> Collection[Any]:
    kind = type(item)
    if not (kind is tuple or kind is list or kind is dict) or len(item) > _MAX_PARTS:
        return ()
    return item.values() if kind is dict else item  # type: ignore[no-any-return]


def compares_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and is_user_module(kind.__module__)


def _parts_of(obj: Any) -> tuple[Any, ...]:
    return *attributes(obj).values(), *get_referents(obj)


@reconstructor("captured")
def _load_table(
    registry: DefinitionRegistry, name: str, numbers: list[int], objects: list[Any]
) -> None:
    if (own := registry.captured) and own.name == name:  # A retry pickles these arguments again.
        for number, obj in zip(numbers, objects, strict=True):
            own.add(obj, number)
    table, new = registry.captured_tables.get(name, {}), dict(zip(numbers, objects, strict=True))
    # As with the globals that hold them, a function's objects win over a definition's.
    registry.captured_tables[name] = new | table if registry.loading else table | new


@reconstructor("captured item")
def _load_item(registry: DefinitionRegistry, name: str, number: int, copy: Any) -> Any:
    tables, own = registry.captured_tables, registry.captured
    if registry.streams.is_inline and own and own.name == name:
        return copy if number in own.changed else own.objects[number]
    if registry.is_worker and tables and name not in tables:
        raise SerializationError(
            f"this {type(copy).__name__} is one that the function held too, and another process has"
            " replaced that function: make the call again"
        )
    return tables.get(name, {}).get(number, copy)
