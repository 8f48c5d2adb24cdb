"""Keeps account of the batches on one Dask worker, and finds the item that kills workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from flexiq_mp._ipc.messages import CallerEnvironment, RunBatch, TaskSpec
from flexiq_mp._model.payloads import ErrorRecord, FailedAttempt
from flexiq_mp._pool.dask import protocol
from flexiq_mp._pool.dask.cluster import WorkerInfo
from flexiq_mp._pool.protocol import Batch, BatchResult, PoolRun
from flexiq_mp._pool.reactor import Reactor
from flexiq_mp._pool.sent_cache import SentCache

_LOSSES_TO_RUN_SINGLY = 2  # One loss is ordinary, and must not slow the run down.
_LOSSES_TO_BLAME = 3


class PoisonDetector:
    """Finds an item that takes down whole Dask workers, from what each had when it was lost.

    After two losses an item or group gets a batch to itself, and after three a worker. The
    coordinator's thread owns this object.
    """

    def __init__(self) -> None:
        self._spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)  # by run

    def note_loss(self, task: TaskSpec, start: int, stop: int) -> None:
        self._spans[task.job].append((task.key, start, stop))

    def losses(self, task: TaskSpec, at: int) -> int:
        """Count the Dask workers that were lost while they had this item."""
        spans = self._spans.get(task.job, ())
        return sum(key == task.key and start <= at < stop for key, start, stop in spans)

    def safe_stop(self, batch: Batch) -> int:
        """Return where to cut a batch, so that a suspect's group is the only one in its own."""
        task, start, stop = batch.task, batch.start, batch.stop
        edges = [low for _, low, _ in self._spans.get(task.job, ()) if start < low < stop]
        for at in sorted([start, *edges]):
            if self.losses(task, at) >= _LOSSES_TO_RUN_SINGLY:
                return max(batch.group_of(at)[0], batch.group_of(start)[1])
        return stop

    def is_suspect(self, task: TaskSpec, at: int) -> bool:
        """Tell whether the item must run alone on a worker, and fails if that is lost."""
        return self.losses(task, at) >= _LOSSES_TO_BLAME

    def confirm(self, task: TaskSpec, at: int) -> None:
        """Put the run's losses down to this item, so that the others run at full speed again."""
        self._spans[task.job] = [(task.key, at, at + 1)] * self.losses(task, at)

    def forget(self, run: int) -> None:
        self._spans.pop(run, None)


_STOP_SECONDS = 2.0  # A frozen worker must not hold up a cancel until Dask gives up on it.


@dataclasses.dataclass(eq=False, slots=True)
class _RemoteBatch:
    """A batch, and its items that are still unaccounted for."""

    batch: Batch
    thread: int
    start: int
    stop: int
    run_alone: bool
    is_stopped: bool = False


class RemoteWorker:
    """The pool's side of one Dask worker: what it was sent, and what it has yet to answer.

    The coordinator's thread owns it.
    """

    def __init__(
        self,
        info: WorkerInfo,
        reactor: Reactor,
        on_outcome: Callable[[Batch, BatchResult], None],
        poison: PoisonDetector,
    ) -> None:
        self.info = info
        self._reactor = reactor
        self._on_outcome = on_outcome
        self._poison = poison
        self._sent_cache = SentCache()
        self._batch_ids = itertools.count()
        self._sent: dict[int, _RemoteBatch] = {}
        self._given_up: set[int] = set()  # returned, though they may still occupy their slots
        # These wait for given-up batches to end, or for a suspect to run alone.
        self._waiting: deque[_RemoteBatch] = deque()
        self._pending: deque[tuple[Batch, BatchResult]] = deque()

    def send(self, thread: int, batch: Batch) -> None:
        stop = self._poison.safe_stop(batch)
        if stop < batch.stop:
            self._emit_later(batch, BatchResult(False, returned=[(stop, batch.stop)]))
        is_suspect = self._poison.is_suspect(batch.task, batch.start)
        self._waiting.append(_RemoteBatch(batch, thread, batch.start, stop, is_suspect))
        self._send_waiting()

    def stop(self, batch: Batch) -> None:
        for batch_id, remote in self._sent.items():
            if remote.batch is batch and not remote.is_stopped:
                remote.is_stopped = True
                self.info.channel.send(protocol.Stop(batch_id))
                self._reactor.call_later(_STOP_SECONDS, partial(self._give_up, batch_id))
        for remote in [remote for remote in self._waiting if remote.batch is batch]:
            self._waiting.remove(remote)
            self._emit_later(batch, _returned(remote))
        self._send_waiting()

    def forget(self, run: PoolRun) -> None:
        self._sent_cache.forget(run.spec.key)
        if messages := self._sent_cache.take_unsent():
            self.info.channel.send(*messages)

    def on_answer(self, batch_id: int, result: BatchResult) -> None:
        if batch_id in self._given_up:
            if result.final:
                self._given_up.remove(batch_id)
                self._send_waiting()
            return
        remote = self._sent[batch_id]
        if result.final:
            del self._sent[batch_id]
            self._send_waiting()
        else:
            remote.start += sum(b.stop - b.start for b in result.results) + len(result.faults)
            remote.stop -= sum(stop - start for start, stop in result.returned)
        self._emit(remote.batch, result)

    def on_loss(self) -> None:
        """Hand back the lost worker's batches.

        That counts as an attempt only for an item that is plainly the cause.
        """
        sent, waiting = list(self._sent.values()), list(self._waiting)
        self._sent.clear()
        self._waiting.clear()
        # Also a batch that was sent ahead: it may have started before we heard of the one before.
        lost = [remote for remote in sent if remote.start < remote.stop and not remote.is_stopped]
        for remote in lost:
            self._poison.note_loss(remote.batch.task, remote.start, remote.stop)
        for lone in lost if len(lost) == 1 else ():
            is_one_group = lone.stop <= lone.batch.group_of(lone.start)[1]
            if is_one_group and self._poison.is_suspect(lone.batch.task, lone.start):
                sent.remove(lone)
                self._emit(lone.batch, self._blame(lone))
        for remote in sent + waiting:
            self._emit(remote.batch, _returned(remote))

    def silence(self) -> None:
        """Drop all batches, so that no further result reaches the listener."""
        self._sent.clear()
        self._pending.clear()

    def _give_up(self, batch_id: int) -> None:
        """Hand back a stopped batch that the worker has not answered in time."""
        if remote := self._sent.pop(batch_id, None):
            self._given_up.add(batch_id)
            self._emit(remote.batch, _returned(remote))

    def _blame(self, remote: _RemoteBatch) -> BatchResult:
        task, at = remote.batch.task, remote.start
        if remote.stop - at > 1:
            return _returned(remote)._replace(halved_at=(at + remote.stop) // 2)
        self._poison.confirm(task, at)
        message = (
            f"{self._poison.losses(task, at)} Dask workers were lost while they had this item;"
            f" the last one, at {self.info.address}, had no other"
        )
        # Not marked as a crash, which would let it take down two more Dask workers.
        return BatchResult(
            True, faults=[FailedAttempt(at, ErrorRecord("WorkerCrashedError", message))]
        )

    def _send_waiting(self) -> None:
        """Send the waiting batches, in order, until one has to wait longer."""
        while self._waiting and not self._given_up:
            first = next(iter(self._sent.values()), None)
            if first and (first.run_alone or self._waiting[0].run_alone):
                return
            self._start(self._waiting.popleft())

    def _start(self, remote: _RemoteBatch) -> None:
        batch, batch_id = remote.batch, next(self._batch_ids)
        blocks = [block for block in batch.blocks if block.start < remote.stop]
        files = batch.task.files and batch.task.files._replace(cwd="", journal="")
        task = batch.task._replace(files=files, blob_folder="")
        batch = dataclasses.replace(
            batch, job=_portable(batch.job), task=task, stop=remote.stop, blocks=blocks
        )
        *preamble, request = self._sent_cache.messages_for(batch, batch_id)
        assert isinstance(request, RunBatch)
        self._sent[batch_id] = remote
        self.info.channel.send(*preamble, protocol.Start(remote.thread, batch.steal_after, request))

    def _emit_later(self, batch: Batch, result: BatchResult) -> None:
        self._pending.append((batch, result))
        self._reactor.post(self._emit_pending)

    def _emit(self, batch: Batch, result: BatchResult) -> None:
        self._pending.append((batch, result))  # It must not overtake an earlier one of its batch.
        self._emit_pending()

    def _emit_pending(self) -> None:
        while self._pending:
            self._on_outcome(*self._pending.popleft())


def _portable(run: PoolRun) -> PoolRun:
    """Copy a run without the caller's directory, path and environment.

    The first two mean nothing on another host, and the third may hold secrets.
    """
    return PoolRun(
        run.spec._replace(context=CallerEnvironment(logs=run.spec.context.logs)), run.definitions
    )


def _returned(remote: _RemoteBatch) -> BatchResult:
    return BatchResult(
        True, returned=[(remote.start, remote.stop)] if remote.start < remote.stop else []
    )
