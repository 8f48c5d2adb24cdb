"""Reads and cuts one range of a plain text file's bytes, in a worker or in the caller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO, NamedTuple, Protocol, Self

from flexiq_mp._formats.files.contracts import PackedRows, check_unchanged
from flexiq_mp._formats.files.text_rows import Segment

_MAX_CONTINUATION_BYTES = 3


class Packer(Protocol):
    """Cuts one file's text into rows, part by part. They do not depend on where the parts end."""

    def pack(self, text: str, line: int) -> Segment:
        """Pack the whole records of a text that starts a record, on `line`."""

    def pack_overlong(self, text: str, line: int) -> Segment:
        """Pack what there is to pack of an unfinished record that has outgrown the limit."""

    def pack_last(self, text: str, line: int) -> Segment:
        """Pack the text that is left at the end of the file."""

    def guess_start(self, data: bytes) -> int:
        """Guess where a record starts, in bytes that start a line."""

    def fork(self) -> Self:
        """Return a packer for a later part of the file, whose first line is line 1."""

    def join(self, forked: Self, line: int) -> bool:
        """Go on after a fork's part, which starts on `line`. False if we would cut it otherwise."""


def pack_part(packer: Packer, text: str, line: int) -> Segment:
    """Pack a text that more may follow, perhaps the second half of a CRLF."""
    if not text.endswith("\r"):
        return packer.pack(text, line)
    segment = packer.pack(text[:-1], line)
    return segment._replace(rest=segment.rest + "\r")


class PlainFile(NamedTuple):
    """A file whose bytes from `first` on can be decoded from any character's start."""

    name: str
    path: str
    stamp: tuple[int, int, int]
    codec: str
    errors: str
    first: int
    size: int

    def text(self, file: IO[bytes], start: int, stop: int) -> str:
        file.seek(start)
        data = file.read(stop - start)
        check_unchanged(self.name, file.fileno(), self.stamp)
        return data.decode(self.codec, self.errors)


class RangeFacts(NamedTuple):
    """What a `RangeScan` found, apart from the rows."""

    start: int
    stop: int
    segment: Segment
    packer: Packer


class RangeScan(NamedTuple):
    """Its `run` is a `Scan` of about `length` bytes from `start`.

    Both ends move on to a record's start. That place is a guess, so the rows hold only if the text
    before them ends with a whole record.
    """

    file: PlainFile
    start: int
    length: int
    packer: Packer

    def run(self) -> tuple[RangeFacts, Sequence[PackedRows]]:
        with open(self.file.path, "rb") as file:
            start = self._boundary(file, self.start)
            stop = max(start, self._boundary(file, self.start + self.length))
            text = self.file.text(file, start, stop)
        packer = self.packer.fork()
        segment = pack_part(packer, text, 1)
        facts = RangeFacts(start, stop, segment._replace(rows=None), packer)
        return facts, [segment.rows] if segment.rows else []

    def _boundary(self, file: IO[bytes], near: int) -> int:
        if near == self.file.first or near >= self.file.size:
            return min(near, self.file.size)
        file.seek(near)
        if file.readline(self.length // 2).endswith(b"\n"):
            start = file.tell()
            return start + self.packer.guess_start(file.read(self.length // 2))
        file.seek(near)
        data = file.read(_MAX_CONTINUATION_BYTES)
        return near + len(data) - len(data.lstrip(bytes(range(0x80, 0xC0))))
