"""The pool that runs batches on a Dask cluster, in slots that Dask tasks hold."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from distributed import Client

from flexiq_mp._ipc.messages import DEFAULT_HASH_SEED, HASH_SEED, Limits
from flexiq_mp._pool.dask import protocol
from flexiq_mp._pool.dask.cluster import Cluster, WorkerInfo
from flexiq_mp._pool.dask.remote_worker import PoisonDetector, RemoteWorker
from flexiq_mp._pool.dask.slot_tasks import Placement, SlotTasks
from flexiq_mp._pool.protocol import Batch, BatchResult, Listener, PoolRun, SlotDemand
from flexiq_mp._pool.reactor import Reactor
from flexiq_mp.errors import OptionError, PoolError

# A new slot costs a round through the scheduler, but others wait while we keep one.
_HOLD_SECONDS, _IDLE_SECONDS = 3.0, 0.25
_HANDOVER_SECONDS = 0.1  # for a new task to pass the scheduler, and reach a worker's queue
_REVIEW_SECONDS = 0.25
_BACKLOG_AFTER_SECONDS = 0.5
_MAX_PLACEHOLDERS, _PLACEHOLDERS_PER_SLOT = 1_000, 3
_NOTICE_AFTER_SECONDS = 5.0
_UNLISTED_SECONDS = 2.0  # A worker that retires is unlisted before it can hand its batches back.
_CLOSE_SECONDS = 1.0


@dataclasses.dataclass(eq=False, slots=True)
class _Slot:
    """A thread of a Dask worker, while the task `key` holds it."""

    number: int
    worker: RemoteWorker
    thread: int
    key: protocol.Key
    granted_at: float
    used_at: float
    successor: str | None = None  # the name of a task to put in line before this one ends
    batches: list[Batch] = dataclasses.field(default_factory=list)


class DaskPool:
    """A pool on a Dask cluster, in which a Dask task holds each slot.

    It serves one executor at a time, whose coordinator thread owns it, and it never closes the
    client. The options are those of `distributed.Client.submit`, and apply to each slot.

    Args:
        client: A running `distributed.Client`.
        resources: The worker resources that one slot takes, such as `{"GPU": 1}`.
        priority: The rank among Dask's waiting tasks. Higher goes first.
        workers: The addresses, names or hosts of the Dask workers to use.
        allow_other_workers: Treat `workers` as a preference.

    Example:
        with fq.Executor(pool=DaskPool(client, resources={"GPU": 1})) as executor:
            scores = fq.map(score, images, executor=executor)
    """

    def __init__(
        self,
        client: Client,
        *,
        resources: Mapping[str, float] | None = None,
        priority: float = 0,
        workers: str | Iterable[str | int] | None = None,
        allow_other_workers: bool = False,
    ) -> None:
        if not isinstance(client, Client):
            raise OptionError(f"DaskPool takes a distributed.Client, not {type(client).__name__}")
        self.round_trip = 0.0
        self.allows_gaps = False  # `RemoteWorker` accounts for whole ranges.
        self._client = client
        self._placement = Placement(resources, priority, workers, allow_other_workers)
        self._is_restricted = bool(self._placement.resources or self._placement.only_on)
        self._is_taken = False
        self._workers: dict[WorkerInfo, RemoteWorker] = {}
        self._slots: dict[int, _Slot] = {}
        self._offered: dict[int, _Slot] = {}  # The others only finish the batches that they have.
        self._granted: dict[
            protocol.Key, _Slot
        ] = {}  # also those given back, until their tasks end
        self._batch_slots: dict[Batch, _Slot] = {}
        self._runs: dict[int, PoolRun] = {}

    def open(self, reactor: Reactor, listener: Listener, limits: Limits) -> None:
        if self._is_taken:
            raise OptionError("this DaskPool serves another executor; make one for each")
        if self._client.status != "running":
            raise PoolError(f"the Dask client is {self._client.status}, not running")
        self._reactor, self._listener = reactor, listener
        self._is_taken = self._is_serving = True
        self._is_paused = self._has_ended = self._has_told = False
        self._listed: Mapping[str, int] | None = None
        self._threads = 0
        self._numbers: dict[tuple[str, int], int] = defaultdict(itertools.count().__next__)
        self._review_at = self._wanted_at = 0.0
        self._backlog_since = self._starved_since = math.inf
        self._timer = reactor.call_later(0, _wake)
        self._poison = PoisonDetector()
        # The caller's share of its own CPUs says nothing of the cluster's.
        limits = limits._replace(
            threads=1, hash_seed=os.environ.get(HASH_SEED) or DEFAULT_HASH_SEED
        )
        count_slots = self._placement.count_slots if self._is_restricted else None
        self._cluster = Cluster(self._client, count_slots, reactor, self)
        self._tasks = SlotTasks(
            self._client,
            self._cluster.name,
            limits,
            lambda *end: reactor.post(partial(self._on_task_done, *end)),
            self._cluster.fail,
        )

    @property
    def capacity(self) -> int:
        # If Dask gives more than we counted, it may have yet another.
        return self._threads if self._threads >= len(self._slots) else len(self._slots) + 1

    def slots(self) -> Sequence[int]:
        return list(self._offered)

    def reserve(self, measure: Callable[[], SlotDemand]) -> None:
        if not self._is_serving:
            return
        now, tasks, wanted = time.monotonic(), self._tasks, 0
        room = max(self.capacity, 1) - len(tasks.started)
        is_short = room > len(tasks.waiting) and all(s.batches for s in self._offered.values())
        if is_short or now >= self._review_at:
            demand = measure()
            wanted = 0 if self._is_paused else min(demand.slots, room)
            if wanted > len(tasks.waiting):
                self._request(wanted - len(tasks.waiting), demand.names[0])
            if now >= self._review_at:
                self._review(demand, now)
        is_in_use = wanted or tasks.waiting or tasks.started or tasks.placeholders
        if is_in_use and not self._timer.callback:
            self._timer = self._reactor.call_later(self._review_at - now, _wake)

    def send(self, slot: int, batch: Batch) -> None:
        self._runs[batch.task.job] = batch.job
        held = self._batch_slots[batch] = self._slots[slot]
        held.batches.append(batch)
        held.worker.send(held.thread, batch)

    def stop(self, slot: int, batch: Batch) -> None:
        if slot in self._slots:
            self._slots[slot].worker.stop(batch)

    def forget(self, run: PoolRun) -> None:
        self._runs.pop(run.spec.key, None)
        self._poison.forget(run.spec.key)
        for worker in self._workers.values():
            worker.forget(run)

    def pause_output(self, paused: bool) -> None:
        self._is_paused = paused
        for info in self._workers:
            info.channel.send(protocol.Pause(paused))

    def stop_idle_workers(self) -> None:
        for info in self._workers:
            info.channel.send(protocol.StopIdleWorkers())

    def close(self) -> None:
        self._stop_serving()
        self._cluster.close()
        while not self._has_ended:
            self._reactor.turn()
        # Dask's task stream leaves out a task that is dropped before it has finished.
        deadline = self._reactor.call_later(_CLOSE_SECONDS, _wake)
        while self._tasks.started and deadline.callback:
            self._reactor.turn()
        self._tasks.drop(*self._tasks.started)
        self._runs.clear()
        self._is_taken = False

    # What the cluster reports.

    def on_listed(self, threads: Mapping[str, int]) -> None:
        self._listed, self._threads = threads, sum(threads.values())
        if self._placement.only_on:  # They name the workers that there were.
            self._tasks.drop(*self._tasks.waiting)
        for info in self._workers:
            if info.address not in threads:
                self._reactor.call_later(_UNLISTED_SECONDS, partial(self._cut_off, info))

    def on_joined(self, info: WorkerInfo) -> None:
        if self._is_serving:
            self._workers[info] = RemoteWorker(info, self._reactor, self._on_outcome, self._poison)
            self.round_trip = statistics.median(each.round_trip for each in self._workers)
            info.channel.send(protocol.Pause(self._is_paused))

    def on_messages(self, info: WorkerInfo, messages: Sequence[object]) -> None:
        for message in messages:
            match message:
                case protocol.Answer(batch_id, result) if self._is_serving:
                    self._workers[info].on_answer(batch_id, result)
                case protocol.Printed(key, stream, text):
                    self._listener.on_output(self._runs.get(key or 0), stream, text)
                case protocol.Granted(thread, key) if self._is_serving:
                    self._on_granted(self._workers[info], thread, key)
                case protocol.Revoked(thread):
                    slot = self._slots.get(self._numbers[info.address, thread])
                    if slot and slot.worker.info is info:
                        self._take_away(slot)

    def on_left(self, info: WorkerInfo) -> None:
        if worker := self._workers.pop(info, None):
            for number in [number for number, slot in self._slots.items() if slot.worker is worker]:
                self._offered.pop(number, None)
                del self._slots[number]
            # Dask would run them again, or keep them for ever if they may run only there.
            self._tasks.drop(*(key for key, slot in self._granted.items() if slot.worker is worker))
            worker.on_loss()

    def on_failed(self, reason: str) -> None:
        if self._is_serving:
            self._stop_serving()
            error = PoolError(f"{reason}. A stored run can be resumed, on Dask or locally")
            self._listener.on_lost(error)

    def on_ended(self) -> None:
        self._has_ended = True

    def _on_task_done(
        self, key: protocol.Key, cancelled: bool, error: BaseException | None
    ) -> None:
        self._tasks.drop(key)
        if (slot := self._granted.pop(key, None)) and cancelled:
            self._take_away(slot)
        elif slot:
            self._withdraw(slot)  # Its worker may be lost, which a stopped batch would not count.
        if error:
            self._cluster.fail(f"the Dask task for a slot failed: {error!r}")

    def _on_granted(self, worker: RemoteWorker, thread: int, key: protocol.Key) -> None:
        number, now = self._numbers[worker.info.address, thread], time.monotonic()
        # The number is still in use if this agent follows one whose loss we have yet to notice.
        if number not in self._slots and self._tasks.claim(key):
            slot = _Slot(number, worker, thread, key, now, now)
            self._slots[number] = self._offered[number] = self._granted[key] = slot
            self._has_told, self._starved_since = False, math.inf
        else:
            worker.info.channel.send(protocol.Release(thread))

    def _on_outcome(self, batch: Batch, result: BatchResult) -> None:
        if result.final:
            slot = self._batch_slots.pop(batch)
            slot.batches.remove(batch)
            slot.used_at = time.monotonic()
            if slot.number not in self._offered:
                self._withdraw(slot)
        self._listener.on_outcome(batch, result)

    def _request(self, count: int, name: str) -> None:
        options, listed = self._placement.options, self._listed or {}
        warm = [info.address for info in self._workers]
        threads = sum(listed.get(address, 0) for address in warm)
        if self._placement.only_on:
            # Dask would take the name of a worker that has yet to join for that of a whole host.
            if not (allowed := [address for address in listed if listed[address]]):
                return
            options = self._placement.options_for(allowed)
        elif "workers" not in options and len(self._slots) + count <= threads < self._threads:
            # On any other Dask worker, a small call would wait for a process to start.
            options = self._placement.options_for(warm)
        self._tasks.request(count, name, options)

    def _review(self, demand: SlotDemand, now: float) -> None:
        """Give back the slots whose time is up, and tell Dask and the user of what waits."""
        self._review_at, tasks = now + _REVIEW_SECONDS, self._tasks
        groups = {tasks.group_for(name) for name in demand.names}
        for slot in list(self._offered.values()):
            is_misnamed = demand.names and slot.key[0] not in groups
            is_idle = not slot.batches and now - slot.used_at > _IDLE_SECONDS
            limit = _IDLE_SECONDS if is_misnamed else _HOLD_SECONDS
            if is_idle or now - slot.granted_at > limit:
                if demand.names and not is_idle and self._placement.priority > 0:
                    slot.successor = demand.names[0]
                self._withdraw(slot)
        if demand.slots:
            self._wanted_at = now
        elif now - self._wanted_at > _IDLE_SECONDS:
            tasks.drop(*tasks.waiting)
        may_grow = demand.batches and not (self._is_paused or self._placement.only_on)
        self._backlog_since = min(self._backlog_since, now) if may_grow else math.inf
        is_lasting = now - self._backlog_since > _BACKLOG_AFTER_SECONDS
        tasks.show_backlog(self._count_placeholders(demand) if is_lasting else 0, demand.names)
        is_starved = demand.slots and not (self._slots or self._is_paused)
        self._starved_since = min(self._starved_since, now) if is_starved else math.inf
        if is_starved and self._listed is not None and not self._threads:
            self._tell("has no worker that fits the pool" if self._listed else "has no workers")
        elif now - self._starved_since > _NOTICE_AFTER_SECONDS:
            self._tell("has no worker that is free and answers")

    def _count_placeholders(self, demand: SlotDemand) -> int:
        """Count the slots, each held for its full time, that the waiting work would take."""
        modest = _PLACEHOLDERS_PER_SLOT * max(self.capacity, 1)
        count = max(math.ceil(demand.seconds / _HOLD_SECONDS), 0 if demand.is_known else modest)
        if count <= self.capacity:
            return 0  # It will be done before another worker could start.
        return min(count, demand.batches, max(modest, _MAX_PLACEHOLDERS))

    def _tell(self, lack: str) -> None:
        if not self._has_told:
            self._has_told = True
            line = f"flexiq-mp: the Dask cluster at {self._cluster.address} {lack}; waiting\n"
            self._listener.on_output(None, 2, line)

    def _withdraw(self, slot: _Slot) -> None:
        """Give a slot no further batch, and end its task if it has none."""
        if self._slots.get(slot.number) is not slot:
            return
        self._offered.pop(slot.number, None)
        if slot.batches:
            return
        del self._slots[slot.number]
        release = partial(slot.worker.info.channel.send, protocol.Release(slot.thread))
        if slot.successor:
            # Else the thread would go to whichever task waits there, however low its priority.
            options = self._placement.options_for([slot.worker.info.address])
            self._tasks.request(1, slot.successor, options)
            self._reactor.call_later(_HANDOVER_SECONDS, release)
        else:
            release()

    def _take_away(self, slot: _Slot) -> None:
        """End a slot that Dask wants back. Its items run elsewhere, and lose no attempt."""
        slot.successor = None
        self._tasks.drop(slot.key)
        self._withdraw(slot)
        for batch in list(slot.batches):
            slot.worker.stop(batch)

    def _cut_off(self, info: WorkerInfo) -> None:
        if info.address not in (self._listed or {}):
            info.channel.abort()

    def _stop_serving(self) -> None:
        self._is_serving = False
        self._tasks.drop(*self._tasks.waiting)
        self._tasks.show_backlog(0, ())
        for worker in self._workers.values():
            worker.silence()
        for held in (self._workers, self._slots, self._offered, self._granted, self._batch_slots):
            held.clear()


def _wake() -> None:
    """Do nothing, since the coordinator calls `reserve` after every turn."""
