"""Remembers which files the user's caches hold, since a later node uses them without a read.

A *holder* is a function with a `functools` cache, or the place of a global variable. The place
`(module, "")` stands for what a module's import read, and `INITIALIZER` for the initializer's.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable, Mapping, Sized
from types import FrameType
from typing import Any, NamedTuple

from flexiq_mp._model.file_stamps import FOLDER, Stamp, stamp_of
from flexiq_mp._pickling.origins import CachedFunction
from flexiq_mp._world.caches import cached_functions

Place = tuple[str, str]
INITIALIZER: Place = "", ""


class Read(NamedTuple):
    """A read of a file or folder, from the working directory `cwd`."""

    spelled: str
    path: str
    is_listing: bool
    cwd: str


class _Held:
    """The reads behind one holder's content, and the last run that could use it."""

    def __init__(self, run: int) -> None:
        self.run = run
        self.reads: dict[Read, Stamp] = {}

    def has_changed(self) -> bool:
        return any(_state_of(read.path) != stamp for read, stamp in self.reads.items())


_by_function: weakref.WeakKeyDictionary[Any, _Held] = weakref.WeakKeyDictionary()
_by_place: dict[Place, _Held] = {}


def has_unseen_results(modules: Collection[str]) -> bool:
    """Tell whether a cached function of these modules was filled while nothing was listening."""
    return any(
        type(each) is CachedFunction
        and each.__module__ in modules
        and each.cache_info().currsize > (each in _by_function)
        for each in cached_functions()
    )


class CacheWatch:
    """Finds the caches that one node fills, and the reads that it inherits from earlier ones."""

    def __init__(self, run: int) -> None:
        self._run = run
        self._candidates: list[tuple[Read, Place, dict[str, Any], object]] = []
        self._hits = {each: each.cache_info().hits for each in _by_function}
        self._inherited: dict[Read, Stamp] = {}
        self._inherit(held for held in _by_place.values() if held.run == run)

    def adopt(self, places: Collection[Place]) -> bool:
        """Take over a worker whose holders at `places` the run can reach. False if one is stale."""
        for function, held in list(_by_function.items()):
            if held.run != self._run and (function.cache_info().currsize > 1 or held.has_changed()):
                self._clear(function)
        reached = [held for place, held in _by_place.items() if place in places]
        if any(held.run != self._run and held.has_changed() for held in reached):
            return False
        self._inherit(reached)
        return True

    def on_read(self, read: Read, frames: Iterable[FrameType], *, is_initializer: bool) -> None:
        """Find the caches that a read may end up in. `frames` are the user's, on the stack."""
        if is_initializer:
            self._hold(_by_place, INITIALIZER, read)
        for frame in frames:
            code, variables = frame.f_code, frame.f_globals
            module = variables.get("__name__", "")
            if code.co_name == "<module>":
                self._hold(_by_place, (module, ""), read)
            elif function := _cached_function(variables, code.co_qualname):
                if function in _by_function and _by_function[function].run != self._run:
                    self._clear(function)  # Or this run's hits could not be told from the last's.
                self._hold(_by_function, function, read)
            else:
                self._candidates += [
                    (read, (module, name), variables, _mark(variables[name]))
                    for name in code.co_names
                    if name in variables
                ]

    def after_item(self) -> None:
        """Remember the reads after which a global variable had changed."""
        for read, place, variables, mark in self._candidates:
            if _mark(variables.get(place[1])) != mark:
                self._hold(_by_place, place, read)
        self._candidates.clear()

    def inherit(self, reads: Mapping[Read, Stamp]) -> None:
        self._inherited |= reads

    def take_inherited(self) -> dict[Read, Stamp]:
        """Return the earlier reads that the node has come to depend on since the last call."""
        for function in list(self._hits):
            self._check_hits(function)
        inherited, self._inherited = self._inherited, {}
        return inherited

    def _check_hits(self, function: Any) -> None:
        if function in self._hits and function.cache_info().hits > self._hits[function]:
            del self._hits[function]
            self._inherit([_by_function[function]] if function in _by_function else [])

    def _clear(self, function: Any) -> None:
        self._check_hits(function)
        self._hits.pop(function, None)
        function.cache_clear()
        del _by_function[function]

    def _inherit(self, holders: Iterable[_Held]) -> None:
        for held in holders:
            held.run = self._run
            self._inherited |= held.reads

    def _hold(self, holders: Any, holder: object, read: Read) -> None:
        held = holders.setdefault(holder, _Held(self._run))
        held.run, held.reads[read] = self._run, _state_of(read.path)


def _state_of(path: str) -> Stamp:
    """Return a file's stamp, or for a folder one that changes with its names."""
    stamp = stamp_of(path)
    return (FOLDER[0], os.stat(path).st_mtime_ns) if stamp == FOLDER else stamp


def _mark(value: object) -> object:
    is_container = type(value).__module__ in ("builtins", "collections")
    return id(value), len(value) if is_container and isinstance(value, Sized) else 0


def _cached_function(variables: dict[str, Any], qualified_name: str) -> Any:
    """Return the cache around the function of this name, or None."""
    first, *names = qualified_name.split(".")
    found = variables.get(first)
    for name in names:
        found = vars(found).get(name) if isinstance(found, type) else None
    if isinstance(found, staticmethod | classmethod):
        found = found.__func__
    return found if type(found) is CachedFunction else None
