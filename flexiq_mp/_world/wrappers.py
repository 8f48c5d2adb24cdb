"""Finds the options of a library's decorator that the user's source changes: `f.retry.stop = ...`.

All else in such a wrapper stays the worker's own, since it holds locks, caches and compiled code.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from flexiq_mp._pickling.origins import attributes, user_file, user_modules
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world import sources
from flexiq_mp._world.parts import Place

_NO_OPTION = re.compile(r"_|cache(_parameters)?$")  # Cached results may hold secrets.
_SETTER = re.compile(r"set|enable|disable|configure|update")


def changed_in_object(place: Place, obj: object) -> Iterator[tuple[Place, Any]]:
    """Yield the options of a decorator's object that a module's variable gives access to."""
    variables = (pair for each in user_modules() for pair in list(attributes(each).items()))
    for name in {name for name, value in variables if value is obj}:
        yield from changed_options(place, obj, name)


def changed_options(place: Place, wrapper: Any, name: str = "") -> Iterator[tuple[Place, Any]]:
    """Yield the places in a wrapper that the user may have changed, with their values."""
    members = {n: each for n, each in list(attributes(wrapper).items()) if not _NO_OPTION.match(n)}
    if not members:  # A setter would be among them.
        return
    name = name or str(getattr(wrapper, "__name__", place[-1]))
    keys = _keys_changed(name, tuple(sources.of_callers()), len(user_modules()))
    # What a setter such as `f.set_level(2)` changes is not spelled out.
    has_setter = any(
        _SETTER.match(getattr(key, "name", "set")) for key in keys if type(key) is not str
    )
    for key, value in members.items():
        if key in keys and attributes(value) and not isinstance(value, type | FunctionType):
            # In place, since the wrapper's code may get to it by another way.
            inner = list(attributes(value).items())
            yield from (((*place, key, n), each) for n, each in inner if n[:1] != "_")
        elif key in keys or (has_setter and type(value) in SCALARS):
            yield (*place, key), value
    containers = {id(each) for key, each in members.items() if key in keys and not attributes(each)}
    for at, value in _cells(place, wrapper):
        if has_setter if type(value) in SCALARS else id(value) in containers:
            yield at, value


def _cells(place: Place, wrapper: Any) -> Iterator[tuple[Place, Any]]:
    for at, cell in enumerate(wrapper.__closure__ or () if type(wrapper) is FunctionType else ()):
        with contextlib.suppress(ValueError):  # It is empty.
            yield (*place, "__closure__", (at,), "cell_contents"), cell.cell_contents


@functools.lru_cache(256)
def _keys_changed(name: str, own: tuple[str, ...], module_count: int) -> frozenset[object]:
    modules = ("".join(linecache.getlines(user_file(each) or "")) for each in user_modules())
    # Most texts only call the function, and need not be parsed.
    is_used_as_value = re.compile(rf"{re.escape(name)}\b(?!\()").search
    if not (texts := {text for text in (*own, *modules) if is_used_as_value(text)}):
        return frozenset()
    from flexiq_mp._world.mutations import changed_attributes

    # What the function notes on itself, such as a count or a time, is no option.
    noted = changed_attributes(name, texts, is_in_body=True)
    return changed_attributes(name, texts) - (noted and noted - changed_attributes(name, own))
