"""A small event loop, which waits for channels, pipes, timers and calls from other threads."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import selectors
import time
from collections import deque
from collections.abc import Callable

from flexiq_mp._platform import channel, selector

Source = channel.Channel | channel.Pipe

_MAX_WAIT_SECONDS = 86_400.0
_MAX_CANCELLED_TIMERS = 1_000


class Timer:
    """A call that is due later. Its `callback` is None once it has run or been cancelled."""

    __slots__ = ("callback", "due")

    def __init__(self, due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Reactor:
    """An event loop, owned by the thread that calls `turn`. Other threads may only `post`."""

    def __init__(self) -> None:
        self._selector = selector.Selector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._sweep_at = _MAX_CANCELLED_TIMERS
        self._tie_breaker = itertools.count()
        self._posted: deque[Callable[[], object]] = deque()
        self._is_waiting = False
        self._wakes_at = math.inf

    def post(self, callback: Callable[[], object], *, urgent: bool = True) -> None:
        """Have the reactor's thread call back. What is not urgent waits for its next turn."""
        self._posted.append(callback)
        if urgent and self._is_waiting:
            self._selector.wake()

    def turns_within(self, seconds: float) -> bool:
        """Tell whether what has been posted will be seen so soon, even without a wake-up."""
        return not self._is_waiting or self._wakes_at <= time.monotonic() + seconds

    def watch(self, source: Source, callback: Callable[[int], object]) -> None:
        """Call back, with the selector's events, whenever the source can be read."""
        self._selector.register(source, selectors.EVENT_READ, callback)

    def watch_writing(self, source: Source, wanted: bool) -> None:
        """Set whether a watched source's callback also runs when it can be written."""
        key = self._selector.get_key(source)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        self._selector.modify(source, events, key.data)

    def unwatch(self, source: Source) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(source)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if len(self._timers) > self._sweep_at:
            self._timers = sorted(
                (due, tie, timer) for due, tie, timer in self._timers if timer.callback
            )
            self._sweep_at = 2 * len(self._timers) + _MAX_CANCELLED_TIMERS
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, (timer.due, next(self._tie_breaker), timer))
        return timer

    def turn(self, on_wake: Callable[[], object] | None = None) -> None:
        """Wait for something to happen, and call back. Sources go before timers."""
        timeout = self._time_to_next()
        self._wakes_at = math.inf if timeout is None else time.monotonic() + timeout
        # Set before `_posted` is read, so that a late `post` is either seen or wakes us up.
        self._is_waiting = True
        ready = self._selector.select(0 if self._posted else timeout)
        self._is_waiting = False
        if on_wake:
            on_wake()
        watched = self._selector.get_map()
        for key, events in ready:
            if watched.get(key.fd) is key:  # An earlier callback may have closed it.
                key.data(events)
        for _ in range(len(self._posted)):
            self._posted.popleft()()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            _, _, timer = heapq.heappop(self._timers)
            if callback := timer.callback:
                timer.callback = None
                callback()

    def close(self) -> None:
        self._selector.close()
        self._timers.clear()
        self._posted.clear()

    def _time_to_next(self) -> float | None:
        while self._timers:
            due, _, timer = self._timers[0]
            if timer.callback is not None:
                return min(due - time.monotonic(), _MAX_WAIT_SECONDS)
            heapq.heappop(self._timers)
        return None
