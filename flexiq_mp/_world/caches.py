"""Clears the function caches of a worker's modules, once their results may be out of date."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from flexiq_mp._pickling.origins import CachedFunction, attributes, is_user_module, user_modules
from flexiq_mp._world import places, sources
from flexiq_mp._world.parts import Place
from flexiq_mp._world.variables import globals_assigned

_MAX_MEMBERS = 1000  # of a container that is searched for functions


class FunctionCaches:
    """The cached functions of the user's modules, such as `functools.cache` makes.

    A singleton that an import or an initializer made is never cleared: they may have filled it.
    """

    def __init__(self) -> None:
        self._is_kept: dict[Any, bool] = {}
        self._reads: dict[Any, set[Place] | None] = {}

    def refresh(self) -> None:
        """Find the caches of new modules, before tasks use them, and forget what each reads."""
        self._reads.clear()
        for cached in cached_functions():
            if cached not in self._is_kept:
                self._is_kept[cached] = _holds_singleton(cached)

    def keep_singletons(self) -> None:
        """Never clear the singletons that exist now."""
        self._is_kept |= dict.fromkeys(filter(_holds_singleton, cached_functions()), True)

    def try_clear(self, cached: Any) -> bool:
        """Clear one cache, unless it may hold a singleton that an import or an initializer made."""
        if is_clearable := not self._is_kept.get(cached, True):
            cached.cache_clear()
        return is_clearable

    def clear_all(self) -> None:
        for cached in self._clearable():
            cached.cache_clear()

    def clear_readers_of(self, changed: Iterable[Place]) -> None:
        """Clear only the caches that depend on these places, so that a loaded model stays."""
        changed = list(changed)
        variables = {place[:2] for place in changed}
        # Such an object stands for the caller's new one too, though a cache takes it for the old.
        refilled = {id(places.get(each[:-1])) for each in changed if each[-1:] == (places.STATE,)}
        for cached in self._clearable() if variables else ():
            if cached not in self._reads:
                self._reads[cached] = _variables_read(cached)
            read = self._reads[cached]
            if read is None or not variables.isdisjoint(read) or _has_argument(cached, refilled):
                cached.cache_clear()

    def _clearable(self) -> list[Any]:
        return [cached for cached, is_kept in self._is_kept.items() if not is_kept]


def _has_argument(cached: Any, ids: set[int]) -> bool:
    """Whether a `functools` cache has a result for one of these objects."""
    if not ids or type(cached) is not CachedFunction:
        return False
    from flexiq_mp._world.cached_entries import contents_of

    keys = (key for key, _ in contents_of(cached) if type(key) is tuple)
    return any(not ids.isdisjoint(map(id, key)) for key in keys)


def _holds_singleton(cached: Any) -> bool:
    """Whether a function without parameters has its result."""
    is_filled = type(cached) is CachedFunction and cached.cache_info().currsize > 0
    code = getattr(inspect.unwrap(cached), "__code__", None)
    return is_filled and code is not None and not code.co_argcount


def user_members() -> Iterator[tuple[str, Any]]:
    """Yield the members of the user's modules and classes, with methods as plain functions."""
    for module in user_modules():
        members = list(attributes(module).items())
        for cls in [each for _, each in members if issubclass(type(each), type)]:
            if is_user_module(cls.__module__):
                members += vars(cls).items()
        for name, value in members:
            if type(value) in {staticmethod, classmethod, property}:
                value = value.fget if type(value) is property else value.__func__
            yield name, value


def cached_functions() -> Iterator[Any]:
    for _, value in user_members():
        members = attributes(value)
        is_cached = "cache_clear" in members or hasattr(type(value), "cache_clear")
        if is_cached and "__wrapped__" in members and is_user_module(value.__module__):
            yield value


def _variables_read(cached: Any) -> set[Place] | None:
    """The module variables that a function can read. None for a method, which may read any."""
    from flexiq_mp._world.reach import Reach

    function, reach = inspect.unwrap(cached), Reach()
    if getattr(function, "__code__", None) is None or "self" in function.__code__.co_varnames[:1]:
        return None
    reach.visit_code(function)
    while True:
        reach.settle()
        found, reach.variables = reach.variables, {}
        if not found:
            # One that it only assigns counts too: after a reset, it has to do so again.
            assigned = {(at, name) for at, code in reach.code for name in globals_assigned(code)}
            return {place[:2] for place in reach.bound} | assigned
        for value in found.values():
            members = value.values() if type(value) is dict else value
            is_small = type(value) in {dict, list, tuple} and len(value) <= _MAX_MEMBERS
            for each in members if is_small else [value]:
                is_code = inspect.isfunction(each) or isinstance(each, type | CachedFunction)
                reach.visit(each if is_code else type(each))


def times_cleared(cached: Any, reached: frozenset[str]) -> int | None:
    """How many of a notebook's cells have cleared a cache. None if the running code may do so.

    A cache that is empty in the caller shows no trace of that, so the source has to.
    """
    pattern = _clearing(cached.__name__, reached, len(user_modules()))
    if any(map(pattern.search, sources.running_files())):
        return None
    return sum(1 for cell in sources.cells() if pattern.search(cell))


@functools.lru_cache(64)
def _clearing(name: str, reached: frozenset[str], module_count: int) -> re.Pattern[str]:
    """Matches a call that clears the cache, itself or through one of the user's functions."""
    code = (each.__code__ for _, each in user_members() if type(each) is FunctionType)
    clearers = {each.co_name for each in code if {name, "cache_clear"} <= set(each.co_names)}
    calls = [f"{name}.cache_clear", *(clearers - reached)]
    return re.compile(f"(?:{'|'.join(map(re.escape, calls))})\\(")
