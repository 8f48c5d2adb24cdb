"""Calls the user's function in its shape: with `kwargs`, starred, as a generator or awaited."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType, MethodType
from typing import Any

# What a call returns when the function's body has yet to run. None of them can be pickled.
UNFINISHED = frozenset({GeneratorType, CoroutineType, AsyncGeneratorType})

# The flags of a code object, as in `inspect`, which workers do not import.
_GENERATOR, _ASYNC = 0x20, 0x80 | 0x200
SUSPENDS = _GENERATOR | _ASYNC
_MAX_WRAPPERS = 20


def with_kwargs(fn: Callable[..., Any], kwargs: Mapping[str, Any] | None) -> Any:
    """Return what a map stores as its function. With `kwargs` it has the form of a step's."""
    return (fn, (), dict(kwargs)) if kwargs else fn


def bound(stored: Any, *, finishes: bool = True) -> Callable[..., Any]:
    """Return the function to call for what `with_kwargs` gave. It returns finished results.

    A plain function without `kwargs` is returned as it is. Without `finishes`, so are results.
    """
    fn, _, kwargs = stored if type(stored) is tuple else (stored, (), None)
    # Not a partial, under which an item's own keyword would silently win.
    call = (lambda *args, **own: fn(*args, **own, **kwargs)) if kwargs else fn
    if kwargs:
        vars(call)["flexiq_mp_callee"] = fn
    flags = _code_flags(fn)
    if flags & _ASYNC:
        import flexiq_mp._worker.event_loop  # noqa: F401  Now, so that no item's timeout counts it.
    if finishes and flags & SUSPENDS:
        return lambda *args, **own: finished(call(*args, **own))
    return call


def without_kwargs(call: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function to which `bound` passes the item, if it only adds `kwargs`."""
    return vars(call).get("flexiq_mp_callee", call) if type(call) is FunctionType else call


def as_initializer(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `bound(fn)` in the module of `fn`, whose variables are watched while it runs."""
    if (call := bound(fn)) is not fn:
        call.__module__ = getattr(fn, "__module__", "__main__")
    return call


def starred(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a function that passes an item's members to `fn`, and a mapping's as keywords."""

    def call(item: Any) -> Any:
        if type(item) is tuple or type(item) is list or not isinstance(item, Mapping):
            return fn(*item)
        return fn(**item)

    return call


def finished(value: Any) -> Any:
    """Return a coroutine's result, the list of a generator's values, or any other value itself."""
    if type(value) not in UNFINISHED:
        return value
    value = awaited(value)
    return list(value) if type(value) is GeneratorType else value


def awaited(value: Any, max_values: int | None = None) -> Any:
    """Return a coroutine's result, or an async generator's first values as a plain generator."""
    while type(value) is CoroutineType or type(value) is AsyncGeneratorType:
        from flexiq_mp._worker import event_loop

        if type(value) is AsyncGeneratorType:
            values = event_loop.run(event_loop.collect(value, max_values))
            return (each for each in values)
        value = event_loop.run(value)
    return value


def _code_flags(fn: Any) -> int:
    """Join the flags of the code that a call of `fn` runs, through partials and decorators."""
    flags = 0
    for _ in range(_MAX_WRAPPERS):
        if isinstance(fn, partial):
            fn = fn.func
        elif type(fn) is MethodType:
            fn = fn.__func__
        elif type(fn) is FunctionType:
            flags |= fn.__code__.co_flags
            fn = vars(fn).get("__wrapped__")
        elif callable(fn) and type(type(fn).__call__) is FunctionType:
            fn = type(fn).__call__
        else:
            break
    return flags
