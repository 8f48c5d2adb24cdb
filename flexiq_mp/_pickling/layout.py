"""Defines how values are laid out in a payload. This is part of the store's format.

A payload holds a sequence of values as one or more protocol-5 pickles, back to back, which share
one memo. Each pickle is a slice of the sequence:

- a list holds the values themselves, and so does a range, an `array` or a `Packed`, which stands
  alone. A list may be pickled by its columns: see `columnar`;
- a list inside a 1-tuple holds snapshots: each bytearray in it is a pickle of `[value]`.

Without a blob, `Payload.data` is these pickles. With one, `data` is empty and the blob holds:

1. the number of sections, then the length of each, as little-endian 64-bit integers;
2. the sections, each starting at a multiple of 64 bytes: first the pickles, then their
   out-of-band buffers in order.

The results of flattened children are no pickles. Their `data` is little-endian 64-bit offsets: the
start of each child's values, and the end of the last's. The values are in payloads of their own.

A payload for a durable store has a checksum: the CRC-32 of its `data`, or of its whole blob.

The pickles name no code of ours but what `flexiq_mp.stored` lists. A class's also name
cloudpickle's loaders, which it keeps for the sake of older pickles.
"""

from __future__ import annotations

import io
import struct
import sys
import zlib
from collections.abc import Iterable, Sequence
from pickle import PickleBuffer
from typing import Any, Protocol

from flexiq_mp._model.payloads import Payload
from flexiq_mp._platform.blobs import Blob, Chunk
from flexiq_mp.errors import StoreError

LARGE = 256 << 10  # a buffer of this size always goes in the blob
_MAX_INLINE_BYTES = 768 << 10
_MIN_LINKED_BYTES = 192 << 10  # A smaller block is quicker through a socket and into a pack.
_MIN_SECTION_BYTES = 4 << 10
_ALIGNMENT = 64


class SizeLimitReached(BaseException):
    """Stops a pickler at its sink's limit. It must get past users' `except Exception`."""


class Destination(Protocol):
    """Tells a sink whether its payloads are bound for a durable store, and where its disk is."""

    is_durable: bool
    blob_folder: str
    is_worker: bool


class PickleBuffers:
    """Collects a pickler's output without copying it."""

    __slots__ = (
        "buffers",
        "chunks",
        "destination",
        "exempt",
        "limit",
        "max_inline",
        "owners",
        "size",
    )

    def __init__(self, destination: Destination | None = None) -> None:
        self.destination = destination
        self.chunks: list[Chunk] = []
        self.buffers: list[memoryview] = []
        self.size = 0
        self.limit = sys.maxsize
        self.max_inline = _MAX_INLINE_BYTES
        self.owners: list[object] = []  # of the buffers
        self.exempt: Sequence[object] = ()  # owners whose buffers do not count against the limit

    def write(self, chunk: Any) -> None:
        if type(chunk) is PickleBuffer:
            chunk = chunk.raw()
        self.chunks.append(chunk)
        self.size += len(chunk)
        if self.size > self.limit:
            raise SizeLimitReached

    def offer(self, buffer: PickleBuffer) -> bool:
        """Take a buffer out of band, or return True to leave it in the pickle."""
        view = buffer.raw()
        if len(view) < (_MIN_SECTION_BYTES if self.size > _MAX_INLINE_BYTES else LARGE):
            return True
        owner = memoryview(buffer).obj
        if any(owner is other for other in self.exempt):
            self.limit += len(view)
        self.owners.append(owner)
        self.buffers.append(view)
        self.size += len(view)
        if self.size > self.limit:
            raise SizeLimitReached
        return False

    def mark(self) -> tuple[int, int, int]:
        """Give the current position, to which `rewind` can return."""
        return len(self.chunks), len(self.buffers), self.size

    def rewind(self, mark: tuple[int, int, int]) -> None:
        chunks, buffers, self.size = mark
        del self.chunks[chunks:], self.buffers[buffers:], self.owners[buffers:]

    def payload(self) -> Payload:
        """Make a payload of the output, in a blob if it is large or has buffers."""
        if not self._needs_blob():
            data = b"".join(self.chunks)
            return Payload(data, checksum=self._checksum([data]))
        pieces = self._blob_pieces()
        return Payload(b"", Blob.write(pieces), checksum=self._checksum(pieces))

    def block_payload(self) -> Payload:
        """Make a payload of items or results. A large one goes straight to its store's disk."""
        to = self.destination
        # The caller leaves the sync to the store, since a rerun pickles items only to compare them.
        if self.size >= _MIN_LINKED_BYTES and to and to.blob_folder:
            pieces = self._blob_pieces() if to.is_worker or self._needs_blob() else None
            if pieces and (blob := Blob.write_in(to.blob_folder, pieces, sync=to.is_worker)):
                checksum = self._checksum(pieces)
                return Payload(b"", blob, "", checksum, is_linkable=True, is_synced=to.is_worker)
        return self.payload()

    def _needs_blob(self) -> bool:
        return bool(self.buffers) or self.size > self.max_inline

    def _blob_pieces(self) -> list[Chunk]:
        lengths = [sum(map(len, self.chunks)), *map(len, self.buffers)]
        table = struct.pack(f"<{len(lengths) + 1}Q", len(lengths), *lengths)
        pieces: list[Chunk] = [table, _padding(len(table)), *self.chunks, _padding(lengths[0])]
        for buffer in self.buffers:
            pieces += buffer, _padding(len(buffer))
        return pieces

    def _checksum(self, pieces: Iterable[Chunk]) -> int | None:
        if not (self.destination and self.destination.is_durable):
            return None
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        return checksum


def have_same_bytes(one: Payload, other: Payload) -> bool:
    if one.size != other.size or one.data != other.data:
        return False
    if one.blob is None or other.blob is None:
        return one.blob is other.blob
    views, step = (one.blob.map(), other.blob.map()), 1 << 20
    return all(
        bytes(views[0][at : at + step]) == bytes(views[1][at : at + step])
        for at in range(0, one.blob.size, step)
    )


def checksum_of(payload: Payload) -> int:
    """Compute the checksum of the bytes that a payload has now."""
    return zlib.crc32(payload.blob.map() if payload.blob else payload.data)


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


class _ViewReader:
    """A file over a memoryview, which `io.BytesIO` would copy."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._at = 0

    def _take(self, size: int) -> memoryview:
        taken = self._view[self._at : self._at + size]
        self._at += len(taken)
        return taken

    def read(self, size: int) -> bytes:
        return bytes(self._take(size))

    def readinto(self, target: Any) -> int:
        taken = self._take(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        raise io.UnsupportedOperation("protocol 5 has no lines")

    def tell(self) -> int:
        return self._at

    def getvalue(self) -> memoryview:
        return self._view


def require_intact(payload: Payload) -> None:
    """Raise `StoreError` if the store has lost the payload."""
    if payload.lost:
        raise StoreError(f"{payload.lost}; make the call again to replace what it held")


def open_payload(payload: Payload) -> tuple[Any, int, list[memoryview]]:
    """Open a payload as a file of its pickles, that file's length, and private buffers."""
    require_intact(payload)
    if payload.blob is None:
        return io.BytesIO(payload.data), len(payload.data), []
    view = payload.blob.map()
    (count,) = struct.unpack_from("<Q", view)
    at = 8 * (count + 1)
    sections = []
    for length in struct.unpack_from(f"<{count}Q", view, 8):
        at += -at % _ALIGNMENT
        sections.append(view[at : at + length])
        at += length
    if at > len(view):
        raise EOFError(f"a blob has only {len(view)} of its {at} bytes")
    return _ViewReader(sections[0]), len(sections[0]), sections[1:]
