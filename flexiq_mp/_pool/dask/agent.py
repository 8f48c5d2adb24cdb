"""What runs on a Dask worker: the tasks that hold slots, and the agent that fills those slots."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from distributed import Status, Worker
from distributed.comm import Comm

from flexiq_mp._ipc.messages import (
    AddDefinitions,
    CallerEnvironment,
    Forget,
    Limits,
    Open,
    TaskSpec,
)
from flexiq_mp._ipc.received_cache import ReceivedCache
from flexiq_mp._pool.dask import protocol
from flexiq_mp._pool.local import LocalPool
from flexiq_mp._pool.protocol import Batch, BatchResult, PoolRun
from flexiq_mp._pool.reactor import Reactor

_RECHECK_SECONDS = 0.01
_POLL_SECONDS = 0.1
# A caller that is suspended, or has gone before it connected, must not keep threads from others.
_MAX_UNUSED_SECONDS, _MAX_UNGRANTED_SECONDS = 30.0, 3.0
_MAX_UNCONNECTED_SECONDS = 10.0  # The next agent announces itself, in case the pool missed this.
_agents: dict[tuple[str, str], Agent] = {}  # by pool and Dask worker
_lock = threading.Lock()  # for `_agents`, and each agent's `holders` and `_is_connected`


@dataclasses.dataclass(eq=False, slots=True)
class _Holder:
    """A running `hold_slot`. The agent's thread sets `thread`, and counts `batches`."""

    key: protocol.Key
    released: threading.Event = dataclasses.field(default_factory=threading.Event)
    thread: int | None = None
    batches: int = 0
    is_revoked: bool = False


def hold_slot(worker: Worker, pool: str, limits: Sequence[Any]) -> None:
    """Lend this Dask task's thread to a pool, until the pool gives it back."""
    holder = _Holder(worker.get_current_task())
    began = time.monotonic()
    with _lock:
        agent = _agents.get((pool, worker.address)) or Agent(worker, pool, Limits(*limits))
        agent.holders.append(holder)
    agent.reactor.post(agent.grant)
    while not holder.released.wait(_POLL_SECONDS):
        if not holder.is_revoked and worker.status not in (Status.running, Status.paused):
            holder.is_revoked = True
            agent.reactor.post(lambda: agent.revoke(holder))
        limit = _MAX_UNGRANTED_SECONDS if holder.thread is None else _MAX_UNUSED_SECONDS
        if time.monotonic() - began > limit and not holder.batches:
            break
    with _lock:
        agent.holders.remove(holder)


class Agent:
    """Passes a `DaskPool`'s messages to a local pool, and sends that pool's answers back.

    It announces itself, waits for one connection to the Dask worker's own port, and ends with that
    connection. Until then its worker processes stay warm, also while it has no slot. A thread of
    its own holds its state, so that supervision and Dask's event loop never block each other.
    """

    def __init__(self, worker: Worker, pool: str, limits: Limits) -> None:
        self.holders: list[_Holder] = []
        self.reactor = Reactor()
        self._is_connected = False
        self._id, self._name = (pool, worker.address), f"flexiq-mp-{os.urandom(8).hex()}"
        self._handlers = worker.handlers
        self._channel: protocol.Channel | None = None
        self._slots: list[_Holder | None] = []
        self._received = ReceivedCache(PoolRun)
        self._running: dict[int, tuple[int, Batch]] = {}  # the slot and the batch, by id
        self._batch_ids: dict[Batch, tuple[int, _Holder | None]] = {}
        self._is_open = True
        self._is_paused = self._is_backed_up = False
        self._pool = LocalPool(0)
        self._pool.open(self.reactor, self, limits)
        self.reactor.call_later(_MAX_UNCONNECTED_SECONDS, self._end_if_unconnected)
        threading.Thread(target=self._main, name="flexiq-mp-agent", daemon=True).start()
        _agents[self._id], self._handlers[self._name] = self, self._serve
        worker.log_event(protocol.TOPIC, [pool, worker.address, self._name, None])

    def _end(self) -> None:
        """Take no further holder or connection, and start to close. The caller has `_lock`."""
        if _agents.get(self._id) is self:
            del _agents[self._id], self._handlers[self._name]
            self.reactor.post(lambda: self._handle(protocol.Close()))

    async def _serve(self, comm: Comm) -> None:
        """Take the pool's connection, on Dask's event loop."""
        with _lock:
            if self._is_connected or _agents.get(self._id) is not self:
                return
            self._is_connected = True
        try:
            await comm.write(True)
            for _ in range(protocol.PINGS):
                await comm.write(await comm.read())
            self._channel = protocol.Channel(comm)
            self.reactor.post(self.grant)
            await self._channel.run(lambda frames: self.reactor.post(lambda: self._take(frames)))
        finally:
            with _lock:
                self._end()

    # On the agent's thread.

    def grant(self) -> None:
        """Give each new holder the first free slot, so that few worker processes are started."""
        with _lock:
            waiting = [each for each in self.holders if each.thread is None and not each.is_revoked]
        for holder in waiting if self._channel and self._is_open else ():
            if None not in self._slots:
                self._slots.append(None)
                self._pool.grow_to(len(self._slots))
            holder.thread = thread = self._slots.index(None)
            self._slots[thread] = holder
            self._send(protocol.Granted(thread, holder.key))

    def revoke(self, holder: _Holder) -> None:
        """Ask the pool for the holder's slot, or let the holder go if it has none."""
        if holder in self._slots:
            self._send(protocol.Revoked(self._slots.index(holder)))
        else:
            holder.released.set()

    def on_outcome(self, batch: Batch, result: BatchResult) -> None:
        batch_id, holder = self._batch_ids[batch]
        self._send(protocol.Answer(batch_id, result))
        if result.final:
            del self._running[batch_id], self._batch_ids[batch]
            if holder:
                holder.batches -= 1

    def on_output(self, run: PoolRun | None, stream: int, text: str) -> None:
        self._send(protocol.Printed(run.spec.key if run else None, stream, text))
        if not self._is_backed_up:
            self._throttle_output()

    def on_lost(self, error: Exception) -> None:
        raise error

    def _end_if_unconnected(self) -> None:
        with _lock:
            if not self._is_connected:
                self._end()

    def _send(self, message: object) -> None:
        if self._channel:
            self._channel.send(message)

    def _throttle_output(self) -> None:
        """Pause the workers' output while the network or the caller is behind with it."""
        self._is_backed_up = bool(self._channel and self._channel.is_backed_up)
        self.reactor.post(lambda: self._pool.pause_output(self._is_paused or self._is_backed_up))
        if self._is_backed_up:
            self.reactor.call_later(_RECHECK_SECONDS, self._throttle_output)

    def _main(self) -> None:
        failure = None
        try:
            while self._is_open:
                self.reactor.turn()
        except Exception as error:
            self._is_open, failure = False, repr(error)
        try:
            self._pool.close()
        finally:
            with _lock:
                self._end()
                for holder in self.holders:
                    holder.released.set()
            self.reactor.close()
            # We are in a cycle with the pool, so these would wait for the garbage collector.
            for held in (self._received, self._running, self._batch_ids):
                held.clear()
            self._send(protocol.Closed(failure))

    def _take(self, frames: Sequence[Any]) -> None:
        for message in protocol.decode(frames) if self._is_open else ():
            if self._is_open:
                self._handle(message)

    def _handle(self, message: object) -> None:
        match message:
            case protocol.Start():
                self._start(message)
            case CallerEnvironment() | Open() | TaskSpec():
                self._received.remember(message)
            case AddDefinitions():
                self._received.runs[message.run].definitions += message.by_name.items()
            case protocol.Stop() if message.batch_id in self._running:
                self._pool.stop(*self._running[message.batch_id])
            case protocol.Release(thread) if holder := self._slots[thread]:
                self._slots[thread] = None
                holder.released.set()
            case Forget():
                self._pool.forget(self._received.forget(message.run))
            case protocol.Pause():
                self._is_paused = message.paused
                self._throttle_output()
            case protocol.StopIdleWorkers():
                self._pool.stop_idle_workers()
            case protocol.Close():
                self._is_open = False

    def _start(self, message: protocol.Start) -> None:
        request, slot = message.batch, message.thread
        run, task, blocks = self._received.resolve(request)
        batch = Batch(
            run, task, request.start, request.stop, blocks, request.inputs, message.steal_after
        )
        batch.groups, batch.is_folded = request.groups, request.is_folded
        if holder := self._slots[slot]:
            holder.batches += 1
        self._running[request.seq] = slot, batch
        self._batch_ids[batch] = request.seq, holder
        self._pool.send(slot, batch)
