"""Reads a text file as pieces of rows: a plain one by ranges of bytes, and any other in turn."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from flexiq_mp._formats.files.contracts import Piece, Scanner, scan_here
from flexiq_mp._formats.files.input import InputFile
from flexiq_mp._formats.files.ranges import Packer, PlainFile, RangeFacts, RangeScan, pack_part
from flexiq_mp._formats.files.text_rows import Segment

CHUNK_SIZE = 192 << 10  # characters that are read in turn
RANGE_SIZE = 2 << 20
MIN_RANGES = 2  # For less, a scan in the workers is not worth its start.
MAX_RECORD_SIZE = 64 << 20


class TextReader:
    """The part of a `Reader` that all text formats share. A subclass calls `_start`."""

    types: Any = None

    def __init__(self, source: InputFile) -> None:
        self.name, self.status = source.name, source.status
        self.notices: list[str] = []
        self.blank = self.padded = 0
        self._source = source
        self._scanner: Scanner = scan_here
        self._rest = ""
        self._bytes_read = 0  # by ranges
        self._pieces: Generator[Piece, None, None] = (piece for piece in list[Piece]())

    def pieces(self, scanner: Scanner) -> Iterator[Piece]:
        self._scanner = scanner
        return self._pieces

    def fraction_read(self) -> float | None:
        if self._bytes_read:
            return self._bytes_read / self.status.st_size
        return self._source.fraction_read()

    def close(self) -> None:
        self._pieces.close()  # and with it any scans
        self._source.close()

    def _start(self, packer: Packer, text: str, line: int) -> None:
        """Get ready to cut `text`, which starts on `line`, and then what the source has left."""
        self._line = line
        self._pieces = self._read(packer, text)

    def _read(self, packer: Packer, text: str) -> Generator[Piece, None, None]:
        yield from self._cut(packer, text)
        if file := self._source.plain_rest(MIN_RANGES * RANGE_SIZE):
            yield from self._read_ranges(packer, file)
        else:
            while text := self._read_more():
                yield from self._cut(packer, text)
        if self._rest:
            yield from self._take(packer.pack_last(self._rest, self._line))

    def _read_more(self) -> str:
        # Growing reads keep a long record from being scanned anew for every chunk of it.
        if len(self._rest) > CHUNK_SIZE:
            return self._source.read(min(4 * len(self._rest), self._room()))
        return self._source.read_available(CHUNK_SIZE)

    def _read_ranges(self, packer: Packer, file: PlainFile) -> Iterator[Piece]:
        starts, self._bytes_read = range(file.first, file.size, RANGE_SIZE), file.first
        scans = (RangeScan(file, start, RANGE_SIZE, packer.fork()).run for start in starts)
        facts: RangeFacts
        with self._source.as_read_errors():
            for facts, rows in self._scanner(scans):
                start, self._bytes_read = self._bytes_read, max(self._bytes_read, facts.stop)
                is_in_step = start == facts.start and not self._rest
                if is_in_step and packer.join(facts.packer, self._line):
                    yield from self._take(facts.segment, *rows)
                else:
                    text = file.text(self._source.binary, start, self._bytes_read)
                    yield from self._cut(packer, text)

    def _cut(self, packer: Packer, text: str) -> Iterator[Piece]:
        while text:
            more, text = text[: self._room()], text[self._room() :]
            yield from self._take(pack_part(packer, self._rest + more, self._line))
            if self._room() <= 0:
                yield from self._take(packer.pack_overlong(self._rest, self._line))
            if self._room() <= 0:
                raise self._source.error(
                    f"{self.name}, line {self._line}: the record is longer than 64 MiB. "
                    "A closing quote or a line end may be missing."
                )

    def _room(self) -> int:
        return MAX_RECORD_SIZE + 1 - len(self._rest)

    def _take(self, segment: Segment, *scanned: Any) -> list[Piece]:
        """Count a segment as read, and return its rows, which a scan gives apart."""
        line = self._line + segment.lines_above
        self._line += segment.lines
        self._rest = segment.rest
        self.blank += segment.blank
        self.padded += segment.padded
        return [Piece(rows, line) for rows in ([segment.rows] if segment.rows else scanned)]
