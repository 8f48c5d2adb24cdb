"""Plans the tasks that fold a node's values into one total, in the order of `fold_tree`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from flexiq_mp._model.fold_tree import subtree_at
from flexiq_mp._model.ranges import IndexSet, Span

TASK_BYTES = 8 << 20  # So many bytes of values are folded without waiting for their range's end.
_MIN_TOTALS_TO_MERGE = 4  # before a subtree is whole; each task also pickles its total anew


class FoldPlan:
    """Knows which values and totals there are, and which spans can be folded next.

    Each total covers the start of a range or subtree, up to the end of a value or of a child. A
    task joins such a total with what follows it, and its own total replaces those that it joined.
    """

    def __init__(self, values: Iterable[Span], totals: Iterable[Span], count: int | None) -> None:
        """`count` is None while more values may come. No total may cover a missing value."""
        self.tasks: dict[int, Span] = {}  # those that wait or run, by number
        self._values = IndexSet(values)
        self._totals = dict(totals)
        self._count = count
        self._covered = IndexSet(self._totals.items())
        self._busy: set[int] = set()  # where tasks start
        self._waiting_bytes: Counter[int] = Counter()  # by the start of the range
        self._numbers = itertools.count()
        self._new: list[int] = []
        for start, stop in self._values:
            self._plan_ranges(start, stop)

    @property
    def is_done(self) -> bool:
        return self._totals.get(0, 0) == self._count

    @property
    def unfolded(self) -> int:
        """How many values wait for nothing but a task that is planned or running."""
        count = 0
        for start, _ in self.tasks.values():
            reached = self._totals.get(start, start)
            if reached in self._values:
                count += max(
                    0, min(subtree_at(start)[1], self._values.around(reached)[1]) - reached
                )
        return count

    def take_new_tasks(self) -> list[int]:
        new, self._new = self._new, []
        return new

    def add_values(self, start: int, stop: int, size: int = 0, *, is_total: bool = False) -> None:
        """Note values of `size` bytes. With `is_total`, their worker has already folded them."""
        self._values.add(start, stop)
        if is_total and start:  # The total from 0 is left to a task, as the result is read there.
            self._add_total(start, stop)
        else:
            self._waiting_bytes[subtree_at(start)[0]] += size
        self._plan_ranges(start, stop)

    def seal(self, count: int) -> None:
        if self._count is None:
            self._count = count
            self._plan_ranges(max(0, count - 1), count)

    def shorten(self, task: int, stop: int) -> None:
        """Let a task end early, as its values are large. The next one goes on from there."""
        start, planned = self.tasks[task]
        if stop < planned:
            self.tasks[task] = start, stop
            self._waiting_bytes[start] += TASK_BYTES

    def finish(self, task: int) -> Span:
        """Note a task's total, and return what it covers."""
        start, stop = self.tasks.pop(task)
        self._busy.remove(start)
        self._add_total(start, stop)
        self._plan_from(start)
        return start, stop

    def _add_total(self, start: int, stop: int) -> None:
        joined = start
        while joined < stop and joined in self._totals:
            joined = self._totals.pop(joined)
        self._totals[start] = stop
        self._covered.add(start, stop)

    def _plan_ranges(self, start: int, stop: int) -> None:
        while start < stop:
            self._plan_from(start)
            start = subtree_at(start)[1]

    def _plan_from(self, index: int) -> None:
        """Plan a task for the smallest subtree around this index that is not folded yet."""
        height = 0
        while not self.is_done:
            start, stop = self._subtree(index, height)
            if start in self._busy:
                return
            # A subtree that is covered, but starts no total, lies inside a larger one's.
            reached = self._totals.get(start, stop if start in self._covered else start)
            if reached < stop:
                is_range = height == 0
                end = self._range_end(start, stop) if is_range else self._merge_end(start, height)
                if end:
                    self._add_task(start, end)
                return
            self._waiting_bytes.pop(start, None)
            height += 1

    def _subtree(self, index: int, height: int) -> Span:
        start, stop = subtree_at(index, height)
        return start, stop if self._count is None else min(stop, self._count)

    def _range_end(self, start: int, stop: int) -> int | None:
        """Return up to where a range's values are worth a task now."""
        reached = self._totals.get(start, start)
        if reached not in self._values:
            return None
        end = min(stop, self._values.around(reached)[1])
        if end < stop and self._waiting_bytes[start] < TASK_BYTES:
            return None
        self._waiting_bytes.pop(start, None)
        return end

    def _merge_end(self, start: int, height: int) -> int | None:
        """Return up to where the totals of a subtree's children are worth a task now."""
        stop, reached, count = self._subtree(start, height)[1], start, 0
        while reached < stop and reached not in self._busy:
            end = self._totals.get(reached, reached)
            if end < self._subtree(reached, height - 1)[1]:
                break
            reached, count = end, count + 1
        return reached if reached == stop or count >= _MIN_TOTALS_TO_MERGE else None

    def _add_task(self, start: int, stop: int) -> None:
        number = next(self._numbers)
        self.tasks[number] = start, stop
        self._busy.add(start)
        self._new.append(number)
