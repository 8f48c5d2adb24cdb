"""Sends pickled messages between a pool and a worker, over a channel.

Each message follows a header with its size. A blob is not copied: its descriptor goes ahead of the
message, with a header of its own.
"""

from __future__ import annotations

import operator
import os
import pickle
import struct
import time
from collections import deque
from types import SimpleNamespace
from typing import Any

from flexiq_mp._platform import channel
from flexiq_mp._platform.blobs import Blob, Chunk

_HEADER = struct.Struct("qq")  # a message's size and -1, or a blob's size and offset


class _MessagePickler(pickle.Pickler):
    """A pickler that appends its output to `chunks`, and sets blobs aside in `blobs`.

    In place of a blob it writes "item 0 of the next out-of-band buffer", and the reader passes
    `[blob]` as that buffer. Long strings of bytes join `chunks` without a copy.
    """

    def __init__(self, chunks: list[bytes], blobs: list[Blob]) -> None:
        def reduce(blob: Blob) -> tuple[Any, ...]:
            blobs.append(blob)
            return operator.getitem, (pickle.PickleBuffer(bytearray()), 0)

        self.dispatch_table = {Blob: reduce}
        super().__init__(SimpleNamespace(write=chunks.append), 5, buffer_callback=lambda _: False)


class Connection:
    """One end of a channel. A worker's end blocks, and the pool's does not.

    One thread at a time may send, and one may receive.
    """

    def __init__(self, end: channel.Channel) -> None:
        self._channel = end
        self._outgoing: deque[tuple[list[Chunk], Blob | None]] = deque()
        self._incoming = bytearray()
        self._blobs: list[Any] = []

    def send(self, message: object) -> bool:
        """Queue a message and write what fits. Return True if nothing is left to write."""
        chunks: list[bytes] = []
        blobs: list[Blob] = []
        _MessagePickler(chunks, blobs).dump(message)
        for each in blobs:
            self._outgoing.append(([_HEADER.pack(each.size, each.offset)], each))
        # With the last blob, the message takes one write, and so wakes its reader once.
        before, blob = self._outgoing.pop() if blobs else ([], None)
        self._outgoing.append(([*before, _HEADER.pack(sum(map(len, chunks)), -1), *chunks], blob))
        return self.flush()

    def flush(self) -> bool:
        """Write what fits of the queued messages. Return True if nothing is left to write."""
        while self._outgoing:
            chunks, blob = self._outgoing[0]
            try:
                sent = self._send_blob(chunks, blob) if blob else self._channel.send(chunks)
            except BlockingIOError:
                return False
            except channel.TryLaterError:
                time.sleep(0.001)
                if not self._channel.is_blocking:
                    return False
                continue
            while chunks and sent >= len(chunks[0]):
                sent -= len(chunks.pop(0))
            if chunks:
                self._outgoing[0] = [memoryview(chunks[0])[sent:], *chunks[1:]], None
            else:
                self._outgoing.popleft()
        return True

    def receive(self) -> list[Any]:
        """Read once, and return the messages that this completes. Raise EOFError at the end."""
        if not (received := self._channel.receive()):
            raise EOFError
        if not self._incoming:  # This is the usual case, in which whole messages need no copy.
            messages, used = self._parse(received)
            self._incoming += received[used:]
        else:
            self._incoming += received
            messages, used = self._parse(memoryview(self._incoming))
            del self._incoming[:used]
        return messages

    def close(self) -> None:
        self._channel.close()
        self._outgoing.clear()

    def _send_blob(self, chunks: list[Chunk], blob: Blob) -> int:
        descriptor = blob.open()
        try:
            return self._channel.send_file(chunks, descriptor)
        finally:
            os.close(descriptor)

    def _parse(self, data: memoryview) -> tuple[list[Any], int]:
        """Return the whole messages at the start of `data`, and how many bytes were used."""
        messages, used = [], 0
        while len(data) >= (end := used + _HEADER.size):
            size, offset = _HEADER.unpack_from(data, used)
            if offset >= 0:
                if len(data) < end + channel.TICKET_SIZE:
                    break
                used = end + channel.TICKET_SIZE
                descriptor = self._channel.take_file(data[end:used])
                self._blobs.append([Blob.adopt(descriptor, offset, size)])
            elif len(data) >= end + size:
                blobs, self._blobs = self._blobs, []
                messages.append(pickle.loads(data[end : end + size], buffers=blobs))
                used = end + size
            else:
                break
        return messages, used
