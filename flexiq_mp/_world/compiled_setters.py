"""Recognises calls that change compiled code's state, such as `lxml.etree.register_namespace`.

That state cannot be read, so it cannot travel, and only the source tells whether the call was made.
"""

from __future__ import annotations

import abc
import ast
import functools
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Set
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.origins import attributes, is_user_file
from flexiq_mp._world import sources
from flexiq_mp._world.parts import Place
from flexiq_mp._world.places import CALLED
from flexiq_mp._world.setters import MANAGED, Member

# A task that lacks any other registration fails, as it asks for that by name.
_NAME = re.compile(r"register_(namespace|extension)|(set|enable|disable)[_A-Z]|configure|SetConfig")
_OBJECT_FIRST = re.compile(r"[a-z]\w*,")  # as in `shapely.set_coordinates(shape, points)`
# These change speed, messages or windows. Each worker has its own global generators.
_NOT_OF_RESULTS = re.compile(
    r"(?i)thread|cpu|memory|cache|optimi|opencl|ipp$|log|verbos|warn|debug|trace|signal|seed"
    r"|window|mouse|trackbar|caption|icon"
)
# A prefix shows only through these, and many tasks only parse.
_SEEN_THROUGH = {
    "register_namespace": re.compile(r"tostring.*|tounicode|write.*|dump|prefix|nsmap|getpath|XSLT")
}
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


def is_seen_by(place: Place, names: Iterable[str]) -> bool:
    """Whether code with these names, which uses the library, may depend on the call."""
    pattern = _SEEN_THROUGH.get(place[-2])
    return pattern is None or any(map(pattern.fullmatch, names))


def _is_compiled(function: Any) -> bool:
    """Whether it is a compiled function, or a mere wrapper of a namesake, as SWIG writes them."""
    if type(function) is FunctionType and function.__code__.co_names[1:] == (function.__name__,):
        module = function.__globals__.get(function.__code__.co_names[0])
        function = attributes(module).get(function.__name__)
    if type(function) is BuiltinFunctionType:
        return True
    return type(function).__name__ in ("cython_function_or_method", "nb_func", "fortran")


def lines_run(texts: tuple[tuple[str, bool], ...]) -> Set[tuple[int, str]]:
    """The numbers and texts of the lines with calls that this process may have made so far.

    Each text comes with whether it is the script or a cell. Functions are followed by their names.
    """
    running: dict[tuple[str, str], int] = {}
    of_main_thread = sys._current_frames().get(threading.main_thread().ident or 0)
    for innermost in filter(None, [of_main_thread, sys._getframe()]):
        for frame, line in traceback.walk_stack(innermost):
            if is_user_file(path := frame.f_code.co_filename):
                running[path, frame.f_code.co_name] = line
    return _lines_run(texts, tuple(running.items()))


@functools.lru_cache(64)
def _lines_run(
    texts: tuple[tuple[str, bool], ...], running: tuple[tuple[tuple[str, str], int], ...]
) -> Set[tuple[int, str]]:
    """`running` has the line at which each scope waits for this call, by its file and name."""
    scopes: dict[str, list[tuple[str, list[ast.stmt]]]] = {}
    for text, is_main in texts:
        for name, body in _scopes_of(text, is_main):
            scopes.setdefault(name, []).append((text, body))
    stops = {("".join(linecache.getlines(path)).strip(), name): at for (path, name), at in running}
    found = set()
    for name in (waiting := [_TOP, *(name for _, name in stops)]):
        for text, body in scopes.pop(name, ()):
            lines = text.split("\n")
            for call in _calls_before(body, stops.get((text.strip(), name), len(lines) + 1)):
                found.add((call.lineno, lines[call.lineno - 1].strip()))
                callee = ast.unparse(call.func).split(".")
                if not (callee[1:] and callee[0] in sys.stdlib_module_names):
                    waiting.append(callee[-1])
    return found


def _scopes_of(text: str, is_main: bool) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Yield each body of statements, after the name by which it is run."""
    body = sources.syntax_of(text.encode()).statements
    yield _TOP, [node for node in body if is_main or not _is_main_guard(node)]
    for node in sources.all_statements(body):
        if isinstance(node, _FUNCTIONS):
            is_fixture = any("fixture" in ast.unparse(each) for each in node.decorator_list)
            yield _TOP if is_fixture else node.name, node.body
        elif isinstance(node, ast.ClassDef):
            for each in node.body:
                if isinstance(each, ast.FunctionDef) and each.name == "__init__":
                    yield node.name, each.body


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
