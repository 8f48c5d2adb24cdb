"""A pool without processes: the thread that waits for a run is given its batches to do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from flexiq_mp._ipc.messages import BatchReport, Limits
from flexiq_mp._ipc.progress_page import ProgressPage
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.records import INITIALIZER_READS
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._pool.in_flight import InFlightBatch
from flexiq_mp._pool.protocol import Batch, Listener, PoolRun
from flexiq_mp._pool.reactor import Reactor
from flexiq_mp._worker.loops import loop_class
from flexiq_mp._worker.task import LoadedTask, file_tracker_for


class InlineOwner(Protocol):
    """What the inline pool needs of a job's owner."""

    serializer: Serializer

    @property
    def live_functions(self) -> Mapping[str, Any]: ...

    def run_on_caller(self, work: Callable[[], None]) -> None: ...


class _InlineFlight(InFlightBatch):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, seq=1)
        self.cell = ProgressPage()


class InlinePool:
    round_trip = 0.0
    allows_gaps = True

    def __init__(self) -> None:
        self._flights: dict[Batch, _InlineFlight] = {}
        self._tasks: dict[PoolRun, dict[int, LoadedTask]] = {}

    def open(self, reactor: Reactor, listener: Listener, limits: Limits) -> None:
        self._reactor = reactor
        self._listener = listener

    def slots(self) -> Sequence[int]:
        return (0,)

    def send(self, slot: int, batch: Batch) -> None:
        flight = self._flights[batch] = _InlineFlight(batch)
        owner: InlineOwner = batch.job.owner
        owner.run_on_caller(partial(self._work, flight, self._tasks.setdefault(batch.job, {})))

    def stop(self, slot: int, batch: Batch) -> None:
        if flight := self._flights.get(batch):
            flight.cell.revoke(sys.maxsize)
            self._reactor.post(partial(self._hear, flight, None))

    def forget(self, job: PoolRun) -> None:
        self._tasks.pop(job, None)

    def pause_output(self, paused: bool) -> None:
        """Tasks write to the caller's own streams."""

    def stop_idle_workers(self) -> None:
        """There is no worker to let go."""

    def close(self) -> None:
        self._flights.clear()
        self._tasks.clear()

    def _work(self, flight: _InlineFlight, tasks: dict[int, LoadedTask]) -> None:
        """On the caller's thread."""
        if flight.cell.is_revoked(flight.seq):
            return
        batch, owner = flight.batch, flight.batch.job.owner
        spec = batch.task

        def send(report: BatchReport) -> None:
            self._reactor.post(partial(self._hear, flight, report))

        try:
            if spec.key not in tasks:
                if files := file_tracker_for(spec):
                    files.inherit(owner.live_functions.get(INITIALIZER_READS, {}))
                tasks[spec.key] = LoadedTask(
                    spec,
                    owner.serializer,
                    owner.live_functions.get(spec.step),
                    files,
                    owner.live_functions.get(FOLD),
                )
        except Exception as error:
            fatal = ErrorRecord("WorkerStartError", f"{spec.step!r} could not be loaded: {error}")
            send(BatchReport(batch.start, final=True, fatal=fatal))
            return
        order = batch.message(flight.seq, batch.blocks)
        run = loop_class(order)(tasks[spec.key], order, flight.cell, send, None, KeyboardInterrupt)
        try:
            run.run()
        finally:
            run.report(final=True)

    def _hear(self, flight: _InlineFlight, report: BatchReport | None) -> None:
        if self._flights.pop(flight.batch, None):
            outcome = flight.absorb(report) if report else flight.abandon()
            self._listener.on_outcome(flight.batch, outcome)
