"""Reads and assigns a `Place`: a module's variable, or something that one leads to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar, Token
from types import ModuleType
from typing import Any

from flexiq_mp._pickling.reconstructors import reconstructor
from flexiq_mp._world.parts import Place
from flexiq_mp._world.settings import is_equal

MISSING: Any = object()

# Steps to state that is neither an attribute nor an item.
STATE = "<attributes>"  # of an object that is known by its identity, and so is changed in place
CONTENTS = "<contents>"  # of a container that others hold too, and so is changed in place
REGISTRY = "<registry>"  # of a `functools.singledispatch` function
CALLED = "<called>"  # of a compiled setter, whose effect cannot be read
CONTEXT_VALUE = "<value>"  # of a context variable, as a list of one value or none

assigned_by_calls: set[Place] = set()  # in a worker, since the world was last installed
call_listeners: list[Callable[[Place], None]] = []  # told when a call changes a variable
_first_tokens: dict[ContextVar[Any], Token[Any]] = {}


def name_of(place: Place) -> str:
    """The place as code would spell it, such as `lib.TABLE['a']`."""
    shown = (step for step in place[1:] if step not in (CONTENTS, CALLED))
    steps = (f".{step}" if type(step) is str else f"[{step[0]!r}]" for step in shown)
    return str(place[0]) + "".join(steps)


def package_of(place: Place) -> str:
    return str(place[0]).partition(".")[0]


def get(place: Place) -> Any:
    """The value there, or `MISSING`."""
    value: Any = sys.modules.get(place[0], MISSING)
    try:
        for step in place[1:]:
            value = _step(value, step)
    except (AttributeError, LookupError, TypeError, ValueError):
        return MISSING
    return value


def _step(owner: Any, step: Any) -> Any:
    if type(step) is tuple:
        # Not by subscript, which would add a key to a defaultdict.
        return dict.get(owner, step[0], MISSING) if isinstance(owner, dict) else owner[step[0]]
    if step == STATE:
        return vars(owner)
    if step == CONTENTS:
        return owner
    if step == REGISTRY:
        return dict(owner.registry)
    if step == CONTEXT_VALUE:
        return [] if (value := owner.get(MISSING)) is MISSING else [value]
    return vars(owner)[step] if isinstance(owner, type | ModuleType) else getattr(owner, step)


def put(place: Place, value: Any) -> None:
    """Assign the value, or with `MISSING` remove what is there."""
    owner, step = get(place[:-1]), place[-1]
    if owner is MISSING:
        return
    if type(step) is tuple:
        if isinstance(owner, tuple):
            put(place[:-1], (*owner[: step[0]], value, *owner[step[0] + 1 :]))
        else:
            owner[step[0]] = value
    elif step == STATE:
        vars(owner).clear()
        vars(owner).update(value)
    elif step == CONTENTS:
        _fill(place[:-1], value)
    elif step == REGISTRY:
        _register(owner, value)
    elif step == CONTEXT_VALUE:
        _set_context_value(owner, value)
    elif value is MISSING:
        delattr(owner, step)
    elif isinstance(owner, type):
        type.__setattr__(owner, step, value)  # A metaclass's hook did its work in the caller.
    else:
        setattr(owner, step, value)


@reconstructor("variable")
def _assign_for_call(registry: object, place: Place, value: Any) -> None:
    """Assign a variable that changes so often that each future brings its value."""
    assigned_by_calls.add(place)
    if not is_equal(get(place), value):
        for listener in call_listeners:
            listener(place)
    put(place, dict(value) if place[-1] == STATE else value)


def _fill(place: Place, container: Any) -> None:
    if type(own := get(place)) is not type(container):
        put(place, container)
    elif own is not container:
        own.clear()
        (own.extend if type(own) is list else own.update)(container)


def _register(dispatcher: Any, implementations: dict[type, Any]) -> None:
    import gc

    (registry,) = gc.get_referents(dispatcher.registry)  # There is no call that unregisters.
    registry.clear()
    for kind, implementation in implementations.items():
        dispatcher.register(kind, implementation)


def _set_context_value(variable: ContextVar[Any], values: list[Any]) -> None:
    if values:
        _first_tokens.setdefault(variable, variable.set(values[0]))
    elif token := _first_tokens.pop(variable, None):
        variable.reset(token)
