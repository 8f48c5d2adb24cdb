"""Follows a library's setter, such as `yaml.add_representer`, to the variables that it changes.

Its code is read by names, and nothing is run. That may find too much, which costs only time: a
worker leaves a variable alone if its own is equal.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from flexiq_mp._pickling.by_value.hierarchy import is_native
from flexiq_mp._pickling.origins import attributes, is_user_file, is_user_module
from flexiq_mp._pickling.registry import SCRIPT_MODULES, is_live
from flexiq_mp._world import places, settings, sources
from flexiq_mp._world.parts import Place
from flexiq_mp._world.places import CONTENTS, MISSING

SETTER = re.compile(
    r"(un|de)?register|add|set(?!up)|SetConfig|configure|enable|disable"
    r"|(use|install|patch|update|remove|del|load)_"
)
MUTATOR = re.compile(r"add|append|clear|discard|extend|insert|pop|remove|setdefault|sort|\w*update")
_ITEM_WRITES = "STORE_SUBSCR", "DELETE_SUBSCR"
_ITEM_READS = "BINARY_SUBSCR", "CONTAINS_OP", "GET_ITER"
_GETTERS = "get", "items", "keys", "values"
_REGISTERS = re.compile("register|add")
_CACHE = re.compile(r"__|.*(cache|lock$|memo(s|ized)?$)", re.IGNORECASE)
_CONTAINERS = frozenset({dict, list, set, defaultdict, OrderedDict})
_MAX_DEPTH = 3

# What a well-known setter fills, whose code is compiled.
_NATIVE_SETTERS = {
    "set_extension": [
        ("spacy.tokens.underscore", "Underscore", f"{kind}_extensions")
        for kind in ("doc", "span", "token")
    ]
}

# These describe the process, or workers have set them up to report to the caller.
_PER_PROCESS = {"sys", "tempfile", "multiprocessing", "loguru", "flexiq_mp", *SCRIPT_MODULES}
# Their options are in the table of settings, or belong to the process too.
MANAGED = {each.module.partition(".")[0] for each in settings.TABLE.values()}
MANAGED |= {"os", "logging", "signal", "threading", "asyncio", "random"}


class Member(NamedTuple):
    """A value, with its place if it is a library's."""

    place: Place
    value: Any


class Change(NamedTuple):
    """Some places that are changed together, so that workers get all of them or none."""

    places: tuple[Place, ...]
    is_direct: bool = True  # False for a setter's helper, which may only prepare a resource
    is_by_setter: bool = False


class _Call(NamedTuple):
    """A function that may be called."""

    function: FunctionType
    owner: Place  # of its `self` or `cls`
    package: str
    is_setter: bool  # by its name, and of something that the table of settings does not cover


class _Code(NamedTuple):
    """The names in a function."""

    names: dict[str, None]
    globals_assigned: set[str]
    attributes_assigned: set[str]
    filled: set[str]  # on the lines that change a container
    read: set[str]  # on those that look into one


def located(value: Any) -> Member:
    """Find a library's module or class, or an object that its class's module or package holds."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = attributes(value).get("__name__")
        is_known = type(name) is str and sys.modules.get(name) is value and _is_library(name)
        return Member((name,) if is_known else (), value)
    if issubclass(kind, type):
        is_known = not is_native(value) and is_live(value) and _is_library(value.__module__)
        return Member((value.__module__, *value.__qualname__.split(".")) * is_known, value)
    module = str(kind.__module__)
    for home in (module, module.partition(".")[0]) if _is_library(module) else ():
        for name, each in list(attributes(sys.modules.get(home)).items()):
            if each is value and home != "builtins":
                return Member((home, name), value)
    return Member((), value)


def member_of(owner: Member, name: str) -> Member:
    """Look up an attribute without running code. An inherited one has its base's place."""
    place, value = owner.place, MISSING
    is_class = issubclass(type(owner.value), type)
    if not is_class:
        value = attributes(owner.value).get(name, MISSING)
    for base in (owner.value if is_class else type(owner.value)).__mro__ * (value is MISSING):
        if name in vars(base):
            place, value = located(base).place, vars(base)[name]
            break
    if issubclass(type(value), type | ModuleType):
        return located(value)
    # Workers have their own handlers, which report to the caller.
    is_of_logging = any(base.__module__ == "logging" for base in type(value).__mro__)
    return Member((*place, name) if place and not is_of_logging else (), value)


def is_container(member: Member) -> bool:
    return bool(member.place) and type(member.value) in _CONTAINERS


def changes_by(name: str, callee: Member, owner: Member) -> Iterator[Change]:
    """Yield what a call may change, if it is a setter's, also through the functions it calls."""
    if name in _NATIVE_SETTERS:
        yield from (Change(((*place, CONTENTS),)) for place in _NATIVE_SETTERS[name])
    first = _call_of(name, callee, owner)
    waiting = [(first, 0)] if first and first.is_setter else []
    seen, changes, barred = {first}, list[Change](), set[Place]()
    for call, depth in waiting:
        changed, inner_calls = _read(call, barred)
        if changed:
            joined = [each for each in changes if not changed.isdisjoint(each.places)]
            is_direct = call.is_setter or any(each.is_direct for each in joined)
            changes = [each for each in changes if each not in joined]
            changes.append(Change((*changed.union(*(each.places for each in joined)),), is_direct))
        for each in inner_calls if depth < _MAX_DEPTH else ():
            if each not in seen and (each.is_setter or each.package == call.package):
                seen.add(each)
                waiting.append((each, depth + 1))
    for change in changes:
        if left := sorted(set(change.places) - barred):
            yield Change(tuple(left), change.is_direct, is_by_setter=True)


def _call_of(name: str, callee: Member, owner: Member) -> _Call | None:
    """The call of a member, if that is a library's function in Python."""
    function = callee.value
    if type(function) is MethodType:
        owner = located(function.__self__)
    if type(function) in (MethodType, classmethod, staticmethod):
        function = function.__func__
    function = attributes(function).get("__wrapped__", function)
    if type(function) is not FunctionType or is_user_file(function.__code__.co_filename):
        return None
    if not _is_library(module := str(function.__globals__.get("__name__"))):
        return None
    package = module.partition(".")[0]
    is_setter = package != "logging" and (_REGISTERS if package in MANAGED else SETTER).match(name)
    return _Call(function, owner.place if owner.place[1:] else (), package, bool(is_setter))


def _read(call: _Call, barred: set[Place]) -> tuple[set[Place], list[_Call]]:
    """The places that a function may change in its package or its object, and what it may call.

    It adds to `barred` those that must stay the worker's own.
    """
    function: Any = call.function
    owner = call.owner
    code, module = _code_of(function.__code__), (function.__globals__["__name__"],)
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    roots = module, owner, *(located(each).place for each in defaults)
    owners = {place: Member(place, places.get(place)) for place in roots if place}
    assigned: list[Place] = [(*module, name) for name in sorted(code.globals_assigned)]
    containers, called, is_native_too = list[Place](), [], False
    for each in (waiting := list(owners.values())):
        for name in code.names:
            member = member_of(each, name)
            if each.place != module and name in code.attributes_assigned:
                assigned += [(*place, name) for place in _sharers(each, name)]
            elif is_container(member):
                # A setter may also pass it on, to a function that fills it.
                if name in code.filled or (call.is_setter and name not in code.read):
                    containers.append((*member.place, CONTENTS))
            elif inner := _call_of(name, member, each):
                called.append(inner)
            elif type(member.value) is BuiltinFunctionType:
                home = str(member.value.__module__ or "builtins").partition(".")[0]
                is_native_too |= home not in sys.stdlib_module_names
            elif _has_members(member) and member.place not in owners:
                owners[member.place] = member
                waiting.append(member)
    packages = call.package, places.package_of(owner or module)
    found = {place for place in containers + assigned if places.package_of(place) in packages}
    caches = set(filter(is_cache, found))
    # A flag such as `is_ready` would speak of native state, or a cache, that a worker lacks.
    if is_native_too or any(_is_object(places.get(p)) for p in caches.intersection(assigned)):
        barred.update(assigned)
    return found - caches, called


def _sharers(owner: Member, name: str) -> list[Place]:
    """The object's place, or those of all the classes that inherit the attribute as it does."""
    if not issubclass(type(owner.value), type):
        return [owner.place]
    found: dict[int, Place] = {}
    bases = [base for base in owner.value.__mro__ if name in vars(base) and located(base).place]
    for cls in (waiting := bases[-1:] or [owner.value]):
        if id(cls) not in found and name[:2] != "__":
            found[id(cls)] = located(cls).place
            waiting += type.__subclasses__(cls)
    return [place for place in found.values() if place]


def _has_members(member: Member) -> bool:
    """Whether it is a module, a class or an object, and near enough to look into."""
    is_class = issubclass(type(member.value), type)
    return 0 < len(member.place) <= _MAX_DEPTH and (is_class or bool(attributes(member.value)))


def _is_object(value: object) -> bool:
    return value is not None and type(value) not in _CONTAINERS


def is_cache(place: Place) -> bool:
    is_option = type(value := places.get(place)) in (bool, int, str) or value is MISSING
    return not is_option and any(map(_CACHE.match, place[1:]))


def _is_library(module: str) -> bool:
    is_own = module.partition(".")[0] in _PER_PROCESS or is_user_module(module)
    return not is_own and attributes(sys.modules.get(module)).get("__spec__") is not None


@functools.lru_cache(1024)
def _code_of(code: CodeType) -> _Code:
    from flexiq_mp._world.instructions import line_of, steps_of, words_of

    found = _Code({}, set(), set(), set(), set())
    for each in sources.nested_code(code):
        found.names.update(dict.fromkeys(each.co_names))
        for step in steps_of(each):
            if step.opname == "STORE_GLOBAL":
                found.globals_assigned.add(step.argval)
            elif step.opname == "STORE_ATTR":
                found.attributes_assigned.add(step.argval)
            elif step.opname in _ITEM_WRITES or MUTATOR.fullmatch(str(step.argval)):
                found.filled.update(words_of(line_of(each, step)))
            elif step.opname in _ITEM_READS or step.argrepr == "[]" or step.argval in _GETTERS:
                found.read.update(words_of(line_of(each, step)))
    return found
