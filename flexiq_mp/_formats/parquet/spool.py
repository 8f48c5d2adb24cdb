"""Holds finished row groups on disk, until the columns' types are final."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from flexiq_mp._formats.files.output import Target, is_stream
from flexiq_mp._formats.parquet.rows import cast_table, from_stream, to_stream
from flexiq_mp.errors import RowsError

# A column with more distinct values gains little from a dictionary, and is slow to write with one.
_MAX_DICTIONARY_SIZE = 32 << 10


class Spool:
    """Encodes groups as Parquet at once, as their types seldom change. After a change they wait.

    They go straight into a target that can give them back.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._files = ExitStack()
        self._encoder: Any = None
        self._is_encoding, self._is_in_target = True, target.can_take_back
        self._waiting_groups = 0
        # The system's temporary folder may be in memory.
        folder = None if is_stream(target.path) else os.path.dirname(os.path.realpath(target.path))
        with self._as_write_errors():
            self._encoded, self._waiting = (
                self._files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                for _ in range(2)
            )

    def add(self, group: Any) -> None:
        with self._as_write_errors():
            if (
                self._is_encoding
                and not self._encoder
                and "struct<>" not in str(group.schema.types)
            ):
                file = _TargetFile(self._target) if self._is_in_target else self._encoded
                self._encoder = _encoder(file, group.schema)
            if self._is_encoding and self._is_encoded_as(group.schema):
                self._encoder.write_table(group, len(group))
                return
            self._stop_encoding()
            self._waiting.seek(0, os.SEEK_END)
            pickle.dump(to_stream(group), self._waiting, 5)
            self._waiting_groups += 1

    def groups(self) -> Iterator[Any]:
        """Yield the groups so far, with the types that each was given in."""
        with self._as_write_errors():
            if self._encoder:
                self._take_back()
                file = pq.ParquetFile(self._encoded, pre_buffer=False)
                for number in range(file.num_row_groups):
                    group = file.read_row_group(number, use_threads=False)
                    yield cast_table(group, self._encoder.schema)
            self._waiting.seek(0)
            for _ in range(self._waiting_groups):
                yield from_stream(pickle.load(self._waiting))

    def finish(self, schema: Any, conform: Callable[[Any], Any]) -> None:
        """Write the target. `conform` gives a group the final `schema`."""
        with self._as_write_errors():
            if self._waiting_groups or not self._is_encoded_as(schema):
                self._take_back()
                with _encoder(_TargetFile(self._target), schema) as encoder:
                    for group in self.groups():
                        encoder.write_table(conform(group), len(group))
            else:
                self._stop_encoding()
                self._encoded.seek(0)
                shutil.copyfileobj(self._encoded, self._target, 1 << 20)

    def close(self) -> None:
        with suppress(OSError, pa.ArrowException, RowsError), self._files:
            self._stop_encoding()

    def _is_encoded_as(self, schema: Any) -> bool:
        return bool(self._encoder and self._encoder.schema.equals(schema, check_metadata=True))

    def _stop_encoding(self) -> None:
        self._is_encoding = False
        if self._encoder:
            self._encoder.close()

    def _take_back(self) -> None:
        """Finish the encoded groups as a file of their own, and leave the target empty."""
        self._stop_encoding()
        if self._is_in_target:
            self._is_in_target = False
            self._target.take_back(self._encoded)

    @contextmanager
    def _as_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (BrokenPipeError, MemoryError):
            raise
        except (OSError, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or error
            raise RowsError(f"Cannot write {self._target.path}: {reason}.") from None


class _TargetFile:
    """As much of a file as Arrow needs to write to a `Target`."""

    closed = False

    def __init__(self, target: Target) -> None:
        self.write = target.write


def _encoder(file: IO[bytes] | _TargetFile, schema: Any) -> Any:
    has_categories = "dictionary<" in str(schema.types)  # Their order is that of the dictionary.
    limit = None if has_categories else _MAX_DICTIONARY_SIZE
    return pq.ParquetWriter(file, schema, dictionary_pagesize_limit=limit, write_page_checksum=True)


def check_writable(schema: Any) -> None:
    """Raise one of Arrow's errors if Parquet lacks one of these types."""
    pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
