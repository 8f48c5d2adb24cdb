"""Opens a CSV file, detects its layout, and notes what is doubtful about its rows."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

from flexiq_mp._formats.csv import hints
from flexiq_mp._formats.csv.cutting import RecordCutter
from flexiq_mp._formats.csv.detect import (
    DELIMITER_PATTERNS,
    DialectCandidate,
    Sample,
    choose_dialect,
    column_names,
    extent_of,
    is_comment_line,
)
from flexiq_mp._formats.csv.packing import FENCE, CsvPacker
from flexiq_mp._formats.csv.rows import CsvRows, Layout, cell_splitter, columns_named
from flexiq_mp._formats.files import text_reader
from flexiq_mp._formats.files.contracts import Piece, Scanner
from flexiq_mp._formats.files.input import InputFile
from flexiq_mp._formats.files.text_rows import count_line_ends
from flexiq_mp.errors import CsvError

MAX_COMMENT_LINES = 100_000
CLOSING_ROWS = 6  # Notes may follow a row of totals.
PAUSE_SECONDS = 0.2
SAMPLE_LINES = 100
SAMPLE_SIZE = 1024 * 1024
# A spreadsheet that saves the line again may quote it and pad it with delimiters.
SEP_LINE = re.compile(r'"?sep=([^"\r\n\w])"?[,;\t| ]*[\r\n]*', re.IGNORECASE)
JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"]*"\s*:')


class CsvReader(text_reader.TextReader):
    """Opens `path`, or standard input for `"-"`, and detects its `layout`. See `Reader`.

    With `is_tsv` the delimiter is a tab, unless the first line has only another.
    """

    def __init__(
        self,
        path: str,
        *,
        delimiter: str | None = None,
        encoding: str = "utf-8-sig",
        skip_rows: int | None = None,
        header: bool | Sequence[str] = True,
        trim: bool = True,
        quoting: bool = True,
        usecols: Sequence[str] | None = None,
        is_tsv: bool = False,
    ) -> None:
        super().__init__(InputFile(path, encoding, "CSV", CsvError))
        self._delimiter, self._is_tsv = delimiter, is_tsv
        self._skip_rows = skip_rows
        self._names = [] if isinstance(header, bool) else list(header)
        self._has_header = header is True
        self._trim, self._quoting = trim, quoting
        self._first_line, self._first_records = 1, list[str]()  # cut while finding the header
        try:
            self._source.refuse_other_formats()
            self.layout = self._find_layout()
            if usecols and (columns := self.layout["columns"]):
                self.layout["usecols"] = columns_named(usecols, columns, self.name)
        except BaseException:
            self.close()
            raise

    def pieces(self, scanner: Scanner) -> Iterator[Piece]:
        self._packer.layout = self.layout
        first = self._packer.pack_records(self._first_records)
        self.blank, self.padded = first.blank, first.padded
        head = [Piece(first.rows, self._first_line + first.lines_above)] if first.rows else []
        closing: deque[Piece] = deque()
        for piece in chain(head, super().pieces(scanner)):
            self._note_quoting()
            closing.append(piece)
            while sum(each.length for each in closing) - closing[0].length >= CLOSING_ROWS:
                closing.popleft()
            yield piece
        self._note_total(closing)

    def _find_layout(self) -> Layout:
        skipped, line = self._skip_preamble()
        comments, line = self._read_comments(line)
        self._refuse_json(line)
        if self._is_tsv and ("\t" in line or not any(mark in line for mark in DELIMITER_PATTERNS)):
            self._delimiter = self._delimiter or "\t"
        lines, is_whole = self._read_sample(comments, line)
        table = choose_dialect(self._candidates(comments, lines, is_whole), self.name)
        above = table.rows[0].lines_above if self._has_header and table.rows else table.comments
        self._report_skipped(table, skipped, skipped + above)
        if self._has_header and (hint := hints.header_hint(table.rows, skipped)):
            self._note(hint)
        is_fenced = any(title.cells[0].startswith(FENCE) for title in table.titles)
        # Until the header is found, every record is kept.
        layout = Layout(delimiter=table.delimiter, trim=self._trim, columns=[], keeps_blanks=True)
        self._packer = CsvPacker(self.name, layout, self._new_cutter(table.delimiter), is_fenced)
        self._start(self._packer, "".join([*comments, *lines][above:]), skipped + above + 1)
        columns = self._names or self._read_columns(table)
        return Layout(delimiter=table.delimiter, trim=self._trim, columns=columns)

    def _new_cutter(self, delimiter: str) -> RecordCutter:
        return RecordCutter(delimiter, self._trim, self._quoting)

    def _refuse_json(self, line: str) -> None:
        """Raise if the header would be a JSON object, or an array of them."""
        if self._has_header and not self._delimiter and JSON_START.match(line):
            raise CsvError(f'{self.name} is JSON, not CSV. For JSON Lines, give format="jsonl".')

    def _skip_preamble(self) -> tuple[int, str]:
        """Skip the `sep=` line and `skip_rows`. Return the number skipped, and the next line."""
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

    def _read_comments(self, line: str) -> tuple[list[str], str]:
        """Read the `#` lines at the top, with blank ones around them, and the next line."""
        comments: list[str] = []
        room = text_reader.MAX_RECORD_SIZE
        while self._skip_rows is None and room > 0 and len(comments) < MAX_COMMENT_LINES:
            is_cut = len(line) >= SAMPLE_SIZE
            if is_cut or not (is_comment_line(line) or line.isspace()):
                break
            comments.append(line)
            room -= len(line)
            line = self._source.read_line(SAMPLE_SIZE)
        return comments, line

    def _read_sample(self, comments: list[str], first_line: str) -> tuple[list[str], bool]:
        """Read the lines to detect the layout from, and say whether they are the file's last.

        Blank lines at the end of `comments` move into the sample.
        """
        lines, room = [first_line], SAMPLE_SIZE - len(first_line)
        while comments and comments[-1].isspace():
            lines.insert(0, comments.pop())
        blanks = len(lines) - 1
        is_ready = self._source.is_ready
        while len(lines) < SAMPLE_LINES + blanks and room > 0:
            # A slow pipe is not kept waiting for a whole sample once its table is plain to see.
            is_enough = not is_ready() and self._is_plain(comments, lines)
            if is_enough and not is_ready(within=PAUSE_SECONDS):
                break
            if not (line := self._source.read_line(room)):
                return lines, True
            lines.append(line)
            room -= len(line)
        return lines, False

    def _is_plain(self, comments: list[str], lines: list[str]) -> bool:
        if not self._has_header or self._skip_rows is not None:
            return len(lines) > self._has_header
        return any(table.is_plain for table in self._candidates(comments, lines, is_whole=False))

    def _candidates(
        self, comments: list[str], lines: list[str], is_whole: bool
    ) -> list[DialectCandidate]:
        sample = Sample(comments, "".join(lines), is_whole)
        find_header = self._has_header and self._skip_rows is None
        return [
            DialectCandidate(
                sample,
                self._new_cutter(mark),
                trim=self._trim,
                find_header=find_header,
                names=len(self._names),
            )
            for mark in ([self._delimiter] if self._delimiter else DELIMITER_PATTERNS)
        ]

    def _report_skipped(self, table: DialectCandidate, preamble: int, above: int) -> None:
        """Say which lines are skipped, or raise if the header could be another line."""
        if table.possible_header:
            other = preamble + table.possible_header.lines_above
            raise CsvError(
                f"{self.name}: cannot tell whether line {other + 1} is a comment or the header. "
                f"If it is the header, give skip_rows={other} (--skip-rows); if line {above + 1} "
                f"is, give skip_rows={above}."
            )
        if not table.is_clear:
            reason = "has more columns than the lines above it" if table.titles else "has numbers"
            raise CsvError(
                f"{self.name}: cannot tell where the header is, since line {above + 1} {reason}. "
                f"If it is the header, give skip_rows={above} (--skip-rows); if the first line "
                "is, give skip_rows=0; if there is none, add header=False (--no-header)."
            )
        counts = {"comment": table.comments, "title": len(table.titles)}
        if kinds := [f"{n} {kind} line{'s' if n > 1 else ''}" for kind, n in counts.items() if n]:
            start = "header" if self._has_header else "first row"
            place = f"the {start} is line {above + 1}" if table.rows else "there is nothing else"
            self._note(f"skipped {' and '.join(kinds)}; {place}.")

    def _note(self, text: str) -> None:
        if (notice := f"{self.name}: {text}") not in self.notices:
            self.notices.append(notice)

    def _note_quoting(self) -> None:
        for hint in hints.quoting_hints(self._packer.cutter, len(self.layout["columns"])):
            self._note(hint)

    def _note_total(self, closing: Sequence[Piece]) -> None:
        """Add a notice if one of the file's last rows looks like a row of totals."""
        split = cell_splitter(self.layout)
        last = [
            (piece, rows, at)
            for piece in closing
            if isinstance(rows := piece.unpacked(), CsvRows)
            for at in range(len(rows))[-CLOSING_ROWS:]
        ]
        for piece, rows, at in reversed(last[-CLOSING_ROWS:]):
            cells = split(rows.records[at])
            if label := hints.total_label(cells):
                self._note(
                    f"line {piece.line + rows.offsets()[at]} starts with {label[:40]!r}, and is "
                    "read as a row. If it holds totals, return None for it."
                )
            if label or (all(cells) and len(cells) >= len(self.layout["columns"])):
                return

    def _read_columns(self, table: DialectCandidate) -> list[str]:
        cells = self._first_cells()
        if any("\0" in cell for cell in cells):
            raise CsvError(
                f"{self.name} has NUL bytes in its first row. If it is text, give its encoding "
                'with encoding= (--encoding), such as "utf-16-le".'
            )
        width = max(extent_of(cells), table.extent)
        return column_names(cells[:width] if self._has_header else [""] * width)

    def _first_cells(self) -> list[str]:
        """Read the cells of the first row that is not blank, consuming it if it is the header."""
        split = cell_splitter(self._packer.layout)
        for rows, line in self._pieces:
            assert isinstance(rows, CsvRows)
            for position, record in enumerate(rows.records):
                is_filled = extent_of(cells := split(record))
                if self._has_header or not is_filled:
                    position, line = position + 1, line + 1 + count_line_ends(record)
                if is_filled:
                    self._first_line, self._first_records = line, rows.records[position:]
                    return cells
        return []
