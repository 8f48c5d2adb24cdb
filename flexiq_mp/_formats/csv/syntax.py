"""Splits a record into cells.

The rules are `csv.reader`'s: a quote opens a quoted cell only at the start of a cell, and is plain
text anywhere else. With `trim`, spaces may come before it. `cutting` has settled stray quotes.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Self

# The empty branch lets Python before 3.11.5 undo a possessive turn that fails halfway.
QUOTED = r'(?:"[^"]*+"|(?!))++'
# All that `str.strip` takes, but for the plain space. A search for each beats one for all.
_ODD_SPACES = (
    "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007"
    "\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000"
)

CELL_END = "\x01"
# Each search starts with a literal, which is several times faster than matching cell by cell.
_find_padding = re.compile(rf" (?:[\0{CELL_END}]|(?<=[\0{CELL_END}] ))").search
_find_stray_quote = re.compile(rf'"(?:[^\0{CELL_END}"]|(?<=[^\0{CELL_END}"]"))').search

Splitter = Callable[[str], list[str]]


class TidyRecords:
    """Records that have nothing to trim, with `CELL_END` for each delimiter between cells.

    So `str.split` gives a record's cells: as they are written from `written`, and their values
    from `plain`. A few passes over many records are much quicker than a parser on each.
    """

    def __init__(self, outside: str, parts: list[str], delimiter: str) -> None:
        self._outside, self._parts, self._delimiter = outside, parts, delimiter

    @classmethod
    def of(cls, records: Sequence[str], delimiter: str) -> Self | None:
        """Return None unless each quote belongs to a quoted cell, and no other cell is padded."""
        text = "\0".join(["", *records, ""])
        parts = text.split('"')
        # One quote stands for each quoted stretch, so two stand around a doubled quote.
        outside = '"'.join(parts[::2]).replace(delimiter, CELL_END)
        if (
            len(parts) % 2 == 0
            or (CELL_END in text and (delimiter != CELL_END or len(parts) > 1))
            or not outside.count("\0") == text.count("\0") == len(records) + 1
            or any(space in outside for space in _ODD_SPACES)
            or _find_padding(outside)
            or _find_stray_quote(outside)
        ):
            return None
        parts[::2] = outside.split('"')
        return cls(outside, parts, delimiter)

    def plain(self) -> list[str]:
        parts = self._parts
        if '""' in self._outside:
            parts = parts.copy()
            parts[::2] = [each or '"' for each in parts[::2]]
        return "".join(parts).split("\0")[1:-1]

    def written(self) -> list[str] | None:
        """Return None if a cell has quotes that we would not write."""
        text, mark = '"'.join(self._parts), re.escape(self._delimiter)
        is_needless = re.search(rf'"(?<=[\0{CELL_END}]")[^"{mark}\r\n]*+"(?!")', text)
        return None if is_needless else text.split("\0")[1:-1]


class Syntax:
    """Splits records into cells."""

    def __init__(self, delimiter: str, trim: bool) -> None:
        self._delimiter = delimiter
        self._trim = trim
        mark = re.escape(delimiter)
        padding = rf"[^\S\r\n{mark}]*+" if trim else ""
        bare = rf"[^{mark}\r\n]*+"
        self._cells = re.compile(rf"(?:{padding}({QUOTED}))?({bare}){mark}")

    def split_all(self, records: Sequence[str]) -> Iterator[list[str]]:
        """Give each record's cells."""
        if tidy := TidyRecords.of(records, self._delimiter):
            return map(str.split, tidy.plain(), repeat(CELL_END))
        return map(self.cell_splitter(), records)

    def cell_splitter(self) -> Splitter:
        """Make a function from a whole record to its cells. Only one thread may use it."""
        delimiter, trim, strip = self._delimiter, self._trim, str.strip
        waiting: list[str] = []
        reader = csv.reader(iter(waiting.pop, None), delimiter=delimiter)

        def split(record: str) -> list[str]:
            if '"' not in record:
                cells = record.split(delimiter)
                return [*map(strip, cells)] if trim else cells
            # The csv module is faster, but does not tell which cells were quoted, so it serves
            # only where there is nothing to trim.
            waiting.append(record)
            try:
                cells = next(reader)
            except (csv.Error, IndexError):  # A huge cell, or it took a padded quote for text.
                return self._split_exactly(record)
            if not trim or cells == [*map(strip, cells)]:
                return cells
            return self._split_exactly(record)

        return split

    def _split_exactly(self, record: str) -> list[str]:
        cells = self._cells.findall(record + self._delimiter)
        if not self._trim:
            return [quoted[1:-1].replace('""', '"') + bare for quoted, bare in cells]
        return [
            quoted[1:-1].replace('""', '"') + bare.rstrip() if quoted else bare.strip()
            for quoted, bare in cells
        ]
