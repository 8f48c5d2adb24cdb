"""Lets an item be the very object that the function holds too, as `other is not body` needs.

The code's pickles end with a numbered table of their objects. An item that is among those travels
with its number. A reader takes the table's object if that has the item's value, which the input
or an earlier attempt may have changed.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.origins import is_user_module
from flexiq_mp._pickling.random_states import family_of
from flexiq_mp._pickling.reconstructors import ReconstructorCall, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp.errors import SerializationError

_MAX_PARTS = 16  # of an item such as a pair, which holds captured objects
_SAMPLE = 256
_NO_ITEMS = str, bytes, type, ModuleType, FunctionType, BuiltinFunctionType, CellType, CodeType
_VALUES = frozenset({type(None), bool, int, str, bytes})


class CapturedItems:
    """The objects in a run's code that its items may be, on the caller's side.

    `listed` has the items, if they are in memory.
    """

    def __init__(self, listed: Sequence[Any] | None = None) -> None:
        self.name = os.urandom(8).hex()
        self.listed = listed
        self.tests_identity = False  # whether some of the code has `a is b`
        self.unpickled: list[Any] = []  # code that runs in this process, and so has no table yet
        self.objects: list[Any] = []  # by number
        self.numbers: dict[int, int] = {}  # by id
        self.kinds: set[int] = set()  # the ids of their classes

    def table_for(self, pickler: Any) -> list[ReconstructorCall]:
        """Make the call that lists what a pickler has pickled, if any of that could be an item."""
        if type(self.listed) is range or not (self.tests_identity or pickler.by_identity):
            return []
        found: Iterable[Any] = pickler.by_identity
        if self.tests_identity:
            found = (obj for _, obj in pickler.memo.copy().values())
        if self.listed is not None:
            found = self._among(self.listed, [*found])
        objects = [obj for obj in found if not issubclass(type(obj), _NO_ITEMS)]
        for obj in objects:
            if id(obj) not in self.numbers:
                self.numbers[id(obj)] = len(self.objects)
                self.objects.append(obj)
        self.kinds.update(map(id, map(type, objects)))
        numbers = [self.numbers[id(obj)] for obj in objects]
        return [ReconstructorCall("captured", self.name, numbers, objects)] if objects else []

    def _among(self, items: Sequence[Any], objects: list[Any]) -> list[Any]:
        """Keep the objects that are items or their members, or that have a number already."""
        sample = (items[at] for at in range(0, len(items), len(items) // _SAMPLE + 1))
        inner = {id(kind) for item in sample for kind in kinds_in(item)[1:]}
        candidates: Iterable[Any] = items
        if not inner.isdisjoint(map(id, map(type, objects))):  # To look into each item is slow.
            candidates = chain.from_iterable(map(_with_members, items))
        wanted = set(map(id, objects)).intersection(map(id, candidates))
        return [obj for obj in objects if id(obj) in wanted or id(obj) in self.numbers]

    def may_include(self, sample: object) -> bool:
        """Whether items like this one may be among the objects, or hold some."""
        if self.listed is not None or sample is None:
            return bool(self.numbers)
        return not self.kinds.isdisjoint(map(id, kinds_in(sample)))

    def refer(self, item: Any, depth: int = 2) -> Any:
        """Return what to pickle for an item."""
        if (number := self.numbers.get(id(item))) is not None:
            return ReconstructorCall("captured item", self.name, number, item)
        parts = _parts_of(item) if depth else ()
        referred = [self.refer(part, depth - 1) for part in parts]
        if all(map(is_, referred, parts)):
            return item
        kind = type(item)
        return dict(zip(item, referred, strict=True)) if kind is dict else kind(referred)


def kinds_in(item: Any) -> list[type]:
    """List the classes of an item and of its members."""
    return [*map(type, _with_members(item))]


def _with_members(item: Any) -> Iterable[Any]:
    """Give an item and its members, as far as `refer` looks."""
    parts = _parts_of(item)
    return chain([item], parts, *map(_parts_of, parts))


def compares_by_identity(kind: Any) -> bool:
    return _is_by_identity(kind) and is_user_module(kind.__module__)


def _is_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _parts_of(item: Any) -> Collection[Any]:
    kind = type(item)
    if not (kind is tuple or kind is list or kind is dict) or len(item) > _MAX_PARTS:
        return ()
    return item.values() if kind is dict else item  # type: ignore[no-any-return]


@reconstructor("captured")
def _load_table(
    registry: DefinitionRegistry, name: str, numbers: list[int], objects: list[Any]
) -> None:
    if (own := registry.captured) and own.name == name:  # A retry pickles these arguments again.
        own.numbers.update(zip(map(id, objects), numbers, strict=True))
        registry.keep += objects
    table, new = registry.captured_tables.get(name, {}), dict(zip(numbers, objects, strict=True))
    # As with the globals that hold them, a function's objects win over a definition's.
    registry.captured_tables[name] = new | table if registry.loading else table | new


@reconstructor("captured item")
def _load_item(registry: DefinitionRegistry, name: str, number: int, copy: Any) -> Any:
    tables, own = registry.captured_tables, registry.captured
    if registry.is_worker and tables and name not in tables:
        raise SerializationError(
            f"this {type(copy).__name__} is one that the function held too, and another process has"
            " replaced that function: make the call again"
        )
    is_live = registry.streams.is_inline and own and own.name == name
    obj = own.objects[number] if is_live else tables.get(name, {}).get(number, copy)
    if _have_one_value(copy, obj, registry.compared):
        return obj
    registry.compared.clear()
    return copy


def _have_one_value(copy: Any, obj: Any, compared: dict[int, tuple[Any, Any]]) -> bool:
    """Compare in depth. `compared` has the pairs that the block's earlier items led to, by id."""
    from flexiq_mp._pickling.initializer import state_of

    for one, other in (pairs := [(copy, obj)]):
        kind = type(one)
        if one is other or compared.get(id(one), (one, one))[1] is other:
            continue
        if kind is not type(other):
            return False
        if kind in _VALUES or kind is float:
            if one != other and (one == one or other == other):  # NaN is like NaN.
                return False
            continue
        compared[id(one)] = one, other
        if kind in (list, tuple, dict, set, frozenset) and len(one) != len(other):
            return False
        if kind is list or kind is tuple:
            pairs += zip(one, other, strict=True)
        elif kind is dict:
            pairs += zip(chain(one, one.values()), chain(other, other.values()), strict=True)
        elif kind is set or kind is frozenset:  # Objects in them cannot be paired.
            if any(each not in other for each in one if not _is_by_identity(type(each))):
                return False
        elif is_user_module(kind.__module__) or kind.__module__ == "collections":
            pairs.append((_reduced(one), _reduced(other)))
        elif kind is FunctionType:
            if one.__code__ != other.__code__:
                return False
        elif not family_of(kind) and state_of(one) != state_of(other):  # Streams replace those.
            return False
    return True


def _reduced(obj: Any) -> list[Any]:
    """List what an object's pickle holds."""
    reduction = obj.__reduce_ex__(5)
    return [*reduction[1:3], *([*each] for each in reduction[3:5] if each is not None)]
