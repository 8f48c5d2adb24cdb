"""Follows a task's code through the user's modules, to the variables that it can read."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._fingerprint import plain
from flexiq_mp._fingerprint.bytecode import Import, read
from flexiq_mp._pickling import lazy_imports
from flexiq_mp._pickling.by_value import hierarchy
from flexiq_mp._pickling.by_value.functions import travels_by_value
from flexiq_mp._pickling.by_value.hierarchy import is_native
from flexiq_mp._pickling.by_value.text_globals import globals_in_text
from flexiq_mp._pickling.origins import (
    CachedFunction,
    attributes,
    is_user_file,
    user_file,
    user_modules,
)
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.registry import MAIN, SCRIPT_MODULES, is_live
from flexiq_mp._world import places, sources, wrappers
from flexiq_mp._world.parts import Place
from flexiq_mp._world.places import CONTEXT_VALUE, MISSING, REGISTRY

_READS_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_READS_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "attrgetter", "__dict__"})
_FUNCTION_TYPES = {"function", "method", "builtin_function_or_method", "cython_function_or_method"}
_PLAIN_TYPES = plain.NUMBERS | plain.STRINGS | plain.CONTAINERS
_ACCESSORS: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}


class Reach:
    """The modules, code and variables that a task has been found to reach.

    `visit` extends it, and never visits anything twice.
    """

    def __init__(self) -> None:
        self.variables: dict[Place, Any] = {}  # until the owner takes them
        self.bound: dict[Place, Any] = {}  # also the functions and classes
        self.patches: set[Place] = set()  # functions that a module's import would not give
        self.modules: dict[str, list[CodeType]] = {}  # with the code of theirs that is used
        self.imports: set[tuple[Import, str | None]] = set()  # inside functions, with the package
        self.imported_late: set[str] = set()  # loaded modules that those statements name
        self.names: set[str] = set()  # of all the globals and attributes in the code
        self.code: list[tuple[str, CodeType]] = []  # of the modules, with their names
        # The user's other code, with its function if there is only one.
        self.script: dict[CodeType, FunctionType | None] = {}
        # The `functools.cache` functions, each after those that it calls, with a module's place.
        self.cached: dict[Any, Place] = {}
        self.functions: list[Any] = []  # that the code names, those of libraries too
        self.classes: list[type] = []
        self._visited: dict[object, object] = {}  # The values keep the ids in the keys unique.
        self._named_only: list[tuple[Place, dict[str, Any]]] = []
        self._named_only_seen = 0, 0

    @property
    def all_code(self) -> tuple[CodeType, ...]:
        """The user's code that was reached, in modules and in the script."""
        return *(code for _, code in self.code), *self.script

    def visit(self, obj: Any) -> None:
        """Follow a function, class or module that a pickle holds or names."""
        if isinstance(obj, ModuleType):
            if (name := _user_name(obj)) and self._is_new(name, obj):
                # If no code spells out what it takes from the module, it may take anything.
                self._module(name, is_whole=name not in self.modules)
        elif isinstance(obj, type):
            self._class(obj)
        elif (module := _user_name(sys.modules.get(obj.__module__))) and is_live(obj):
            self.bind(module, obj.__qualname__.partition(".")[0])
        elif type(obj) is FunctionType:
            self.visit_code(obj)
        elif type(obj) is CachedFunction and obj not in self.cached:
            self.cached = {obj: (), **self.cached}  # A pickler meets its globals after it.

    def visit_whole(self, module: ModuleType) -> None:
        """Follow all the variables of a module, if it is the user's."""
        if name := _user_name(module):
            self._module(name, is_whole=True)

    def settle(self) -> None:
        """Add the attributes whose names the code mentions, of all modules and classes reached."""
        while (state := (len(self.names), len(self._named_only))) != self._named_only_seen:
            self._named_only_seen = state
            for owner, members in list(self._named_only):
                for name in sorted(self.names.intersection(members)):
                    self._binding((*owner, name), members[name])
            if not sources.IMPORTS_BY_NAME.isdisjoint(self.names):
                for module in user_modules():
                    if user_name := _user_name(module):
                        self._module(user_name, is_whole=False)

    def bind(self, module: str, name: str) -> None:
        """Follow one of a module's variables."""
        self.modules.setdefault(module, [])
        if name in (namespace := attributes(sys.modules[module])):
            self._binding((module, name), namespace[name])

    def add_subclasses(self, script_classes: Iterable[type]) -> None:
        """Nothing else may import or define them. They have no place: to load them is enough."""
        classes = [*self.classes, *script_classes]
        found = [each for cls in classes for each in hierarchy.user_subclasses(cls)]
        if [each for each in found if self._is_new(("subclass", id(each)), each)]:
            self.variables[()] = self.variables.get((), []) + hierarchy.subclass_calls(classes)

    def _is_new(self, key: object, keep: object = None) -> bool:
        is_new = key not in self._visited
        self._visited[key] = self._visited.get(key, keep)
        return is_new

    def _module(self, name: str, *, is_whole: bool) -> None:
        self.modules.setdefault(name, [])
        namespace = attributes(sys.modules[name])
        if self._is_new((name, is_whole)):
            if is_whole:
                for variable in list(namespace):
                    self.bind(name, variable)
            else:
                self._named_only.append(((name,), namespace))

    def _binding(self, place: Place, value: Any) -> None:
        """A name in a module or a class: a definition to follow, or a variable to send."""
        if place in self.bound:
            return
        if lazy_imports.is_lazy(value):
            if not lazy_imports.resolve(attributes(places.get(place[:-1])), place[-1]):
                return
            value = places.get(place)
        self.bound[place] = value
        kind, name = type(value), place[-1]
        is_special = name[:2] == name[-2:] == "__"
        if issubclass(kind, type) and _is_defined_at(value, place):
            self._class(value)
        elif accessors := _ACCESSORS.get(kind) if len(place) > 2 else None:
            functions = {step: each for step in accessors if (each := getattr(value, step))}
            if any(map(_is_script_code, functions.values())):
                self.variables[place] = value
            else:
                for step, function in functions.items():
                    self._inner((*place, step), function)
        elif kind is FunctionType or _is_wrapper(value):
            if not (_is_defined_at(value, place) or (is_special and not _is_script_code(value))):
                self.variables[place] = value
            elif _is_patch(value, place):
                self.patches.add(place)
                self.variables[place] = value
            else:
                self._inner(place, value)
        elif kind is ContextVar:
            found = value.get(MISSING)
            self.variables[(*place, CONTEXT_VALUE)] = [] if found is MISSING else [found]
        elif not is_special and (len(place) == 2 or not hasattr(kind, "__get__")):
            self.variables[place] = value
            if issubclass(kind, ModuleType) and (module := _user_name(value)):
                self._module(module, is_whole=False)

    def _inner(self, place: Place, function: Any) -> None:
        """A function that the worker gets by import, with what it wraps and what it holds."""
        if not self._is_new(id(function), function):
            return
        if type(function) is not FunctionType:
            if _is_wrapper(function):
                self._inner((*place, "__wrapped__"), attributes(function).get("__wrapped__"))
                self._options(place, function)
            if type(function) is CachedFunction:
                self.cached[function] = place
            return
        if function.__globals__ is vars(functools) and "registry" in vars(function):
            self.variables[(*place, REGISTRY)] = dict(function.registry)  # type: ignore[attr-defined]
            return
        is_users = self.visit_code(function)
        for at, cell in enumerate(function.__closure__ or ()):
            if function.__code__.co_freevars[at] == "__classdict__":
                continue  # Annotations hold their class's members, which are followed by name.
            inside = (*place, "__closure__", (at,), "cell_contents")
            try:
                self._held(inside, held := cell.cell_contents)
            except ValueError:  # an empty cell
                continue
            if not is_users:  # A library's wrapper keeps its own state, such as a timer's total.
                self.variables.pop(inside, None)
                if _is_users_object(held):
                    self._class(type(held))
                    self.variables.update(wrappers.changed_in_object(inside, held))
        if is_users:
            for name in ("__defaults__", "__kwdefaults__", *vars(function)):
                if (value := getattr(function, name)) is not None:
                    self._held((*place, name), value)
        else:
            self._options(place, function)

    def _options(self, place: Place, wrapper: Any) -> None:
        """Follow what the user's source changes in a wrapper, or all of one of the user's class."""
        if _is_users_object(wrapper):
            self._class(type(wrapper))
            for name, value in list(attributes(wrapper).items()):
                if name[:2] != "__":
                    self._held((*place, name), value)
        else:
            self.variables.update(wrappers.changed_options(place, wrapper))

    def _held(self, place: Place, value: Any) -> None:
        """Follow what a function holds in a cell, a default or an attribute."""
        if (type(value) is FunctionType or _is_wrapper(value)) and not _is_script_code(value):
            self._inner(place, value)
        else:
            self.variables[place] = value

    def visit_code(self, function: FunctionType) -> bool:
        """Follow what a function's code reads. False for a library's function."""
        code, namespace = function.__code__, function.__globals__
        home = sys.modules.get(str(namespace.get("__name__")))
        module = _user_name(home) if attributes(home) is namespace else None
        if not module and not is_user_file(code.co_filename):
            return False
        if not module and self.script.setdefault(code, function) is not function:
            self.script[code] = None
        if not self._is_new((id(code), id(namespace)), (code, namespace)):
            return True
        reading, names = read(code), _names_in(code)
        self.names |= names
        lazy_imports.resolve_all(namespace, [path[0] for path in reading.paths], names)
        if module:
            self.code.append((module, code))
            used = self.modules.setdefault(module, [])
            if code.co_filename == namespace["__file__"]:  # Others are generated, as by dataclass.
                used.append(code)
        for first, *rest in sorted(reading.paths.union(zip(globals_in_text(code, namespace)))):
            if first in namespace:
                self._path(namespace[first], rest)
                if module:
                    self.bind(module, first)
            elif module and first in _READS_ANY_GLOBAL:
                self._module(module, is_whole=True)
        for statement in reading.imports:
            self._import(statement, namespace.get("__package__"), names)
        return True

    def _path(self, value: Any, steps: Iterable[str]) -> None:
        """Follow `module.submodule.name`. A module that is used as a value counts whole."""
        for step in steps:
            if not issubclass(type(value), ModuleType):
                return
            if module := _user_name(value):
                self.bind(module, step if step in attributes(value) else "__getattr__")
            if step == "__dict__":
                break
            value = attributes(value).get(step)
        if type(value).__name__ in _FUNCTION_TYPES:
            self.functions.append(value)
        self.visit_whole(value)

    def _import(self, statement: Import, package: str | None, names: frozenset[str]) -> None:
        if self._is_new((statement, package)):
            self.imports.add((statement, package))
        for name, source in sources.imported_by(statement, package):
            if source.is_loaded:
                self.imported_late.add(name)
                self._module(name, is_whole=not _READS_ANY_ATTRIBUTE.isdisjoint(names))

    def _class(self, cls: type) -> None:
        """Follow the bases, methods and attributes of a class that workers import."""
        if is_native(cls) or not self._is_new(id(cls), cls):
            return
        module = _user_name(sys.modules.get(cls.__module__))
        if not module or not is_live(cls):  # A library's, or one that travels by value.
            return
        self.classes.append(cls)
        self.modules.setdefault(module, [])
        for other in (*cls.__bases__, type(cls)):
            self._class(other)
        place = module, *cls.__qualname__.split(".")
        members = {name: value for name, value in vars(cls).items() if name[:4] != "_abc"}
        if issubclass(cls, Enum):
            members = {n: v for n, v in members.items() if n[0] != "_" and n not in cls.__members__}
        for name, value in members.items():
            if type(value) in _PLAIN_TYPES or hasattr(type(value), "__get__"):
                self._binding((*place, name), value)
        # The others may be a framework's bookkeeping, so they count only if the code names them.
        self._named_only.append((place, members))


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, its inner functions included."""
    names = frozenset(name for each in sources.nested_code(code) for name in each.co_names)
    # A module that is found in `sys.modules` is as hidden as one that is imported by name.
    return names | {"import_module"} if names >= {"sys", "modules"} else names


def _user_name(module: object) -> str | None:
    """The name of a module of the user's that workers import, or None for anything else."""
    if not issubclass(type(module), ModuleType):
        return None
    namespace = attributes(module)
    name = namespace.get("__name__")
    if not isinstance(name, str) or sys.modules.get(name) is not module:
        return None
    if name in SCRIPT_MODULES or module is sys.modules.get(MAIN) or travels_by_value(name):
        return None
    is_namespace = not namespace.get("__file__") and "__path__" in namespace
    is_users = any(map(is_user_file, namespace["__path__"])) if is_namespace else user_file(module)
    return name if is_users else None


def _is_wrapper(value: object) -> bool:
    """Whether it is an object around a function that workers import, such as `lru_cache`'s.

    One of the user's class is a variable like any other, unless it pickles as a mere name.
    """
    if not callable(value) or attributes(value).keys().isdisjoint(("__wrapped__", "__qualname__")):
        return False
    if isinstance(value, type) or not _is_users_object(value):
        return "__wrapped__" in attributes(value)
    try:
        return type(value.__reduce_ex__(5)) is str
    except PICKLING_ERRORS:
        return False


def _is_users_object(value: object) -> bool:
    return _user_name(sys.modules.get(type(value).__module__)) is not None


def _is_defined_at(definition: Any, place: Place) -> bool:
    name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    return name == (place[0], ".".join(map(str, place[1:])))


def _is_script_code(function: object) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__") in SCRIPT_MODULES


def _is_patch(function: Any, place: Place) -> bool:
    """Whether a function was wrapped after its import, and has only borrowed its name."""
    if _is_script_code(function):
        return True
    if len(place) > 2 or "__wrapped__" not in attributes(function):
        return False
    source = sources.loaded_source(sys.modules[place[0]])
    return source is not None and place[1] in sources.syntax_of(source.text).undecorated
