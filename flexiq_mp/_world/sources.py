"""Finds the source of the user's modules: for one that is loaded, the source that it came from.

Python does not keep that, so the file is read at first use and checked against the live functions.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from flexiq_mp._fingerprint.bytecode import Import
from flexiq_mp._fingerprint.imports import modules_along
from flexiq_mp._pickling.origins import attributes, is_user_file, user_file
from flexiq_mp._pickling.registry import SCRIPT_MODULES
from flexiq_mp._platform import change_time_ns
from flexiq_mp._world.parts import ModuleSource
from flexiq_mp.errors import SerializationError

DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "iter_modules", "walk_packages"})
_CLOCK_SLACK_SECONDS = 1.0  # The system gives a process's start only roughly.


class ModuleSyntax(NamedTuple):
    """What a module's text tells without being run."""

    statements: list[ast.stmt]
    imports: frozenset[Import]
    decorated: frozenset[str]  # the top-level functions that have a decorator
    undecorated: frozenset[str]  # those that have none, and that nothing assigns to


@functools.lru_cache(1024)
def syntax_of(text: bytes) -> ModuleSyntax:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
    except (SyntaxError, ValueError):  # The worker that imports it will say so.
        statements = []
    imports: set[Import] = set()
    assigned: set[str] = set()
    for node in all_statements(statements):
        if isinstance(node, ast.Import):
            imports.update(Import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imports.add(Import(node.module or "", node.level, tuple(a.name for a in node.names)))
        elif isinstance(node, ast.Assign):
            assigned.update(target.id for target in node.targets if isinstance(target, ast.Name))
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    decorated = frozenset(node.name for node in functions if node.decorator_list)
    undecorated = frozenset(node.name for node in functions) - decorated - assigned
    return ModuleSyntax(statements, frozenset(imports), decorated, undecorated)


def all_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """`ast.walk` without the expressions, which are most of the tree."""
    for node in statements:
        yield node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from all_statements(getattr(node, field, ()))


@functools.lru_cache(1024)
def _compiled(text: bytes) -> CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(text, "<module>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None


def digest_of(text: bytes) -> str:
    """A digest of a module's text, less its comments and layout."""
    return _digest_of_code(_compiled(text) or text)


@functools.lru_cache(4096)
def _digest_of_code(code: CodeType | bytes) -> str:
    from flexiq_mp._fingerprint.digests import fingerprint

    return fingerprint(code, "code")["code"]


def of_callers() -> list[str]:
    """The user's files that are making this call, and a notebook's cells."""
    return [*running_files(), *cells()]


def running_files() -> list[str]:
    import linecache

    frame: FrameType | None = sys._getframe()
    paths: dict[str, None] = {}
    while frame:
        paths[frame.f_code.co_filename], frame = None, frame.f_back
    return ["".join(linecache.getlines(path)) for path in paths if is_user_file(path)]


def cells() -> list[str]:
    """The cells that IPython has run, once for each time."""
    history = attributes(sys.modules.get("__main__")).get("_ih")
    return list(map(str, history)) if type(history) is list else []


def nested_code(code: CodeType | None) -> Iterator[CodeType]:
    if code:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from nested_code(constant)


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class _Loaded:
    """The text of a loaded module, and the live code that is known to come from it."""

    def __init__(self, spec: object, text: bytes) -> None:
        self.spec = spec
        self.text = text
        self.checked: set[CodeType] = set()


_loaded: WeakKeyDictionary[ModuleType, _Loaded] = WeakKeyDictionary()


def loaded_source(module: ModuleType, used: Iterable[CodeType] = ()) -> ModuleSource | None:
    """A loaded module's source, or None if workers must find the module themselves.

    Raises if no text is to be had that holds the `used` code.
    """
    namespace, path = attributes(module), user_file(module)
    folders = namespace.get("__path__")
    search_path = None if folders is None else [str(folder) for folder in folders]
    if path is None:
        is_namespace = not namespace.get("__file__") and any(map(is_user_file, search_path or ()))
        return ModuleSource("", b"", search_path, True) if is_namespace else None
    if not path.endswith(".py"):
        return None
    known, spec = _loaded.get(module), namespace.get("__spec__")
    if known is None or known.spec is not spec:  # A reload makes a new spec.
        if (text := read(path)) is None:
            return None
        known = _loaded[module] = _Loaded(spec, text)
    if unchecked := [code for code in used if code not in known.checked]:
        known = _loaded[module] = _check(module, path, known, unchecked)
    return ModuleSource(path, known.text, search_path, True)


def _check(module: ModuleType, path: str, known: _Loaded, codes: list[CodeType]) -> _Loaded:
    """The text that these live functions came from: the known one, or else the file's."""
    # Another loader, such as pytest's, may have rewritten the code.
    is_as_compiled = type(attributes(module).get("__loader__")) is SourceFileLoader
    if is_as_compiled and not _holds(module, known.text, codes) and _has_changed_since_start(path):
        # IPython's autoreload replaces the code of functions without a reload.
        text = read(path)
        if text is None or not _holds(module, text, codes):
            raise SerializationError(
                f"{path} was edited after it was imported, so workers cannot run the code that this"
                f" process has: call importlib.reload({module.__name__}), or start again"
            )
        known = _Loaded(known.spec, text)
    known.checked.update(codes)
    return known


def _holds(module: ModuleType, text: bytes, codes: list[CodeType]) -> bool:
    """Whether the text defines this code, though perhaps on other lines."""
    defined = list(nested_code(_compiled(text)))
    defined += _with_type_checks(text, defined, codes)
    for code in set(codes).difference(defined):
        namesakes = [each for each in defined if each.co_name == code.co_name]
        if _digest_of_code(code) not in map(_digest_of_code, namesakes):
            return False
        is_bare = getattr(attributes(module).get(code.co_name), "__code__", None) is code
        if is_bare and code.co_name in syntax_of(text).decorated:
            return False
    return True


def _with_type_checks(text: bytes, defined: list[CodeType], live: list[CodeType]) -> list[CodeType]:
    """What typeguard makes of the text's functions, for the live ones that it has recompiled."""
    names = {code.co_qualname for code in live if "TypeCheckMemo" in code.co_names}
    found: list[CodeType] = []
    for code in (each for each in defined if each.co_qualname in names):
        # If another version of typeguard fails here, the function counts as edited.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            transformer = sys.modules["typeguard._transformer"].TypeguardTransformer
            path = code.co_qualname.replace(".<locals>", "").split(".")
            transformer(path, code.co_firstlineno).visit(tree := ast.parse(text))
            found += nested_code(compile(tree, "<module>", "exec", dont_inherit=True))
    return found


def _has_changed_since_start(path: str) -> bool:
    import psutil

    with contextlib.suppress(OSError):
        changed = change_time_ns(path, os.stat(path)) / 1e9
        return changed > psutil.Process().create_time() - _CLOCK_SLACK_SECONDS
    return True


def imported_by(statement: Import, package: str | None) -> Iterator[tuple[str, ModuleSource]]:
    """The user's modules that an import statement would run, with the packages above them."""
    try:
        target = importlib.util.resolve_name("." * statement.level + statement.module, package)
    except ImportError:
        return
    names = [target, *(f"{target}.{member}" for member in statement.names)]
    for name in names:
        yield from named(name)


def named(name: str) -> Iterator[tuple[str, ModuleSource]]:
    """The source of a module and of the packages above it, as far as they are the user's."""
    words = name.split(".")
    for count in range(1, len(words) + 1):
        prefix = ".".join(words[:count])
        if prefix in SCRIPT_MODULES:
            return
        module = sys.modules.get(prefix)
        if module is None:
            parent = sys.modules.get(prefix.rpartition(".")[0])
            if parent is None or "__path__" in attributes(parent):
                yield from _on_disk(name)
            if name not in sys.modules:
                return
        elif source := loaded_source(module):
            yield prefix, source
        elif name not in sys.modules:
            return


def _on_disk(name: str) -> Iterator[tuple[str, ModuleSource]]:
    """The sources that importing this name would run, and that are not loaded yet."""
    for found, spec in modules_along(name):
        if found in sys.modules:
            continue
        path, folders = str(spec.origin), spec.submodule_search_locations
        if not spec.has_location:  # a namespace package
            yield found, ModuleSource("", b"", list(folders or ()), False)
        elif path.endswith(".py") and (text := read(path)) is not None:
            yield found, ModuleSource(path, text, None if folders is None else list(folders), False)


def package_of(name: str, source: ModuleSource) -> str:
    return name if source.search_path is not None else name.rpartition(".")[0]


def submodules_of(name: str, source: ModuleSource) -> list[str]:
    """The names of the modules in a package's folders."""
    import pkgutil

    folders = source.search_path if source.path else None  # A namespace may be any folder.
    return [each.name for each in pkgutil.iter_modules(folders or [], f"{name}.")]
