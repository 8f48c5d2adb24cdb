"""Passes bytes and open files between two processes, over named pipes.

The pool's ends are *overlapped*, so that they never block. The worker's are ordinary handles, on
which a write would queue behind a blocked read, so each direction has a pipe of its own.

The sender of a file copies its handle into the receiver, and sends the copy's number. The receiver
could not fetch it instead, because a worker's last report may be read after its death.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import msvcrt
import os
from collections.abc import Sequence
from typing import Any

TICKET_SIZE = 8  # the bytes that `send_file` adds: a handle's number
_CHANNEL_BUFFER_SIZE, _PIPE_BUFFER_SIZE = 1 << 20, 1 << 16
_READ_SIZE = 1 << 18
_ACCESS_INBOUND, _ACCESS_OUTBOUND = 1, 2
_REJECT_REMOTE_CLIENTS = 8
_FILE_READ_ATTRIBUTES = 0x80  # for a task that calls `fstat` on its stdout


class TryLaterError(OSError):
    """Never raised here: Windows has no limit on the files that are under way."""


class Operation:
    """An overlapped read or write, which Windows completes by itself."""

    def __init__(self, overlapped: Any) -> None:
        self._overlapped = overlapped

    def is_done(self) -> bool:
        return not _winapi.WaitForSingleObject(self._overlapped.event, 0)

    def end(self) -> None:
        """Cancel it unless it is done, and wait until Windows has let go of its buffer."""
        with contextlib.suppress(OSError):  # The next operation on the pipe gets the error too.
            if not self.is_done():
                self._overlapped.cancel()
        with contextlib.suppress(OSError):
            self._overlapped.GetOverlappedResult(True)


class Pipe:
    """The pool's end of a one-way pipe. It raises `BlockingIOError` where it would have to wait."""

    def __init__(self, handle: int) -> None:
        self.handles = [handle]  # those that a selector has yet to attach to its port
        self._handle = handle
        self._write: Operation | None = None

    def fileno(self) -> int:
        return self._handle

    def read(self, size: int) -> bytes:
        try:
            if not (waiting := int(_winapi.PeekNamedPipe(self._handle)[0])):
                raise BlockingIOError
            read, _ = _winapi.ReadFile(self._handle, min(size, waiting), overlapped=True)
            read.GetOverlappedResult(True)
        except BrokenPipeError:
            return b""
        return read.getbuffer() or b""

    def is_writable(self) -> bool:
        return self._write is None or self._write.is_done()

    def write(self, data: bytes) -> int:
        """Take all of `data`, unless the last write is still under way."""
        if not self.is_writable():
            raise BlockingIOError
        self._end_write()
        if not self._handle:
            raise BrokenPipeError
        self._write = Operation(_winapi.WriteFile(self._handle, data, overlapped=True)[0])
        return len(data)

    def close(self) -> None:
        self._end_write()
        if handle := self._handle:
            self._handle = 0
            _winapi.CloseHandle(handle)

    def _end_write(self) -> None:
        if write := self._write:
            self._write = None
            write.end()


class _BlockingPipe:
    """The worker's end of a one-way pipe."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._handle = msvcrt.get_osfhandle(descriptor)

    def read(self, size: int) -> bytes:
        try:
            return _winapi.ReadFile(self._handle, size)[0]
        except BrokenPipeError:
            return b""

    def write(self, data: bytes) -> int:
        return _winapi.WriteFile(self._handle, data)[0]

    def close(self) -> None:
        os.close(self._descriptor)


class Channel:
    """One side of a two-way stream of bytes and files. A worker's blocks, and the pool's does not.

    One thread at a time may send, and one may receive.
    """

    def __init__(self, incoming: Pipe | int, outgoing: Pipe | int) -> None:
        self.is_blocking = isinstance(incoming, int)
        self._incoming = _BlockingPipe(incoming) if isinstance(incoming, int) else incoming
        self._outgoing = _BlockingPipe(outgoing) if isinstance(outgoing, int) else outgoing
        self.handles = [end.fileno() for end in (incoming, outgoing) if isinstance(end, Pipe)]
        self._peer = 0

    def set_peer(self, pid: int) -> None:
        """Name the process on the other side, so that files can be sent to it."""
        with contextlib.suppress(OSError):  # It has died, which reading will tell.
            self._peer = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)

    def fileno(self) -> int:
        assert isinstance(self._incoming, Pipe)
        return self._incoming.fileno()

    def is_writable(self) -> bool:
        return not isinstance(self._outgoing, Pipe) or self._outgoing.is_writable()

    def send(self, chunks: Sequence[bytes | bytearray | memoryview]) -> int:
        """Write what fits of the chunks, and return how many bytes, or raise `BlockingIOError`."""
        if not self.is_writable():
            raise BlockingIOError
        views, room = [], _CHANNEL_BUFFER_SIZE
        for chunk in chunks:
            views.append(memoryview(chunk)[:room])
            if not (room := room - len(views[-1])):
                break
        return self._outgoing.write(b"".join(views))

    def send_file(self, chunks: Sequence[bytes | bytearray | memoryview], descriptor: int) -> int:
        """Send all of the first chunk and a copy of the descriptor, or raise `BlockingIOError`."""
        if not self.is_writable():
            raise BlockingIOError
        process, file = _winapi.GetCurrentProcess(), msvcrt.get_osfhandle(descriptor)
        if not self._peer:
            raise BrokenPipeError
        try:
            copy = _winapi.DuplicateHandle(
                process, file, self._peer, 0, False, _winapi.DUPLICATE_SAME_ACCESS
            )
        except PermissionError:  # The peer is ending.
            raise BrokenPipeError from None
        self._outgoing.write(bytes(chunks[0]) + copy.to_bytes(TICKET_SIZE))
        return len(chunks[0])

    def receive(self) -> memoryview:
        """Read once. The view is empty at the end."""
        return memoryview(self._incoming.read(_READ_SIZE))

    def take_file(self, ticket: memoryview) -> int:
        """Return the descriptor that came with a header. `ticket` is the bytes after that."""
        return msvcrt.open_osfhandle(int.from_bytes(ticket), os.O_NOINHERIT)

    def end_writing(self) -> None:
        self._outgoing.close()

    def close(self) -> None:
        self._outgoing.close()
        self._incoming.close()
        if peer := self._peer:
            self._peer = 0
            _winapi.CloseHandle(peer)

    def detach(self) -> None:
        """Do nothing, as only `close` and the end of the process close the handles."""


def open_channel() -> tuple[Channel, list[int]]:
    """Return the pool's side of a new channel, and the descriptors that make the worker's."""
    outgoing, their_incoming = open_pipe(we_read=False, size=_CHANNEL_BUFFER_SIZE)
    try:
        incoming, their_outgoing = open_pipe(we_read=True, size=_CHANNEL_BUFFER_SIZE)
    except BaseException:
        outgoing.close()
        os.close(their_incoming)
        raise
    return Channel(incoming, outgoing), [their_incoming, their_outgoing]


def open_pipe(*, we_read: bool, size: int = _PIPE_BUFFER_SIZE) -> tuple[Pipe, int]:
    """Return the pool's end of a new pipe, and the descriptor of the worker's.

    The pipe takes one client, and that is us, so nobody else can connect.
    """
    name = rf"\\.\pipe\flexiq-mp-{os.urandom(16).hex()}"
    mode = _ACCESS_INBOUND if we_read else _ACCESS_OUTBOUND
    mode |= _winapi.FILE_FLAG_OVERLAPPED | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    access = _winapi.GENERIC_WRITE | _FILE_READ_ATTRIBUTES if we_read else _winapi.GENERIC_READ
    with contextlib.ExitStack() as on_error:
        ours = _winapi.CreateNamedPipe(name, mode, _REJECT_REMOTE_CLIENTS, 1, size, size, 0, 0)
        on_error.callback(_winapi.CloseHandle, ours)
        theirs = _winapi.CreateFile(name, access, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
        on_error.callback(_winapi.CloseHandle, theirs)
        descriptor = msvcrt.open_osfhandle(theirs, os.O_NOINHERIT)
        on_error.pop_all()
    return Pipe(ours), descriptor
