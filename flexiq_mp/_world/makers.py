"""Finds the source that makes a module's variable, to stand for a value that has no pickle.

An edit to `QUERY = etree.XPath("//a")` changes results, and nothing in the object shows it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from importlib.util import resolve_name

from flexiq_mp._world import sources
from flexiq_mp._world.parts import ModuleSource, Place, Unsent
from flexiq_mp._world.secrets import CREDENTIAL_NAME

_LOCKS = {"lock", "RLock", "_local", "Condition", "Event", "Semaphore", "BoundedSemaphore"}
_MAX_DOTS = 16  # Imports may go round in a circle.


def variables_lacking(unsent: list[Unsent]) -> set[Place]:
    """The variables with a part that cannot be pickled, and that is more than a lock."""
    outer = {each.place[:depth] for each in unsent for depth in range(len(each.place))}
    parts = (each for each in unsent if each.place not in outer)
    return {each.place[:2] for each in parts if each.type_name not in _LOCKS}


def digest_of_maker(module: str, name: str, modules: Mapping[str, ModuleSource]) -> str:
    """Digest the statements that bind or change a variable, and those of the names they use."""
    found: dict[ast.stmt, None] = {}
    seen, waiting = set[str](), [f"{module}.{name}"]
    for path in waiting:
        if path in seen or not (homes := [each for each in modules if path.startswith(f"{each}.")]):
            continue
        seen.add(path)
        module = max(homes, key=len)
        name, dot, rest = path.removeprefix(f"{module}.").partition(".")
        by_name = _statements_by_name(modules[module].text)
        package = sources.package_of(module, modules[module])
        for statement in [*by_name.get(name, ()), *by_name.get("*", ())]:
            targets = list(_imported_as(name, statement, package))
            waiting += [each + dot + rest for each in targets if path.count(".") < _MAX_DOTS]
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            if not (is_import or statement in found) and statement in by_name.get(name, ()):
                found[statement] = None
                used = [each for each in _paths_in(statement) if not CREDENTIAL_NAME.search(each)]
                waiting += [f"{module}.{each}" for each in used]
    nodes = (_fields_of(node) for each in found for node in ast.walk(each))
    return sha256(repr(list(nodes)).encode(errors="replace")).hexdigest()[:24]


def _fields_of(node: ast.AST) -> list[object]:
    """A node without its children, since `ast.dump` cannot take a very long expression."""
    values = (each for _, each in ast.iter_fields(node) if not isinstance(each, ast.AST))
    return [type(node).__name__, *(len(each) if type(each) is list else each for each in values)]


def _paths_in(statement: ast.stmt) -> Iterator[str]:
    """Each name in a statement, also with the attributes taken from it, as in `config.QUERY`."""
    for node in ast.walk(statement):
        words: list[str] = []
        while isinstance(node, ast.Attribute):
            words.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield ".".join([node.id, *words])


@lru_cache(64)
def _statements_by_name(text: bytes) -> dict[str, list[ast.stmt]]:
    by_name = defaultdict[str, list[ast.stmt]](list)
    for statement in _run_at_import(sources.syntax_of(text).statements):
        for name in dict.fromkeys(_names_set(statement)):
            by_name[name].append(statement)
    return by_name


def _run_at_import(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for each in statements:
        is_for_script = isinstance(each, ast.If) and "__main__" in ast.dump(each.test)
        if not is_for_script:
            yield each


def _names_set(statement: ast.stmt) -> Iterator[str]:
    """The variables that a statement binds, assigns a part of, or calls a method of for effect."""
    waiting: list[ast.AST] = [statement]
    for node in waiting:
        if isinstance(node, sources.DEFINITIONS):
            yield node.name
            declared = (each for each in ast.walk(node) if isinstance(each, ast.Global))
            yield from (name for each in declared for name in each.names)
            calls = (each for each in node.decorator_list if isinstance(each, ast.Call))
            # As in `@listens_for(engine, "connect")`.
            yield from (x.id for each in calls for x in each.args if isinstance(x, ast.Name))
        elif isinstance(node, ast.alias):
            yield _name_bound(node)
        elif not isinstance(node, ast.comprehension):
            waiting += ast.iter_child_nodes(node)
        if isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Expr | ast.Call | ast.Attribute | ast.Subscript):
                node = node.func if isinstance(node, ast.Call) else node.value
            if isinstance(node, ast.Name):
                yield node.id


def _name_bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _imported_as(name: str, statement: ast.stmt, package: str) -> Iterator[str]:
    """The full names of what the imports in a statement may bind to this name."""
    for node in () if isinstance(statement, sources.DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (x.name if x.asname else name for x in node.names if _name_bound(x) == name)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                home = resolve_name("." * node.level + (node.module or ""), package)
                aliases = (each for each in node.names if _name_bound(each) in (name, "*"))
                yield from (f"{home}.{each.name.replace('*', name)}" for each in aliases)
