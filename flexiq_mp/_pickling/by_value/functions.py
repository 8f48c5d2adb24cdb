"""Pickles functions by value, with the globals that they read and their source for tracebacks."""

from __future__ import annotations

import functools
import marshal
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import all_suffixes
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from flexiq_mp._pickling import lazy_imports
from flexiq_mp._pickling.by_value import hierarchy, unsent_globals
from flexiq_mp._pickling.by_value.lookups import WITH_PLACEHOLDERS, lookups_of
from flexiq_mp._pickling.by_value.text_globals import globals_in_hints, globals_in_text
from flexiq_mp._pickling.origins import is_user_module, user_file
from flexiq_mp._pickling.reconstructors import (
    ReconstructorCall,
    Reduction,
    in_two_steps,
    rebuild,
    reconstructor,
)
from flexiq_mp._pickling.registry import SCRIPT_MODULES, DefinitionRegistry, Namespace
from flexiq_mp.errors import SerializationError

if TYPE_CHECKING:
    from dis import Instruction

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
# Opcodes that depend only on where lines break, or on how a name was imported.
FILLER_OPCODES = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


class _Analysis(NamedTuple):
    """All that pickling needs to know about a code object."""

    marshalled: bytes
    source: str
    globals_read: tuple[str, ...]
    names: frozenset[str]  # of the globals and attributes, also those of inner functions
    lists_subclasses: bool
    identity_operands: frozenset[str]  # the global that each `a is b` ends with, or ""


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def global_paths(instructions: Iterable[Instruction]) -> list[tuple[str, ...]]:
    """List each read of a global with the attributes taken from it, such as `("os", "sep")`.

    Pickling and fingerprints both rely on this. cloudpickle's own list would not do: it misses the
    globals of a class body, and includes those that are only assigned, so that an initializer
    which set one to its old value would go unnoticed.
    """
    paths: list[tuple[str, ...]] = []
    is_in_path = False
    for instruction in instructions:
        if instruction.opname in _GLOBAL_LOADS:
            paths.append((instruction.argval,))
            is_in_path = True
        elif is_in_path and instruction.opname in _ATTRIBUTE_LOADS:
            paths[-1] += (instruction.argval,)
        elif instruction.opname not in FILLER_OPCODES:
            is_in_path = False
    return paths


@functools.lru_cache(1024)
def _analyse(code: CodeType, filename: str) -> _Analysis:
    """Analyse a code object.

    `filename` is in the cache's key because code's equality ignores it.
    """
    import dis
    import linecache

    codes = list(_nested(code))
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    needed = [path[0] for path in global_paths(instructions)]
    needed += [each.argval for each in instructions if each.opname == "DELETE_GLOBAL"]
    last_line = max(end or 0 for each in codes for _, end, _, _ in each.co_positions())
    linecache.checkcache(filename)
    return _Analysis(
        marshal.dumps(code),
        "".join(linecache.getlines(filename)[code.co_firstlineno - 1 : last_line]),
        tuple(dict.fromkeys(needed)),
        frozenset(name for each in codes for name in each.co_names),
        hierarchy.mentions_subclasses(code),
        frozenset([*_identity_operands(instructions), *[""] * ("id" in needed)]),
    )


def _identity_operands(instructions: list[Instruction]) -> Iterator[str]:
    operand: Instruction | None = None
    for each in instructions:
        if each.opname == "IS_OP" and operand and "CONST" not in operand.opname:
            yield operand.argval if operand.opname in _GLOBAL_LOADS else ""
        if each.opname not in _ATTRIBUTE_LOADS and each.opname not in FILLER_OPCODES:
            operand = each


def tests_identity(function: Any) -> bool:
    """Whether this is one of the user's functions, and may ask if two of its values are one object.

    A test for a marker, a class or a member of a module or an enumeration does not count.
    """
    if type(function) is not FunctionType or not is_user_module(function.__module__):
        return False
    names = _analyse(function.__code__, function.__code__.co_filename).identity_operands
    if not names:
        return False
    kinds = (type(function.__globals__.get(name, object)) for name in names)
    return "" in names or not all(k is object or issubclass(k, type | ModuleType) for k in kinds)


def check_python(sender: str) -> None:
    """Raise unless this Python can load the bytecode that the Python `sender` wrote."""
    if sender != PYTHON:
        raise SerializationError(
            f"code that was saved by {sender} cannot be loaded by {PYTHON}; "
            "use the same Python version, or start the run afresh"
        )


def reduce_code(code: CodeType) -> Reduction:
    """Reduce code by marshal. cloudpickle drops the file's name, and checks no Python version."""
    return rebuild, ("code", PYTHON, marshal.dumps(code), "")


@reconstructor("code")
def _load_code(
    registry: DefinitionRegistry, python: str, marshalled: bytes, source: str
) -> CodeType:
    check_python(python)
    code: CodeType = marshal.loads(marshalled)
    if source:
        lines = enumerate(source.removesuffix("\n").split("\n"), code.co_firstlineno)
        registry.sources.setdefault(code.co_filename, {}).update(lines)
    return code


def reduce_cell(cell: CellType) -> Reduction:
    """Reduce a closure's cell by itself, so that functions which share it still do.

    cloudpickle gives each function cells of its own, which breaks a shared `nonlocal`.
    """
    try:
        return rebuild, ("cell",), (None, {"cell_contents": cell.cell_contents})
    except ValueError:
        return rebuild, ("cell",)


@reconstructor("cell")
def _make_cell(registry: DefinitionRegistry) -> CellType:
    return CellType()


def can_import_globals(function: FunctionType) -> bool:
    """Whether the reader can get the function's globals by importing their module."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    return (
        getattr(module, "__dict__", None) is function.__globals__
        and getattr(module, "__spec__", None) is not None
        and name not in SCRIPT_MODULES
        and not travels_by_value(name)
    )


def has_library_globals(function: FunctionType) -> bool:
    """Whether the function's globals are a library's, so that the reader needs no copy of them."""
    return can_import_globals(function) and not is_user_module(function.__globals__["__name__"])


def travels_by_value(module: str) -> bool:
    """Whether a module was made in memory, or given to `cloudpickle.register_pickle_by_value`."""
    registry = getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", tuple)
    if any(f"{module}.".startswith(f"{package}.") for package in registry()):
        return True
    found = sys.modules.get(module)
    if type(found) is not ModuleType or module in SCRIPT_MODULES or "__path__" in vars(found):
        return False
    if path := user_file(found):  # such as a notebook, which only the caller's hook can import
        return not path.endswith(tuple(all_suffixes()))
    # The submodules of a compiled library have no file and no loader either.
    return not ("." in module or vars(found).get("__file__") or vars(found).get("__loader__"))


def globals_read(function: FunctionType) -> Namespace:
    """Give the current values of the globals that a function, or code nested in it, reads."""
    code, namespace = function.__code__, function.__globals__
    analysis = _analyse(code, code.co_filename)
    names = (*analysis.globals_read, *globals_in_text(code, namespace))
    if lazy_imports.ARE_POSSIBLE and not has_library_globals(function):
        lazy_imports.resolve_all(namespace, names, analysis.names)
        names = tuple(name for name in names if not lazy_imports.is_lazy(namespace.get(name)))
    return {name: namespace[name] for name in names if name in namespace}


def closure_of(function: FunctionType) -> Namespace:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def _attributes_of(function: FunctionType) -> Namespace:
    """Give what a function has besides its code, globals and closure."""
    try:
        annotations = function.__annotations__
    except NameError:  # From Python 3.14 they are evaluated here, and may be for a type checker.
        annotations = {}
    attributes = {
        # Copies, or the pickle would depend on whether the code has these very strings.
        "__name__": "".join(function.__name__),
        "__qualname__": "".join(function.__qualname__),
        "__annotations__": annotations,
        "__kwdefaults__": function.__kwdefaults__,
        "__defaults__": function.__defaults__,
        "__module__": function.__module__,
        "__doc__": function.__doc__,
    }
    for name, value in vars(function).items():
        attributes["".join(name)] = value
    if parameters := getattr(function, "__type_params__", ()):
        attributes["__type_params__"] = parameters
    return attributes


def _submodules(function: FunctionType, analysis: _Analysis) -> list[ModuleType]:
    """List the submodules that a function may reach through a package, as in `xml.dom`."""
    values = [*map(function.__globals__.get, analysis.globals_read)]
    if function.__closure__:
        values += closure_of(function).values()
    prefixes = [
        f"{value.__name__}."
        for value in values
        if isinstance(value, ModuleType) and getattr(value, "__package__", None)
    ]
    if not prefixes:
        return []
    return [
        module
        for prefix in prefixes
        for name, module in list(sys.modules.items())
        if name.startswith(prefix) and analysis.names.issuperset(name[len(prefix) :].split("."))
    ]


def reduce_function(
    function: FunctionType,
    registry: DefinitionRegistry,
    postponed: list[ReconstructorCall] | None,
    *,
    shares_globals: bool = False,
) -> Reduction:
    """Reduce a function by value.

    With `postponed`, the globals are left there for the pickler to send later. With
    `shares_globals`, the reader uses its own import of the function's module.
    """
    code, namespace = function.__code__, function.__globals__
    analysis = _analyse(code, code.co_filename)
    key = (
        None
        if shares_globals or has_library_globals(function)
        else registry.namespace_key(function)
    )
    values = globals_read(function) if key else {}
    if "get_type_hints" in analysis.names:
        for each in [v for v in values.values() if type(v) is FunctionType]:
            values |= globals_in_hints(_attributes_of(each)["__annotations__"].values(), namespace)
    if key and namespace.get(function.__name__) is function:
        values[function.__name__] = function  # so that a task's own pickle calls find it
    if key and namespace.get("__package__"):
        values["__package__"] = namespace["__package__"]
    attributes, submodules = _attributes_of(function), _submodules(function, analysis)
    calls = _subclass_calls(function, registry, values) if analysis.lists_subclasses else []
    if key and not registry.is_worker:
        calls += _note_lookups(function, registry, key, values)
    if postponed is not None:
        postponed += [ReconstructorCall("globals", key, values), *calls] if values else calls
        values, calls = {}, []
    shipped = PYTHON, analysis.marshalled, analysis.source
    return in_two_steps(
        ("function", shipped, key, namespace.get("__name__"), function.__closure__),
        ("function state", attributes, key, values, [*submodules, *calls]),
    )


def _note_lookups(
    function: FunctionType, registry: DefinitionRegistry, key: str, values: Namespace
) -> list[ReconstructorCall]:
    """Record how a function looks up text, and make the call for the placeholders it needs."""
    namespace, is_open = function.__globals__, False
    for lookup in lookups_of(function.__code__, namespace, values):
        registry.lookups[key, lookup] = namespace
        is_open |= lookup[0] in WITH_PLACEHOLDERS
    return [unsent_globals.placeholders(key, namespace)] if is_open else []


def _subclass_calls(
    function: FunctionType, registry: DefinitionRegistry, values: Namespace
) -> list[ReconstructorCall]:
    """Make the calls that send subclasses along with a function that uses `__subclasses__`.

    It may be given any class of the run. Classes that are defined later bring their own subclasses.
    """
    if registry.is_worker or has_library_globals(function):
        return []
    registry.lists_subclasses = True
    reached = [*values.values(), *closure_of(function).values(), *registry.named.values()]
    return hierarchy.subclass_calls(hierarchy.classes_among(reached, function))


@reconstructor("function")
def _make_function(
    registry: DefinitionRegistry,
    code: tuple[str, bytes, str],
    key: str | None,
    module: str,
    closure: tuple[CellType, ...] | None,
) -> FunctionType:
    namespace = registry.namespace(key, module) if key else vars(import_module(module))
    return FunctionType(_load_code(registry, *code), namespace, closure=closure)


@reconstructor("function state")
def _fill_function(
    registry: DefinitionRegistry,
    function: FunctionType,
    attributes: Namespace,
    key: str | None,
    values: Namespace,
    imported: object,
) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)
    if key:
        _set_globals(registry, key, values)


@reconstructor("globals")
def _set_globals(registry: DefinitionRegistry, key: str, values: Namespace) -> None:
    namespace = registry.namespaces[key]
    # A definition may be older than the function, or load after tasks have changed a global.
    kept = namespace if registry.loading else registry.initialized.get(key, ())
    for name, value in values.items():
        if name not in kept or unsent_globals.is_unsent(namespace.get(name)):
            namespace[name] = value


def reduce_cached(cached: Any) -> Reduction:
    """Reduce an `lru_cache` wrapper to an empty cache around its function."""
    own = ("cache_parameters", "__wrapped__")
    attributes = {name: value for name, value in vars(cached).items() if name not in own}
    attributes.pop("__annotate__", None)
    return rebuild, ("cached", cached.__wrapped__, cached.cache_parameters()), attributes


@reconstructor("cached")
def _make_cached(registry: DefinitionRegistry, function: Any, parameters: Namespace) -> Any:
    registry.needs_gc = True
    return functools.lru_cache(**parameters)(function)
