"""Splits a record into cells.

The rules are `csv.reader`'s: a quote opens a quoted cell only at the start of a cell, and is plain
text anywhere else. With `trim`, spaces may come before it. `cutting` has settled stray quotes.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

# The empty branch lets Python before 3.11.5 undo a possessive turn that fails halfway.
QUOTED = r'(?:"[^"]*+"|(?!))++'
# All that `str.strip` takes, but for the plain space. A search for each beats one for all.
_ODD_SPACES = (
    "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007"
    "\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000"
)

Splitter = Callable[[str], list[str]]


def is_as_written(records: Sequence[str], delimiter: str) -> bool:
    return _is_as_written(delimiter + delimiter.join(records) + delimiter, delimiter)


def _is_as_written(cells: str, delimiter: str) -> bool:
    """Whether cells, with a delimiter on each side, are exactly as we would write them.

    It may wrongly say no to a cell that starts with a quote.

    Each search starts with a literal, which is several times faster than matching cell by cell.
    """
    mark = re.escape(delimiter)
    parts = cells.split('"')
    if not all(parts):
        # A doubled quote becomes a line end: a reason for quotes inside them, and a flaw outside.
        parts = cells.replace('""', "\n").split('"')
    outside, inside = '"'.join(parts[::2]), '"'.join(["", *parts[1::2], ""])
    return not (
        len(parts) % 2 == 0
        or any(space in outside for space in _ODD_SPACES if space != delimiter)
        or re.search(rf" (?:{mark}|(?<={mark} ))", outside)
        or re.search(rf'"(?:[^{mark}]|(?<=[^{mark}]"))', outside)
        or (len(parts) > 1 and re.search(rf'"[^"{mark}\r\n]*+"', inside))
    )


class Syntax:
    """Splits records into cells."""

    def __init__(self, delimiter: str, trim: bool) -> None:
        self._delimiter = delimiter
        self._trim = trim
        mark = re.escape(delimiter)
        padding = rf"[^\S\r\n{mark}]*+" if trim else ""
        bare = rf"[^{mark}\r\n]*+"
        self._cells = re.compile(rf"(?:{padding}({QUOTED}))?({bare}){mark}")

    def split_all(self, records: Sequence[str]) -> tuple[Iterator[list[str]], bool]:
        """Give each record's cells, and whether all the records are as we would write them.

        Those have nothing to trim, which one look at them all finds faster than one at each.
        """
        mark = self._delimiter
        text = mark + mark.join(records) + mark
        is_as_written = _is_as_written(text, mark)
        if is_as_written and '"' not in text:
            return map(str.split, records, repeat(mark)), True
        if is_as_written and all(records) and max(map(len, records)) < csv.field_size_limit():
            return csv.reader(records, delimiter=mark), True
        return map(self.cell_splitter(), records), is_as_written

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
