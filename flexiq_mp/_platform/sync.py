"""Waits that Ctrl-C can end, and helpers for threads where the standard library's are unsafe.

On Windows neither Ctrl-C nor Jupyter's interrupt ends a wait for a lock. So there the main thread
waits in slices, between which Python raises `KeyboardInterrupt`.
"""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from queue import Empty
from typing import Generic, TypeVar

T = TypeVar("T")

NEEDS_SLICES = sys.platform == "win32"
_SLICE_SECONDS = 0.1


def wait_in_slices(wait: Callable[[float | None], bool], timeout: float | None = None) -> bool:
    """Call `wait(seconds)` until it returns True or the time is up, and return its answer."""
    if not NEEDS_SLICES or threading.current_thread() is not threading.main_thread():
        return wait(timeout)
    deadline = math.inf if timeout is None else time.perf_counter() + timeout
    while not wait(max(0.0, min(_SLICE_SECONDS, deadline - time.perf_counter()))):
        if time.perf_counter() >= deadline:
            return False
    return True


if sys.platform == "win32":

    class SimpleQueue(queue.SimpleQueue[T]):
        """A queue whose `get` can be interrupted."""

        def get(self, block: bool = True, timeout: float | None = None) -> T:
            taken: list[T] = []

            def take(seconds: float | None) -> bool:
                # With `suppress`, Ctrl-C would strike in its exit, and show `Empty` as its context.
                try:
                    taken.append(queue.SimpleQueue.get(self, block, seconds))
                except Empty:
                    return False
                return True

            if not wait_in_slices(take, timeout if block else 0):
                raise Empty
            return taken[0]

else:
    SimpleQueue = queue.SimpleQueue


class Latch:
    """A flag that is set once, and that is safe to wait for under Ctrl-C.

    An interrupted `Event.wait` can leave its lock held, and an interrupted `Thread.join` makes
    later joins return at once.
    """

    __slots__ = ("_waiters", "is_set")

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


class WeakBag(Generic[T]):
    """A weak set that one thread can list while another adds to it, unlike a `WeakSet`."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def members(self) -> list[T]:
        found = [reference() for reference in self._members.valuerefs()]
        return [member for member in found if member is not None]

    def take_all(self) -> list[T]:
        """Remove the members, and return them."""
        members = self.members()
        for member in members:
            self._members.pop(id(member), None)
        return members
