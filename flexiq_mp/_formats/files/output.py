"""Writes output to a stream, or to a file that appears whole or not at all."""

import errno
import itertools
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from flexiq_mp import _platform
from flexiq_mp._formats.files.compression import open_compressed
from flexiq_mp._formats.files.suffixes import compression_of, numbered
from flexiq_mp.errors import RowsError

COMPRESSION_BLOCK_SIZE = 256 * 1024
WRITE_BACK_SIZE = 4 * 1024 * 1024
IN_USE = "it is open in another program, such as Excel, or protected"


def is_stream(path: str) -> bool:
    """Whether the path is standard output, a pipe or a device, which cannot be replaced."""
    return path == "-" or (
        os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    )


def is_source(path: str, source: os.stat_result) -> bool:
    """Whether `path` is the same regular file as the input, whose status is `source`."""
    try:
        status = os.fstat(sys.stdout.fileno()) if path == "-" else os.stat(path)
    except OSError:
        return False
    # Some network drives number no files.
    return stat.S_ISREG(status.st_mode) and status.st_ino > 0 and os.path.samestat(status, source)


class Target:
    """Writes bytes to a path, or to standard output for `"-"`. A file appears only on `commit`."""

    def __init__(self, path: str, error: type[RowsError] = RowsError) -> None:
        self.path = path
        self._error = error
        self._name = "standard output" if path == "-" else path
        # A link stays a link, and a later change of working directory does not move the target.
        self._place = None if is_stream(path) else _platform.long_path(os.path.realpath(path))
        with self._as_write_errors():
            self._file = self._open()
        self._sent = 0  # so far toward the disk, which shortens the sync at the end
        self._taken = 0  # since then
        self._compressor = None
        self._uncompressed = bytearray()
        if compression := compression_of(path):
            self._compressor = open_compressed(self._file, compression, "wb")

    def write(self, data: bytes | memoryview) -> None:
        self._taken += len(data)
        with self._as_write_errors():
            if self._compressor:
                # Some builds of zlib give other bytes when the same text comes in other pieces.
                self._uncompressed += data
                while len(self._uncompressed) >= COMPRESSION_BLOCK_SIZE:
                    self._compressor.write(self._uncompressed[:COMPRESSION_BLOCK_SIZE])
                    del self._uncompressed[:COMPRESSION_BLOCK_SIZE]
            else:
                self._file.write(data)
            if self._place is None:
                self._file.flush()
            elif self._taken > WRITE_BACK_SIZE and (unsynced := self._file.tell() - self._sent):
                _platform.start_write_back(self._file.fileno(), self._sent, unsynced)
                self._sent, self._taken = self._sent + unsynced, 0

    @property
    def can_take_back(self) -> bool:
        return bool(self._place and not self._compressor)

    def take_back(self, into: IO[bytes]) -> None:
        """Move all that has been written to another file, and start anew."""
        with self._as_write_errors():
            self._file.seek(0)
            shutil.copyfileobj(self._file, into)
            self._sent = self._file.seek(0)
            self._file.truncate()

    def commit(self) -> None:
        if obstacle := self.try_commit():
            raise self._error(obstacle)

    def try_commit(self) -> str:
        """Commit, and return "". If another program holds the path, say where the output went."""
        with self._as_write_errors():
            if self._compressor:
                self._compressor.write(self._uncompressed)
                self._compressor.close()
            self._file.flush()
            if self._place and (kept := _publish(self._file, self._place)) != self._place:
                return f"Cannot replace {self._name}: {IN_USE}. The finished output is in {kept}."
        return ""

    def commit_under_free_name(self) -> str:
        """Commit without replacing a file, by adding a number to the name. Gives the path."""
        assert self._place
        with self._as_write_errors():
            self._place = place = _reserve_name(self._place)
        self.commit()
        return place

    def close(self) -> None:
        """Close the file. Without a commit, a target that is not a stream is untouched."""
        with suppress(OSError):
            if self._compressor:
                self._compressor.close()
        with suppress(OSError):
            if self.path != "-":
                self._file.close()

    def _open(self) -> IO[bytes]:
        if self.path == "-":
            sys.stdout.flush()
            if not hasattr(sys.stdout, "buffer"):
                raise self._error("Standard output takes no bytes here. Give a path as the target.")
            return sys.stdout.buffer
        if self._place is None:
            return open(self.path, "wb")
        folder = os.path.dirname(self._place)
        if os.path.isdir(self._place) or not os.path.basename(self.path):
            raise self._error(f"Cannot write {self._name}: it names a folder, not a file.")
        if not os.path.isdir(folder):
            raise self._error(f"Cannot write {self._name}: there is no folder {folder}.")
        if os.path.exists(self._place) and not os.access(self._place, os.W_OK):
            raise self._error(f"Cannot write {self._name}: it is read-only.")
        return open(_platform.nameless_file(folder, 0o666), "w+b")

    @contextmanager
    def _as_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._place is None and _platform.is_broken_pipe(error):
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise self._error(f"Cannot write {self._name}: {error.strerror or error}.") from None


def _publish(file: IO[bytes], path: str) -> str:
    """Give a nameless file its name in one step, and close it. Return the path that it got."""
    _platform.copy_access(file.fileno(), path)
    _platform.sync_file(file.fileno())
    if _platform.name_file(file.fileno(), path):
        file.close()
        return path
    # Only a rename replaces a file, and that takes a name, if only for an instant.
    temporary = os.path.join(os.path.dirname(path), f".flexiq-mp-{secrets.token_hex(8)}")
    try:
        if not _platform.name_file(file.fileno(), temporary):
            with open(temporary, "xb") as copy:
                _platform.copy_access(copy.fileno(), path)
                file.seek(0)
                shutil.copyfileobj(file, copy)
                copy.flush()
                _platform.sync_file(copy.fileno())
        file.close()
        return _replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            _platform.retry_while_in_use(os.unlink, temporary)


def _replace(finished: str, path: str) -> str:
    """Move a file to `path`, or beside it if another program holds that. Return where it is."""
    try:
        _platform.retry_while_in_use(os.replace, finished, path)
    except OSError as error:
        if not _platform.is_in_use(error):
            raise
        path = _reserve_name(path)
        _platform.retry_while_in_use(os.replace, finished, path)
    return path


def _reserve_name(path: str) -> str:
    """Create an empty file at `path`, or with a number added if that exists. Return its path."""
    numbers = itertools.count(2)
    free = path
    while True:
        with suppress(FileExistsError):
            if not os.path.lexists(free):  # Windows gives another error for a folder.
                open(free, "xb").close()
                return free
        free = numbered(path, next(numbers))
