"""Finds the source that makes a module's variable, to stand for a value that has no pickle.

An edit to `QUERY = etree.XPath("//a")` changes results, and nothing in the object shows it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from hashlib import sha256
from importlib.util import resolve_name

from flexiq_mp._world import sources
from flexiq_mp._world.parts import ModuleSource

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def digest_of_maker(module: str, name: str, modules: Mapping[str, ModuleSource]) -> str:
    """Digest the statements that bind or change a variable, and those of the names they use."""
    found: list[ast.stmt] = []
    seen, waiting = set[tuple[str, str]](), [(module, name)]
    for module, name in waiting:
        if (module, name) in seen or module not in modules:
            continue
        seen.add((module, name))
        by_name = _statements_by_name(modules[module].text)
        package = sources.package_of(module, modules[module])
        for statement in by_name.get(name, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                target = _imported_as(name, statement, package)
                waiting.append((target.rpartition(".")[0], target.rpartition(".")[2]))
                continue
            found.append(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    waiting.append((module, node.id))
                elif isinstance(node, ast.Attribute) and isinstance(owner := node.value, ast.Name):
                    waiting += [  # as in `config.QUERY`
                        (_imported_as(owner.id, each, package), node.attr)
                        for each in by_name.get(owner.id, ())
                        if isinstance(each, ast.Import | ast.ImportFrom)
                    ]
    return sha256("".join(map(ast.dump, found)).encode()).hexdigest()[:24]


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


def _names_set(node: ast.AST) -> Iterator[str]:
    """The variables that a statement binds, assigns a part of, or calls a method of for effect."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        while isinstance(node, ast.Expr | ast.Call | ast.Attribute | ast.Subscript):
            node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Name):
            yield node.id
    if not isinstance(node, (*_DEFINITIONS, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)


def _imported_as(name: str, statement: ast.Import | ast.ImportFrom, package: str) -> str:
    """The full name of what an import binds to this name."""
    alias = next(each for each in statement.names if name in _names_set(each))
    if isinstance(statement, ast.Import):
        return alias.name if alias.asname else name
    try:
        home = resolve_name("." * statement.level + (statement.module or ""), package)
    except ImportError:
        return ""
    return f"{home}.{alias.name}"
