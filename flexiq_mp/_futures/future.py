"""The future that `submit` returns."""

from __future__ import annotations

import _thread
import concurrent.futures
import threading
import weakref
from concurrent.futures._base import FINISHED, PENDING
from functools import partial
from typing import Any, Protocol, cast

from flexiq_mp._platform.sync import NEEDS_SLICES, wait_in_slices


class Owner(Protocol):
    """What a future needs of its run."""

    def cancel(self, start: int, stop: int) -> None: ...

    def has_started(self, index: int) -> bool: ...


class _Condition(_thread.RLock):  # type: ignore[misc]
    """The part of `threading.Condition` that a future uses.

    That class is written in Python, and takes a quarter of a small future's time.
    """

    _sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> bool:
        sleeper, lock = _thread.allocate_lock(), cast(Any, self)
        sleeper.acquire()
        self._sleepers += (sleeper,)
        depth = lock._release_save()
        try:
            return wait_in_slices(
                lambda seconds: sleeper.acquire(timeout=-1 if seconds is None else max(seconds, 0)),
                timeout,
            )
        finally:
            lock._acquire_restore(depth)
            self._sleepers = tuple(each for each in self._sleepers if each is not sleeper)

    def notify_all(self) -> None:
        if sleepers := self._sleepers:
            self._sleepers = ()
            for sleeper in sleepers:
                sleeper.release()


class _SlicedWaiters(list[Any]):
    """A future's waiters, which `concurrent.futures.wait` and `as_completed` add to."""

    def append(self, waiter: Any) -> None:
        if "wait" not in vars(event := waiter.event):
            proxy: Any = weakref.proxy(event)
            event.wait = partial(wait_in_slices, partial(threading.Event.wait, proxy))
        super().append(waiter)


class Future(concurrent.futures.Future[Any]):
    """A future whose `cancel` and `running` ask the coordinator, which alone knows."""

    _run: Owner | None = None  # until it is done
    _index = 0

    def __init__(self) -> None:
        # What the base class sets, but with a cheaper condition.
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = _SlicedWaiters() if NEEDS_SLICES else []
        self._done_callbacks: list[Any] = []

    def cancel(self) -> bool:
        if run := self._run:
            run.cancel(self._index, self._index + 1)
        return self.cancelled()

    def running(self) -> bool:
        run = self._run
        return run is not None and run.has_started(self._index) and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        if self._state == FINISHED and self._exception is None:  # The state is set last.
            return self._result
        try:
            value = super().result(timeout)
            # Older Pythons overlook an exception that is false, such as one whose length is 0.
            if self._exception is not None:
                raise self._exception
            return value
        finally:
            del self  # An exception's traceback would keep this future in a cycle.

    def _set_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()
