"""Pickles classes by value. cloudpickle builds and fills them; this module decides when.

A live class is never filled, and a worker builds each class once for each run.
"""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from enum import member as enum_member
from pickle import PicklingError, UnpicklingError
from typing import Any

from flexiq_mp._pickling.by_value import cloudpickle_compat, hierarchy
from flexiq_mp._pickling.by_value.functions import PYTHON, check_python
from flexiq_mp._pickling.reconstructors import (
    ReconstructorCall,
    Reduction,
    in_two_steps,
    reconstructor,
)
from flexiq_mp._pickling.registry import (
    SCRIPT_MODULES,
    DefinitionRegistry,
    Identity,
    Namespace,
    identify,
    identities,
)

# Without its slots, a copy's instances would have a `__dict__` that the original's cannot load.
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_CACHES = ("__slotnames__", "__annotations_cache__")  # would make equal definitions differ
_METACLASS_HOOKS = ("__prepare__", "__new__", "__init__", "__setattr__")
_MEMBER_HOOKS = ("__new_member__", "__init__")
_ADVICE = "cannot be rebuilt from its value alone; define the enum in a module, and import it"


def lazy_annotations(cls: type) -> Namespace:
    """Give the attribute `__annotations__`, where Python evaluates it on demand, as from 3.14."""
    if vars(cls).get("__annotate_func__"):
        with suppress(NameError):
            return {"__annotations__": cls.__annotations__}
    return {}


def _attributes(cls: Any, found: Namespace) -> Namespace:
    """Collect the attributes to set after creation. `found` is cloudpickle's choice of them."""
    # cloudpickle sorts them, and drops a `count = 0` if a base class has the same for now.
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name in found or any(vars(base).get(name, cls) is value for base in cls.__bases__)
    }
    attributes = attributes | found | lazy_annotations(cls)  # cloudpickle drops these too
    members = cls.__members__ if issubclass(cls, Enum) else ()
    for name in (*_NEEDED_AT_CREATION, *_CACHES, *members):
        attributes.pop(name, None)
    return attributes


def reduce_class(
    cls: type,
    registry: DefinitionRegistry,
    name: str | None,
    postponed: list[ReconstructorCall] | None,
) -> Reduction:
    """Reduce a class by value.

    `name` is given if the class is the subject of a definition. Calls that must wait until the
    class is complete are added to `postponed`.
    """
    make, body, fill, found = cloudpickle_compat.class_parts(cls)
    body |= {key: vars(cls)[key] for key in _NEEDED_AT_CREATION if key in vars(cls)}
    body["__qualname__"] = cls.__qualname__
    attributes, members = _attributes(cls, found), {}
    if issubclass(cls, Enum):
        body["__members__"], members = _enum_values(cls), _member_attributes(cls)
        attributes |= _lookup_table(cls)
    elif postponed is not None:
        # The class's own instances can be loaded only once it has its methods.
        own = {key: attributes.pop(key) for key in list(attributes) if type(attributes[key]) is cls}
        postponed.append(ReconstructorCall("attributes", cls, fill, own))
    virtual_bases = hierarchy.virtual_bases(cls)
    if postponed is not None:
        if related := hierarchy.subclasses_with_registrations(cls):
            postponed.append(ReconstructorCall("load", *related))
        if registry.lists_subclasses:
            postponed += hierarchy.subclass_calls([cls])
    identity = tuple(identify(cls, is_worker=registry.is_worker))
    return in_two_steps(
        ("class", PYTHON, name, identity, make, type(cls), cls.__name__, cls.__bases__, body),
        ("class state", fill, attributes, members, *virtual_bases),
    )


def current_state(cls: type) -> ReconstructorCall:
    """Make a call that gives the reader's copy of the class the attributes that it has now."""
    _, _, fill, found = cloudpickle_compat.class_parts(cls)
    return ReconstructorCall("attributes", cls, fill, _attributes(cls, found))


def _is_copy(registry: DefinitionRegistry, cls: type) -> bool:
    """Whether this registry built `cls` from a pickle, so that it is safe to alter."""
    return cls in identities and registry.copies.get(identities[cls].token) is cls


@contextmanager
def _suspended_hooks(
    registry: DefinitionRegistry, names: Iterable[str], *classes: type
) -> Iterator[None]:
    """Remove a script's hooks during the block. They ran in the sender, and must not again."""
    hooks = {
        (owner, name): vars(owner)[name]
        for cls in classes
        for owner in cls.__mro__
        for name in names
        if name in vars(owner) and _is_copy(registry, owner)
    }
    for owner, name in hooks:
        type.__delattr__(owner, name)
    try:
        yield
    finally:
        for (owner, name), hook in hooks.items():
            type.__setattr__(owner, name, hook)


def _create(
    registry: DefinitionRegistry,
    make: Callable[..., type],
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    body: Namespace,
) -> Any:
    if metaclass.__name__ == "_TypedDictMeta":  # it refuses the bases that it made itself
        return type.__new__(metaclass, name, bases, body)
    with (
        _suspended_hooks(registry, _METACLASS_HOOKS, metaclass),
        _suspended_hooks(registry, ["__init_subclass__"], *bases),
    ):
        if not issubclass(metaclass, type(Enum)):
            return cloudpickle_compat.new_class(make, metaclass, name, bases, body)
        with _suspended_hooks(registry, _MEMBER_HOOKS, *bases):
            return _create_enum(make, metaclass, name, bases, body)


@reconstructor("class")
def _make_class(
    registry: DefinitionRegistry,
    python: str,
    name: str | None,
    identity: tuple[str, str | None],
    *parts: Any,
) -> Any:
    """Find the class that a pickle means in this process, or else build it, still empty."""
    token, live_name = identity
    cls = registry.named.get(name) if name else registry.find_live(live_name, token)
    if cls is None:
        cls = registry.copies.get(token)
    if cls is None:
        check_python(python)
        # The initializer's instances must belong to the class that the tasks see.
        cls = registry.initialized.get(token, {}).get("")
        if cls is None:
            cls = _create(registry, *parts)
        identities[cls] = Identity(token, live_name)
        registry.copies[token] = cls
        if registry.is_worker:
            hierarchy.note_copy(cls, registry)
        registry.unfilled.add(id(cls))
    if name and name not in registry.named:
        registry.register(name, cls, token)
        if name in (f"{module}:{cls.__name__}" for module in SCRIPT_MODULES):
            # so that a task's own pickle calls find it
            vars(registry.module).setdefault(cls.__name__, cls)
    return cls


@reconstructor("class state")
def _fill_class(
    registry: DefinitionRegistry,
    cls: Any,
    fill: Any,
    attributes: Namespace,
    members: dict[str, Namespace],
    *virtual_bases: ABCMeta,
) -> None:
    """Fill a class that `_make_class` has just built. Any other is left as it is."""
    if id(cls) in registry.unfilled:
        registry.unfilled.discard(id(cls))
        _set_attributes(registry, cls, fill, attributes)
        for base in virtual_bases:
            ABCMeta.register(base, cls)
        is_initializers = identities[cls].token in registry.initialized
        for name, own in members.items():
            present = vars(cls.__members__[name])
            present.update(own | present if is_initializers else own)


@reconstructor("attributes")
def _set_attributes(
    registry: DefinitionRegistry, cls: type, fill: Any, attributes: Namespace
) -> None:
    if _is_copy(registry, cls):
        kept = registry.initialized.get(identities[cls].token, ())
        with _suspended_hooks(registry, ["__setattr__"], type(cls)):
            cloudpickle_compat.fill_class(
                fill, cls, {k: v for k, v in attributes.items() if k not in kept}
            )


def _enum_values(cls: Any) -> Namespace:
    """Give an enum's values by member name, with the aliases, which cloudpickle loses."""
    for member in cls.__members__.values():
        # Such as an int that the enum's `__new__` gave some other value: it would arrive changed.
        if cls._member_type_ is not object and not _holds_its_value(member):
            raise PicklingError(f"{cls.__name__}.{member.name} {_ADVICE}")
    return {name: member._value_ for name, member in cls.__members__.items()}


def _holds_its_value(member: Any) -> bool:
    value = member._value_
    return member._member_type_.__eq__(member, value) is True or value != value  # or is a NaN


def _member_attributes(cls: Any) -> dict[str, Namespace]:
    """Give, by member, the attributes that the enum's own `__new__` or `__init__` set."""
    return {
        name: {key: value for key, value in vars(member).items() if not key[0] == key[-1] == "_"}
        for name, member in cls.__members__.items()
    }


def _lookup_table(cls: Any) -> Namespace:
    """Give the attribute that finds members by value, since a member may have several values."""
    table, members = cls._value2member_map_, cls.__members__
    return {"_value2member_map_": {v: m for v, m in table.items() if members.get(m._name_) is m}}


def _create_enum(
    make: Callable[..., type], metaclass: type, name: str, bases: tuple[type, ...], body: Namespace
) -> Any:
    """Build an enum with its aliases and metaclass, and check that its values are unchanged."""
    values = body["__members__"]
    cls = cloudpickle_compat.new_enum(
        make, name, bases, {key: enum_member(v) for key, v in values.items()}
    )
    for key, value in values.items():
        rebuilt = cls[key]._value_
        if rebuilt is not value and rebuilt != value and value == value:  # by a base's `__new__`
            raise UnpicklingError(f"{name}.{key} {_ADVICE}")
    cls.__class__, cls.__qualname__ = metaclass, body["__qualname__"]
    cls.__module__ = body["__module__"]
    return cls
