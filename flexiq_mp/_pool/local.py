"""A pool of worker processes on this machine."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from functools import partial

from flexiq_mp import _platform
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._ipc.progress_page import FORGOTTEN
from flexiq_mp._model.memory import MemoryReading
from flexiq_mp._model.options import check_optional_integer
from flexiq_mp._platform.memory import MemoryGauge, private_memory
from flexiq_mp._pool.hazards import Hazards
from flexiq_mp._pool.process import DESCRIPTORS_PER_WORKER, SpawnedWorker
from flexiq_mp._pool.protocol import Batch, BatchResult, Listener, PoolRun
from flexiq_mp._pool.reactor import Reactor, Timer
from flexiq_mp._pool.supervisor import Supervisor

_OTHER_DESCRIPTORS = 128
_MAX_STARTS_PER_TURN = 4
_BLOB_DESCRIPTORS_PER_WORKER = 32  # Blobs may use a quarter, and are copied beyond that.
_FORGET_DELAY_SECONDS = 0.02  # The next batch, if it comes soon, takes the message along.
_MAX_FORGET_SECONDS = 2.0


def worker_count(workers: object) -> int | None:
    """Check the option `workers`. A negative one counts back, so that -1 is all usable CPUs."""
    count = check_optional_integer("workers", workers)
    return count if count is None or count >= 0 else max(1, _platform.usable_cpus() + 1 + count)


def thread_share(workers: int) -> int:
    """How many threads each of so many workers' native pools may have."""
    return max(1, _platform.usable_cpus() // max(1, workers))


class LocalPool:
    """A `Pool` with one `Supervisor` for each slot. A slot's first batch starts its worker.

    To start a process takes milliseconds. So only a few start in one turn of the reactor, and the
    workers that are running are served in between.
    """

    round_trip = 0.0
    allows_gaps = True

    def __init__(self, size: int) -> None:
        self._size = size
        self._hazards = Hazards()
        self._gauge = MemoryGauge()
        self._supervisors: list[Supervisor] = []
        self._forget_timer: Timer | None = None
        self._starts = 0  # in this turn
        self._unstarted: dict[int, list[Batch]] = {}  # the slots that wait for a later one
        self._spawned: list[SpawnedWorker] = []  # before the pool was opened

    def spawn(self, count: int, limits: Limits) -> None:
        """Start the first few workers on this thread, before `open` or `kill_spawned`."""
        with contextlib.suppress(OSError):  # The first batch will try again, and report it.
            for _ in range(min(count, self._size, _MAX_STARTS_PER_TURN)):
                self._spawned.append(SpawnedWorker(limits))

    def kill_spawned(self) -> None:
        """End the workers that `spawn` started, unless the pool has been opened."""
        while self._spawned:
            self._spawned.pop().discard()

    def open(self, reactor: Reactor, listener: Listener, limits: Limits) -> None:
        self._reactor = reactor
        self._listener = listener
        self._limits = limits
        self._supervisors = []
        self.grow_to(self._size)
        for supervisor in self._supervisors[: len(self._spawned)]:
            supervisor.adopt(self._spawned.pop())

    def grow_to(self, size: int) -> None:
        """Add slots to an open pool, until it has this many."""
        per_worker = DESCRIPTORS_PER_WORKER + _BLOB_DESCRIPTORS_PER_WORKER
        _platform.allow_descriptors(size * per_worker + _OTHER_DESCRIPTORS)
        self._size = size
        self._supervisors += [
            Supervisor(self._reactor, self._listener, self._limits, self._hazards, self._gauge)
            for _ in range(len(self._supervisors), size)
        ]

    def slots(self) -> Sequence[int]:
        return sorted(range(self._size), key=lambda slot: self._supervisors[slot].process is None)

    def read_memory(self) -> MemoryReading:
        private = {
            slot: private_memory(each.process.pid)
            for slot, each in enumerate(self._supervisors)
            if each.process
        }
        return MemoryReading(self._gauge.free(), private)

    def start_workers(self, count: int) -> None:
        for slot in range(min(count, self._size)):
            if not self._must_wait(slot):
                self._supervisors[slot].start_early()

    def send(self, slot: int, batch: Batch) -> None:
        if self._must_wait(slot):
            self._unstarted[slot].append(batch)
        else:
            self._supervisors[slot].send(batch)

    def stop(self, slot: int, batch: Batch) -> None:
        if batch in self._unstarted.get(slot, ()):
            self._unstarted[slot].remove(batch)
            if not self._unstarted[slot]:
                del self._unstarted[slot]
            outcome = BatchResult(True, returned=[(batch.start, batch.stop)])
            self._reactor.post(partial(self._listener.on_outcome, batch, outcome))
        else:
            self._supervisors[slot].stop(batch)

    def forget(self, run: PoolRun) -> None:
        self._hazards.forget(run)
        if pages := [page for each in self._supervisors if (page := each.forget(run))]:
            # Once its call has returned, a program may delete the store or a memmap's file.
            self._send_unsent()
            deadline = time.perf_counter() + _MAX_FORGET_SECONDS
            for page in pages:
                while page.words[FORGOTTEN] != run.spec.key and time.perf_counter() < deadline:
                    time.sleep(0.001)
        elif not (self._forget_timer and self._forget_timer.callback):
            self._forget_timer = self._reactor.call_later(_FORGET_DELAY_SECONDS, self._send_unsent)

    def pause_output(self, paused: bool) -> None:
        for supervisor in self._supervisors:
            supervisor.pause_output(paused)

    def stop_idle_workers(self) -> None:
        self._unstarted = {slot: batches for slot, batches in self._unstarted.items() if batches}
        for supervisor in self._supervisors:
            supervisor.stop_idle_workers()

    def close(self) -> None:
        self._unstarted.clear()
        for supervisor in self._supervisors:
            supervisor.close()
        while any(supervisor.leaving for supervisor in self._supervisors):
            self._reactor.turn()

    def _must_wait(self, slot: int) -> bool:
        """Tell whether the slot has no worker and may not start one now. If so, put it in line."""
        if self._supervisors[slot].process or (slot not in self._unstarted and self._may_start()):
            return False
        self._unstarted.setdefault(slot, [])
        return True

    def _may_start(self) -> bool:
        if not self._starts:
            self._reactor.post(self._start_next)
        self._starts += 1
        return self._starts <= _MAX_STARTS_PER_TURN

    def _start_next(self) -> None:
        self._starts = 0
        while self._unstarted and self._may_start():
            slot = next(iter(self._unstarted))
            self._supervisors[slot].start_early()
            for batch in self._unstarted.pop(slot):
                self._supervisors[slot].send(batch)

    def _send_unsent(self) -> None:
        for supervisor in self._supervisors:
            supervisor.send_unsent()
