"""The agent, which runs on a Dask worker and drives a local pool there."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import distributed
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
_agents: dict[str, Agent] = {}  # by name; only Dask's event loop changes it


async def serve(comm: Comm, name: str, threads: int, limits: Limits) -> None:
    """Run an agent on this connection, until the connection ends."""
    channel = protocol.Channel(comm)
    agent = _agents[name] = Agent(channel, threads, limits)
    try:
        await channel.run(agent.receive)
    finally:
        del _agents[name]
        agent.end()


def stay_while_busy(name: str) -> None:
    """Wait until the agent has no runs, as a Dask task that takes no thread.

    Without such a task, Dask may retire a busy worker as idle.
    """
    if agent := _agents.get(name):
        distributed.secede()
        agent.has_no_runs.wait()


class Agent:
    """Passes a `DaskPool`'s messages to a local pool, and sends that pool's answers back.

    A thread of its own holds its state, so that supervision and Dask's event loop never block each
    other. The event loop calls only `receive` and `end`.
    """

    def __init__(self, channel: protocol.Channel, threads: int, limits: Limits) -> None:
        self.has_no_runs = threading.Event()
        self.has_no_runs.set()
        self._channel = channel
        self._received = ReceivedCache(PoolRun)
        self._running: dict[int, tuple[int, Batch]] = {}  # the slot and the batch, by id
        self._batch_ids: dict[Batch, int] = {}
        self._is_open = True
        self._is_paused = self._is_backed_up = False
        self._reactor = Reactor()
        self._pool = LocalPool(threads)
        self._pool.open(self._reactor, self, limits)
        threading.Thread(target=self._main, name="flexiq-mp-agent", daemon=True).start()

    # On Dask's event loop.

    def receive(self, frames: Sequence[Any]) -> None:
        self._reactor.post(lambda: self._handle_all(frames))

    def end(self) -> None:
        self._reactor.post(lambda: self._handle(protocol.Close()))

    # On the agent's thread.

    def on_outcome(self, batch: Batch, result: BatchResult) -> None:
        self._channel.send(protocol.Answer(self._batch_ids[batch], result))
        if result.final:
            del self._running[self._batch_ids.pop(batch)]

    def on_output(self, run: PoolRun | None, stream: int, text: str) -> None:
        self._channel.send(protocol.Printed(run.spec.key if run else None, stream, text))
        if not self._is_backed_up:
            self._throttle_output()

    def _throttle_output(self) -> None:
        """Pause the workers' output while the network or the caller is behind with it."""
        self._is_backed_up = self._channel.is_backed_up
        self._reactor.post(lambda: self._pool.pause_output(self._is_paused or self._is_backed_up))
        if self._is_backed_up:
            self._reactor.call_later(_RECHECK_SECONDS, self._throttle_output)

    def on_lost(self, error: Exception) -> None:
        raise error

    def _main(self) -> None:
        failure = None
        try:
            while self._is_open:
                self._reactor.turn()
        except Exception as error:
            self._is_open, failure = False, repr(error)
        try:
            self._pool.close()
        finally:
            self._reactor.close()
            # We are in a cycle with the pool, so these would wait for the garbage collector.
            for held in (self._received, self._running, self._batch_ids):
                held.clear()
            self.has_no_runs.set()
            self._channel.send(protocol.Closed(failure))

    def _handle_all(self, frames: Sequence[Any]) -> None:
        for message in protocol.decode(frames) if self._is_open else ():
            if self._is_open:
                self._handle(message)

    def _handle(self, message: object) -> None:
        match message:
            case protocol.Start():
                self._start(message)
            case CallerEnvironment() | Open() | TaskSpec():
                self._received.remember(message)
                if self._received.runs:
                    self.has_no_runs.clear()
            case AddDefinitions():
                self._received.runs[message.run].definitions += message.by_name.items()
            case protocol.Stop() if message.batch_id in self._running:
                self._pool.stop(*self._running[message.batch_id])
            case Forget():
                self._forget(message.run)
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
        self._running[request.seq] = slot, batch
        self._batch_ids[batch] = request.seq
        self._pool.send(slot, batch)

    def _forget(self, run: int) -> None:
        self._pool.forget(self._received.forget(run))
        if not self._received.runs:
            self.has_no_runs.set()
