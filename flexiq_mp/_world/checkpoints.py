"""Records a value's contents, and later puts them back in place, since others may hold them."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Collection
from types import ModuleType, SimpleNamespace
from typing import Any

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.module_objects import all_homes
from flexiq_mp._pickling.origins import attributes, is_user_module
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world.cached_entries import WHOLE, assign
from flexiq_mp._world.variables import try_pickle

_MAX_MEMBERS, _MAX_BYTES = 10_000, 16 << 20  # after which the deeper parts are left out


class Checkpoint:
    """The contents of a value, from the outside in: a registry may hold many large models."""

    def __init__(self, root: object, registry: DefinitionRegistry) -> None:
        self._registry = registry
        self._containers: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._others: list[tuple[object, bytes | str, Payload]] = []  # each with its pickle
        homes: Callable[[type], Collection[int]] = functools.cache(all_homes)
        waiting, seen, count, size = deque([root]), set[int](), 0, 0
        while waiting and count < _MAX_MEMBERS:
            if type(value := waiting.popleft()) in SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            if (members := _members_of(value)) is not None:
                self._containers.append((value, members))
                waiting += members.values() if type(members) is dict else members
                count += 1 + len(members) * (value is not root)
            elif is_user_module(type(value).__module__) or type(value) is SimpleNamespace:
                # A module's object has a place of its own, which may lack its connection.
                if id(value) not in homes(type(value)):
                    waiting.append(attributes(value))
            elif size < _MAX_BYTES and not (callable(value) or isinstance(value, ModuleType)):
                count += 1
                if pickler := try_pickle(registry, [value]):
                    self._others.append((value, pickler.digest, pickler.sink.payload()))
                    size += pickler.sink.size

    def restore(self) -> None:
        """Undo the changes. What has none is left alone, since a loop may be going over it."""
        for container, members in self._containers:
            with contextlib.suppress(*PICKLING_ERRORS):
                self._refill(container, members)
        for value, digest, payload in self._others:
            if self._digest(value) not in (digest, None):
                with contextlib.suppress(*PICKLING_ERRORS):
                    assign(value, WHOLE, read(self._registry, payload)[0]["0"])

    def are_alike(self, old: object, new: object) -> bool:
        """Whether the new value will do. It is then better, as it may be a cached result too."""
        if old is new or type(old) is not type(new):
            return old is new
        return (digest := self._digest(old)) is None or digest == self._digest(new)

    def _digest(self, value: object) -> bytes | str | None:
        pickler = try_pickle(self._registry, [value])
        return pickler.digest if pickler else None

    def _refill(self, container: Any, members: Any) -> None:
        if type(members) is list:
            if not _are_same(container, members):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(members)
            return
        is_class = isinstance(container, type)
        now = vars(container) if is_class else container
        for key in [] if is_class else now.keys() - members.keys():
            del container[key]
        for key, member in members.items():
            if key not in now or not self.are_alike(member, now[key]):
                (type.__setattr__ if is_class else operator.setitem)(container, key, member)
        for key in members if not is_class and list(now) != list(members) else ():
            container[key] = container.pop(key)  # for the order


def _members_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """A shallow copy of a container, or of a script's class. A module's has places of its own."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, type) and value.__module__ == MAIN:
        return {name: each for name, each in vars(value).items() if name[:2] != "__"}
    return list(value) if issubclass(kind, list | set | deque | tuple) else None


def _are_same(one: Collection[object], other: Collection[object]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
