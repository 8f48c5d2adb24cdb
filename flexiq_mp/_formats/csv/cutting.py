"""Cuts text into records, without parsing their cells.

A cell that starts with a quote but does not close like a quoted cell is plain text. Such a stray
quote is settled here, by rewriting its cell with proper quoting. So a record means the same to any
worker, whatever came before it, and equals a stored record only if both read the same.
"""

import re
from collections.abc import Callable
from functools import partial

from flexiq_mp._formats.csv.formatting import quoted
from flexiq_mp._formats.csv.syntax import QUOTED
from flexiq_mp._formats.files.text_rows import count_line_ends, cut_lines


class RecordCutter:
    """Cuts one file's text, piece by piece. The records do not depend on where pieces end."""

    def __init__(self, delimiter: str, trim: bool, quoting: bool = True) -> None:
        self.delimiter = delimiter
        self.quoting = quoting
        # Whether the first quote to start a cell closed it.
        self.uses_quotes: bool | None = None if quoting else False
        self.stray_line: int | None = None  # The line of the first stray quote.
        self.first_quoted = (0, "")  # The line and text of that first cell, if it was closed.
        self._trim = trim
        mark = re.escape(delimiter)
        ends = rf"{mark}\r\n"
        spaces = rf"[^\S{ends}]*+"
        padding = spaces if trim else ""
        bare = rf"[^{ends}]*+"
        cell = rf'(?:{padding}{QUOTED}{spaces}|(?!{padding}"){bare})'
        # Going from quote to quote is faster than from cell to cell, but knows no inner quotes.
        quotes = rf'"(?<![^{ends}"]")[^"]*+"'
        tidy = rf'[^"\r\n]*+(?:{quotes}(?:{mark}[^"\r\n]*+|(?=["\r\n]))|(?!))*+'
        general = rf"(?:{cell}{mark}|(?!))*+{cell}"
        self._records = _when_needed(rf"((?:{tidy}|{general})(?=[\r\n])|(?s:.+))(?:\r\n?|\n)?")

        start, stray = rf'(?<![^{ends}]){padding}(?=")', rf"(?P<stray>{bare})"
        closed = rf"(?P<closed>{QUOTED}){spaces}(?=[{ends}])"
        still_open = r'(?P<open>(?:"[^"]*+"|(?!))*+"[^"]*+\Z)'
        self._cells = _when_needed(rf"{start}(?:{closed}|{still_open}|{stray})")
        self._last_cells = _when_needed(rf"{start}(?:{closed}|{stray})")
        self._unquoted_cells = _when_needed(start + stray)
        # A search that starts with a literal rules out most text much faster than those above.
        self._may_start_cell = re.compile(rf'"(?<![^\s{mark}]")(?<![^\s{mark}][^\S{ends}]")')

    @property
    def is_quoting_off(self) -> bool:
        """Whether every quote is text. Many tab-separated files are written without quoting."""
        return not self.quoting or (self.delimiter == "\t" and self.uses_quotes is False)

    def cut(self, text: str, line: int = 1, *, is_last: bool = False) -> tuple[list[str], str]:
        """Return the whole records in `text`, without line ends, and the unfinished rest.

        `text` starts a record, on `line`. With `is_last`, no later text can close a quote.
        """
        if '"' not in text:
            return cut_lines(text)
        cells = self._last_cells if is_last else self._cells
        if self.uses_quotes is None:
            first = self._may_start_cell.search(text) and cells().search(text, 0, _lines_end(text))
            if not first:
                return cut_lines(text)
            self._decide(first, line + count_line_ends(text[: first.start()]))
        if self.is_quoting_off:
            return cut_lines(self._quote_strays(self._unquoted_cells, text, 0, line))
        records, rest = self._cut_well_formed(text)
        if not _lines_end(rest):
            return records, rest
        # A stray quote stopped the cut, or a quoted cell is still open.
        if (rewritten := self._quote_strays(cells, text, len(text) - len(rest), line)) != rest:
            more, rest = self._cut_well_formed(rewritten)
            records += more
        return records, rest

    def open_quote_at(self, rest: str) -> int | None:
        """Find the cell of an unfinished record whose quote is still open, if any."""
        return next((cell.start() for cell in self._cells().finditer(rest) if cell["open"]), None)

    def _decide(self, first: re.Match[str], line: int) -> None:
        """Decide from the first cell that starts with a quote whether the file uses quoting."""
        if first.lastgroup == "closed":
            self.uses_quotes, self.first_quoted = True, (line, first["closed"])
        elif first.lastgroup == "stray":
            self.uses_quotes, self.stray_line = False, line

    def _cut_well_formed(self, text: str) -> tuple[list[str], str]:
        # The added letter makes sure that the last match is the unfinished rest.
        records = self._records().findall(text + "x")
        return records, records.pop()[:-1]

    def _quote_strays(
        self, cells: Callable[[], re.Pattern[str]], text: str, start: int, line: int
    ) -> str:
        """Return the text from `start` on, with the stray cells of its whole lines quoted."""

        def rewrite(cell: re.Match[str]) -> str:
            if cell.lastgroup != "stray":
                return cell[0]
            if self.stray_line is None:
                self.stray_line = line + count_line_ends(text[: start + cell.start()])
            return quoted(cell["stray"].rstrip() if self._trim else cell["stray"])

        end = _lines_end(text)
        return cells().sub(rewrite, text[start:end]) + text[end:]


def _lines_end(text: str) -> int:
    """Return the position after the last line end, or 0."""
    return max(text.rfind("\n"), text.rfind("\r")) + 1


def _when_needed(pattern: str) -> Callable[[], re.Pattern[str]]:
    """Put off compiling, which takes longer than to read a small file. `re` has a cache."""
    return partial(re.compile, pattern)
