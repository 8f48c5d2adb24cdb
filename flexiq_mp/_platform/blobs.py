"""A blob is immutable bytes in a file, for a value that is too large for a socket or a row."""

from __future__ import annotations

import _thread
import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flexiq_mp import _platform

Chunk = bytes | bytearray | memoryview

_PAGE = mmap.ALLOCATIONGRANULARITY  # what the offset of a mapping must be a multiple of
_COPY_STEP = 8 << 20
_MIN_MAPPING_SIZE = 128 << 10
_MAX_MAPPINGS = 16_384  # a quarter of Linux's default vm.max_map_count
_MIN_OVERFLOW_FILE_SIZE = 64 << 20
_MAX_UNSYNCED_FILES = 4

# What blobs hold, to keep within the system's limits. Any thread adds and removes, atomically.
_descriptors: set[int] = set()
_mappings: set[Callable[[], object]] = set()
_sync_permits = threading.Semaphore(_MAX_UNSYNCED_FILES)


class _File:
    """An open file, which closes with this object.

    Other processes share its position, so it is read and written only by offset.
    """

    fd = -1  # if Ctrl-C cuts `__init__` short

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.reserved = _PAGE  # in a shared file; so a blob at offset 0 has its file to itself
        _descriptors.add(fd)

    # The defaults outlast the module's globals at exit.
    def __del__(self, close: Any = os.close, forget: Any = _descriptors.discard) -> None:
        if self.fd >= 0:
            forget(self.fd)
            close(self.fd)


class _Overflow:
    """The files that many blobs share, once descriptors are too scarce for one each.

    A file is closed with its last blob. Any thread may reserve room.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._files: list[weakref.ref[_File]] = []

    def reserve(self, size: int) -> tuple[_File, int]:
        """Return a file and an offset at which `size` bytes may be written."""
        with self._lock:
            files = [file for reference in self._files if (file := reference())]
            # Each file grows as large as the others together, so there are never many.
            others = sum(file.reserved for file in files[:-1])
            if not files or files[-1].reserved >= max(others, _MIN_OVERFLOW_FILE_SIZE):
                files.append(_unlinked_file())
            self._files = [weakref.ref(file) for file in files]
            offset = files[-1].reserved
            files[-1].reserved += size + -size % _PAGE
            return files[-1], offset


_overflow = _Overflow()
_platform.at_fork(after_in_child=_overflow.reset)  # or both would write at the same offsets


class Blob:
    """A range of `size` bytes at `offset` in a file, which is either open or named by its path."""

    __slots__ = ("__weakref__", "_source", "offset", "size")

    def __init__(self, source: _File | str, offset: int, size: int) -> None:
        self._source = source
        self.offset = offset
        self.size = size

    @classmethod
    def write(cls, chunks: Iterable[Chunk]) -> Blob:
        """Copy the chunks into a file without a name, which no crash can leave behind."""
        views = [memoryview(chunk).cast("B") for chunk in chunks]
        return cls._from_chunks(views, sum(map(len, views)))

    @classmethod
    def write_in(cls, folder: str, chunks: Sequence[Chunk], *, sync: bool) -> Blob | None:
        """Write a nameless file in `folder` for `link`, and with `sync`, start to sync it.

        Return None if that folder cannot have such a file, or has no room for it.
        """
        if _spare_descriptors() <= 0 or (fd := _platform.linkable_file(folder)) is None:
            return None
        file = _File(fd)
        try:
            size = _write_at(fd, chunks, 0)
        except OSError:
            return None
        if sync:
            _start_sync(file)
        return cls(file, 0, size)

    @classmethod
    def adopt(cls, fd: int, offset: int, size: int) -> Blob:
        """Take over a descriptor, which the caller must not use or close afterwards."""
        blob = cls(_File(fd), offset, size)
        return cls._from_chunks(blob._read_chunks(), size) if _spare_descriptors() < 0 else blob

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Blob:
        """Return a blob for the whole of a file on disk, without opening it."""
        return cls(os.path.abspath(path), 0, os.path.getsize(path))

    @classmethod
    def _from_chunks(cls, chunks: Iterable[Chunk], size: int) -> Blob:
        file, offset = (
            (_unlinked_file(), 0) if _spare_descriptors() > 0 else _overflow.reserve(size)
        )
        _write_at(file.fd, chunks, offset)
        return cls(file, offset, size)

    def open(self) -> int:
        """Return a new descriptor, for the caller to close. Read it by offset, not by position.

        A file that has been deleted opens as an empty one. So its reader fails, and not the
        coordinator that passes it on.
        """
        if not isinstance(self._source, str):
            return os.dup(self._source.fd)
        try:
            return os.open(self._source, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            return _platform.nameless_file()

    def map(self) -> memoryview:
        """Return a private, writable view, which needs neither this blob nor a descriptor."""
        if self.size < _MIN_MAPPING_SIZE or len(_mappings) >= _MAX_MAPPINGS:
            return memoryview(bytearray().join(self._read_chunks()))
        file = self._checked_file()
        lead = self.offset % _PAGE
        return _map_privately(file.fd, self.offset - lead, lead + self.size)[lead:]

    def link(self, path: str) -> bool:
        """Try to give the blob's own nameless file a name, and return whether that worked."""
        source = self._source
        return (
            isinstance(source, _File) and not self.offset and _platform.link_file(source.fd, path)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Copy the bytes to a new file that only its owner can read."""
        descriptor = _platform.open_private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            with open(descriptor, "wb", buffering=0):  # Windows cannot delete an open file.
                _write_at(descriptor, self._read_chunks(), 0)
        except BaseException:
            os.unlink(path)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Blob.write, (list(self._read_chunks()),)

    def __repr__(self) -> str:
        return f"<Blob of {self.size} bytes>"

    def _checked_file(self) -> _File:
        file = _File(self.open()) if isinstance(self._source, str) else self._source
        # Touching a mapping beyond the end of its file would be a SIGBUS.
        if self.size and os.fstat(file.fd).st_size < self.offset + self.size:
            raise OSError(f"the file of a blob of {self.size} bytes was deleted or cut short")
        return file

    def _read_chunks(self) -> Iterator[bytes]:
        file = self._checked_file()
        stop = self.offset + self.size
        for at in range(self.offset, stop, _COPY_STEP):
            yield _platform.read_at(file.fd, min(_COPY_STEP, stop - at), at)


def holds_files() -> bool:
    """Tell whether any blob has its file open or mapped in this process."""
    return bool(_descriptors or _mappings)


def temporary_room() -> int:
    """Return the free bytes in the folder of temporary files."""
    import shutil

    try:
        return shutil.disk_usage(_platform.temporary_folder()).free
    except OSError:
        return sys.maxsize


def _spare_descriptors() -> int:
    """Count the descriptors that blobs may still open, out of a quarter of the limit."""
    return min(_platform.descriptor_limit() // 4, 4096) - len(_descriptors)


def _unlinked_file() -> _File:
    return _File(_platform.nameless_file())


def _write_at(fd: int, chunks: Iterable[Chunk], offset: int) -> int:
    for chunk in chunks:
        offset = _platform.write_at(fd, chunk, offset)
    return offset


def _start_sync(file: _File) -> None:
    _sync_permits.acquire()  # A writer must not get far ahead of its disk.
    try:
        # Not a `threading.Thread`, which tasks would see and the exit would wait for.
        _thread.start_new_thread(_sync, (file,))
    except RuntimeError:  # There is no thread to be had.
        _sync(file)


def _sync(file: _File) -> None:
    with contextlib.suppress(OSError):  # What the disk lost fails its checksum later.
        _platform.sync_file(file.fd)
    _sync_permits.release()


def _map_privately(fd: int, offset: int, size: int) -> memoryview:
    """Map part of a file, until the last view of it is gone."""
    buffer, unmap = _platform.map_private(fd, offset, size)
    _mappings.add(unmap)
    # Not at exit, when other exit handlers may still read arrays that live here.
    weakref.finalize(buffer, _release_mapping, unmap).atexit = False
    return memoryview(buffer).cast("B")


def _release_mapping(unmap: Callable[[], object]) -> None:
    _mappings.discard(unmap)
    unmap()
