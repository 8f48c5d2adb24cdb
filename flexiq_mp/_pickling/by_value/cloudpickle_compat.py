"""Wraps all that we ask of cloudpickle: taking a class or a standard object apart.

Its pickler is not used whole, because that overwrites live classes when it loads, and looks up
every object's type in Python. We call its reducers. The layout of their answers is private, as is
`_dynamic_class_reduce`, and only this module knows of them.

It is imported on first use, as functions and plain data do without it.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from flexiq_mp._pickling.reconstructors import Reduction
from flexiq_mp._pickling.registry import Namespace

# Without a tracking id, cloudpickle builds a new object each time, so each run gets its own.
_UNTRACKED = None


class ClassParts(NamedTuple):
    """A class as cloudpickle takes it apart, with its loaders for putting it together."""

    make: Callable[..., type]  # for `new_class` or `new_enum`
    body: Namespace  # what the class must have from the start
    fill: Callable[..., object]  # for `fill_class`
    attributes: Namespace


def reduce_standard(obj: object, kind: type | None = None) -> Reduction:
    import cloudpickle

    make, arguments = cloudpickle.Pickler.dispatch_table[kind or type(obj)](obj)
    return make, arguments


def class_parts(cls: type) -> ClassParts:
    from cloudpickle.cloudpickle import _dynamic_class_reduce

    make, arguments, (attributes, _), _, _, fill = _dynamic_class_reduce(cls)
    return ClassParts(make, {} if issubclass(cls, Enum) else arguments[3], fill, attributes)


def new_class(
    make: Callable[..., type], metaclass: Any, name: str, bases: tuple[type, ...], body: Namespace
) -> type:
    return make(metaclass, name, bases, body, _UNTRACKED, None)


def new_enum(
    make: Callable[..., type], name: str, bases: tuple[type, ...], members: Namespace
) -> Any:
    return make(bases, name, name, members, None, _UNTRACKED, None)


def fill_class(fill: Callable[..., object], cls: type, attributes: Namespace) -> None:
    fill(cls, (attributes, {}))
