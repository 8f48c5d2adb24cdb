"""Tells a throw-away store, now and then, what its reader has finished with."""

from __future__ import annotations

import functools

from flexiq_mp.api.host import Launch
from flexiq_mp.coordinator.active import ActiveRun
from flexiq_mp.scheduling.ranges import IndexSet, Span

_AFTER_PIECES = 16
_AFTER_ITEMS = 4_096


class Freeing:
    """Frees items, and with `outcomes` their results and failures too."""

    def __init__(self, launch: Launch, *, outcomes: bool) -> None:
        self.outcomes = outcomes
        self._launch = launch
        self._unfreed = IndexSet()
        self._pieces = 0
        self._used_up = IndexSet()  # the coordinator's thread's

    def add(self, start: int, stop: int, *, is_large: bool = False) -> None:
        self._unfreed.add(start, stop)
        self._pieces += 1
        if is_large or self._pieces >= _AFTER_PIECES or len(self._unfreed) >= _AFTER_ITEMS:
            self.flush(urgent=is_large)

    def flush(self, *, urgent: bool = False) -> None:
        spans, self._unfreed, self._pieces = list(self._unfreed), IndexSet(), 0
        if spans:
            self._launch.tell(functools.partial(self._free, spans), urgent=urgent)

    def _free(self, spans: list[Span], run: ActiveRun) -> None:
        for span in spans:
            if self.outcomes:
                run.tracker.release(run.only_node, span)
            else:
                self._used_up.add(*span)
                run.tracker.drop_items(run.only_node, span, self._used_up.around(span[0]))
