"""What a format of rows, such as CSV, must provide: a reader, a writer and a writer of rejects."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._model.payloads import Block
from flexiq_mp._pickling.packed import Packed
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._worker.call_shapes import finished
from flexiq_mp.errors import RowsError

if TYPE_CHECKING:
    from flexiq_mp._formats.files.output import Target

Options = Mapping[str, Any]  # every reading or writing option, as plain JSON


class PackedRows(Packed):
    """Consecutive rows of one file, each of which is built as a dict."""

    __slots__ = ()

    unit = "line"  # what a place in the file counts

    def offsets(self) -> Sequence[int]:
        """Return how many units each row lies below the first one."""
        return range(len(self))

    def shown(self, at: int) -> dict[str, Any]:
        """Return a row for the rejects, even one that cannot be built."""
        row: dict[str, Any] = self.cut(at, at + 1).build()[0]
        return row

    def is_padded(self, at: int) -> bool:
        """Tell whether this row is one of those that its reader counted as `padded`."""
        return False

    def stand_in(self, at: int) -> Any:
        return self.shown(at)


class Piece(NamedTuple):
    """One or more rows, and the line or row of their file at which they start, from 1.

    Rows that a worker has read are a `Block`, which a reader passes on as it is.
    """

    rows: PackedRows | Block
    line: int

    @property
    def length(self) -> int:
        rows = self.rows
        return rows.stop - rows.start if isinstance(rows, Block) else len(rows)

    def unpacked(self) -> PackedRows:
        if not isinstance(self.rows, Block):
            return self.rows
        rows, _ = Serializer.for_store("").unpack_all(self.rows.payload)
        assert isinstance(rows, PackedRows)
        return rows


# A picklable call that reads part of a file. It returns any facts for its reader, and the rows.
# One that gives more than two blocks of rows says how many in an attribute, `blocks`.
Scan = Callable[[], tuple[Any, Sequence[PackedRows]]]
Scanned = tuple[Any, Sequence[PackedRows | Block]]
# Carries out scans, a few ahead and perhaps in workers, and yields their results in order.
Scanner = Callable[[Iterable[Scan]], Iterator[Scanned]]


def scan_here(scans: Iterable[Scan]) -> Iterator[Scanned]:
    """Carry out each scan in this process, when its result is asked for."""
    return (scan() for scan in scans)


class Reader(Protocol):
    """An open file. A file that is plainly unreadable has been refused by now."""

    name: str  # for messages
    status: os.stat_result
    notices: list[str]  # lines for the user, which may grow as the file is read
    blank: int  # rows so far that were left out as empty
    padded: int  # rows so far that were short
    types: Any  # the columns' types for a writer, or None if the format has none

    def pieces(self, scanner: Scanner) -> Iterator[Piece]:
        """Yield all the rows, once. Raise `RowsError` if the file cannot be read to its end."""

    def fraction_read(self) -> float | None:
        """Say how much has been yielded, from 0 to 1, or None for a pipe."""

    def close(self) -> None: ...


class Writer(Protocol):
    """Writes a job's results to a `Target`, which its job commits and closes."""

    adapter: Callable[[Any], Adapter]  # It is pickled, and makes results ready in the workers.
    form: object  # A stored result is reused only while the `repr` of this stays the same.
    rows_written: int

    def write(self, results: Sequence[Any]) -> Iterable[tuple[int, Exception]]:
        """Append the adapter's next results. Give the position and error of each misfit."""

    def finish(self) -> None:
        """Write all that is left."""

    def close(self) -> None: ...


class Rejects(Protocol):
    """Writes failed rows, which already hold their place and error, to a `Target`."""

    def add(self, row: Mapping[str, Any]) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class RowFormat(Protocol):
    """A format of rows. `_formats.rows.formats` lists them."""

    def open_reader(self, path: str, options: Options) -> Reader: ...

    def open_writer(self, target: Target, options: Options, types: Iterable[Any]) -> Writer:
        """`types` lazily gives those of each source's reader, where it has any."""

    def open_rejects(self, target: Target, types: Iterable[Any], *, is_uniform: bool) -> Rejects:
        """With `is_uniform`, all the rows have the same keys."""


def rows_in(result: Any, error: type[RowsError] = RowsError) -> list[Mapping[Any, Any]]:
    """Return the output rows in what a function returned, or raise if it is no such thing."""
    result = finished(result)
    if result is None:
        return []
    is_several = isinstance(result, (list, tuple))
    rows = result if is_several else [result]
    for row in rows:
        if not isinstance(row, (dict, Mapping)):
            found = type(row).__name__
            if is_several:
                found = f"a {type(result).__name__} holding {found}"
            raise error(f"the function must return a dict, a list of dicts or None, not {found}")
    return [row for row in rows if row]


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    """Return what differs once a file has been changed or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_unchanged(name: str, descriptor: int, stamp: tuple[int, int, int]) -> None:
    """Raise unless an open file still has this stamp. Call it after a read."""
    if stamp_of(os.fstat(descriptor)) != stamp:
        raise RowsError(f"{name} changed while it was read. Make the call again once it is whole.")
