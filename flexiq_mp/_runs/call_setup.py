"""What a map's function gets apart from its items, and the check that it can take them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from flexiq_mp._model.options import check_initializer, name_of
from flexiq_mp.errors import OptionError

SETUP_OPTIONS = "kwargs", "initializer", "initargs"


class CallSetup(NamedTuple):
    """The constant keyword arguments and the initializer of one call."""

    kwargs: Mapping[str, Any] = MappingProxyType({})
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()

    @classmethod
    def take(cls, options: dict[str, Any]) -> CallSetup:
        """Take these options out of a call's, and check them."""
        if options.keys().isdisjoint(SETUP_OPTIONS):
            return _NO_SETUP
        kwargs, initializer = options.pop("kwargs", None), options.pop("initializer", None)
        initargs = check_initializer(initializer, options.pop("initargs", ()))
        if initargs and initializer is None:
            raise OptionError("initargs is given without an initializer")
        if not isinstance(kwargs, Mapping | None):
            raise OptionError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        for name in kwargs or ():
            if not isinstance(name, str):
                raise OptionError(f"the keys of kwargs must be strings, not {name!r}")
        return cls(dict(kwargs or {}), initializer, initargs)


_NO_SETUP = CallSetup()


def check_signature(fn: Any, count: int | None, kwargs: Mapping[str, Any]) -> None:
    """Raise if `fn` surely cannot take `count` positional arguments and `kwargs`.

    `count` is None where each item decides it.
    """
    if not kwargs and (count is None or _plainly_takes(fn, count)):
        return
    if not _has_exact_signature(fn):
        return
    import inspect

    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # a partial that does not fit its own function, which the call will say
        return
    try:
        # An unknown keyword is reported first, as it is often a missing one misspelled.
        signature.bind_partial(*[None] * (count or 0), **kwargs)
        if count is not None:
            signature.bind(*[None] * count, **kwargs)
    except TypeError as error:
        items = "an item" if count in (1, None) else f"one item from each of {count} iterables"
        given = f"{items} and the kwargs {', '.join(kwargs)}" if kwargs else items
        hint = ""
        if count == 1 and str(error).startswith("missing"):
            hint = ". Give it more iterables or kwargs=, or use starmap for items that are tuples"
        parameters = ", ".join(signature.parameters)
        raise OptionError(
            f"{name_of(fn)}({parameters}) cannot be called with {given}: {error}{hint}"
        ) from None


def _plainly_takes(fn: Any, count: int) -> bool:
    """Tell whether the usual function fits, which spares a small call the time of `inspect`."""
    if type(fn) is MethodType:
        fn, count = fn.__func__, count + 1
    if type(fn) is not FunctionType:
        return False
    code = fn.__code__
    required = code.co_argcount - len(fn.__defaults__ or ())
    has_keywords = len(fn.__kwdefaults__ or ()) == code.co_kwonlyargcount
    return has_keywords and required <= count <= code.co_argcount


def _has_exact_signature(fn: Any) -> bool:
    """Tell whether the signature comes from Python code. One that is only declared may be wrong."""
    if type(fn) is partial:
        return _has_exact_signature(fn.func)
    if type(fn) is MethodType:
        return _has_exact_signature(fn.__func__)
    is_python = type(fn) is FunctionType or (
        not isinstance(fn, type)
        and type(type(fn).__call__) is FunctionType
        # `inspect` would look through a decorator of the method.
        and not hasattr(type(fn).__call__, "__wrapped__")
    )
    return is_python and not hasattr(fn, "__signature__") and not hasattr(fn, "__text_signature__")
