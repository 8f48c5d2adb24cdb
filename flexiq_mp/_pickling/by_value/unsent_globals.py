"""Defines the placeholders for a script's globals that a task may look up, but that did not travel.

Without them, `globals().get(name, 0)` would give 0 where the plain loop finds a value.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from flexiq_mp._pickling.reconstructors import ReconstructorCall, reconstructor
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry, Namespace
from flexiq_mp.errors import SerializationError

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_USES = (
    "eq ne lt le gt ge hash bool repr str format int float index round abs neg pos invert"
    " len iter next contains getitem setitem delitem setattr enter exit"
)
USES = f"{_OTHER_USES} {_OPERATORS} r{_OPERATORS.replace(' ', ' r')}".split()


class UnsentGlobalUsed(BaseException):
    """Ends a task that used a placeholder. It must get past users' `except Exception`."""

    def as_error(self) -> BaseException:
        return SerializationError(*self.args).with_traceback(self.__traceback__)


class Unsent:
    """A placeholder, which raises when it is used."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def __getattribute__(self, attribute: str) -> Any:
        # pandas calls `isinstance` on any global that has the name of a column.
        is_pandas = sys._getframe(1).f_globals.get("__name__") == "pandas.core.computation.ops"
        if attribute == "__class__" and is_pandas:
            return type(self)
        if attribute == "__reduce_ex__":  # Picklers expect an ordinary exception.
            raise _error(self).as_error()
        raise _error(self)


def _error(placeholder: Unsent) -> UnsentGlobalUsed:
    name = object.__getattribute__(placeholder, "name")
    return UnsentGlobalUsed(
        f"the task looked up the global {name!r}, which was not sent to the worker. A global is"
        " sent if it can be pickled, and the function has its whole name, or an item in memory"
        " has and it does not look like a secret."
        f" Name it in the function, for example in a dict such as {{{name!r}: {name}}}"
    )


def _refuse(placeholder: Unsent, /, *args: object, **kwargs: object) -> NoReturn:
    raise _error(placeholder)


class _UnsentCallable(Unsent):
    __call__ = _refuse


for _use in USES:
    setattr(Unsent, f"__{_use}__", _refuse)


def is_unsent(value: object) -> bool:
    return issubclass(type(value), Unsent)


def placeholders(key: str, namespace: Namespace) -> ReconstructorCall:
    """Make the call that gives the reader a placeholder for each global. It holds no values."""
    names = {n: callable(value) for n, value in list(namespace.items()) if str(n)[:2] != "__"}
    return ReconstructorCall("placeholders", key, names)


@reconstructor("placeholders")
def _add_placeholders(registry: DefinitionRegistry, key: str, names: dict[str, bool]) -> None:
    # With `workers=0`, a retry runs stored code. A caller's other loads only compare it.
    if registry.is_worker or (registry.streams.is_inline and key == MAIN):
        registry.has_placeholders, namespace = True, registry.namespaces[key]
        for name, is_callable in names.items():
            namespace.setdefault(name, (_UnsentCallable if is_callable else Unsent)(name))
