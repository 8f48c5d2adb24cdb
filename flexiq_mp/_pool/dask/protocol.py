"""The messages between a `DaskPool` and an agent, and the channel that carries them."""

from __future__ import annotations

import asyncio
import contextlib
import io
import pickle
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from distributed.comm import Comm, CommClosedError
from distributed.protocol.serialize import Serialize

from flexiq_mp._ipc.messages import RunBatch
from flexiq_mp._platform.blobs import Blob
from flexiq_mp._pool.protocol import BatchResult

# Workers log [pool, their address, the agent's handler, a problem] here, with one of the last two.
TOPIC = "flexiq-mp"
PINGS = 3
Key = tuple[str, int]  # of a slot's Dask task

_MAX_INLINE_SIZE = 64 << 10  # Dask copies what is inline, and limits it to 2 GB.
_MAX_UNSENT = 64

# To the agent, beside the messages of `_ipc.messages`.


class Start(NamedTuple):
    """A request to run a batch in the slot `thread`. `batch.seq` is its id in later messages."""

    thread: int
    steal_after: float
    batch: RunBatch


class Stop(NamedTuple):
    """A request to end a batch soon."""

    batch_id: int


class Release(NamedTuple):
    """A request to end the Dask task that holds this slot, which answers every `Granted`."""

    thread: int


class Pause(NamedTuple):
    """A request to stop or resume reading the workers' output."""

    paused: bool


class StopIdleWorkers(NamedTuple):
    """A request to let idle workers exit."""


class Close(NamedTuple):
    """A request to end all workers, which `Closed` answers."""


# From the agent.


class Granted(NamedTuple):
    """The news that the Dask task `key` holds this slot."""

    thread: int
    key: Key


class Revoked(NamedTuple):
    """The news that Dask wants this slot back, as its worker retires."""

    thread: int


class Answer(NamedTuple):
    """A result of the batch with this id."""

    batch_id: int
    result: BatchResult


class Printed(NamedTuple):
    """Text that a worker wrote to descriptor `stream`, while it worked for `run`."""

    run: int | None
    stream: int
    text: str


class Closed(NamedTuple):
    """The agent's last message, which says that its workers have gone."""

    failure: str | None


class Channel:
    """A stream of messages over one of Dask's connections.

    The event loop on which it is made owns it. `send` may be called from any thread, and never
    blocks.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Sequence[object]] = asyncio.Queue()

    def send(self, *messages: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the connection with it.
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, messages)

    def abort(self) -> None:
        """End the connection, from any thread."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._comm.abort)

    @property
    def is_backed_up(self) -> bool:
        return self._outbox.qsize() > _MAX_UNSENT

    async def run(self, deliver: Callable[[Sequence[Any]], bool | None]) -> None:
        """Pass on what arrives, still encoded, until `deliver` says True or the connection ends."""
        try:
            await until_one_ends(self._read(deliver), self._write())
        finally:
            self._comm.abort()

    async def _read(self, deliver: Callable[[Sequence[Any]], bool | None]) -> None:
        while not deliver(await self._comm.read()):
            pass

    async def _write(self) -> None:
        while True:
            await self._comm.write(_encode(await self._take_all()), on_error="raise")

    async def _take_all(self) -> list[object]:
        messages = list(await self._outbox.get())
        while not self._outbox.empty():
            messages += self._outbox.get_nowait()
        return messages


async def until_one_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run the coroutines until one ends. A closed connection is an ordinary end."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
    for end in ends:
        if isinstance(end, Exception) and not isinstance(end, CommClosedError):
            raise end


def _reduce_blob(blob: Blob) -> tuple[Any, ...]:
    """Pickle a blob out of band, so that many connections can send it without a copy each."""
    return Blob.write, ([pickle.PickleBuffer(blob.map())],)


def _encode(messages: list[object]) -> list[object]:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.dispatch_table = {Blob: _reduce_blob}
    pickler.dump(messages)
    head = file.getvalue() if file.tell() <= _MAX_INLINE_SIZE else Serialize(file.getbuffer())
    return [head, *(Serialize(buffer.raw()) for buffer in buffers)]


def decode(frames: Sequence[Any]) -> list[Any]:
    messages: list[Any] = pickle.loads(frames[0], buffers=frames[1:])
    return messages
