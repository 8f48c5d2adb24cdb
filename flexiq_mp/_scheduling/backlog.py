"""The runs that wait in a receiver without being loaded. Thousands may, so an entry is small."""

from __future__ import annotations

import heapq
from typing import Any

Rank = tuple[int, int]  # minus the priority, then the age; the least goes first
Entry = tuple[int, int, Any, Any]  # a rank, the run's key, and what opens its files, if it has any

MAX_OPEN_FILES = 16  # Each holds descriptors, a thread and a read-ahead of rows.


class Backlog:
    """One line of waiting runs, by priority and then age.

    A run is due when few enough loaded ones are ahead of it. One that has files to open also waits
    while `MAX_OPEN_FILES` such runs that are ahead of it are unfinished.
    """

    def __init__(self) -> None:
        self._lines: dict[bool, list[Entry]] = {False: [], True: []}
        self._cancelled: set[object] = set()
        self._open_files: dict[object, Rank] = {}

    def add(self, rank: Rank, key: object, open_files: Any) -> None:
        heapq.heappush(self._lines[open_files is not None], (*rank, key, open_files))

    def forget(self, key: object, *, is_waiting: bool) -> None:
        """Drop a run that has ended."""
        self._open_files.pop(key, None)
        if is_waiting:
            self._cancelled.add(key)

    def head(self) -> Entry | None:
        """The first run that nothing here holds back."""
        heads = []
        for has_files, line in self._lines.items():
            while line and line[0][2] in self._cancelled:
                self._cancelled.remove(heapq.heappop(line)[2])
            if line:
                rank = line[0][:2]
                ahead = sum(each < rank for each in self._open_files.values()) if has_files else 0
                if ahead < MAX_OPEN_FILES:
                    heads.append(line[0])
        return min(heads, default=None)

    def pop(self, head: Entry) -> None:
        priority, age, key, open_files = head
        heapq.heappop(self._lines[open_files is not None])
        if open_files:
            self._open_files[key] = priority, age
