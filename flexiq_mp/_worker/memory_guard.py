"""Asks a node's `memory` function about each item, and holds back one that needs too much.

The function runs here, because only a worker has the items of a fan-out or a file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from flexiq_mp._model.memory import Allowance, check_bytes


class NeedsMemory(BaseException):
    """Ends a batch before an item that needs `size` bytes. That is no attempt at the item."""

    def __init__(self, size: int) -> None:
        self.size = size


class MemoryGuard:
    """Lets through those items that the running batch's allowance covers."""

    def __init__(self, memory: Callable[[Any], Any]) -> None:
        self._memory = memory
        self._allowance: Allowance | None = None

    def start_batch(self, allowance: Allowance | None) -> None:
        self._allowance = allowance

    def check(self, items: Iterable[Any]) -> None:
        """Raise `NeedsMemory` unless these items may run together."""
        if allowance := self._allowance:
            if allowance.covers_first:
                self._allowance = allowance._replace(covers_first=False)
            elif (size := sum(map(self._size_of, items))) > allowance.size:
                raise NeedsMemory(size)

    def wrap(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def checked(item: Any) -> Any:
            self.check((item,))
            return call(item)

        return checked

    def _size_of(self, item: Any) -> int:
        try:
            size = self._memory(item)
        except Exception as error:
            error.add_note("flexiq-mp: raised by the function that was given as memory=")
            raise
        return check_bytes("the result of the function given as memory=", size)
