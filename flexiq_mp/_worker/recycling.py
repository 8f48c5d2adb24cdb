"""Decides when a worker is replaced, by its count of items or by its memory."""

from __future__ import annotations

import time

from flexiq_mp._ipc.messages import Limits

_MEMORY_CHECK_SECONDS = 0.001


class RecyclePolicy:
    """Checks one worker against the `max_tasks` and `max_memory` of its limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tasks = 0
        self._next_check = 0.0
        if limits.max_memory is not None:
            import psutil

            self._process = psutil.Process()

    def after_item(self) -> bool:
        """Count an item, and tell whether the worker should now exit."""
        self._tasks += 1
        if self._tasks == self._limits.max_tasks:
            return True
        if self._limits.max_memory is None or time.perf_counter() < self._next_check:
            return False
        self._next_check = time.perf_counter() + _MEMORY_CHECK_SECONDS
        return self._process.memory_info().rss > self._limits.max_memory
