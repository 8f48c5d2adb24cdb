"""The threads that watch a Dask cluster, and keep a channel to each agent on it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from distributed import Client
from distributed.comm import Comm, connect

from flexiq_mp._pool.dask import protocol
from flexiq_mp._pool.reactor import Reactor

_POLL_SECONDS, _EMPTY_POLL_SECONDS = 1.0, 0.25
_DIRECT_SECONDS = 2.0
_CLOSE_SECONDS = 4.0
_UNUSED_RELAY_SECONDS = 60.0
# By client and name, since every client hears all of a topic, and has one handler for it.
_clusters: dict[tuple[str, str], Cluster] = {}


class WorkerInfo(NamedTuple):
    """A Dask worker whose agent is connected."""

    address: str
    round_trip: float
    channel: protocol.Channel


class ClusterListener(Protocol):
    """The receiver of a cluster's events, called in their order on the reactor's thread."""

    def on_listed(self, threads: Mapping[str, int]) -> None:
        """Learn how many slots each of the scheduler's workers could give, by address."""

    def on_joined(self, info: WorkerInfo) -> None: ...

    def on_messages(self, info: WorkerInfo, messages: Sequence[object]) -> None: ...

    def on_left(self, info: WorkerInfo) -> None: ...

    def on_failed(self, reason: str) -> None:
        """Learn that the cluster is unusable, before its workers leave and items are suspected."""

    def on_ended(self) -> None:
        """Learn that the network thread has ended."""


class Cluster:
    """Polls the scheduler for its workers, and connects to each agent that announces itself.

    The network thread has its own event loop and connections, because the client's stop without
    notice when it closes. Another thread polls, as the client's calls may block for long.
    """

    def __init__(
        self,
        client: Client,
        count_slots: Callable[[Mapping[str, Any]], int] | None,
        reactor: Reactor,
        listener: ClusterListener,
    ) -> None:
        self.name = os.urandom(8).hex()
        self.address: str = client.scheduler.address
        self._client = client
        self._security = client.security.get_connection_args("client")
        self._count_slots = count_slots
        self._post = reactor.post
        self._listener = listener
        self._tasks: dict[asyncio.Task[Any], protocol.Channel | None] = {}  # one for each agent
        self._ending = asyncio.Event()
        self._stops_polling = threading.Event()
        self._loop = asyncio.new_event_loop()
        _clusters[client.id, self.name] = self
        client.subscribe_topic(protocol.TOPIC, partial(_on_event, client.id))
        threading.Thread(target=self._main, name="flexiq-mp-dask", daemon=True).start()
        threading.Thread(target=self._poll, name="flexiq-mp-dask-poll", daemon=True).start()

    def close(self) -> None:
        """Start to close, from any thread. `on_ended` follows in seconds, even if hosts hang."""
        self._stops_polling.set()
        self._call(self._ending.set)

    def fail(self, reason: str) -> None:
        """Report that the cluster is unusable, and close, from any thread."""
        if self._client.status in ("closing", "closed"):
            reason = f"the Dask client of {self.address} has been closed"
        if not self._ending.is_set():
            self._post(lambda: self._listener.on_failed(reason))
            self.close()

    def on_announced(self, address: str, agent: str | None, problem: str | None) -> None:
        if agent:
            self._call(self._start_serving, address, agent)
        else:
            self.fail(f"the Dask worker at {address} {problem}")

    def _call(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The network thread has ended.
            self._loop.call_soon_threadsafe(callback, *args)

    def _poll(self) -> None:
        known = None
        try:
            while not self._stops_polling.is_set():
                if (threads := self._client.nthreads()) != known and self._report(threads):
                    known = threads
                self._stops_polling.wait(_POLL_SECONDS if threads else _EMPTY_POLL_SECONDS)
        except Exception as error:
            self.fail(f"lost the Dask scheduler at {self.address}: {error!r}")

    def _report(self, threads: Mapping[str, int]) -> bool:
        """Pass on the scheduler's workers. Return False if that has to be tried again."""
        if count := self._count_slots:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            # The answer may be the client's own record, which is old or has only five workers.
            if workers.keys() != threads.keys():
                return False
            threads = {at: count({**each, "address": at}) for at, each in workers.items()}
        self._post(lambda: self._listener.on_listed(threads))
        return True

    # On the network thread.

    def _main(self) -> None:
        try:
            with contextlib.closing(self._loop):
                self._loop.run_until_complete(self._run())
        finally:
            del _clusters[self._client.id, self.name]
            self._post(self._listener.on_ended)

    async def _run(self) -> None:
        while not self._ending.is_set():
            if self._client.status != "running":
                self.fail(f"lost the Dask scheduler at {self.address}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), _POLL_SECONDS)
        if leaving := {task: channel for task, channel in self._tasks.items() if channel}:
            for channel in leaving.values():
                channel.send(protocol.Close())
            await asyncio.wait(leaving, timeout=_CLOSE_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_serving(self, address: str, agent: str) -> None:
        async def serve() -> None:
            try:
                if info := await self._join(address, agent):
                    self._tasks[task] = info.channel
                    await self._serve(info)
            except Exception as error:
                self.fail(f"cannot work with the Dask worker at {address}: {error!r}")

        if not self._ending.is_set():
            self._tasks[task := asyncio.create_task(serve())] = None
            task.add_done_callback(self._tasks.pop)

    async def _join(self, address: str, agent: str) -> WorkerInfo | None:
        """Connect to an agent, or return None if it or its Dask worker has gone."""
        try:
            comm = await self._connect(address, agent)
        except Exception:
            if address in await asyncio.to_thread(self._client.nthreads):
                raise
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            on_failure.callback(comm.abort)
            await comm.write({"op": agent})
            if await comm.read() is True:
                round_trip = min([await _ping(comm) for _ in range(protocol.PINGS)])
                on_failure.pop_all()
                return WorkerInfo(address, round_trip, protocol.Channel(comm))
        return None

    async def _connect(self, address: str, name: str) -> Comm:
        """Connect to a Dask worker, through the scheduler if only that is open to clients."""
        if self._client.direct_to_workers is False:
            return await self._relay(address, name)
        with contextlib.suppress(OSError):
            return await connect(address, timeout=_DIRECT_SECONDS, **self._security)
        try:
            return await self._relay(address, name)
        except Exception:
            # This scheduler does not relay, but the worker may only have been busy.
            with contextlib.suppress(OSError):
                return await connect(address, **self._security)
            raise

    async def _relay(self, address: str, name: str) -> Comm:
        await asyncio.to_thread(self._client.run_on_scheduler, _open_relay, name, address)
        comm = await connect(self.address, **self._security)
        await comm.write({"op": name, "reply": False})
        return comm

    async def _serve(self, info: WorkerInfo) -> None:
        def deliver(frames: Sequence[Any]) -> bool:
            messages = protocol.decode(frames)
            self._post(lambda: self._listener.on_messages(info, messages))
            if isinstance(last := messages[-1], protocol.Closed) and last.failure:
                self.fail(f"flexiq-mp failed on the Dask worker at {info.address}: {last.failure}")
            return isinstance(last, protocol.Closed)

        self._post(lambda: self._listener.on_joined(info))
        try:
            await info.channel.run(deliver)
        except Exception as error:  # Not the network's: a blob could not be read or written here.
            self.fail(f"cannot pass data to or from {info.address}: {error!r}")
        finally:
            self._post(lambda: self._listener.on_left(info))


def _on_event(client: str, event: tuple[float, Sequence[Any]]) -> None:
    _, (name, *announcement) = event
    if cluster := _clusters.get((client, name)):
        cluster.on_announced(*announcement)


async def _ping(comm: Comm) -> float:
    began = time.perf_counter()
    await comm.write(0)
    await comm.read()
    return time.perf_counter() - began


def _open_relay(name: str, address: str, dask_scheduler: Any) -> None:
    """Have the scheduler join the one connection that asks for `name` to a Dask worker."""
    handlers = dask_scheduler.handlers
    security = dask_scheduler.security.get_connection_args("scheduler")

    async def copy(source: Comm, target: Comm) -> None:
        while True:
            await target.write(await source.read())

    async def relay(comm: Comm) -> None:
        del handlers[name]
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(comm.abort)
            worker = await connect(address, deserialize=False, **security)
            stack.callback(worker.abort)
            await protocol.until_one_ends(copy(comm, worker), copy(worker, comm))

    handlers[name] = relay
    asyncio.get_running_loop().call_later(_UNUSED_RELAY_SECONDS, handlers.pop, name, None)
