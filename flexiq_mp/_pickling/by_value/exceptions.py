"""Pickles an exception without calling its constructor, which may take other arguments."""

from __future__ import annotations

import builtins
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from flexiq_mp._pickling.by_value.hierarchy import is_native
from flexiq_mp._pickling.reconstructors import Reduction, in_two_steps, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry, Namespace

# By the id of each built-in exception class.
_FIELDS = {
    id(base): {
        name: field
        for name, field in vars(base).items()
        if type(field) is MemberDescriptorType and (base, name) != (AttributeError, "obj")
    }
    for base in vars(builtins).values()
    if isinstance(base, type) and BaseException in base.__mro__[1:] and is_native(base)
}


def _builtin_base(cls: Any) -> Any:
    while not is_native(cls):
        cls = cls.__base__
    return cls


def pickles_itself(cls: type) -> bool:
    """Whether a Python class among the bases of `cls` customises pickling."""
    return any(
        not is_native(base)
        and not vars(base).keys().isdisjoint(("__reduce__", "__reduce_ex__", "__setstate__"))
        for base in cls.__mro__
    )


def parts_of(error: BaseException) -> tuple[tuple[Any, ...], Namespace]:
    """Give the arguments for an exception's built-in base class, and its attributes."""
    _, arguments, *rest = _builtin_base(type(error)).__reduce__(error)
    attributes = dict(rest[0] or {}) if rest else {}
    attributes.pop("args", None)
    if hasattr(type(error), "__slots__") and isinstance(state := object.__getstate__(error), tuple):
        attributes |= state[1]
    return arguments, attributes | _assigned_fields(error, arguments)


def _assigned_fields(error: BaseException, arguments: tuple[Any, ...]) -> Namespace:
    """Give the built-in fields, such as `lineno`, that the arguments alone would not set."""
    fields: Namespace = {}
    for base in type(error).__mro__:
        fields |= _FIELDS.get(id(base), ())
    if not fields or isinstance(error, BaseExceptionGroup):
        return {}
    blank = _new_exception(_builtin_base(type(error)), arguments)
    values = {name: field.__get__(error) for name, field in fields.items()}
    return {
        name: value for name, value in values.items() if value is not getattr(blank, name, None)
    }


def reduce_parts(cls: type, arguments: tuple[Any, ...], attributes: Namespace) -> Reduction:
    return in_two_steps(("exception", cls, arguments), ("exception state", attributes))


def reduce_exception(error: BaseException) -> Reduction:
    return reduce_parts(type(error), *parts_of(error))


@reconstructor("exception")
def _make_exception(registry: DefinitionRegistry, cls: type, arguments: tuple[Any, ...]) -> Any:
    return _new_exception(cls, arguments)


def _new_exception(cls: type, arguments: tuple[Any, ...]) -> Any:
    base = _builtin_base(cls)
    error = base.__new__(cls, *arguments)
    with suppress(TypeError):  # a subclass may never have called it
        base.__init__(error, *arguments)
    return error


@reconstructor("exception state")
def _fill_exception(
    registry: DefinitionRegistry, error: BaseException, attributes: Namespace
) -> None:
    for name, value in attributes.items():
        with suppress(AttributeError):  # hidden by a read-only property
            object.__setattr__(error, name, value)
