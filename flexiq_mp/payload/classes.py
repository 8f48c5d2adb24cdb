"""Classes by value. A class is built empty and then filled, because its contents refer to it."""

from __future__ import annotations

import abc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from flexiq_mp.payload.catalog import Catalog, Identity, Namespace, identify, identities
from flexiq_mp.payload.functions import PYTHON, check_python
from flexiq_mp.payload.recipes import Call, Reduction, in_two_steps, recipe

_IMMUTABLE_TYPE = 1 << 8
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_LEFT_OUT = {
    *_NEEDED_AT_CREATION,
    "_abc_impl",
    "__slotnames__",
    "__annotate_func__",
    "__annotations_cache__",
}


def is_native(cls: type) -> bool:
    """Whether the class is written in C."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def attributes_of(cls: type) -> Namespace:
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name not in _LEFT_OUT
        and not (
            type(value) in (GetSetDescriptorType, MemberDescriptorType)
            and value.__objclass__ is cls
        )
    }
    if vars(cls).get("__annotate_func__"):  # from Python 3.14
        with suppress(NameError):
            attributes["__annotations__"] = cls.__annotations__
    return attributes


def reduce_class(
    cls: type, catalog: Catalog, name: str | None, postponed: list[Call] | None
) -> Reduction:
    """`name` is given for the subject of a definition."""
    body = {key: vars(cls)[key] for key in _NEEDED_AT_CREATION if key in vars(cls)}
    body["__qualname__"] = cls.__qualname__
    attributes = attributes_of(cls)
    if postponed is not None and not issubclass(cls, Enum):
        # The class's own instances can be loaded only once it has its methods.
        own = [key for key, value in attributes.items() if type(value) is cls]
        postponed.append(Call("attributes", cls, {key: attributes.pop(key) for key in own}))
    identity = tuple(identify(cls, is_worker=catalog.is_worker))
    return in_two_steps(
        ("class", PYTHON, name, identity, type(cls), cls.__name__, cls.__bases__, body),
        ("class state", attributes, _virtual_subclasses(cls)),
    )


def _virtual_subclasses(cls: type) -> list[type]:
    if not isinstance(cls, abc.ABCMeta):
        return []
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return [subclass for reference in references if (subclass := reference())]


def _is_copy(catalog: Catalog, cls: type) -> bool:
    return cls in identities and catalog.copies.get(identities[cls].token) is cls


def _library_metaclass(catalog: Catalog, metaclass: type) -> Any:
    """A script's metaclass did its work in the sender, and would not expect an empty body."""
    if metaclass.__name__ == "_TypedDictMeta":  # it refuses the bases that it made itself
        return type
    return next(
        base for base in metaclass.__mro__ if issubclass(base, type) and not _is_copy(catalog, base)
    )


@contextmanager
def _without_subclass_hooks(catalog: Catalog, bases: tuple[type, ...]) -> Iterator[None]:
    """These too did their work in the sender, perhaps with arguments that nothing records."""
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and _is_copy(catalog, ancestor)
    }
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        yield
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def _create(
    catalog: Catalog, metaclass: type, name: str, bases: tuple[type, ...], body: Namespace
) -> type:
    maker = _library_metaclass(catalog, metaclass)
    namespace = maker.__prepare__(name, bases)
    for key, value in body.items():
        namespace[key] = value
    with _without_subclass_hooks(catalog, bases):
        cls: type = maker.__new__(metaclass, name, bases, namespace)
        maker.__init__(cls, name, bases, namespace)
    return cls


@recipe("class")
def _make_class(
    catalog: Catalog,
    python: str,
    name: str | None,
    identity: tuple[str, str | None],
    metaclass: type,
    short_name: str,
    bases: tuple[type, ...],
    body: Namespace,
) -> Any:
    token, live_name = identity
    cls = catalog.named.get(name) if name else catalog.find_live(live_name, token)
    if cls is None:
        cls = catalog.copies.get(token)
    if cls is None:
        check_python(python)
        # The initializer's instances must belong to the class that the tasks see.
        cls = catalog.initialized.get(token, {}).get("")
        if cls is None:
            cls = _create(catalog, metaclass, short_name, bases, body)
        identities[cls] = Identity(token, live_name)
        catalog.copies[token] = cls
        catalog.unfilled.add(id(cls))
    if name and name not in catalog.named:
        catalog.register(name, cls, token)
        if name == f"__main__:{short_name}":  # so that a task's own pickle calls find it
            vars(catalog.module).setdefault(short_name, cls)
    return cls


@recipe("class state")
def _fill_class(catalog: Catalog, cls: Any, attributes: Namespace, virtual: list[type]) -> None:
    if id(cls) in catalog.unfilled:
        catalog.unfilled.discard(id(cls))
        _set_attributes(catalog, cls, attributes)
        for subclass in virtual:
            abc.ABCMeta.register(cls, subclass)


@recipe("attributes")
def _set_attributes(catalog: Catalog, cls: type, attributes: Namespace) -> None:
    if not _is_copy(catalog, cls):
        return
    kept = catalog.initialized.get(identities[cls].token, ())
    owner = type if issubclass(cls, Enum) else _library_metaclass(catalog, type(cls))
    for name, value in attributes.items():
        if name not in kept:
            owner.__setattr__(cls, sys.intern(name), value)


def reduce_member(member: Any) -> Reduction:
    """A member of an enum that is being built, and so cannot look its members up yet."""
    data_type = member._member_type_
    if hasattr(data_type, "__getnewargs__"):
        arguments = data_type.__getnewargs__(member)
    elif data_type.__new__ is object.__new__:
        arguments = ()
    else:
        arguments = data_type.__reduce__(member)[1]
    return in_two_steps(
        ("member", type(member), data_type, member._name_, member._value_, arguments),
        ("member state", vars(member)),
    )


@recipe("member")
def _make_member(
    catalog: Catalog, cls: Any, data_type: Any, name: str, value: object, arguments: tuple[Any, ...]
) -> Any:
    if name in cls._member_map_:
        return cls._member_map_[name]
    member = data_type.__new__(cls, *arguments)
    vars(member).update(_name_=name, _value_=value)
    return member


@recipe("member state")
def _fill_member(catalog: Catalog, member: Any, attributes: Namespace) -> None:
    if id(type(member)) in catalog.unfilled:
        vars(member).update(attributes | vars(member))
