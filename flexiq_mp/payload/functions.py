"""Functions by value: their code, their source lines, and the globals that they read."""

from __future__ import annotations

import functools
import marshal
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from flexiq_mp.errors import SerializationError
from flexiq_mp.payload.catalog import Catalog, Namespace
from flexiq_mp.payload.origins import is_user_module
from flexiq_mp.payload.recipes import Call, Reduction, in_two_steps, rebuild, recipe

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_READS_GLOBAL = {"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)


class _Analysis(NamedTuple):
    marshalled: bytes
    source: str
    globals_read: tuple[str, ...]
    names: tuple[str, ...]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(1024)
def _analyse(code: CodeType, filename: str) -> _Analysis:
    """Code is immutable, so this is safe to keep. Its equality ignores the file's name."""
    import dis
    import linecache

    codes = list(_nested(code))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    last_line = max(end or 0 for each in codes for _, end, _, _ in each.co_positions())
    linecache.checkcache(filename)
    return _Analysis(
        marshal.dumps(code),
        "".join(linecache.getlines(filename)[code.co_firstlineno - 1 : last_line]),
        tuple(dict.fromkeys(step.argval for step in steps if step.opname in _READS_GLOBAL)),
        tuple(dict.fromkeys(name for each in codes for name in each.co_names)),
    )


def check_python(sender: str) -> None:
    if sender != PYTHON:
        raise SerializationError(
            f"code that was saved by {sender} cannot be loaded by {PYTHON}; "
            "use the same Python version, or start the run afresh"
        )


def reduce_code(code: CodeType) -> Reduction:
    return rebuild, ("code", PYTHON, marshal.dumps(code), "")


@recipe("code")
def _load_code(catalog: Catalog, python: str, marshalled: bytes, source: str) -> CodeType:
    check_python(python)
    code: CodeType = marshal.loads(marshalled)
    if source:
        lines = enumerate(source.removesuffix("\n").split("\n"), code.co_firstlineno)
        catalog.sources.setdefault(code.co_filename, {}).update(lines)
    return code


def reduce_cell(cell: CellType) -> Reduction:
    try:
        return rebuild, ("cell",), (None, {"cell_contents": cell.cell_contents})
    except ValueError:
        return rebuild, ("cell",)


@recipe("cell")
def _make_cell(catalog: Catalog) -> CellType:
    return CellType()


def has_library_globals(function: FunctionType) -> bool:
    """Whether the reader can import the function's globals, and so needs no copy of them."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    return (
        getattr(module, "__dict__", None) is function.__globals__
        and getattr(module, "__spec__", None) is not None
        and not is_user_module(name)
        and not is_registered_by_value(name)
    )


def is_registered_by_value(module: str) -> bool:
    """Honours `cloudpickle.register_pickle_by_value`, without importing cloudpickle."""
    registry = getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", tuple)
    return any(f"{module}.".startswith(f"{package}.") for package in registry())


def globals_read(function: FunctionType) -> Namespace:
    code, namespace = function.__code__, function.__globals__
    names = _analyse(code, code.co_filename).globals_read
    return {name: namespace[name] for name in names if name in namespace}


def closure_of(function: FunctionType) -> Namespace:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def _submodules(values: Iterable[object], names: tuple[str, ...]) -> list[ModuleType]:
    """Those that the code may reach as attributes, as after `import xml.dom`."""
    parents = [value.__name__ for value in values if type(value) is ModuleType]
    found = []
    for parent in parents:
        for name in names:
            if type(module := sys.modules.get(f"{parent}.{name}")) is ModuleType:
                parents.append(f"{parent}.{name}")
                found.append(module)
    return found


def reduce_function(
    function: FunctionType, catalog: Catalog, postponed: list[Call] | None
) -> Reduction:
    """With `postponed`, the globals are left there for the pickler to send later."""
    code, namespace = function.__code__, function.__globals__
    analysis = _analyse(code, code.co_filename)
    key = None if has_library_globals(function) else catalog.namespace_key(function)
    values = globals_read(function) if key else {}
    if key and namespace.get(function.__name__) is function:
        values[function.__name__] = function  # so that a task's own pickle calls find it
    if key and namespace.get("__package__"):
        values["__package__"] = namespace["__package__"]
    submodules = _submodules([*values.values(), *closure_of(function).values()], analysis.names)
    if postponed is not None and values:
        postponed.append(Call("globals", key, values))
        values = {}
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES} | vars(function)
    with suppress(NameError):  # from Python 3.14, annotations are evaluated here
        attributes["__annotations__"] = function.__annotations__
    shipped = PYTHON, analysis.marshalled, analysis.source
    return in_two_steps(
        ("function", shipped, key, namespace.get("__name__"), function.__closure__),
        ("function state", attributes, key, values, submodules),
    )


@recipe("function")
def _make_function(
    catalog: Catalog,
    code: tuple[str, bytes, str],
    key: str | None,
    module: str,
    closure: tuple[CellType, ...] | None,
) -> FunctionType:
    namespace = catalog.namespace(key, module) if key else vars(import_module(module))
    return FunctionType(_load_code(catalog, *code), namespace, closure=closure)


@recipe("function state")
def _fill_function(
    catalog: Catalog,
    function: FunctionType,
    attributes: Namespace,
    key: str | None,
    values: Namespace,
    imported: object,
) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)
    if key:
        _set_globals(catalog, key, values)


@recipe("globals")
def _set_globals(catalog: Catalog, key: str, values: Namespace) -> None:
    namespace = catalog.namespaces[key]
    # A definition may be older than the function, or load after tasks have changed a global.
    kept = namespace if catalog.loading else catalog.initialized.get(key, ())
    namespace.update({name: value for name, value in values.items() if name not in kept})


def reduce_cached(cached: Any) -> Reduction:
    own = ("cache_parameters", "__wrapped__")
    attributes = {name: value for name, value in vars(cached).items() if name not in own}
    attributes.pop("__annotate__", None)
    return rebuild, ("cached", cached.__wrapped__, cached.cache_parameters()), attributes


@recipe("cached")
def _make_cached(catalog: Catalog, function: Any, parameters: Namespace) -> Any:
    catalog.holds_much = True
    return functools.lru_cache(**parameters)(function)
