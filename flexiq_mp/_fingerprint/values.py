"""Describes a value by its type and the state that pickling would keep."""

import copyreg
import enum
import functools
import gc
import struct
import sys
import typing
import weakref
from collections.abc import Callable
from hashlib import sha256
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from flexiq_mp._fingerprint import plain
from flexiq_mp._fingerprint.arrays import array_shape
from flexiq_mp._fingerprint.graph import Shape
from flexiq_mp._fingerprint.imports import is_library
from flexiq_mp._model.references import ResultOf
from flexiq_mp._pickling.origins import attributes
from flexiq_mp.stored import fingerprint_name

_PICKLE_PROTOCOL = 4
_MIN_BULK_CONTAINER = 32

# Their objects are handles on the running process. Some pickle, but that state is not an input.
_PROCESS_STATE_PACKAGES = {
    "_weakrefset",
    "asyncio",
    "concurrent",
    "logging",
    "multiprocessing",
    "queue",
    "threading",
    "weakref",
}

# Attributes of library objects that hold a cache or an address.
_INCIDENTAL_ATTRIBUTES = {
    "numpy.vectorize": {"_ufunc"},
    "pydantic._internal._decorators.Decorator": {"cls_ref"},
}


def _cell_contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


# What pickle refuses, or reduces to a name, although it has content.
_CONTENTS: dict[type, Callable[[Any], list[Any]]] = {
    CellType: _cell_contents,
    MappingProxyType: lambda proxy: [dict(proxy)],
    classmethod: lambda method: [method.__func__],
    staticmethod: lambda method: [method.__func__],
    property: lambda each: [each.fget, each.fset, each.fdel, attributes(each)],
    functools.cached_property: lambda each: [each.func],
    functools._lru_cache_wrapper: lambda each: [each.__wrapped__, each.cache_parameters()],
    memoryview: lambda view: [view.format, view.shape, view.tobytes()],
    struct.Struct: lambda each: [each.format],
    typing.ForwardRef: lambda reference: [reference.__forward_arg__],
    weakref.ref: lambda reference: [reference()],
    type({}.keys()): lambda view: [list(view)],
    type({}.values()): lambda view: [list(view)],
    type({}.items()): lambda view: [list(view)],
}


def value_shape(obj: Any) -> Shape:
    """Describe anything but a Python function, a class or a module of the user's."""
    kind: Any = type(obj)
    if kind in plain.CONTAINERS:
        return _container(obj)
    if kind in plain.NUMBERS:
        return Shape("number", [obj])
    if kind in plain.STRINGS:
        data = obj.encode(errors="surrogatepass") if kind is str else obj
        return Shape(kind.__name__, [sha256(data).digest()])
    if kind is ResultOf:  # A stored digest must not depend on where our class lives.
        return Shape("result of", [obj.name])
    if kind in {MethodType, BuiltinMethodType}:
        return _method(obj)
    if issubclass(kind, ModuleType):
        return Shape("module", [attributes(obj).get("__name__")])
    return _handler(kind)(obj)


def qualified_name(definition: Any) -> str:
    """Name a function or class. Our own names stay the same wherever their code moves."""
    module, name = definition.__module__, definition.__qualname__
    return fingerprint_name(module, name) or f"{module}.{name}"


def is_library_export(definition: Any) -> bool:
    """Whether a library holds this very function or class under its name."""
    if fingerprint_name(definition.__module__, definition.__qualname__):
        return True
    namespace = attributes(sys.modules.get(definition.__module__))
    if not is_library(namespace):
        return False
    first, *rest = definition.__qualname__.split(".")
    found = functools.reduce(lambda at, name: getattr(at, name, None), rest, namespace.get(first))
    return found is definition


def _container(obj: Any) -> Shape:
    kind = type(obj)
    if len(obj) >= _MIN_BULK_CONTAINER and (data := plain.encode(obj)) is not None:
        return Shape("plain", [sha256(data).digest()])
    children = list(chain.from_iterable(obj.items()) if kind is dict else obj)
    return Shape(kind.__name__, children, ordered=kind not in {set, frozenset})


def _method(method: Any) -> Shape:
    owner, name = method.__self__, getattr(method, "__name__", "")
    home = attributes(sys.modules.get(type(owner).__module__))
    if home.get(name) is method and is_library(home):
        # Such as random.choice, which is bound to a generator that each process seeds afresh.
        return Shape("library", [f"{home['__name__']}.{name}"])
    if type(method) is MethodType:
        return Shape("method", [method.__func__, owner])
    if owner is None or issubclass(type(owner), ModuleType):
        return Shape("library", [qualified_name(method)])
    return Shape("builtin method", [name, owner])


@functools.lru_cache(maxsize=256)
def _handler(kind: type) -> Callable[[Any], Shape]:
    """Choose the function that describes objects of this type."""
    if issubclass(kind, enum.Enum):
        return _enum_member
    if issubclass(kind, set | frozenset):
        return lambda obj: Shape("set subclass", [kind, frozenset(obj), obj.__getstate__()])
    for base in kind.__mro__:
        if contents := _CONTENTS.get(base):
            return lambda obj: Shape("contents", [kind, *contents(obj)])
    if _is_process_state(kind):
        return lambda obj: Shape("opaque", [kind])
    if ignored := _INCIDENTAL_ATTRIBUTES.get(qualified_name(kind)):
        return lambda obj: Shape("object", [kind, *_attributes_but(obj, ignored)])
    return lambda obj: array_shape(obj) or _reduced(obj)


def _is_process_state(kind: type) -> bool:
    if qualified_name(kind) == "os._Environ":
        return True
    return str(kind.__module__).partition(".")[0] in _PROCESS_STATE_PACKAGES and (
        is_library_export(kind)
    )


def _attributes_but(obj: object, ignored: set[str]) -> list[tuple[str, Any]]:
    state: Any = obj.__getstate__()
    state = (state[0] or {}) | state[1] if type(state) is tuple else state or {}
    return [(name, value) for name, value in state.items() if name not in ignored]


def _enum_member(member: enum.Enum) -> Shape:
    # Names such as _inverted_ are the enum module's own, and some are caches.
    extras = [pair for pair in vars(member).items() if not pair[0][0] == pair[0][-1] == "_"]
    return Shape("enum member", [type(member), member._name_, member._value_, extras])


def _reduced(obj: Any) -> Shape:
    """Describe an object by what `__reduce_ex__` gives for it."""
    kind = type(obj)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduction: Any = reducer(obj) if reducer else obj.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(reduction, str):
            return Shape("named", [reduction, *_without_state(obj)])
        build, arguments, state, elements, pairs, setter = reduction + (None,) * (
            6 - len(reduction)
        )
        rest = [list(each) if each else None for each in (elements, pairs)]
        return Shape("object", [kind, build, *arguments, state, *rest, setter])
    except MemoryError:
        raise
    except Exception:  # objects refuse to be pickled with errors of every type
        return Shape("opaque", _without_state(obj))


def _without_state(obj: object) -> list[Any]:
    """List what counts of an object that gives pickle no state.

    That is its type, with its attributes if the type is the user's, or else any function it wraps.
    """
    kind = type(obj)
    if not is_library(attributes(sys.modules.get(kind.__module__))):
        return [kind, attributes(obj)]
    held = [*gc.get_referents(obj), attributes(obj).get("__wrapped__")] if callable(obj) else []
    return [kind, *dict.fromkeys(each for each in held if type(each) is FunctionType)]
