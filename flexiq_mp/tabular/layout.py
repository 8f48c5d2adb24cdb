"""Finding the table in the first lines of a file: its delimiter, its header, its column names."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from flexiq_mp.errors import CsvError
from flexiq_mp.tabular.syntax import QUOTED, Syntax, count_line_ends

# Each delimiter, and its uses that are not likely to be a comma in a sentence or in a number.
DELIMITERS = {",": r"(?<!\d),(?! )|,(?![ \d])", ";": ";", "\t": "\t", "|": r"\|"}
# A number, amount, date or time. A bare year is left out, since years often head columns.
FIGURE = re.compile(r"(?!(?:19|20)\d\d$)[-+($€£ ]*\d[-\d.,:/%)$€£\s]*")


class SampleRow(NamedTuple):
    """A row that is not blank."""

    lines_above: int
    follows_gap: bool
    cells: list[str]
    extent: int  # The number of cells, without the empty ones at the end.
    is_prose: bool  # Every comma is followed by a space, as in a sentence.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")

    @property
    def has_figures(self) -> bool:
        return any(map(FIGURE.fullmatch, self.cells))


class Table:
    """The sample as one delimiter would have it.

    `find_header` asks for title lines to be told from the header. `names` is the number of column
    names that the user gave, if any.
    """

    def __init__(
        self, sample: str, delimiter: str, *, trim: bool, find_header: bool, names: int = 0
    ) -> None:
        self.delimiter = delimiter
        self._sample = sample
        self._names = names
        rows = _sample_rows(sample, Syntax(delimiter, trim))
        start = _first_full_row(rows) if find_header and rows else 0
        self.is_clear = not start or _are_titles(rows[:start], rows[start:])
        if not self.is_clear and _could_head(rows[0], rows[start]):
            start, self.is_clear = 0, True
        elif find_header and not start:
            start = _titles_as_wide_as_table(rows)
        self.titles, self.rows = rows[:start], rows[start:]

    @property
    def extent(self) -> int:
        return max((row.extent for row in self.rows), default=0)

    @property
    def is_plain(self) -> bool:
        """Whether the sample is one full row after another, with nothing above them."""
        if len(self.rows) < 2 or self.titles:
            return False
        return self._evenness() == 1 and self.rows[0].filled == len(self.rows[0].cells) > 1

    def is_table(self) -> bool:
        """Whether the delimiter separates columns, and is not just text in a single column."""
        if not self.rows or self._width() < 2:
            return False
        if not self.titles and not self._names:
            return True
        # Under a lone name, 1,5 is a number with a decimal comma.
        numbers = self.delimiter == "," and all(map(_is_split_number, self.rows))
        if numbers and len(self.titles) == 1:
            return False
        # Notes below a short table may outnumber its rows.
        body = list(takewhile(lambda row: len(row.cells) > 1 and not row.is_prose, self.rows))
        has_notes = len(body) > 1 and all(row.filled == 1 for row in self.rows[len(body) :])
        return has_notes or self._fit() > 0.5

    def rank(self) -> tuple[float, ...]:
        """Higher for a more consistent table."""
        fit = self._fit()
        uses = re.findall(DELIMITERS[self.delimiter], re.sub(QUOTED, "", self._sample))
        return fit == 1 and not self.titles, fit >= 0.75, len(uses), fit, self._evenness()

    def _width(self) -> int:
        return self._names or len(self.rows[0].cells)

    def _fit(self) -> float:
        width = self._width()
        return sum(len(row.cells) > 1 and row.extent <= width for row in self.rows) / len(self.rows)

    def _evenness(self) -> float:
        width = self._width()
        return sum(len(row.cells) == width for row in self.rows) / len(self.rows)


def choose_table(tables: Sequence[Table], source: str) -> Table:
    """The reading of the sample that makes the most consistent table."""
    if len(tables) == 1:
        return tables[0]
    ranked = sorted(filter(Table.is_table, tables), key=Table.rank, reverse=True)
    if not ranked:  # One column: take a delimiter that leaves its cells whole.
        return min(tables, key=lambda table: (table.extent, len(table.titles)))
    for best, second in pairwise(ranked[:2]):
        if best.rank() == second.rank():
            raise CsvError(
                f"{source}: both {best.delimiter!r} and {second.delimiter!r} make a consistent "
                "table. Choose one with delimiter= (--delimiter)."
            )
    return ranked[0]


def column_names(cells: Sequence[str]) -> list[str]:
    """Distinct names for header cells. A name that the header itself uses is never made up."""
    names: dict[str, None] = {}
    taken = set(cells)
    copies: Counter[str] = Counter()
    for position, cell in enumerate(cells, 1):
        name = stem = cell or f"column_{position}"
        while name in names or (name != cell and name in taken):
            copies[stem] += 1
            name = f"{stem}_{copies[stem] + 1}"
        names[name] = None
    return list(names)


def extent_of(cells: Sequence[str]) -> int:
    extent = len(cells)
    while extent and not cells[extent - 1].strip():
        extent -= 1
    return extent


def _sample_rows(sample: str, syntax: Syntax) -> list[SampleRow]:
    records, rest = syntax.cut(sample + "\n")
    if rest and not any(records):  # The sample ends inside the first record's quoted cell.
        records.append(rest + '"')
    split = syntax.cell_splitter()
    rows = []
    lines, gap = 0, False
    for record in records:
        cells = [cell.strip() for cell in split(record)]
        if extent := extent_of(cells):
            is_prose = len(cells) > 1 and record.count(", ") == len(cells) - 1
            rows.append(SampleRow(lines, gap, cells, extent, is_prose))
        lines, gap = lines + 1 + count_line_ends(record), not extent
    return rows


def _first_full_row(rows: list[SampleRow]) -> int:
    """The position of the first row that reaches the table's last column."""
    widths = Counter(len(row.cells) for row in rows)
    # Weighing rows by their delimiters keeps a long preamble from outvoting a short table.
    width = max(widths, key=lambda w: (widths[w] > 1 and w > 1, widths[w] * (w - 1), w))
    extent = max(row.extent for row in rows if row.extent <= width)
    return next(position for position, row in enumerate(rows) if row.extent >= extent)


def _are_titles(above: list[SampleRow], rows: list[SampleRow]) -> bool:
    """Whether `above` is plainly a preamble, and the first of `rows` a header."""
    header = rows[0]
    if header.has_figures:
        return header.follows_gap and all(row.filled == 1 for row in above)
    if header.filled * 2 < header.extent:
        return False
    heads_figures = len(rows) > 1 and all(row.has_figures for row in rows[1:])
    if all(row.filled == 1 or row.is_comment for row in above):
        # Under a lone name, `Lee, Bo` may be the first value of a single column.
        return header.follows_gap or heads_figures or not header.is_prose or header.extent > 2
    if len(rows) == 1 and not header.follows_gap:
        return False
    narrow = all(row.filled * 2 <= header.extent for row in above)
    return header.follows_gap or heads_figures or (narrow and not _heads_rows(above))


def _heads_rows(rows: list[SampleRow]) -> bool:
    """Whether the rows look like the start of a table whose last columns have no names."""
    return len(rows) > 2 and rows[0].filled > 1 and len({len(row.cells) for row in rows}) == 1


def _could_head(first: SampleRow, wider: SampleRow) -> bool:
    """Whether `first` is the header, and `wider` a row with unnamed or surplus values."""
    if first.filled < 2 or first.has_figures:
        return False
    return wider.has_figures or len(first.cells) >= wider.extent or first.extent + 1 == wider.extent


def _titles_as_wide_as_table(rows: list[SampleRow]) -> int:
    """The number of leading rows that are titles, though no narrower than the table.

    That is so above a single column, and where a title has commas, like `Sales, May`. Such titles
    are set off by a blank row, or marked as comments.
    """
    for position, row in enumerate(rows[1:-1], 1):
        above, below = rows[:position], rows[position + 1 :]
        if not all(title.is_prose or title.filled == 1 for title in above) or row.has_figures:
            break
        if row.is_prose or row.filled < rows[0].filled or row.is_comment:
            continue
        is_set_off = row.follows_gap and not below[0].follows_gap
        is_marked = all(title.is_comment for title in above)
        # In one column of words, a blank row is as likely to be a missing value.
        is_header = row.filled > 1 or all(value.has_figures for value in below)
        if is_header and (is_set_off or is_marked):
            return position
        if row.filled > 1:
            break
    return 0


def _is_split_number(row: SampleRow) -> bool:
    return len(row.cells) <= 2 and bool(re.fullmatch(r"[-+]?[\d. ]+(,\d+)?", ",".join(row.cells)))
