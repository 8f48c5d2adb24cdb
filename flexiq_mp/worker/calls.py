"""Runs the items of futures: `(function, *arguments)`, where each brings its own function."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

from flexiq_mp.parcels import Parcel
from flexiq_mp.payload.scope import Scope


class Calls:
    """An item is `(function, names, *values)`, whose last values are keywords with those names.

    `function` is a pickle, or the name of a definition that holds a large one.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._function: bytes | str | None = None
        self._loaded: Callable[..., Any] = print

    def call(self, item: tuple[Any, ...]) -> Any:
        function, names, *values = item
        # Loading sets the globals that it captured, so it happens just before the call.
        if function != self._function:
            self._function = None
            is_named = isinstance(function, str)
            parcel = self._scope.definition(function) if is_named else Parcel(function)
            self._loaded, self._function = self._scope.load(parcel), function
        if not names:
            return self._loaded(*values)
        return self._loaded(
            *values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True))
        )


def call_joblib_batch(batch: Any, fn: Callable[..., Any], arguments: list[Any]) -> Any:
    """Not in `flexiq_mp.joblib`, or each worker would import the whole caller's side."""
    batch.items = zip(repeat(fn), arguments, repeat({}))
    return batch()
