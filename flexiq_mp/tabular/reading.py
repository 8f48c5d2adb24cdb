"""The caller's side of reading: settle the layout, then cut the text into records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import add
from typing import Self

from flexiq_mp.errors import CsvError
from flexiq_mp.tabular import checks
from flexiq_mp.tabular.layout import DELIMITERS, Table, choose_table, column_names, extent_of
from flexiq_mp.tabular.rows import Layout
from flexiq_mp.tabular.source import Source
from flexiq_mp.tabular.syntax import Syntax, count_line_ends

CHUNK_SIZE = 192 * 1024  # so that its records, and most often their results, make one block
MAX_RECORD_SIZE = 64 * 1024 * 1024
PAUSE_SECONDS = 0.2
SAMPLE_LINES = 100
SAMPLE_SIZE = 1024 * 1024
# A spreadsheet that saves the line again may quote it and pad it with delimiters.
SEP_LINE = re.compile(r'"?sep=([^"\r\n\w])"?[,;\t| ]*[\r\n]*', re.IGNORECASE)


@dataclass(frozen=True)
class Chunk:
    """Consecutive records, without their line ends. The file's first line is line 1."""

    first_line: int
    records: list[str]

    def line_of(self, position: int) -> int:
        """The line on which `records[position]` starts."""
        return self._lines[position]

    @cached_property
    def _lines(self) -> list[int]:
        inner = accumulate(map(count_line_ends, self.records), initial=self.first_line)
        return list(map(add, inner, range(len(self.records))))


class CsvReader:
    """Opens `source` (a path, or `"-"` for standard input) and settles its layout.

    Iterate once for the chunks below the header. `notices` holds lines for the user.
    """

    def __init__(
        self,
        source: checks.StrPath,
        *,
        delimiter: str | None = None,
        encoding: str = "utf-8-sig",
        skip_rows: int | None = None,
        header: bool | Sequence[str] = True,
        trim: bool = True,
    ) -> None:
        self._delimiter = checks.checked_delimiter(delimiter)
        self._skip_rows = checks.checked_skip_rows(skip_rows)
        self._names = [] if isinstance(header, bool) else checks.checked_names("header", header)
        self._has_header = header is True
        self._trim = checks.checked_flag("trim", trim)
        self._source = Source(
            checks.checked_path("source", source), checks.checked_encoding(encoding)
        )
        self.name = self._source.name
        self.status = self._source.status
        self.notices: list[str] = []
        self._first_chunk = Chunk(1, [])
        try:
            self._source.refuse_workbook()
            self.layout = self._find_layout()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Chunk]:
        if self._first_chunk.records:
            yield self._first_chunk
        yield from self._chunks

    def fraction_read(self) -> float | None:
        """How much of the file has been read, from 0 to 1, or None for a pipe."""
        return self._source.fraction_read()

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _find_layout(self) -> Layout:
        skipped, line = self._skip_preamble()
        sample = self._read_sample(line)
        table = choose_table(self._tables(sample), self.name)
        if self._has_header and table.rows:
            above = table.rows[0].lines_above
            self._account_for_titles(table, skipped + above)
            skipped, sample = skipped + above, sample[above:]
        syntax = Syntax(table.delimiter, self._trim)
        self._chunks = self._cut(syntax, "".join(sample), skipped + 1)
        columns = self._names or self._read_columns(syntax, table)
        return Layout(delimiter=table.delimiter, trim=self._trim, columns=columns)

    def _skip_preamble(self) -> tuple[int, str]:
        """Pass the `sep=` line and `skip_rows`. Gives the lines passed, and the next one."""
        line = self._source.read_line(SAMPLE_SIZE).removeprefix("\ufeff")
        to_skip = self._skip_rows or 0
        if sep := SEP_LINE.fullmatch(line):
            self._delimiter = self._delimiter or sep[1]
            to_skip = max(to_skip, 1)
        skipped = 0
        while line and skipped < to_skip:
            skipped += line.endswith(("\r", "\n"))
            line = self._source.read_line(SAMPLE_SIZE)
        if self._skip_rows and not line:
            raise CsvError(f"{self.name} has no lines left after skip_rows={self._skip_rows}.")
        return skipped, line

    def _read_sample(self, first_line: str) -> list[str]:
        lines, room = [first_line], SAMPLE_SIZE - len(first_line)
        is_ready = self._source.is_ready
        while len(lines) < SAMPLE_LINES and room > 0:
            # A slow pipe is not kept waiting for a whole sample once its table is plain to see.
            if not is_ready() and self._is_plain(lines) and not is_ready(within=PAUSE_SECONDS):
                break
            if not (line := self._source.read_line(room)):
                break
            lines.append(line)
            room -= len(line)
        return lines

    def _is_plain(self, lines: list[str]) -> bool:
        if not self._has_header or self._skip_rows is not None:
            return len(lines) > self._has_header
        return any(table.is_plain for table in self._tables(lines))

    def _tables(self, lines: list[str]) -> list[Table]:
        sample = "".join(lines)
        find_header = self._has_header and self._skip_rows is None
        return [
            Table(sample, mark, trim=self._trim, find_header=find_header, names=len(self._names))
            for mark in ([self._delimiter] if self._delimiter else DELIMITERS)
        ]

    def _account_for_titles(self, table: Table, lines: int) -> None:
        if not table.titles:
            return
        if not table.is_clear:
            raise CsvError(
                f"{self.name}: cannot tell where the header is, since line {lines + 1} has more "
                f"columns than the lines above it. If it is the header, give skip_rows={lines} "
                f"(--skip-rows); if the first line is, give skip_rows=0."
            )
        count = f"{len(table.titles)} title line{'s' if len(table.titles) > 1 else ''}"
        self.notices.append(f"{self.name}: skipped {count}; the header is line {lines + 1}.")

    def _read_columns(self, syntax: Syntax, table: Table) -> list[str]:
        cells = self._first_cells(syntax)
        if any("\0" in cell for cell in cells):
            raise CsvError(
                f"{self.name} has NUL bytes in its first row. If it is text, give its encoding "
                'with encoding= (--encoding), such as "utf-16-le".'
            )
        width = max(extent_of(cells), table.extent)
        return column_names(cells[:width] if self._has_header else [""] * width)

    def _first_cells(self, syntax: Syntax) -> list[str]:
        """The cells of the first row that is not blank, which is used up if it is the header."""
        split = syntax.cell_splitter()
        for chunk in self._chunks:
            for position, record in enumerate(chunk.records):
                if extent_of(cells := split(record)):
                    line = chunk.line_of(position)
                    if self._has_header:
                        position, line = position + 1, line + 1 + count_line_ends(record)
                    self._first_chunk = Chunk(line, chunk.records[position:])
                    return cells
        return []

    def _cut(self, syntax: Syntax, text: str, line: int) -> Iterator[Chunk]:
        while True:
            records, rest = syntax.cut(text)
            if records:
                yield Chunk(line, records)
                line += count_line_ends(text) - count_line_ends(rest)
            if len(rest) > MAX_RECORD_SIZE:
                raise CsvError(
                    f"{self.name}, line {line}: the record is longer than 64 MiB. "
                    "A closing quote may be missing."
                )
            if not (more := self._read_after(rest)):
                break
            # A read may end between the two halves of a record's CRLF.
            text = more.removeprefix("\n") if not rest and text.endswith("\r") else rest + more
        if rest:
            yield Chunk(line, self._last_record(syntax, rest, line))

    def _read_after(self, rest: str) -> str:
        # Growing reads keep a long record from being scanned anew for every chunk of it.
        if len(rest) > CHUNK_SIZE:
            return self._source.read(min(4 * len(rest), MAX_RECORD_SIZE + 1 - len(rest)))
        return self._source.read_available(CHUNK_SIZE)

    def _last_record(self, syntax: Syntax, text: str, line: int) -> list[str]:
        records, unclosed = syntax.cut(text + "\n")
        if unclosed:
            line += count_line_ends(syntax.before_open_quote(text))
            raise CsvError(f"{self.name}, line {line}: a quote opens a cell and is never closed.")
        return records
