"""Finds the variables of libraries that the user's code changes, as `nltk.data.path.append` does.

The source only says where to look. What travels is the value that is there at the call, so it does
not matter whether a statement has run.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import takewhile
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from flexiq_mp._pickling.origins import attributes, is_user_file, user_file, user_modules
from flexiq_mp._pickling.registry import MAIN, SCRIPT_MODULES
from flexiq_mp._world import places, setters, sources
from flexiq_mp._world.parts import Place
from flexiq_mp._world.places import CONTENTS, MISSING
from flexiq_mp._world.setters import Change, Member

_NAME = r"[A-Za-z_][\w.]*"
_STATEMENT = re.compile(
    rf"[\n:;][ \t]*(?:del |with |@|\[)?({_NAME}) ?(?:([\[(]|[-+|&*]=)|=(?!=)(?: ?({_NAME})$)?)",
    re.MULTILINE,
)
_ONE_OF_TARGETS = re.compile(r"[ \n](\w+\.[\w.]+)(?=(?:, [\w.]+)* = )")  # `a.x, b.y = ...`
_PATCH = re.compile(
    rf"""(patch(?:\.\w+)?|setattr|setitem)\(\s*["']?({_NAME})(?:["']?,\s*["'](\w+)["'])?"""
)
_KEYWORD = re.compile(r",\s*(\w+)=|\)[:\n]")  # or the end of the call
_ARGUMENT = re.compile(rf" ?\(\s*({_NAME}[,)])")
_LONG_STRING = re.compile(r"(\"{3}|'{3}).*?\1", re.DOTALL)  # such as a docstring with an example
_IMPORT = re.compile(r"from ([\w.]+) import")
_RENAMING = re.compile(r" ([\w.]+) as (\w+)")
_NO_LIBRARIES = frozenset({"flexiq_mp", *SCRIPT_MODULES})
_HOOK = re.compile(r"hook$|warning$")  # Workers have their own, which report to the caller.


class Statement(NamedTuple):
    """A statement that may change a library."""

    name: str  # the dotted name that it starts with, or that it patches
    mark: str  # the operator or bracket after that
    line: str
    number: int
    module: str = ""  # empty for the script or a cell
    argument: str = ""  # a setter's first, if that is a dotted name, with the "," or ")" after it


class _Syntax(NamedTuple):
    """What a text's statements tell."""

    statements: list[Statement]
    aliases: dict[str, str]  # a name, and the dotted name that it may stand for
    imported: tuple[str, ...]  # the modules that names are imported from


def find() -> Mapping[Change, Set[Statement]]:
    """The changes that the user's modules, script and cells may have made."""
    return _find((len(sys.modules), len(attributes(sys.modules.get(MAIN))), len(sources.cells())))


def is_unchanged(place: Place) -> bool:
    """Whether a place is empty, or plainly has the function or class that its library put there."""
    if type(value := places.get(place)) in (classmethod, staticmethod):
        value = value.__func__
    if not issubclass(type(value), type | FunctionType | BuiltinFunctionType):
        return value is MISSING
    if type(value) is FunctionType and is_user_file(value.__code__.co_filename):
        return False
    if (home := str(value.__module__), *value.__qualname__.split(".")) == place:
        return True
    package = home.partition(".")[0]
    is_own = package == places.package_of(place) or package in ("posix", "nt", f"_{place[0]}")
    exported = attributes(places.get(place[:-1])).get("__all__", ())
    return is_own and value.__name__ == place[-1] and place[-1] in exported


def packages_behind(packages: Iterable[str]) -> Set[str]:
    """The packages, and all that the libraries among them have imported."""
    return _closure(frozenset(packages), len(sys.modules))


def have_run(statements: Iterable[Statement]) -> bool:
    """Whether this process may have run any of these calls so far."""
    from flexiq_mp._world.compiled_setters import lines_run

    lines = lines_run(
        tuple((text, own.get("__name__") in SCRIPT_MODULES) for text, own in _texts())
    )
    return any((each.number, each.line) in lines for each in statements)


def _texts() -> list[tuple[str, dict[str, Any]]]:
    """The user's modules, script and cells, each with its globals."""
    main = attributes(sys.modules.get(MAIN))
    texts = [(_text_of(user_file(each), id(each.__spec__)), vars(each)) for each in user_modules()]
    return texts + [(cell, main) for cell in dict.fromkeys(sources.cells())]


@functools.lru_cache(1)
def _find(counts: object) -> Mapping[Change, Set[Statement]]:
    """`counts` differs when there may be new statements, or new names for them to use."""
    main = attributes(sys.modules.get(MAIN))
    found: dict[Change, set[Statement]] = {}
    for text, namespace in _texts():
        syntax, module = _syntax_of(text), "" if namespace is main else namespace["__name__"]
        by_target: dict[tuple[str, ...], list[Change]] = {}
        for each in syntax.statements:
            if (target := (each.name, each.mark, each.argument)) not in by_target:
                by_target[target] = [*_resolve(each, syntax, namespace)]
            for change in by_target[target]:
                found.setdefault(change, set()).add(each._replace(module=module))
    return {change: found[change] for change in sorted(found)}


def is_changed_in_place(place: Place) -> bool:
    """Whether a container that the code both replaces and edits is still its library's own.

    It is if the library has imported it elsewhere or made it a default, which must see the edits.
    """
    if Change(((*place, CONTENTS),)) not in find():
        return False
    package, value = places.package_of(place), places.get(place)
    names = (name for name in [*sys.modules] if name.partition(".")[0] == package)
    modules = [attributes(sys.modules.get(name)) for name in names]
    held = [each for module in modules for each in [*module.values()]]
    held += [each for cls in held if issubclass(type(cls), type) for each in [*vars(cls).values()]]
    aliases = [module.get(place[-1]) for module in modules if module.get("__name__") != place[0]]
    for function in (each for each in held if type(each) is FunctionType):
        aliases += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return any(each is value for each in aliases)


@functools.cache
def _text_of(path: str, spec: int) -> str:
    """A module's text. A reload makes a new spec."""
    text = sources.read(path) if path.endswith(".py") or "." not in path[-5:] else None
    return (text or b"").decode(errors="replace").replace("\r", "")


@functools.cache
def _syntax_of(text: str) -> _Syntax:
    text = _LONG_STRING.sub(lambda found: "\n" * found[0].count("\n"), f"\n{text}")
    targets, aliases = list[tuple[int, str, str]](), dict[str, str]()
    for match in _STATEMENT.finditer(text):
        name, mark, value = match.groups("")
        if "." in value:
            aliases[name] = value
        if _may_change(name) if mark == "(" else (mark or "." in name):
            targets.append((match.end(1), name, mark or "="))
    targets += [(match.end(), match[1], "=") for match in _ONE_OF_TARGETS.finditer(text)]
    for match in _PATCH.finditer(text):
        verb, owner, name = match.groups("")
        is_of_items = verb in ("patch.dict", "setitem")
        target = (owner, "[") if is_of_items else (f"{owner}.{name}".rstrip("."), "=")
        if verb == "patch.multiple":
            found = (each[1] for each in _KEYWORD.finditer(text, match.end(2)))
            targets += [(match.end(2), f"{owner}.{each}", "=") for each in takewhile(bool, found)]
        else:
            targets.append((match.end(2), *target))
    statements, lines, number, counted = [], text.split("\n"), 0, 0
    for at, name, mark in sorted(set(targets)):
        number, counted = number + text.count("\n", counted, at), at
        call = setters.SETTER.match(name.rpartition(".")[2]) and _ARGUMENT.match(text, at)
        statement = Statement(name, mark, lines[number].strip(), number)
        statements.append(statement._replace(argument=call[1]) if call else statement)
    aliases |= {alias: name for name, alias in _RENAMING.findall(text) if name != alias}
    return _Syntax(statements, aliases, tuple(dict.fromkeys(_IMPORT.findall(text))))


def _may_change(callee: str) -> bool:
    name = callee.rpartition(".")[2]
    return bool(setters.MUTATOR.fullmatch(name) or setters.SETTER.match(name))


def _resolve(statement: Statement, syntax: _Syntax, namespace: dict[str, Any]) -> Iterator[Change]:
    """Yield what a statement changes, if that is a library's."""
    name = statement.name
    if statement.mark == "=" and type(namespace.get(name)) is str:
        name = namespace[name]  # as in `patch(TARGET)`
    owner, member, last = _look_up(name, syntax, namespace)
    if (mark := statement.mark) == "(":
        if _is_table(owner) and setters.MUTATOR.fullmatch(last):
            yield Change(((*owner.place, CONTENTS),))
        elif changes := [*setters.changes_by(last, member, owner)]:
            yield from changes
        elif setters.SETTER.match(last):
            from flexiq_mp._world import compiled_setters

            _, argument, _ = _look_up(statement.argument[:-1], syntax, namespace)
            place = compiled_setters.of_abc(last, owner, argument.value, namespace["__name__"])
            if place := place or compiled_setters.of_function(
                last, member, owner, statement.argument
            ):
                yield Change((place,))
    elif mark != "=" and _is_table(member):
        yield Change(((*member.place, CONTENTS),))
    elif mark != "[" and owner.place and not _HOOK.search(last):
        is_option = not issubclass(type(owner.value), type | ModuleType)
        if not (is_option and places.package_of(owner.place) in setters.MANAGED):
            yield Change(((*owner.place, last),))


def _look_up(name: str, syntax: _Syntax, namespace: dict[str, Any]) -> tuple[Member, Member, str]:
    """What a dotted name stands for, after the owner of that and before its last word."""
    first, *words = name.split(".")
    if first in syntax.aliases and not _root(first, syntax, namespace).place:
        aliased, *between = syntax.aliases[first].split(".")
        if not (first in namespace and aliased not in namespace):
            first, words = aliased, between + words
    owner, member = Member((), MISSING), _root(first, syntax, namespace)
    for word in words:
        owner, member = member, setters.member_of(member, word)
    return owner, member, words[-1] if words else first


def _is_table(member: Member) -> bool:
    return setters.is_container(member) and not setters.is_cache(member.place)


def _root(name: str, syntax: _Syntax, namespace: dict[str, Any]) -> Member:
    """What a name stands for. A function's own imports are not in the namespace."""
    value = namespace.get(name, MISSING)
    for module in syntax.imported:
        if (own := attributes(sys.modules.get(module)).get(name, MISSING)) is not MISSING and (
            value is own or value is MISSING
        ):
            return setters.member_of(setters.located(sys.modules[module]), name)
    return setters.located(sys.modules.get(name, MISSING) if value is MISSING else value)


@functools.lru_cache(16)
def _closure(packages: frozenset[str], module_count: int) -> Set[str]:
    modules: dict[str, list[str]] = {}
    for name, module in list(sys.modules.items()):
        if not user_file(module):  # Those are followed more closely, by `Reach`.
            modules.setdefault(name.partition(".")[0], []).append(name)
    found = {*packages, "builtins"} - _NO_LIBRARIES
    for package in (waiting := list(found - {"builtins"})):
        new = _imported_by(tuple(modules.get(package, ()))) - found
        # The standard library holds other packages' objects only as hooks and cached values.
        new &= sys.stdlib_module_names if package in sys.stdlib_module_names else new
        found |= new
        waiting += new
    return found


@functools.lru_cache(1024)
def _imported_by(modules: tuple[str, ...]) -> frozenset[str]:
    """The packages of the modules, classes and functions that are globals of these modules."""
    values = [each for name in modules for each in [*attributes(sys.modules.get(name)).values()]]
    names = {attributes(each).get("__name__") for each in values if type(each) is ModuleType}
    kinds = type, FunctionType
    names |= {getattr(each, "__module__", None) for each in values if issubclass(type(each), kinds)}
    found = frozenset(name.partition(".")[0] for name in names if type(name) is str)
    return found - _NO_LIBRARIES
