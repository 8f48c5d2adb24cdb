"""Pickles a `Mock` as a placeholder, which fails the task that uses it.

A mock cannot be pickled. Left to the worker's own value, a task would call what it stands in for.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import FunctionType
from typing import Any, NoReturn

from flexiq_mp._pickling.by_value.unsent_globals import USES, UnsentGlobalUsed
from flexiq_mp._pickling.origins import attributes
from flexiq_mp._pickling.reconstructors import Reduction, rebuild, reconstructor
from flexiq_mp._world.parts import short_checksum

_ANSWERS = "_mock_return_value", "_mock_side_effect", "_mock_wraps"


def is_mock_class(kind: type) -> bool:
    return any(base.__name__ == "NonCallableMock" for base in kind.__mro__)


def mock_in(value: Any) -> Any:
    """The value if it is a mock, the mock behind a function that `autospec` made, or None."""
    inner = attributes(value).get("mock") if type(value) is FunctionType else value
    return inner if is_mock_class(type(inner)) else None


def reduce_mock(_: object, mock: Any) -> Reduction:
    """Reduce a mock to a placeholder. By the checksum, a worker keeps its own if that is alike."""
    checksum = short_checksum(repr(sorted(_set_up(mock, "", set()))).encode())
    return rebuild, ("mock", attributes(mock).get("_mock_name") or "mock", checksum)


def _set_up(mock: Any, path: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    """Yield what a mock and its children were told to answer, but not what calls have left."""
    seen.add(id(mock))
    own = attributes(mock)
    for name, value in (own | own.get("_mock_children", {})).items():
        if name in _ANSWERS or (name[:1] != "_" and name != "method_calls"):
            if is_mock_class(type(value)):
                yield from () if id(value) in seen else _set_up(value, f"{path}.{name}", seen)
            elif value is not None and type(value).__name__ != "_SentinelObject":
                yield f"{path}.{name}", repr(value)


@reconstructor("mock")
def _load(registry: object, name: str, checksum: str) -> Placeholder:
    return Placeholder(name)


class Placeholder:
    """A mock's stand-in in a worker, which raises when a task uses it.

    The worker's own code and imports get its `original`, which the standard library's have.
    """

    def __init__(self, name: str) -> None:
        attributes(self).update(name=name, original=None)

    def __getattribute__(self, attribute: str) -> Any:
        original = _original_unless_task(self)
        if attribute.startswith("_"):
            return object.__getattribute__(self, attribute)
        return getattr(original, attribute)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        original = _original_unless_task(self)
        return _refuse(self) if original is None else original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        _original_unless_task(self)
        return self is other

    __hash__ = object.__hash__

    def __get__(self, instance: object, owner: object = None) -> Placeholder:
        return self if instance is None else _refuse(self)  # It may stand for a `PropertyMock`.


def _original_unless_task(placeholder: Placeholder) -> Any:
    modules = (str(each.f_globals.get("__name__")) for each, _ in walk_stack(sys._getframe(2)))
    if not (next(modules).startswith("flexiq_mp.") or "importlib._bootstrap" in modules):
        _refuse(placeholder)
    return attributes(placeholder)["original"]


def _refuse(placeholder: Placeholder, /, *args: object) -> NoReturn:
    raise UnsentGlobalUsed(
        f"the task used the Mock {attributes(placeholder)['name']!r}, which cannot be sent to a"
        " worker. Patch with a plain function or value, or in an initializer, as in"
        " Executor(initializer=...)"
    )


for _use in set(USES) - {"eq", "ne", "hash", "repr", "setattr"}:
    setattr(Placeholder, f"__{_use}__", _refuse)
