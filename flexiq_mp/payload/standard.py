"""Standard objects that plain pickle cannot carry. We reduce those that cloudpickle cannot."""

from __future__ import annotations

import functools
import io
import sys
import typing
from collections.abc import Callable
from importlib import import_module
from types import CellType, CodeType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from flexiq_mp.payload import cloud
from flexiq_mp.payload.catalog import MAIN, Catalog, look_up
from flexiq_mp.payload.functions import reduce_cell, reduce_code
from flexiq_mp.payload.recipes import Reduction, rebuild, recipe

_SMALL_ARRAY_BYTES = 16 << 10

Reducer = Callable[[Any], Any]


@recipe("global")
def _load_global(catalog: Catalog, module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def global_name(module: str, obj: object) -> str | None:
    variables = list(vars(sys.modules[module]).items())
    # Rather not `_` or `_7`, which an interactive shell binds to what it has shown.
    names = [name for name, value in variables if value is obj]
    return max(names, key=lambda name: bool(name.strip("_0123456789")), default=None)


def reduce_as_global(module: str, obj: object) -> Any:
    name = global_name(module, obj)
    return (rebuild, ("global", module, name)) if name else NotImplemented


def _reduce_method(method: MethodType) -> Any:
    # Pickle asks the object for the method's name, which may mean something else or nothing.
    named = getattr(type(method.__self__), getattr(method, "__name__", ""), None)
    return NotImplemented if named is method.__func__ else cloud.reduce_standard(method)


def _reduce_weak_mapping(mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_typing_name(obj: Any) -> Any:
    """These pickle by name, which a worker cannot look up in a script."""
    if obj.__module__ != MAIN and look_up(obj.__module__, obj.__name__) is obj:
        return NotImplemented
    fields = ("__supertype__", "__value__")
    arguments = [getattr(obj, field) for field in fields if hasattr(obj, field)]
    maker: Any = type(obj)
    if parameters := getattr(obj, "__type_params__", None):
        maker = functools.partial(maker, type_params=parameters)
    return maker, (obj.__name__, *arguments)


_BY_TYPE: dict[type, Reducer] = {
    CellType: reduce_cell,
    CodeType: reduce_code,
    MethodType: _reduce_method,
    functools.cached_property: lambda obj: (type(obj), (obj.func,), {"attrname": obj.attrname}),
    WeakKeyDictionary: _reduce_weak_mapping,
    WeakValueDictionary: _reduce_weak_mapping,
}
_TYPING_NAMES = {"TypeVarTuple", "ParamSpec", "NewType", "TypeAliasType"}
# After `from random import randint`, a copy would give every worker the same numbers.
_PROCESS_STATE = {"random.Random", "numpy.random.mtrand.RandomState", "os._Environ"}
# By name, so that other types do not cost its import. Not files, which it would silently copy.
_KNOWN_TO_CLOUDPICKLE = {
    *(f"builtins.{o}dict_{view}" for o in ("", "o") for view in ("keys", "values", "items")),
    *(f"abc.abstract{kind}" for kind in ("classmethod", "staticmethod", "property")),
    *(f"builtins.{kind}" for kind in ("classmethod", "staticmethod", "property", "mappingproxy")),
    *("builtins.getset_descriptor", "builtins.memoryview", "typing.TypeVar"),
}


def reducer_for(kind: type) -> Reducer | None:
    module, name = kind.__module__, kind.__name__
    if f"{module}.{name}" in _KNOWN_TO_CLOUDPICKLE:
        return cloud.reduce_standard
    if module == typing.__name__ and name in _TYPING_NAMES:
        return _reduce_typing_name
    # cloudpickle copies `dataclasses.MISSING`, and then every field seems to have a default.
    is_marker = module == "dataclasses" and name.startswith("_") and name.isupper()
    if is_marker or f"{module}.{name}" in _PROCESS_STATE:
        return functools.partial(reduce_as_global, module)
    if (module, name) == ("numpy", "ndarray"):
        return reduce_array
    if issubclass(kind, io.TextIOBase):
        return _reduce_stream
    return _BY_TYPE.get(kind)


def is_small_plain_array(array: Any) -> bool:
    # Other dtypes may hold objects, or can be altered themselves.
    dtype = array.dtype
    is_plain = dtype.kind in "biufc" and dtype.isnative and not (dtype.names or dtype.metadata)
    return bool(is_plain and array.flags.writeable and 0 < array.nbytes <= _SMALL_ARRAY_BYTES)


def reduce_array(array: Any) -> Any:
    """NumPy's own reduction takes several microseconds, which for a small array is most of it."""
    if array.flags.c_contiguous and is_small_plain_array(array):
        return type(array), (array.shape, array.dtype.char, bytearray(array.data))
    return NotImplemented


def _reduce_stream(stream: object) -> Any:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name):
            return rebuild, ("global", "sys", name)
    return NotImplemented
