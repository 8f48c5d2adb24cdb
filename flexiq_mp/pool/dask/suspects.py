"""Finds the item that keeps taking machines down, without charging any other."""

from __future__ import annotations

from collections import defaultdict

from flexiq_mp.channel.messages import TaskSpec

_LOSSES_TO_RUN_SINGLY = 2  # One loss is ordinary, and must not slow the run down.
_LOSSES_TO_BLAME = 3


class Suspects:
    """The unfinished items that were on machines when those were lost."""

    def __init__(self) -> None:
        self._spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)  # by job

    def note_loss(self, task: TaskSpec, start: int, stop: int) -> None:
        self._spans[task.job].append((task.key, start, stop))

    def losses(self, task: TaskSpec, at: int) -> int:
        spans = self._spans.get(task.job, ())
        return sum(key == task.key and start <= at < stop for key, start, stop in spans)

    def safe_stop(self, task: TaskSpec, start: int, stop: int) -> int:
        """Where to cut a batch, so that a suspect is the only item in its own."""
        edges = [low for _, low, _ in self._spans.get(task.job, ()) if start < low < stop]
        for at in sorted([start, *edges]):
            if self.losses(task, at) >= _LOSSES_TO_RUN_SINGLY:
                return max(at, start + 1)
        return stop

    def is_prime(self, task: TaskSpec, at: int) -> bool:
        """Whether the item has to have a machine to itself, and is to blame if that is lost."""
        return self.losses(task, at) >= _LOSSES_TO_BLAME

    def convict(self, task: TaskSpec, at: int) -> None:
        """This item explains the losses, so the others may run at full speed again."""
        self._spans[task.job] = [(task.key, at, at + 1)] * self.losses(task, at)

    def forget(self, job: int) -> None:
        self._spans.pop(job, None)
