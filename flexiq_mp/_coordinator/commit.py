"""One write of the coordinator to one store."""

from __future__ import annotations

import time
from collections.abc import Callable

from flexiq_mp._coordinator.active_run import ActiveRun
from flexiq_mp._coordinator.commands import ResultEvent
from flexiq_mp._model.records import Change
from flexiq_mp._scheduling.tracker import ReadyRange
from flexiq_mp._store import changes
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction


class Commit:
    """The changes of some runs of one store, and what may follow once they are written."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.changes: dict[ActiveRun, list[Change]] = {}
        self.events: dict[ActiveRun, list[ResultEvent]] = {}
        self.ready: dict[ActiveRun, list[ReadyRange]] = {}
        self.error: Exception | None = None
        self.seconds = 0.0

    def write(self, give_up: Callable[[], bool]) -> None:
        began = time.perf_counter()
        try:
            self.store.write_unless(give_up, self._apply)
        except Exception as error:
            self.error = error
        self.seconds = time.perf_counter() - began

    def _apply(self, tx: Transaction) -> None:
        for run, made in self.changes.items():
            changes.apply(tx, run.key, made)
