"""Where records and cells begin and end.

The rules are `csv.reader`'s: a quote opens a quoted cell only at the start of a cell, and is plain
text anywhere else. With `trim`, spaces may come before it.
"""

import csv
import re
from collections.abc import Callable

# The empty branch lets Python before 3.11.5 undo a possessive turn that fails halfway.
QUOTED = r'(?:"[^"]*+"|(?!))++'

Splitter = Callable[[str], tuple[list[str], bool]]


def count_line_ends(text: str) -> int:
    if "\r" not in text:
        return text.count("\n")
    return text.count("\n") + text.count("\r") - text.count("\r\n")


class Syntax:
    """Cuts text into records, and a record into cells."""

    def __init__(self, delimiter: str, trim: bool) -> None:
        self._delimiter = delimiter
        self._trim = trim
        mark = re.escape(delimiter)
        padding = rf"[^\S\r\n{mark}]*+" if trim else ""
        bare = rf"[^{mark}\r\n]*+"
        cell = rf'(?:{padding}{QUOTED}(?!")|(?!{padding}")){bare}'
        # Going from quote to quote is faster than from cell to cell, but knows no stray quotes.
        tidy = rf'[^"\r\n]*+(?:(?<![^{mark}\r\n]){QUOTED}[^"\r\n]*+)*+'
        leading_cells = rf"(?:{cell}{mark}|(?!))*+"
        general = leading_cells + cell
        end, open_cell = r"(?=[\r\n])", rf'(?<![^{mark}\r\n"])"[^"]*+\Z'
        record = rf"{tidy}(?:{end}|{open_cell})|{general}{end}"
        self._records = re.compile(rf"({record}|(?s:.+))(?:\r\n?|\n)?")
        self._cells = re.compile(rf"(?:{padding}({QUOTED}))?({bare}){mark}")
        self._leading_cells = re.compile(leading_cells)

    def cut(self, text: str) -> tuple[list[str], str]:
        """The whole records in `text`, without their line ends, and the unfinished rest."""
        if '"' not in text:
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            records = text.split("\n")
            return records, records.pop()
        # The added letter makes sure that the last match is the unfinished rest.
        records = self._records.findall(text + "x")
        return records, records.pop()[:-1]

    def before_open_quote(self, rest: str) -> str:
        """The part of an unfinished record that precedes the cell which is never closed."""
        match = self._leading_cells.match(rest)
        assert match is not None
        return match[0]

    def cell_splitter(self) -> Splitter:
        """A function from a whole record to its cells, for one thread.

        It also says whether it is certain that nothing was trimmed.
        """
        delimiter, trim, strip = self._delimiter, self._trim, str.strip
        waiting: list[str] = []
        reader = csv.reader(iter(waiting.pop, None), delimiter=delimiter)

        def split(record: str) -> tuple[list[str], bool]:
            if '"' not in record:
                cells = record.split(delimiter)
                trimmed = [*map(strip, cells)] if trim else cells
                return trimmed, trimmed == cells
            # The csv module is faster, but does not tell which cells were quoted, so it serves
            # only where there is nothing to trim.
            waiting.append(record)
            try:
                cells = next(reader)
            except (csv.Error, IndexError):  # A huge cell, or it took a padded quote for text.
                return self._split_exactly(record), False
            if not trim or cells == [*map(strip, cells)]:
                return cells, True
            return self._split_exactly(record), False

        return split

    def _split_exactly(self, record: str) -> list[str]:
        cells = self._cells.findall(record + self._delimiter)
        if not self._trim:
            return [quoted[1:-1].replace('""', '"') + bare for quoted, bare in cells]
        return [
            quoted[1:-1].replace('""', '"') + bare.rstrip() if quoted else bare.strip()
            for quoted, bare in cells
        ]
