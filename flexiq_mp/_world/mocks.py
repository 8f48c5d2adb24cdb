"""Pickles a `Mock` as a placeholder, which fails the task that uses it.

A mock cannot be pickled. Left to the worker's own value, a task would call what it stands in for.
"""

from __future__ import annotations

from collections.abc import Iterator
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
    """With the checksum, a worker keeps a mock that its own import has set up alike."""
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
def _load(registry: object, name: str, checksum: str) -> _Placeholder:
    return _Placeholder(name)


class _Placeholder:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, /, *args: object, **kwargs: object) -> NoReturn:
        raise UnsentGlobalUsed(
            f"the task used the Mock {self._name!r}, which cannot be sent to a worker. Patch with a"
            " plain function or value, or in an initializer, as in Executor(initializer=...)"
        )

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # Tools probe for these.
            raise AttributeError(attribute)
        self._refuse()

    def __get__(self, instance: object, owner: object = None) -> _Placeholder:
        return self if instance is None else self._refuse()  # It may stand for a `PropertyMock`.


for _use in {"call", *USES} - {"eq", "ne", "hash", "repr", "setattr"}:
    setattr(_Placeholder, f"__{_use}__", _Placeholder._refuse)
