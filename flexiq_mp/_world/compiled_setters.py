"""Recognises calls that change compiled code's state, such as `lxml.etree.register_namespace`.

That state cannot be read, so it cannot travel, and only the source tells whether the call was made.
"""

from __future__ import annotations

import abc
import ast
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.origins import attributes, is_user_file
from flexiq_mp._world import sources
from flexiq_mp._world.parts import Place
from flexiq_mp._world.places import CALLED
from flexiq_mp._world.setters import MANAGED, Member

_NAME = re.compile(r"(un|de)?register|(set|enable|disable)[_A-Z]|configure|SetConfig")
_OBJECT_FIRST = re.compile(r"[a-z]\w*,")  # as in `shapely.set_coordinates(shape, points)`
# These change speed, messages or windows. Each worker has its own global generators.
_NOT_OF_RESULTS = re.compile(
    r"(?i)thread|cpu|memory|cache|optimi|opencl|log|verbos|warn|debug|trace|signal|seed"
    r"|window|mouse|trackbar|caption|icon"
)
_TOP = "<module>"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def of_abc(name: str, owner: Member, argument: Any, caller: str) -> Place:
    """What stands for the module `caller` registering another's class with an ABC, or nothing.

    A class that is registered where it is defined brings its registration along.
    """
    is_of_abc = name == "register" and owner.place and issubclass(type(owner.value), abc.ABCMeta)
    is_apart = issubclass(type(argument), type) and argument.__module__ != caller
    return (*owner.place, name, CALLED) if is_of_abc and is_apart else ()


def of_function(name: str, callee: Member, owner: Member, argument: str) -> Place:
    """What stands for the call of a compiled setter that may change results, or nothing."""
    if not (_NAME.match(name) and _is_compiled(callee.value)) or _NOT_OF_RESULTS.search(name):
        return ()
    if "register" not in name and _OBJECT_FIRST.match(argument):
        return ()
    if issubclass(type(owner.value), ModuleType):
        module = attributes(owner.value).get("__name__")
    else:
        module = getattr(callee.value, "__module__", None)
    package = str(module).partition(".")[0]
    # The table of settings has their options, and a missing codec fails loudly.
    is_covered = package in sys.stdlib_module_names or package in MANAGED
    return (module, name, CALLED) if module in sys.modules and not is_covered else ()


def _is_compiled(function: Any) -> bool:
    """Whether it is a compiled function, or a mere wrapper of a namesake, as SWIG writes them."""
    if type(function) is FunctionType and function.__code__.co_names[1:] == (function.__name__,):
        module = function.__globals__.get(function.__code__.co_names[0])
        function = attributes(module).get(function.__name__)
    if type(function) is BuiltinFunctionType:
        return True
    return type(function).__name__ in ("cython_function_or_method", "nb_func", "fortran")


def lines_run(texts: Iterable[tuple[str, bool]]) -> set[tuple[int, str]]:
    """The numbers and texts of the lines with calls that this process may have made so far.

    Each text comes with whether it is the script or a cell. Functions are followed by their names.
    """
    scopes: dict[str, list[tuple[str, list[ast.stmt]]]] = {}
    for text, is_main in texts:
        body = sources.syntax_of(text.encode()).statements
        top = [node for node in body if is_main or not _is_main_guard(node)]
        scopes.setdefault(_TOP, []).append((text, top))
        for node in sources.all_statements(body):
            if isinstance(node, _FUNCTIONS):
                scopes.setdefault(node.name, []).append((text, node.body))
    stops, found = _running_lines(), set()
    for name in (waiting := [_TOP, *(name for _, name in stops)]):
        for text, body in scopes.pop(name, ()):
            lines = text.split("\n")
            for call in _calls_before(body, stops.get((text.strip(), name), len(lines) + 1)):
                found.add((call.lineno, lines[call.lineno - 1].strip()))
                waiting.append(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))
    return found


def _running_lines() -> dict[tuple[str, str], int]:
    """The line at which each of the user's scopes waits for this call, by its text and name."""
    frame: FrameType | None = sys._getframe()
    lines = {}
    while frame:
        if is_user_file(path := frame.f_code.co_filename):
            lines["".join(linecache.getlines(path)).strip(), frame.f_code.co_name] = frame.f_lineno
        frame = frame.f_back
    return lines


def _calls_before(nodes: Iterable[ast.AST], stop: int) -> Iterator[ast.Call]:
    """Yield a scope's calls up to a line. The rest of a loop may have run in an earlier turn."""
    for node in nodes:
        if getattr(node, "lineno", 0) > stop or isinstance(node, (*_FUNCTIONS, ast.Lambda)):
            continue
        if isinstance(node, ast.Call):
            yield node
        is_loop = isinstance(node, ast.For | ast.AsyncFor | ast.While)
        yield from _calls_before(ast.iter_child_nodes(node), sys.maxsize if is_loop else stop)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
