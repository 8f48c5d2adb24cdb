"""A request: the tasks of one node that are ready to run."""

from __future__ import annotations

from collections import deque
from typing import Any

from flexiq_mp.options import TaskOptions
from flexiq_mp.scheduling.ranges import IndexSet
from flexiq_mp.scheduling.sizing import BatchSizer

Rank = tuple[int, int]  # minus the priority, then the age; the least goes first


class Request:
    """`owner` is whatever the caller needs to find its node again."""

    def __init__(self, owner: Any, options: TaskOptions, partition_key: str | None) -> None:
        self.owner = owner
        self.queue = options.queue
        self.priority = options.priority
        self.partition_key = partition_key
        self.sizer = BatchSizer()
        self.waiting = IndexSet()  # in the receiver's buffer
        self.rank: Rank | None = None  # its place there, if it has one
        self.divisible = False
        self.closed = False
        # Each feed has its own age, or an endless input would starve every later request.
        self._ages: deque[tuple[int, int]] = deque()

    def note_feed(self, stop: int, age: int) -> None:
        if not self._ages or stop > self._ages[-1][0]:
            self._ages.append((stop, age))

    def current_rank(self) -> Rank | None:
        if not self.waiting:
            return None
        while len(self._ages) > 1 and self._ages[0][0] <= self.waiting.first[0]:
            self._ages.popleft()
        return -self.priority, self._ages[0][1]
