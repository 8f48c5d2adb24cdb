"""Passes bytes and open files between two processes, over Unix sockets and pipes."""

from __future__ import annotations

import _socket as socket  # `socket` adds only enums and file objects, and is slow to import.
import contextlib
import errno
import mmap
import os
import struct
import sys
from collections import deque
from collections.abc import Sequence

assert sys.platform != "win32"

from flexiq_mp._platform.posix import USES_LINUX_CALLS

TICKET_SIZE = 0  # the bytes that `send` adds for a file
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_SIZE = socket.CMSG_SPACE(16 * _DESCRIPTOR.size)
_BUFFER_SIZE = 4 << 20
_READ_SIZE = 2 << 20
_MAX_CHUNKS = 256  # for one system call
# macOS limits a Unix socket by the receiver's buffer.
_BUFFERS = (socket.SO_SNDBUF,) if USES_LINUX_CALLS else (socket.SO_SNDBUF, socket.SO_RCVBUF)
# Linux limits the descriptors under way. macOS does not wait for room for one, even when blocking.
_NO_ROOM_FOR_FILE = errno.ETOOMANYREFS, errno.EMSGSIZE
_PEER_IS_CLOSING = errno.ENOTCONN, errno.EPROTOTYPE  # macOS's answers in place of EPIPE
# A script may have restored SIGPIPE, and a write to a dead worker would then kill it.
if sys.platform == "darwin":
    _SEND_FLAGS, _QUIET_OPTIONS = 0, [0x1022]  # SO_NOSIGPIPE
else:
    _SEND_FLAGS, _QUIET_OPTIONS = socket.MSG_NOSIGNAL, list[int]()


class TryLaterError(OSError):
    """A file cannot be sent until the other side has read more. No event says when it has."""


class Channel:
    """One side of a two-way stream of bytes and files. A worker's blocks, and the pool's does not.

    One thread at a time may send, and one may receive.
    """

    def __init__(self, descriptor: int, *, is_blocking: bool = True) -> None:
        self.is_blocking = is_blocking
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(is_blocking)
        # Its pages take no memory until they are written.
        self._scratch = memoryview(mmap.mmap(-1, _READ_SIZE, mmap.MAP_PRIVATE))
        self._descriptors: deque[int] = deque()

    def set_peer(self, pid: int) -> None:
        """Do nothing, as a socket can carry files to any process."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, chunks: Sequence[bytes | bytearray | memoryview]) -> int:
        """Write what fits of the chunks, and return how many bytes, or raise `BlockingIOError`."""
        return _send(self._socket, chunks[:_MAX_CHUNKS] if USES_LINUX_CALLS else _clipped(chunks))

    def send_file(self, chunks: Sequence[bytes | bytearray | memoryview], descriptor: int) -> int:
        """Do as `send`, and send with the first byte a copy of the descriptor."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor)
        try:
            # macOS takes a write with a descriptor only whole.
            return _send(self._socket, chunks[: _MAX_CHUNKS if USES_LINUX_CALLS else 1], [rights])
        except OSError as error:
            if error.errno in _NO_ROOM_FOR_FILE:
                raise TryLaterError(*error.args) from None
            raise

    def receive(self) -> memoryview:
        """Read once. The view is empty at the end, and valid until the next call."""
        try:
            size, ancillary, _, _ = self._socket.recvmsg_into([self._scratch], _ANCILLARY_SIZE)
        except ConnectionResetError:
            return self._scratch[:0]
        for _, _, data in ancillary:
            for (descriptor,) in _DESCRIPTOR.iter_unpack(data):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        return self._scratch[:size]

    def take_file(self, ticket: memoryview) -> int:
        """Return the descriptor that came with a header. `ticket` is the bytes after that."""
        if not self._descriptors:
            raise OSError("too many open files to receive a large value")
        return self._descriptors.popleft()

    def end_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def detach(self) -> None:
        """Leave the channel open until the process ends."""
        self._socket.detach()


class Pipe:
    """The pool's end of a one-way pipe. It raises `BlockingIOError` where it would have to wait.

    One that the pool writes is a socket, as a write to a real pipe may raise SIGPIPE.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)

    def fileno(self) -> int:
        return self._descriptor

    def read(self, size: int) -> bytes:
        return os.read(self._descriptor, size)

    def write(self, data: bytes) -> int:
        end = socket.socket(fileno=self._descriptor)
        try:
            end.setblocking(False)  # or a default timeout for sockets would apply
            return _send(end, [data])
        finally:
            end.detach()

    def close(self) -> None:
        os.close(self._descriptor)


def open_channel() -> tuple[Channel, list[int]]:
    """Return the pool's side of a new channel, and the descriptors that make the worker's."""
    ours, theirs = _socket_pair()
    for end in (ours, theirs):
        for buffer in _BUFFERS:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_SIZE)
    return Channel(ours.detach(), is_blocking=False), [theirs.detach()]


def open_pipe(*, we_read: bool) -> tuple[Pipe, int]:
    """Return the pool's end of a new pipe, and the descriptor of the worker's."""
    ours, theirs = os.pipe() if we_read else (end.detach() for end in _socket_pair())
    return Pipe(ours), theirs


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever the caller's `socket.setdefaulttimeout`
        for option in _QUIET_OPTIONS:
            end.setsockopt(socket.SOL_SOCKET, option, 1)
    return ends


def _send(
    end: socket.socket,
    chunks: Sequence[bytes | bytearray | memoryview],
    rights: Sequence[tuple[int, int, bytes]] = (),
) -> int:
    try:
        return end.sendmsg(chunks, rights, _SEND_FLAGS)
    except OSError as error:
        if error.errno in _PEER_IS_CLOSING:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


def _clipped(chunks: Sequence[bytes | bytearray | memoryview]) -> list[memoryview]:
    """Cut the chunks down for macOS, which refuses a write of 2 GiB where Linux shortens it."""
    views, room = [], _BUFFER_SIZE
    for chunk in chunks[:_MAX_CHUNKS]:
        views.append(memoryview(chunk)[:room])
        if not (room := room - len(views[-1])):
            break
    return views
