"""Pickles the variables of the user's modules, leaving out secrets and what cannot be pickled."""

from __future__ import annotations

import copyreg
import dis
import functools
import hashlib
import pickle
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling import generators
from flexiq_mp._pickling.by_value import functions
from flexiq_mp._pickling.origins import is_user_file, is_user_module, user_file
from flexiq_mp._pickling.pickler import Pickler, is_importable
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.reconstructors import Reduction
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._world import mocks, places, unsent
from flexiq_mp._world.parts import PREFIX, Outline, Place, Unsent, Variables
from flexiq_mp._world.secrets import mask_of

_MAX_INLINE_BYTES = 16 << 10
_MAX_PARTS, _MAX_DEPTH = 1000, 4  # of a container that is taken apart
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace", "_thread._local")
_MIN_LARGE_BYTES, _MAX_LARGE_VALUES = 1 << 20, 16

# By a large value's id and digest, the ids of the objects in it. To list them takes longer than
# to pickle it.
_known_ids: dict[tuple[int, bytes | str], array[int]] = {}


class VariablePickler(Pickler):
    """Pickles module variables. A module's lambda keeps that module as its globals."""

    def __init__(self, registry: DefinitionRegistry, patches: Iterable[object] = ()) -> None:
        super().__init__(registry)
        self.is_per_run = False
        self._patches = set(map(id, patches))

    def _is_imported(self, obj: Any) -> bool:
        return id(obj) not in self._patches and super()._is_imported(obj)

    def _choose_reducer(self, kind: type) -> Any:
        if kind.__module__ == "multiprocessing.connection":  # It would pickle as a descriptor.
            raise pickle.PicklingError("a connection belongs to its process")
        if mocks.is_mock_class(kind):
            return mocks.reduce_mock
        has_own_init = issubclass(kind, defaultdict) and kind.__init__ is not defaultdict.__init__
        hooks = "__reduce__", "__reduce_ex__"
        if has_own_init and all(getattr(kind, n) is getattr(defaultdict, n) for n in hooks):
            return _reduce_defaultdict
        return super()._choose_reducer(kind)

    def _reduce_class(self, cls: type) -> Any:
        # Such as the `Quantity` of a pint registry: its copy would not work with the original's.
        if not is_importable(cls) and _is_made_by_library(cls):
            raise pickle.PicklingError("a library made this class for one of its objects")
        return super()._reduce_class(cls)

    def _reduce_function(self, function: FunctionType) -> Any:
        if (mock := mocks.mock_in(function)) is not None:
            return mocks.reduce_mock(self, mock)
        if self._is_imported(function):
            return NotImplemented
        self.registry.meet(function)
        module = places.get((function.__globals__.get("__name__"),))
        is_modules = functions.can_import_globals(function) and user_file(module) is not None
        self.is_per_run |= not (is_modules or functions.has_library_globals(function))
        return functions.reduce_function(function, self.registry, None, shares_globals=is_modules)

    def _reduce_resource(self, obj: object, home: tuple[str, str]) -> Reduction:
        raise pickle.PicklingError("a worker may have yet to make it")

    def _reduce_cached(self, cached: Any) -> Any:
        is_patch = id(cached) in self._patches
        return functions.reduce_cached(cached) if is_patch else super()._reduce_cached(cached)

    def _by_name(self, obj: Any, name: str) -> Reduction | None:
        self.is_per_run = True
        return super()._by_name(obj, name)

    @property
    def data(self) -> bytes:
        """The pickle, without any buffers that are kept apart."""
        return b"".join(self.sink.chunks)

    @functools.cached_property
    def digest(self) -> bytes | str:
        """What stands for the pickled values: a small pickle itself, or a name from its hash."""
        if self.sink.size <= _MAX_INLINE_BYTES:
            return self.data
        digest = hashlib.sha256()
        for chunk in (*self.sink.chunks, *self.sink.buffers):
            digest.update(chunk)
        return f"{PREFIX}#{digest.hexdigest()}"


def _reduce_defaultdict(_: Pickler, mapping: Any) -> Any:
    """Reduces a subclass without calling its `__init__`, which may not take the factory."""
    state = getattr(mapping, "__dict__", None), {"default_factory": mapping.default_factory}
    make = copyreg.__newobj__  # type: ignore[attr-defined]
    return make, (type(mapping),), state, None, iter(dict.items(mapping))


def _is_made_by_library(cls: type) -> bool:
    """Whether a class is made from a library's classes alone, and tied to one of its objects."""
    package = cls.__mro__[min(1, len(cls.__mro__) - 1)].__module__.partition(".")[0]
    if package == "builtins" or any(is_user_module(base.__module__) for base in cls.__mro__):
        return False
    return any(type(each).__module__.partition(".")[0] == package for each in vars(cls).values())


def try_pickle(
    registry: DefinitionRegistry, values: list[Any], patches: Iterable[object] = ()
) -> VariablePickler | None:
    """A pickler that holds one dict of the values, or None if they cannot be pickled."""
    pickler, seeds = VariablePickler(registry, patches), registry.streams.count
    try:
        generators.dump(pickler, {str(at): value for at, value in enumerate(values)})
    except PICKLING_ERRORS:
        return None
    pickler.is_per_run |= registry.streams.count > seeds
    return pickler


class VariableWriter:
    """Turns the values of places into the records of one part of a world."""

    def __init__(self, registry: DefinitionRegistry, secrets: Mapping[str, bytes]) -> None:
        self.outlines: list[Outline] = []
        self.large: dict[str, Payload] = {}  # definitions
        self.digests: dict[Place, bytes | str] = {}  # of those that pickle alike in any run
        self._registry = registry
        self._secrets = secrets
        self._pickled: dict[Place, tuple[Any, VariablePickler]] = {}
        self._patches: list[object] = []
        self._unsent: list[Place] = []
        self._unpicklable: dict[Place, Any] = {}
        self._required: set[Place] = set()  # those that the user's code has put in a library
        self._outlined: set[Place] = set()

    def add(self, place: Place, value: Any, *, is_patch: bool = False) -> None:
        if is_patch:
            self._patches.append(value)
        if not self._add(place, value, _MAX_DEPTH, [value] * is_patch):
            self._unsent.append(place)
        if place[-1:] == (places.STATE,):  # It is only for an object of the same class.
            self.outlines.append(
                Outline(place[:-1], type(places.get(place[:-1])).__qualname__, [], {})
            )

    def add_together(
        self, values: Mapping[Place, Any], *, is_checked: bool, is_required: bool
    ) -> bool:
        """Add some of a library's variables: each whole, and all of them or none.

        If they cannot be pickled, a worker may check its own, and warn or refuse where it differs.
        """
        patches = [each for each in values.values() if _is_users_function(each)]
        self._patches += patches
        unsent = {p: value for p, value in values.items() if not self._add(p, value, 0, patches)}
        for place in values if unsent else ():
            for taken in (self._pickled, self.digests, self._unpicklable):
                taken.pop(place, None)
        if is_checked:
            self._unpicklable |= unsent
            self._required.update(unsent if is_required else ())
        return not unsent

    def finish(self, reached: Iterable[tuple[str, CodeType]]) -> list[Variables]:
        self._drop_flags_of_resources(reached)
        return [self._record(*group) for group in self.groups()]

    def describe_unsent(self, reached: list[CodeType]) -> list[Unsent]:
        """What lets workers check the values that stay their own."""
        found = [
            unsent.describe(place, value, reached, is_required=place in self._required)
            for place, value in self._unpicklable.items()
            if place
        ]
        # The parts of an outlined container are checked one by one.
        return [e._replace(checksums={}) if e.place in self._outlined else e for e in found]

    def _add(self, place: Place, value: Any, depth: int, patches: Iterable[object] = ()) -> bool:
        """False if the value stays the worker's own."""
        pickler = try_pickle(self._registry, [value], patches)
        if pickler and not place:
            pickler.is_per_run = True
        if pickler is None:
            self._unpicklable[place] = value
        if pickler is None or self._secrets_of(pickler):
            # The attributes of an object that is known by its identity have a place of their own.
            is_known = id(value) in self._registry.homes.get(type(value), ())
            parts = parts_of(value) if depth and not is_known else None
            if parts is not None:
                self._add_parts(place, value, parts, depth - 1)
                self._outlined.add(place)
                if pickler:  # for a worker that has no such container to put the parts in
                    self._pickled[place] = value, pickler
                return True
        if pickler:
            self._pickled[place] = value, pickler
            if not pickler.is_per_run:
                self.digests[place] = pickler.digest
        return pickler is not None

    def _add_parts(self, place: Place, value: Any, parts: Mapping[Any, Any], depth: int) -> None:
        """Send a container's outline, and each of its entries or attributes by itself."""
        if not isinstance(value, dict | list | tuple):
            self._unsent.append(place)
            self.outlines.append(Outline(place, type(value).__qualname__, [], {}))
            place, value = (*place, places.STATE), parts
        self.outlines.append(outline := Outline(place, type(value).__qualname__, list(parts), {}))
        for key, part in parts.items():
            if not self._add((*place, (key,)), part, depth):
                outline.unsent[key] = type(part).__qualname__

    def _secrets_of(self, pickler: VariablePickler) -> dict[str, bytes]:
        if not self._secrets:
            return {}
        data = pickler.data
        return {name: secret for name, secret in self._secrets.items() if secret in data}

    def _drop_flags_of_resources(self, reached: Iterable[tuple[str, CodeType]]) -> None:
        """What a function assigns with a connection, such as `is_open`, stays with that."""
        for module, code in reached if self._unsent else ():
            assigned = {(module, name) for name in globals_assigned(code)}
            if not assigned.isdisjoint(self._unsent):
                for place in assigned:
                    self._pickled.pop(place, None)

    def groups(self) -> list[tuple[list[Place], VariablePickler]]:
        """Pickle values that share an object again, together, so that they go on sharing it."""
        alone: list[list[Place]] = []
        others: list[Place] = []
        for place, (value, _) in self._pickled.items():
            if not place or place in self._outlined or _shares_nothing(value):
                alone.append([place])
            else:
                others.append(place)
        groups = {place: [place] for place in others}
        holders: dict[int, Place] = {}
        # The largest last, whose objects need only be looked up.
        by_size = sorted(others, key=lambda place: self._pickled[place][1].sink.size)
        for place in by_size if others[1:] else ():
            ids = self._shareable_ids(*self._pickled[place])
            for other in {holders[key] for key in holders.keys() & ids}:
                if groups[other] is not groups[place]:
                    joined = groups[other] + groups[place]
                    groups.update(dict.fromkeys(joined, joined))
            if place != by_size[-1]:
                holders.update(dict.fromkeys(ids, place))
        ordered: dict[int, list[Place]] = {}
        for place, group in groups.items():
            ordered.setdefault(id(group), []).append(place)
        found = []
        for members in [*alone, *ordered.values()]:
            values = [self._pickled[place][0] for place in members]
            together = try_pickle(self._registry, values, self._patches) if members[1:] else None
            found += (
                [(members, together)]
                if together
                else [([place], self._pickled[place][1]) for place in members]
            )
        return found

    def _shareable_ids(self, value: Any, pickler: VariablePickler) -> array[int]:
        """The ids of the objects in a value that another value must not have a copy of."""
        is_large = pickler.sink.size >= _MIN_LARGE_BYTES
        if is_large and (known := _known_ids.get((id(value), pickler.digest))) is not None:
            return known
        memo = pickler.memo.copy()
        ids = array("Q", [key for key, (_, obj) in memo.items() if self._is_shared(obj)])
        if is_large:
            if len(_known_ids) >= _MAX_LARGE_VALUES:
                _known_ids.clear()
            _known_ids[id(value), pickler.digest] = ids
        return ids

    def _is_shared(self, obj: Any) -> bool:
        """Whether it matters that two values hold this one object, and not two copies."""
        kind: Any = type(obj)
        if kind in {str, tuple, list, dict}:  # nearly all of a large table
            return kind.__hash__ is None
        if kind is object or _shares_nothing(obj) or id(obj) in self._registry.homes.get(kind, ()):
            return False
        return kind.__hash__ in (None, object.__hash__)

    def _record(self, members: list[Place], pickler: VariablePickler) -> Variables:
        """The stored form of a group of values, with masks in the places of secrets."""
        secrets = self._secrets_of(pickler)
        if secrets:
            data = pickler.data
            for name, secret in secrets.items():
                data = data.replace(secret, mask_of(name, len(secret)))
            pickler.sink.chunks[:] = [data]
            vars(pickler).pop("digest", None)
        held = pickler.digest
        if isinstance(held, str):
            self.large[held] = pickler.sink.payload()
        lengths = tuple((name, len(secret)) for name, secret in secrets.items())
        return Variables(tuple(members), held, lengths, pickler.is_per_run)


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_user_file(value.__code__.co_filename)


def _shares_nothing(value: Any) -> bool:
    """Whether a value is a scalar, or pickles as a mere name."""
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, type | ModuleType | Enum):
        return True
    return callable(value) and hasattr(value, "__qualname__") and is_importable(value)


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """The entries or attributes of a container. A library's object is never taken apart."""
    kind = type(value)
    parts: Mapping[Any, Any]
    if kind in {list, tuple}:
        parts = dict(enumerate(value))
    elif isinstance(value, dict):
        parts = dict(dict.items(value))
    elif f"{kind.__module__}.{kind.__name__}" in _NAMESPACES or _is_users_class(kind):
        parts = getattr(value, "__dict__", {})
    else:
        return None
    return parts if 0 < len(parts) <= _MAX_PARTS and _SCALARS.issuperset(map(type, parts)) else None


def _is_users_class(kind: type) -> bool:
    """Whether the class and all of its bases are the user's."""
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    return bool(bases) and all(is_user_module(base.__module__) for base in bases)


@functools.lru_cache(1024)
def globals_assigned(code: Any) -> frozenset[str]:
    """The names that a function assigns after a `global` statement."""
    steps = dis.get_instructions(code)
    return frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")
