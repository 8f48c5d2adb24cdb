"""A flag that is set once, and that is safe to wait for under Ctrl-C.

An interrupted `Event.wait` can leave its lock held, and an interrupted `Thread.join` makes later
joins return at once.
"""

from __future__ import annotations

import contextlib
from queue import Empty, SimpleQueue


class Latch:
    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[SimpleQueue[None]] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in list(self._waiters):
            waiter.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        try:
            with contextlib.suppress(Empty):
                if not self.is_set:
                    waiter.get(timeout=timeout)
        finally:
            self._waiters.remove(waiter)
        return self.is_set
