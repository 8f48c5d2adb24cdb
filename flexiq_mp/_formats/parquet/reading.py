"""Reads a Parquet file as ranges of rows, which workers decode."""

from __future__ import annotations

import functools
import io
import os
import stat
from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flexiq_mp._formats.csv.rows import listed
from flexiq_mp._formats.files.contracts import Piece, Scanner, check_unchanged, scan_here, stamp_of
from flexiq_mp._formats.files.suffixes import absolute_path, compression_of
from flexiq_mp._formats.parquet.nanoseconds import with_leaves
from flexiq_mp._formats.parquet.rows import POOL, ParquetRows, cast_table
from flexiq_mp.errors import RowsError

BLOCK_SIZE = 2 << 20
MAX_BLOCK_ROWS = 32_768
MAX_BATCH_ROWS = 1_024  # decoded at once, as values may be far larger than the footer suggests
BLOCKS_PER_SCAN = 4
_MAX_SCAN_SIZE = 2 * BLOCKS_PER_SCAN * BLOCK_SIZE
_BUFFER_SIZE = 64 << 10  # for each column. Without a buffer, Arrow reads a row group whole.
_MAGIC = b"PAR1"
_READ_ERRORS = pa.ArrowException, OSError, ValueError


def without_dictionaries(kind: Any) -> Any:
    """Return an Arrow type with the values' type in the place of each dictionary."""
    return with_leaves(kind, lambda leaf: leaf.value_type if pa.types.is_dictionary(leaf) else leaf)


class _Bytes(io.RawIOBase):
    """Gives Arrow a file that is open only during a scan, so that no idle worker holds it."""

    file: io.BufferedReader
    position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = self.file.seek(offset, whence)
        return self.position

    def tell(self) -> int:
        return self.position

    def read(self, size: int = -1) -> bytes:
        return self.file.read(size)  # Arrow seeks before each read.


class Cursor:
    """A position in a file. A row group can only be decoded from its start.

    So each process keeps its cursor between scans, and decodes a row group at most once.
    """

    def __init__(
        self, name: str, path: str, stamp: tuple[int, int, int], usecols: tuple[str, ...] | None
    ) -> None:
        self._arguments = name, path, stamp, usecols
        self._bytes = _Bytes()
        self._batches: Iterator[Any] = iter(())
        self._rest: Any = None  # of the last batch
        self._group, self._row = -1, 0
        with self._opened(""):
            self.file = pq.ParquetFile(
                self._bytes,
                buffer_size=_BUFFER_SIZE,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self.schema = self.file.schema_arrow
            groups = list(map(self.file.metadata.row_group, range(self.file.num_row_groups)))
            self.starts = list(accumulate([group.num_rows for group in groups], initial=0))
            self.row_sizes = [group.total_byte_size // max(1, group.num_rows) for group in groups]
            if self.starts[-1] != self.file.metadata.num_rows or self.starts != sorted(self.starts):
                raise ValueError("its counts of rows disagree")
        self._columns = self._select(name, usecols)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_cursor, self._arguments

    def read(self, start: int, stop: int) -> tuple[int, list[ParquetRows]]:
        """Return the row reached, and blocks from `start`. Stop early if they grow too large."""
        blocks: list[ParquetRows] = []
        batches, rows, size, total = [], 0, 0, 0
        while start < stop and total < _MAX_SCAN_SIZE:
            group = bisect_right(self.starts, start) - 1
            first, end = self.starts[group : group + 2]
            with self._opened(f" in rows {first + 1:,} to {end:,} (row group {group})"):
                while start < min(stop, end) and total < _MAX_SCAN_SIZE:
                    batches.append(batch := self._take(group, start, stop - start))
                    start, rows = start + len(batch), rows + len(batch)
                    size += batch.get_total_buffer_size()
                    if size >= BLOCK_SIZE or rows >= MAX_BLOCK_ROWS or start == stop:
                        table = pa.Table.from_batches(batches).combine_chunks(POOL)
                        blocks.append(ParquetRows(table))
                        batches, rows, size, total = [], 0, 0, total + size
        return start, blocks

    def categories(self, name: str) -> Any:
        """Return the dictionary with which such a column starts, in its order, or None."""
        if not self.starts[-1]:
            return None
        with self._opened(f" in column {name!r}"):
            batch = next(self.file.iter_batches(1, columns=[name], use_threads=False))
        return batch[name].dictionary

    def _take(self, group: int, start: int, most: int) -> Any:
        """Return the next rows of a group from `start`, after skipping any before that."""
        if group != self._group or start < self._row:
            size = max(1, min(MAX_BATCH_ROWS, BLOCK_SIZE // max(1, self.row_sizes[group])))
            self._batches = self.file.reader.iter_batches(size, [group], self._columns, False)
            self._row, self._rest = self.starts[group], None
        self._group = -1  # An error or an interrupt leaves the position unknown.
        batch = self._rest
        while batch is None or self._row + len(batch) <= start:
            self._row += 0 if batch is None else len(batch)
            if (batch := next(self._batches, None)) is None:
                raise ValueError("some rows are missing")
        self._rest, self._group = batch, group
        batch = batch.slice(start - self._row, most).select(self.schema.names)
        return cast_table(batch, self._plain_schema) if self._has_dictionaries else batch

    def _select(self, name: str, usecols: tuple[str, ...] | None) -> list[int] | None:
        """Narrow `schema` to `usecols`, and return the numbers of their Parquet columns."""
        names = self.schema.names
        if unknown := [each for each in usecols or () if each not in names]:
            raise RowsError(f"{name} has no column {listed(unknown)}: it has {listed(names)}.")
        counts = Counter(names)
        if repeated := [each for each in usecols or names if counts[each] > 1]:
            raise RowsError(
                f"{name} has several columns named {repeated[0]!r}, and a row is a dict. "
                "Choose other columns with usecols= (--usecols)."
            )
        if usecols:
            self.schema = pa.schema(map(self.schema.field, usecols))
        self._plain_schema = pa.schema(
            [field.with_type(without_dictionaries(field.type)) for field in self.schema]
        )
        self._has_dictionaries = self._plain_schema.types != self.schema.types
        paths = self.file.reader.column_paths  # By name, "a.b" would also select a struct's field.
        return [at for at, path in enumerate(paths) if path[0] in usecols] if usecols else None

    @contextmanager
    def _opened(self, place: str) -> Iterator[None]:
        name, path, stamp, _ = self._arguments
        with _open(name, path) as self._bytes.file:
            try:
                yield
            except MemoryError:
                raise
            except _READ_ERRORS as error:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise RowsError(f"{name} is damaged or unreadable{place}: {reason}.") from None
            finally:
                check_unchanged(name, self._bytes.file.fileno(), stamp)


@functools.lru_cache(2)
def _shared_cursor(*arguments: Any) -> Cursor:
    return Cursor(*arguments)


@dataclass
class RangeScan:
    """A `Scan` of some rows. Its facts are the row that it reached, and `stop`."""

    cursor: Cursor
    start: int
    stop: int
    blocks = BLOCKS_PER_SCAN

    def __call__(self) -> tuple[tuple[int, int], list[ParquetRows]]:
        reached, blocks = self.cursor.read(self.start, self.stop)
        return (reached, self.stop), blocks


class ParquetReader:
    """See `Reader`. Its `types` is a `Cursor`, which has the schema."""

    blank = padded = 0

    def __init__(self, path: str, usecols: list[str] | None) -> None:
        self.name, self.status = path, _status_of_parquet(path)
        self.notices: list[str] = []
        columns = tuple(usecols) if usecols else None
        self.types = Cursor(path, absolute_path(path), stamp_of(self.status), columns)
        self._row = 0
        self._pieces: Generator[Piece, None, None] | None = None

    def pieces(self, scanner: Scanner) -> Iterator[Piece]:
        self._pieces = self._read(scanner)
        return self._pieces

    def fraction_read(self) -> float:
        return self._row / total if (total := self.types.starts[-1]) else 1.0

    def close(self) -> None:
        if self._pieces:
            self._pieces.close()  # and with it any scans

    def _read(self, scanner: Scanner) -> Generator[Piece, None, None]:
        scans = list(self._scans())
        for (_, stop), blocks in (scanner if scans[1:] else scan_here)(scans):
            while True:
                for block in blocks:
                    piece = Piece(block, self._row + 1)
                    self._row += piece.length
                    yield piece
                if self._row == stop:
                    break
                _, blocks = self.types.read(self._row, stop)

    def _scans(self) -> Iterator[RangeScan]:
        """Cut the file into ranges of about one size, whatever the size of its row groups."""
        cursor, start, room = self.types, 0, BLOCKS_PER_SCAN * BLOCK_SIZE
        for group, row_size in enumerate(cursor.row_sizes):
            row, end = cursor.starts[group : group + 2]
            row_size = max(row_size, BLOCK_SIZE // MAX_BLOCK_ROWS)
            # A group that is less than twice too large stays whole, and so is decoded only once.
            while (end - row) * row_size >= room + BLOCKS_PER_SCAN * BLOCK_SIZE and end - row > 1:
                row += max(1, room // row_size)
                yield RangeScan(cursor, start, row)
                start, room = row, BLOCKS_PER_SCAN * BLOCK_SIZE
            room -= (end - row) * row_size
            if start < end and (room < BLOCK_SIZE or end == cursor.starts[-1]):
                yield RangeScan(cursor, start, end)
                start, room = end, BLOCKS_PER_SCAN * BLOCK_SIZE


def _open(name: str, path: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise RowsError(f"Cannot read {name}: {error.strerror}.") from None


def _status_of_parquet(path: str) -> os.stat_result:
    """Return a file's status, or raise if it is plainly not a whole Parquet file."""
    if os.path.isdir(path):
        pattern = os.path.join(path, "*.parquet")
        raise RowsError(f"{path} is a folder. To read its files, give the pattern {pattern}")
    if path == "-" or (os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)):
        name = "standard input" if path == "-" else path
        raise RowsError(f"Cannot read Parquet from {name}: its index is at its end. Give a file.")
    with _open(path, path) as file:
        status, first = os.fstat(file.fileno()), file.read(len(_MAGIC))
        file.seek(max(len(_MAGIC), status.st_size - len(_MAGIC)))
        last = file.read()
    if first == last == _MAGIC:
        return status
    if first == _MAGIC:
        problem = f"is cut short or still being written: it ends at byte {status.st_size:,}"
        problem += " without Parquet's footer"
    elif first == b"PARE":
        problem = "is encrypted Parquet, which cannot be read"
    elif compression_of(path):
        problem = "is not Parquet. If it is a compressed copy of such a file, decompress it"
    else:
        problem = f"is not Parquet: it starts with {first!r}" if first else "is empty, not Parquet"
    raise RowsError(f"{path} {problem}.")
