"""Tells cheaply whether values have changed, also in place, without pickling them again."""

from __future__ import annotations

import sys
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from functools import partial
from gc import get_referents
from heapq import heappop, heappush
from itertools import chain, count
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.by_value.functions import globals_read, has_library_globals
from flexiq_mp._pickling.item_globals import READER_FILE
from flexiq_mp._pickling.pickler import is_importable
from flexiq_mp._pickling.random_states import family_of
from flexiq_mp._pickling.snapshots import SCALARS

MAX_LENGTH = 1_000  # of a container whose members are watched
MAX_REFERENCES = 4_000  # in all; reading one takes about 30 ns
MAX_BYTES = 256 << 10  # of all arrays
_MIN_COMPARED_KEYS = 16

# Their state does not travel in a pickle.
_PICKLED_BY_NAME = ("logging", "loguru._logger")


class Watch:
    """Remembers what some values refer to, and what their small arrays contain.

    `has_changed()` is true once anything that is watched has been rebound or changed in place:
    members of containers, attributes of objects, and the code, defaults, closure and globals of
    functions that are pickled by value. It may also be true for a value that is new but equal.

    Modules, importable functions and random generators are watched by identity only, and so are
    classes, unless they are among the values themselves. Small parts come first until the limits
    above are reached; of a longer container only the length is watched. Make a new watch after
    each change. A watch keeps the values alive.
    """

    def __init__(self, *values: object) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._sized: list[Collection[Any]] = []
        self._views: list[Iterable[Any]] = []
        self._objects: list[object] = []
        self._contents: list[tuple[Callable[[], object], object]] = []
        self._references_left, self._bytes_left = MAX_REFERENCES, MAX_BYTES
        self._walk(values)
        self._lengths = list(map(len, self._sized))
        self._references = self._read()

    def has_changed(self) -> bool:
        if self._sized and list(map(len, self._sized)) != self._lengths:
            return True
        for read, before in self._contents:
            if read() != before:
                return True
        if self._references is None:
            return True
        if not self._references:
            return False
        now = self._read()
        return (
            now is None
            or len(now) != len(self._references)
            or not all(map(is_, now, self._references))
        )

    def _read(self) -> list[object] | None:
        """List all that the watched objects refer to now, or None if a container is changing."""
        references: list[object] = list(map(getattr, self._owners, self._attributes))
        if self._names:
            references += map(dict.get, self._namespaces, self._names)
        if self._objects:
            references += get_referents(*self._objects)
        if self._views:
            try:
                references += chain.from_iterable(self._views)
            except RuntimeError:  # Another thread is changing a container.
                return None
        return references

    def _walk(self, values: Iterable[object]) -> None:
        """Watch the values and what they reach, small parts first, until the limits are met."""
        # A part's weight is the product of its containers' lengths, so one of many comes last.
        order = count()
        waiting = [(0, next(order), value) for value in values]
        seen: dict[int, object] = {}
        while waiting:
            weight, _, obj = heappop(waiting)
            if id(obj) in seen or (weight and issubclass(type(obj), type)):
                continue
            seen[id(obj)] = obj
            is_function = type(obj) is FunctionType
            parts = self._add_function(obj) if is_function else self._add(obj)
            weight = 1 if is_function else max(weight, 1) * len(parts)
            for part in parts:
                if type(part) not in SCALARS:
                    heappush(waiting, (weight, next(order), part))

    def _add_function(self, function: Any) -> list[object]:
        if is_importable(function):
            return []
        captured = {} if has_library_globals(function) else globals_read(function)
        self._namespaces += [function.__globals__] * len(captured)
        self._names += captured
        if function.__code__.co_filename == READER_FILE:  # An item may name a new global.
            self._sized.append(function.__globals__)
        self._owners += function, function
        self._attributes += "__code__", "__defaults__"
        cells = function.__closure__ or ()
        self._objects += cells
        optional = function.__defaults__, function.__kwdefaults__, vars(function)
        return [*captured.values(), *get_referents(*cells), *filter(None, optional)]

    def _add(self, obj: Any) -> list[object]:
        """Watch one object, and give its parts."""
        kind = type(obj)
        if issubclass(kind, type):
            return self._add_container(vars(obj), vars(obj).values())
        if kind is BuiltinFunctionType:
            return [obj.__self__]
        if issubclass(kind, ModuleType | Enum) or kind.__module__ in _PICKLED_BY_NAME:
            return []
        if self._references_left <= 0 or family_of(kind):
            return []
        if kind.__name__ == "_lru_cache_wrapper":
            return [] if is_importable(obj) else [obj.__wrapped__]
        if issubclass(kind, dict):
            # An OrderedDict's order is not that of the dict beneath it.
            keys = obj if kind.__name__ == "OrderedDict" else dict.keys(obj)
            if _MIN_COMPARED_KEYS <= len(obj) <= MAX_LENGTH and set(map(type, keys)) == {str}:
                self._references_left -= len(obj) // 4  # Lists compare four times as fast.
                self._contents.append((partial(list, keys), list(keys)))
                return self._add_container(dict.values(obj)) + _own_dict(obj)
            return self._add_container(keys, dict.values(obj)) + _own_dict(obj)
        if kind is tuple or kind is frozenset:
            return list(obj) if len(obj) <= MAX_LENGTH else []
        if kind in {list, set, deque}:
            return self._add_container(obj)
        if self._add_contents(obj):
            return []
        parts = get_referents(obj)
        if 0 < len(parts) <= MAX_LENGTH:
            # Asking for the dict first keeps its later creation from looking like a change.
            own = _own_dict(obj)
            parts = get_referents(obj)
            self._objects.append(obj)
            self._references_left -= len(parts)
            return parts + own
        return []

    def _add_container(self, *views: Collection[Any]) -> list[object]:
        self._sized.append(views[0])
        length = len(views[0])
        self._references_left -= 1
        if length > MAX_LENGTH or length * len(views) > self._references_left:
            return []
        self._views += views
        self._references_left -= length * len(views)
        return [part for view in views for part in list(view)]

    def _add_contents(self, obj: Any) -> bool:
        """Watch the numbers in an array or a tensor. False for any other object."""
        kind = type(obj)
        read: Callable[[], object]
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            # PyTorch counts a tensor's changes in place, unless it was made in inference mode.
            size, read = 0, partial(_tensor_version, obj)
        elif issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            size, read = obj.nbytes, partial(_array_contents, obj)
        elif kind is bytearray or kind is array:
            size, read = len(obj) * getattr(obj, "itemsize", 1), partial(bytes, obj)
        else:
            return False
        if size <= self._bytes_left:
            self._bytes_left -= size
            self._references_left -= 10  # Reading it takes as long as reading so many.
            self._contents.append((read, read()))
        return True


def _own_dict(obj: object) -> list[object]:
    return [object.__getattribute__(obj, "__dict__")] if _has_dict(type(obj)) else []


def _has_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) and any("__dict__" in vars(base) for base in kind.__mro__)


def _tensor_version(tensor: Any) -> object:
    return 0 if tensor.is_inference() else tensor._version


def _array_contents(values: Any) -> object:
    return values.shape, values.tobytes()
