"""Cuts the text of a CSV file into packed rows, and counts the blank and the short ones."""

from __future__ import annotations

import copy
import re
from itertools import repeat
from typing import Self

from flexiq_mp._formats.csv.cutting import RecordCutter
from flexiq_mp._formats.csv.rows import CsvRows, Layout, cell_splitter
from flexiq_mp._formats.files.text_rows import Segment, count_line_ends, encoded, segment_without
from flexiq_mp.errors import CsvError

FENCE = "```"  # Markdown's, around a table that was copied from a chat or a page.
_MAX_GUESSES = 50
_find_odd_quotes = re.compile(rb'"(?<!"")(?:"")*+(?!")').search


class CsvPacker:
    """A `Packer` for CSV. `name` is the file's."""

    def __init__(self, name: str, layout: Layout, cutter: RecordCutter, is_fenced: bool) -> None:
        self.layout = layout
        self.cutter = cutter
        self._name = name
        self._is_fenced = is_fenced

    def pack(self, text: str, line: int, *, is_last: bool = False) -> Segment:
        if segment := self._pack_tidy(text, is_last=is_last):
            return segment
        records, rest = self.cutter.cut(text, line, is_last=is_last)
        lines = count_line_ends(text) - count_line_ends(rest)
        return self.pack_records(records)._replace(lines=lines, rest=rest)

    def pack_records(self, records: list[str]) -> Segment:
        if self._is_fenced:
            records = ["" if record.rstrip() == FENCE else record for record in records]
        layout = self.layout
        mark, width, split = layout["delimiter"], len(layout["columns"]), cell_splitter(layout)
        has_value = re.compile(rf'[^\s"{re.escape(mark)}]').search
        blanks, padded = [], 0
        for at, record in enumerate(records):
            if not has_value(record) and not any(split(record)):
                blanks.append(at)
            elif (len(split(record)) if '"' in record else record.count(mark) + 1) < width:
                padded += 1
        dropped = [] if layout.get("keeps_blanks") else blanks
        segment = segment_without(dropped, CsvRows, layout, records)
        return segment._replace(blank=len(blanks), padded=padded)

    def pack_overlong(self, text: str, line: int) -> Segment:
        """A quote that has been open for too long is stray, if rows follow it."""
        cutter = self.cutter
        if not cutter.uses_quotes and text.count(cutter.delimiter) >= count_line_ends(text):
            return self.pack(text, line, is_last=True)
        return Segment(rest=text)

    def pack_last(self, text: str, line: int) -> Segment:
        """Raise if the file seems to be cut off."""
        cutter = self.cutter
        if text.endswith(("\r", "\n")):
            return self.pack(text, line, is_last=True)
        records, rest = cutter.cut(text + "\n", line)
        line += count_line_ends(text) + 1 - count_line_ends(rest)
        if rest and cutter.uses_quotes:
            line += count_line_ends(rest[: cutter.open_quote_at(rest)])
            raise CsvError(
                f"{self._name}, line {line}: a quote opens a cell and is never closed. The file "
                "ends in the middle of a line, and seems to be cut off."
            )
        return self.pack_records(records + cutter.cut(rest, line, is_last=True)[0])

    def guess_start(self, data: bytes) -> int:
        """Skip lines while the next quote ends a cell, as that was opened on an earlier line."""
        ends, start = self.cutter.delimiter.encode() + b"\r\n", 0
        for _ in range(_MAX_GUESSES):
            first = data.find(b'"', start)  # much quicker than the search, where there is none
            quotes = _find_odd_quotes(data, first) if first >= 0 else None
            if not quotes or data[quotes.end() : quotes.end() + 1] not in ends:
                break
            if not (following := data.find(b"\n", quotes.end()) + 1):
                break
            start = following
        return start

    def fork(self) -> Self:
        cutter = copy.copy(self.cutter)
        cutter.stray_line, cutter.first_quoted = None, (0, "")
        return type(self)(self._name, self.layout, cutter, self._is_fenced)

    def join(self, forked: Self, line: int) -> bool:
        ours, theirs = self.cutter, forked.cutter
        if ours.uses_quotes is None:
            ours.uses_quotes = theirs.uses_quotes
            ours.first_quoted = theirs.first_quoted[0] + line - 1, theirs.first_quoted[1]
        elif ours.is_quoting_off != theirs.is_quoting_off:
            return False  # It was forked before the file's first quote was known.
        if theirs.stray_line and not ours.stray_line:
            ours.stray_line = theirs.stray_line + line - 1
        return True

    def _pack_tidy(self, text: str, *, is_last: bool) -> Segment | None:
        """Pack a text in which every quote belongs to a quoted cell, or else return None.

        That is most text, and a few passes over it all are much quicker than one step a record.
        """
        cutter, end = self.cutter, text.rfind("\n") + 1
        whole, rest, mark = text[:end], text[end:], re.escape(cutter.delimiter)
        if not whole or "\r" in rest or "\0" in whole or self._is_fenced:
            return None
        parts = whole.split('"')
        if parts[1:] and (cutter.uses_quotes is None or cutter.is_quoting_off):
            return None
        outside = '"'.join(parts[::2])  # in which one quote stands for each quoted stretch
        if is_open := len(parts) % 2 == 0:
            outside += '"'
        if "\r" in outside:
            outside = outside.replace("\r\n", "\n")
        other = rf'[^{mark}\n"]'
        if "\r" in outside or re.search(rf'"(?:{other}|(?<={other}"))', outside):
            return None
        if is_open:
            return None if is_last else self._pack_before_open_cell(text, parts)
        parts[::2] = outside.replace("\n", "\0").split('"')
        joined = '"'.join(parts)
        outsides = outside.split("\n")[:-1]
        lines = len(outsides) + count_line_ends(joined)
        if re.search(rf'\0[\s"{mark}]*+\0', "\0" + joined):  # A row may be blank.
            return self.pack_records(joined.split("\0")[:-1])._replace(lines=lines, rest=rest)
        marks = list(map(str.count, outsides, repeat(cutter.delimiter)))
        enough = len(self.layout["columns"]) - 1
        padded = sum(count < enough for count in marks) if min(marks) < enough else 0
        rows = CsvRows(self.layout, (encoded(joined[:-1]), "\0", len(marks)))
        return Segment(rows, 0, lines, rest, padded=padded)

    def _pack_before_open_cell(self, text: str, parts: list[str]) -> Segment | None:
        """Pack a tidy text that ends in a quoted cell. `parts` are those between its quotes."""
        at = next((at for at in range(len(parts) - 2, -1, -2) if "\n" in parts[at]), None)
        if at is None:
            return Segment(rest=text)
        end = sum(map(len, parts[:at])) + at + parts[at].rfind("\n") + 1
        segment = self._pack_tidy(text[:end], is_last=False)
        return segment and segment._replace(rest=text[end:])
