"""Writes output to a stream, or to a file that appears whole or not at all."""

import itertools
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from flexiq_mp._formats.files.compression import open_compressed
from flexiq_mp._formats.files.suffixes import compression_of, numbered
from flexiq_mp._platform import link_file, nameless_file, start_write_back, sync_file
from flexiq_mp.errors import CsvError

COMPRESSION_BLOCK_SIZE = 256 * 1024
WRITE_BACK_SIZE = 4 * 1024 * 1024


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
    return stat.S_ISREG(status.st_mode) and os.path.samestat(status, source)


class Target:
    """Writes bytes to a path, or to standard output for `"-"`. A file appears only on `commit`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._name = "standard output" if path == "-" else path
        # A link stays a link, and a later change of working directory does not move the target.
        self._place = None if is_stream(path) else os.path.realpath(path)
        with self._as_csv_errors():
            self._file = self._open()
        self._sent = 0  # so far toward the disk, which shortens the sync at the end
        self._compressor = None
        self._uncompressed = bytearray()
        if compression := compression_of(path):
            self._compressor = open_compressed(self._file, compression, "wb")

    def write(self, data: bytes) -> None:
        with self._as_csv_errors():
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
            elif (unsynced := self._file.tell() - self._sent) > WRITE_BACK_SIZE:
                start_write_back(self._file.fileno(), self._sent, unsynced)
                self._sent += unsynced

    def commit(self) -> None:
        with self._as_csv_errors():
            if self._compressor:
                self._compressor.write(self._uncompressed)
                self._compressor.close()
            self._file.flush()
            if self._place:
                _publish(self._file, self._place)

    def commit_under_free_name(self) -> str:
        """Commit without replacing a file, by adding a number to the name. Gives the path."""
        assert self._place
        others = (numbered(self._place, number) for number in itertools.count(2))
        with self._as_csv_errors():
            for place in itertools.chain([self._place], others):
                with suppress(FileExistsError), open(place, "xb"):
                    break
        self._place = place
        self.commit()
        return place

    def close(self) -> None:
        """Close the file. Without a commit, a target that is not a stream is untouched."""
        with suppress(OSError):
            if self._compressor:
                self._compressor.close()
        with suppress(OSError):
            if self._path != "-":
                self._file.close()

    def _open(self) -> IO[bytes]:
        if self._path == "-":
            sys.stdout.flush()
            if not hasattr(sys.stdout, "buffer"):
                raise CsvError("Standard output takes no bytes here. Give a path as the target.")
            return sys.stdout.buffer
        if self._place is None:
            return open(self._path, "wb")
        folder = os.path.dirname(self._place)
        if os.path.isdir(self._place) or self._path.endswith(os.sep):
            raise CsvError(f"Cannot write {self._name}: it names a folder, not a file.")
        if not os.path.isdir(folder):
            raise CsvError(f"Cannot write {self._name}: there is no folder {folder}.")
        if os.path.exists(self._place) and not os.access(self._place, os.W_OK):
            raise CsvError(f"Cannot write {self._name}: it is read-only.")
        return open(nameless_file(folder, 0o666), "w+b")

    @contextmanager
    def _as_csv_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CsvError(f"Cannot write {self._name}: {error.strerror or error}.") from None


def _publish(file: IO[bytes], path: str) -> None:
    """Give a nameless file its name in one step."""
    _keep_access(file, path)
    sync_file(file.fileno())
    if link_file(file.fileno(), path):
        return
    # Only a rename replaces a file, and that takes a name, if only for an instant.
    temporary = os.path.join(os.path.dirname(path), f".flexiq-mp-{secrets.token_hex(8)}")
    try:
        if not link_file(file.fileno(), temporary):
            with open(temporary, "xb") as copy:
                _keep_access(copy, path)
                file.seek(0)
                shutil.copyfileobj(file, copy)
                copy.flush()
                sync_file(copy.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _keep_access(file: IO[bytes], replaced: str) -> None:
    """Give `file` the owner and permissions of the file that it replaces."""
    with suppress(FileNotFoundError):
        old = os.stat(replaced)
        for owner in (-1, old.st_uid):
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fileno(), owner, old.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
