"""Reduces the objects of the standard library and others that plain pickle carries badly or not."""

from __future__ import annotations

import functools
import io
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from flexiq_mp._pickling import memmaps
from flexiq_mp._pickling.by_value import cloudpickle_compat
from flexiq_mp._pickling.by_value.functions import reduce_cell, reduce_code
from flexiq_mp._pickling.origins import attributes, is_user_module
from flexiq_mp._pickling.reconstructors import (
    ReconstructorCall,
    Reduction,
    rebuild,
    reconstructor,
    refill,
)
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry
from flexiq_mp.errors import SerializationError

# In a worker: what was in the modules of libraries before the caller's patches.
replaced: dict[tuple[Any, ...], Any] = {}

_SMALL_ARRAY_BYTES = 16 << 10
_MIN_USED_SHARE = 0.9  # of an Arrow array's buffers, for it to be pickled without a copy
_ARROW_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}

Reducer = Callable[[Any], Any]


@reconstructor("global")
def _load_global(registry: DefinitionRegistry, module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def global_name(module: str, obj: object) -> str | None:
    """Find a name under which a module holds `obj`, if there is one."""
    variables = list(vars(sys.modules[module]).items())
    # Rather not `_` or `_7`, which an interactive shell binds to what it has shown.
    names = [name for name, value in variables if value is obj]
    return max(names, key=lambda name: bool(name.strip("_0123456789")), default=None)


def reduce_as_global(module: str, obj: object) -> Any:
    """Reduce `obj` to its name in `module`, so that the reader uses its own."""
    name = global_name(module, obj)
    return (rebuild, ("global", module, name)) if name else NotImplemented


def reduce_if_replaced(native: Any) -> Any:
    """Reduce a compiled function or class whose name a patch has taken, as `datetime.date`'s."""
    home = native.__module__, native.__qualname__
    if attributes(sys.modules.get(home[0])).get(home[1], native) is native:
        return NotImplemented
    return rebuild, ("replaced", *home)


@reconstructor("replaced")
def _load_replaced(registry: DefinitionRegistry, module: str, name: str) -> Any:
    found = replaced.get((module, name)) or getattr(import_module(module), name)
    is_native = type(found) is BuiltinFunctionType or issubclass(type(found), type)
    if registry.is_worker and not is_native:  # The library itself has taken the name.
        raise SerializationError(f"{module}.{name} is not the function that was pickled")
    return found


def _reduce_method(method: MethodType) -> Any:
    # Pickle asks the object for the method's name, which may mean something else or nothing.
    named = getattr(type(method.__self__), getattr(method, "__name__", ""), None)
    return (
        NotImplemented if named is method.__func__ else cloudpickle_compat.reduce_standard(method)
    )


def _reduce_weak_mapping(mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_weak_set(members: Any) -> Reduction:
    return type(members), (list(members),)


def _reduce_partial_method(method: Any) -> Reduction:
    """Reduce a `partialmethod`, whose `__new__` needs the function from Python 3.14."""
    kind: Any = type(method)
    return functools.partial(kind, method.func, *method.args, **method.keywords), ()


def _reduce_forward_reference(reference: Any) -> Reduction:
    """Reduce a `ForwardRef` without the globals and syntax trees it holds from Python 3.14."""
    kind: Any = type(reference)
    make = functools.partial(
        kind,
        module=reference.__forward_module__,
        is_argument=reference.__forward_is_argument__,
        is_class=reference.__forward_is_class__,
    )
    slots = {name: getattr(reference, name) for name in ("__owner__", "__extra_names__")}
    return make, (reference.__forward_arg__,), (None, slots)


def _reduce_namespaces(pair: Any) -> Any:
    """Reduce pydantic's globals and locals without a copy of all the script's variables."""
    if pair.globals is not vars(sys.modules[MAIN]):
        return NotImplemented
    return type(pair), (ReconstructorCall("script globals"), pair.locals)


@reconstructor("script globals")
def _script_globals(registry: DefinitionRegistry) -> dict[str, Any]:
    return registry.namespace(MAIN, MAIN)


def may_recurse_when_empty(kind: Any) -> bool:
    """Whether loading an instance would ask its `__getattr__` for `__setstate__`."""
    has_hook = any(type(vars(base).get("__getattr__")) is FunctionType for base in kind.__mro__)
    is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return has_hook and is_plain and not hasattr(kind, "__setstate__")


def reduce_without_lookup(obj: Any) -> Any:
    """Reduce an object so that its state is set without calling its `__getattr__`."""
    reduction = object.__reduce_ex__(obj, 5)
    return *reduction[:2], ("state", reduction[2]), *reduction[3:], refill


@reconstructor("state")
def _set_state(registry: DefinitionRegistry, obj: object, state: Any) -> None:
    own, slots = state if type(state) is tuple else (state, {})
    attributes(obj).update(own or {})
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def _reduce_arrow_array(array: Any) -> Any:
    """Reduce an Arrow array without its parent's data, which Arrow pickles with a slice.

    Tables and the like consist of arrays, so this covers them too.
    """
    arrow = sys.modules["pyarrow"]
    held = array.get_total_buffer_size()
    with suppress(arrow.ArrowException):  # a type for which Arrow cannot do this
        if held > _SMALL_ARRAY_BYTES:
            if plain := _ARROW_VIEWS.get(str(array.type)):  # These share their text even so.
                compact = array.cast(plain).cast(array.type)
            elif array.nbytes < held * _MIN_USED_SHARE:
                compact = arrow.concat_arrays([array])
            else:
                return NotImplemented
            if compact.get_total_buffer_size() < held:
                return compact.__reduce__()
    return NotImplemented


_BY_TYPE: dict[type, Reducer] = {
    CellType: reduce_cell,
    CodeType: reduce_code,
    MethodType: _reduce_method,
    functools.cached_property: lambda obj: (type(obj), (obj.func,), {"attrname": obj.attrname}),
    functools.partialmethod: _reduce_partial_method,
    WeakSet: _reduce_weak_set,
    WeakKeyDictionary: _reduce_weak_mapping,
    WeakValueDictionary: _reduce_weak_mapping,
}
# After `from random import randint`, a copy would give every worker the same numbers.
_PROCESS_STATE = {"random.Random", "numpy.random.mtrand.RandomState", "os._Environ"}
# By name, so that other types do not cost its import. Not files, which it would silently copy.
_KNOWN_TO_CLOUDPICKLE = {
    *(f"builtins.{o}dict_{view}" for o in ("", "o") for view in ("keys", "values", "items")),
    *(f"abc.abstract{kind}" for kind in ("classmethod", "staticmethod", "property")),
    *(f"builtins.{kind}" for kind in ("classmethod", "staticmethod", "property", "mappingproxy")),
    *("builtins.getset_descriptor", "builtins.memoryview"),
}


def reducer_for(kind: type) -> Reducer | None:
    """Choose the reducer for a type, or return None to leave it to pickle."""
    module, name = kind.__module__, kind.__name__
    if kind is BuiltinFunctionType:
        return reduce_if_replaced
    if f"{module}.{name}" in _KNOWN_TO_CLOUDPICKLE:
        return cloudpickle_compat.reduce_standard
    if (module, name) == ("pydantic._internal._namespace_utils", "NamespacesTuple"):
        return _reduce_namespaces
    if (module, name) == ("annotationlib", "ForwardRef"):
        return _reduce_forward_reference
    if module == "typing" and name in ("ParamSpecArgs", "ParamSpecKwargs"):
        return lambda obj: (type(obj), (obj.__origin__,))
    # cloudpickle copies `dataclasses.MISSING`, and then every field seems to have a default.
    is_marker = module == "dataclasses" and name.startswith("_") and name.isupper()
    if is_marker or f"{module}.{name}" in _PROCESS_STATE:
        return functools.partial(reduce_as_global, module)
    if (module, name) == ("numpy", "ndarray"):
        return reduce_array
    if module == "numpy" and name in ("void", "record"):
        return _reduce_record
    if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.memmap | numpy.recarray):
        return memmaps.reduce_view if kind.__reduce__ is numpy.ndarray.__reduce__ else None
    if (arrow := sys.modules.get("pyarrow.lib")) and issubclass(kind, arrow.Array):
        return _reduce_arrow_array
    if issubclass(kind, io.TextIOBase):
        return _reduce_stream
    if (logging := sys.modules.get("logging")) and issubclass(kind, logging.Logger):
        return None if module == "logging" or is_user_module(module) else _reduce_logger
    return _BY_TYPE.get(kind)


def _reduce_logger(logger: Any) -> Reduction:
    """Reduce a logger of a library's class, which only that library's import may make."""
    return rebuild, ("logger", type(logger).__module__, *logger.__reduce__())


@reconstructor("logger")
def _get_logger(registry: object, module: str, get: Any, arguments: tuple[Any, ...]) -> Any:
    import_module(module)
    return get(*arguments)


def is_small_plain_array(array: Any) -> bool:
    """Whether an array is small, numeric and writable, so that its bytes are a full copy."""
    # Other dtypes may hold objects, or can be altered themselves.
    dtype = array.dtype
    is_plain = dtype.kind in "biufc" and dtype.isnative and not (dtype.names or dtype.metadata)
    is_small = is_plain and array.flags.writeable and 0 < array.nbytes <= _SMALL_ARRAY_BYTES
    is_own_memory = (base := array.base) is None or getattr(base, "base", base) is None
    return bool(is_small and (is_own_memory or not memmaps.is_shared(array)))


@functools.cache
def _type_string(code: str) -> str:
    """Spell a dtype's code portably, such as "<i8" for "l", whose size depends on the platform."""
    return str(sys.modules["numpy"].dtype(code).str)


def reduce_array(array: Any) -> Any:
    """Reduce a small array quicker than NumPy does, and a shared memmap's view to its place."""
    if array.flags.c_contiguous and is_small_plain_array(array):
        return type(array), (array.shape, _type_string(array.dtype.char), bytearray(array.data))
    return memmaps.reduce_view(array) if memmaps.is_shared(array) else NotImplemented


def _reduce_record(record: Any) -> Any:
    """Reduce a row of a structured memmap as a view, which it is, though it is not an array."""
    if not memmaps.is_shared(record):
        return NotImplemented
    return operator.getitem, (sys.modules["numpy"].asarray(record), ())


def _reduce_stream(stream: object) -> Any:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name):
            return rebuild, ("global", "sys", name)
    return NotImplemented


def is_loguru_core(kind: type) -> bool:
    """Whether `kind` is the class of the object that holds a loguru logger's sinks."""
    return (kind.__module__, kind.__name__) == ("loguru._logger", "Core")


def reduce_loguru_core(pickler: object, core: object) -> Any:
    """Reduce the core of loguru's `logger` to the reader's own, so that no sink travels.

    All loggers that are bound from `logger` share that core. A deep copy has its own.
    """
    if core is not sys.modules["loguru"].logger._core:
        return NotImplemented
    return getattr, (ReconstructorCall("global", "loguru", "logger"), "_core")
