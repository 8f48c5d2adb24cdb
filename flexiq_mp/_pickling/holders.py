"""Finds the random generators that the user's own names and objects hold.

The search stops at a library's object, so the generator inside an estimator is not found. It also
skips the generators of a list that has several, since `rngs[i]` already gives the loop's draws.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from gc import get_referents
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from flexiq_mp._pickling.by_value.functions import closure_of, globals_read, has_library_globals
from flexiq_mp._pickling.origins import is_user_module
from flexiq_mp._pickling.random_states import family_of

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SAMPLE = 1_000
# Library objects that only carry the user's values, or whose purpose is to draw.
_OPEN_MODULES = ("types", "argparse", "functools", "scipy.stats.", "faker.")


def is_global(generator: object) -> bool:
    """Whether this is the generator behind a module's functions, such as `random.random`."""
    numpy_global = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return (
        generator is vars(random)["_inst"]
        or generator is numpy_global
        or generator is getattr(numpy_global, "_bit_generator", None)
        or generator is getattr(sys.modules.get("torch"), "default_generator", None)
    )


def arguments_of(item: object) -> Iterable[object]:
    """Split a tuple item into its members, so that it does not pass for a list of generators."""
    return item if type(item) is tuple else (item,)


class Search:
    """A search for generators, which visits each object once however many roots it is given.

    Without `through_code` it does not enter functions and classes. With `samples` it reads only
    the start of a long container, for objects that nobody has paid to pickle.
    """

    def __init__(self, *, through_code: bool = True, samples: bool = False) -> None:
        self._through_code = through_code
        self._limit = _SAMPLE if samples else None
        self._seen: dict[int, tuple[object, object]] = {}
        self.shared: dict[int, object] = {}  # what more than one call of `find` reached

    def find(self, roots: Iterable[object]) -> dict[int, Any]:
        """Find the generators that the roots hold, by id, apart from those found earlier."""
        found, waiting, this_call = {}, list(roots), object()
        while waiting:
            obj = waiting.pop()
            if type(obj) in _SCALARS:
                continue
            if earlier := self._seen.get(id(obj)):
                if earlier[1] is not this_call:
                    self.shared[id(obj)] = obj
                continue
            self._seen[id(obj)] = obj, this_call
            if not family_of(type(obj)):
                waiting += self._parts(obj)
            elif not is_global(obj):
                found[id(obj)] = obj
        return found

    def _parts(self, obj: Any) -> Iterable[object]:
        kind = type(obj)
        if kind is FunctionType:
            return _captured_by(obj) if self._through_code else ()
        if issubclass(kind, type):
            is_open = self._through_code and is_user_module(obj.__module__)
            return [*vars(obj).values(), *obj.__bases__] if is_open else ()
        if kind is BuiltinFunctionType:
            return (obj.__self__,)
        if kind is MethodType:
            return obj.__self__, obj.__func__
        if issubclass(kind, partial):
            return obj.func, *obj.args, *obj.keywords.values()
        module = str(kind.__module__)
        is_users = is_user_module(module)
        if issubclass(kind, dict):
            values = list(islice(dict.values(obj), self._limit))
            is_named = all(type(key) is str for key in islice(dict.keys(obj), _SAMPLE))
            parts = values if is_named else _unless_several(values)
        elif issubclass(kind, list | tuple | set | frozenset | deque):
            values = list(islice(obj, self._limit))
            parts = values if hasattr(kind, "_fields") else _unless_several(values)
        else:
            is_open = (
                is_users
                or kind in {staticmethod, classmethod, property}
                or module.startswith(_OPEN_MODULES)
                or _is_torch_container(kind)
            )
            return get_referents(obj) if is_open else ()
        return [*parts, kind, getattr(obj, "__dict__", None)] if is_users else parts


def _is_torch_container(kind: type) -> bool:
    return kind.__module__ == "torch.nn.modules.container"


def _unless_several(values: list[object]) -> list[object]:
    """Return the values to search, leaving out the generators if there are several."""
    kinds = set(map(type, values))
    if kinds <= _SCALARS:
        return []
    kinds = set(filter(family_of, kinds))
    if kinds and len({id(value) for value in values if type(value) in kinds}) > 1:
        return [value for value in values if type(value) not in kinds]
    return values


def _captured_by(function: FunctionType) -> Iterator[object]:
    yield from closure_of(function).values()
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from vars(function).values()
    if not has_library_globals(function):
        for value in globals_read(function).values():
            if type(value) is ModuleType and is_user_module(value.__name__):
                yield from map(vars(value).get, function.__code__.co_names)
            else:
                yield value
