"""Objects that are known by their identity in a module, and so travel by reference.

A copy of `lookup.MISSING` would not be `lookup.MISSING`. Such an object is a bare `object()`, or an
instance that compares by identity and has no pickling of its own, held by a module's variable.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.by_value.hierarchy import is_native
from flexiq_mp._pickling.initializer import state_of
from flexiq_mp._pickling.origins import is_user_module, user_file, user_modules
from flexiq_mp._pickling.reconstructors import Reduction, rebuild, reconstructor
from flexiq_mp._pickling.registry import MAIN, SCRIPT_MODULES, DefinitionRegistry, is_live
from flexiq_mp.errors import SerializationError

Home = tuple[str, str]  # a module's name and a variable's
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_HOOKS = ("__eq__", "__reduce__", "__reduce_ex__", "__getstate__")

# In a worker, by id: the variable that each object stands for, and the state that it was given.
_claims: dict[int, tuple[object, Home]] = {}
_states: dict[int, object] = {}


def is_plain_class(kind: Any) -> bool:
    """Whether an instance is no more than its identity and its `__dict__`."""
    return kind is object or (
        all(getattr(kind, hook) is getattr(object, hook) for hook in _HOOKS)
        and not hasattr(kind, "__setstate__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not any(map(is_native, kind.__mro__[:-1]))
        and kind.__new__ is object.__new__
        and kind.__module__ not in SCRIPT_MODULES
        and is_live(kind)
    )


def _homes(modules: Iterable[object], is_wanted: Callable[[type], bool]) -> dict[int, Home]:
    """By id, the first variable of these modules that holds each object of a wanted class."""
    homes: dict[int, Home] = {}
    for module in modules:
        if not issubclass(type(module), ModuleType) or module is sys.modules.get(MAIN):
            continue
        namespace = object.__getattribute__(module, "__dict__")
        if sys.modules.get(home := namespace.get("__name__")) is module and namespace.get(
            "__spec__"
        ):
            for name, value in list(namespace.items()):
                if is_wanted(type(value)) and name != "_":
                    homes.setdefault(id(value), (home, name))
    return homes


@functools.lru_cache(1)
def _library_sentinels(module_count: int) -> dict[int, Home]:
    libraries = [module for module in list(sys.modules.values()) if not user_file(module)]
    return _homes(libraries, lambda kind: kind is object)


def _is_at(home: Home | None, obj: object) -> bool:
    return home is not None and vars(sys.modules.get(home[0], sys)).get(home[1]) is obj


def user_homes(registry: DefinitionRegistry, kind: type) -> dict[int, Home]:
    """By id, the instances of a class that the variables of the user's modules hold."""
    if registry.is_worker:
        return {key: home for key, (obj, home) in _claims.items() if type(obj) is kind}
    if kind not in registry.homes:
        registry.homes[kind] = _find_user_homes(kind)
    return registry.homes[kind]


def _find_user_homes(kind: type) -> dict[int, Home]:
    is_possible = kind is object or is_user_module(kind.__module__)
    # A module enters `sys.modules` anew when its import ends, so the defining one comes first.
    modules = user_modules() if is_possible and is_plain_class(kind) else []
    return _homes(modules, lambda each: each is kind)


def all_homes(kind: type) -> dict[int, Home]:
    """By id, the instances of a class that any module holds now, and that count by identity."""
    return _library_homes(kind) | _find_user_homes(kind)


def has_instances_in_modules(registry: DefinitionRegistry, kind: type) -> bool:
    """Whether any instance of the class may travel by reference."""
    return kind is object or bool(user_homes(registry, kind) or _library_homes(kind))


def _library_homes(kind: type) -> dict[int, Home]:
    if kind is object:
        return _library_sentinels(len(sys.modules))
    return _instances_beside(kind) if not is_user_module(kind.__module__) else {}


@functools.lru_cache(1024)
def _instances_beside(kind: type) -> dict[int, Home]:
    module = sys.modules.get(kind.__module__) if is_plain_class(kind) else None
    return _homes([module], lambda each: each is kind)


def reduce_library_object(obj: Any) -> Reduction | None:
    """A reference to a library's marker, or None for any other object."""
    home, state = _library_homes(type(obj)).get(id(obj)), getattr(obj, "__dict__", {})
    if _is_at(home, obj) and _SCALARS.issuperset(map(type, state.values())):
        return rebuild, ("library object", home, dict(state))
    return None


def user_home(registry: DefinitionRegistry, obj: Any) -> Home | None:
    """The variable of a user's module that an object travels as, if any."""
    if registry.is_worker:
        home = _claims.get(id(obj), (obj, None))[1]
        # What a task has changed goes back as a copy, or the caller would not see the change.
        if home and _states.get(id(obj)) != state_of(getattr(obj, "__dict__", None)):
            return None
    else:
        home = user_homes(registry, type(obj)).get(id(obj))
    return home if _is_at(home, obj) else None


def note_states() -> None:
    """Record that the objects of a worker's modules are as the caller has them."""
    _states.update({k: state_of(getattr(obj, "__dict__", None)) for k, (obj, _) in _claims.items()})


@reconstructor("library object")
def _load_library_object(registry: DefinitionRegistry, home: Home, state: dict[str, Any]) -> Any:
    obj = getattr(import_module(home[0]), home[1])
    for name, value in state.items() if registry.is_worker else ():
        own = vars(obj).get(name, obj)
        # An equal string that is another object would change the bytes of later pickles.
        if type(own) is not type(value) or own != value:
            vars(obj)[name] = value
    return obj


@reconstructor("module object")
def _load_module_object(registry: DefinitionRegistry, home: Home, kind: type) -> Any:
    """The object there. A worker whose import gave another makes one, for the world to fill."""
    namespace = vars(import_module(home[0]))
    obj = namespace.get(home[1])
    if not registry.is_worker:
        if type(obj) is not kind:
            raise SerializationError(f"{'.'.join(home)} is no longer a {kind.__qualname__}")
        return obj
    # The import may have given two names one object, where the caller now has two.
    if type(obj) is not kind or _claims.get(id(obj), (obj, home))[1] != home:
        obj = namespace[home[1]] = object.__new__(kind)
    _claims[id(obj)] = obj, home
    return obj


def resources(can_pickle: Callable[[object], bool]) -> dict[int, Home]:
    """By id, what the user's modules hold that cannot be pickled: a lock, a connection."""

    def is_candidate(kind: Any) -> bool:
        return kind.__eq__ is object.__eq__ and not issubclass(
            kind, type | ModuleType | FunctionType
        )

    homes = _homes(user_modules(), is_candidate)
    return {k: h for k, h in homes.items() if not can_pickle(vars(sys.modules[h[0]])[h[1]])}


@reconstructor("resource")
def _load_resource(registry: DefinitionRegistry, home: Home, type_name: str) -> Any:
    obj = getattr(import_module(home[0]), home[1], None)
    if type(obj).__qualname__ != type_name:
        raise SerializationError(
            f"{'.'.join(home)} is a {type_name}, which cannot be pickled, and importing the module"
            " does not make one: make it in the task or in an initializer"
        )
    return obj
