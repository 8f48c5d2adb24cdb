"""Detects a file's delimiter, header and column names from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from flexiq_mp._formats.csv.cutting import RecordCutter
from flexiq_mp._formats.csv.syntax import Splitter, Syntax
from flexiq_mp._formats.files.text_rows import count_line_ends
from flexiq_mp.errors import CsvError

# Each delimiter, and its uses that are not likely to be a comma in a sentence or in a number.
DELIMITER_PATTERNS = {",": r"(?<!\d),(?! )|,(?![ \d])", ";": ";", "\t": "\t", "|": r"\|"}
# A number, amount, date or time. A bare year is left out, since years often head columns.
FIGURE = re.compile(r"(?!(?:19|20)\d\d$)[-+($€£ ]*\d[-\d.,:/%)$€£\s]*")

MISSING = re.compile(
    r"(?i)[-.?*\u2013\u2014]*|#?n/?a|n\.[ad]\.|nan|null|none|nil|missing|unknown|[-+]?inf|\\N"
)
# What a column's name looks like, in contrast to a sentence or a setting.
NAME = re.compile(r"#? ?(?:[^\s:=#]+(?: [^\s:=]+){0,2})?")
_QUOTED = re.compile(r'"[^"]*"')


class Sample(NamedTuple):
    """A sample is the first lines of a file."""

    comments: Sequence[str]  # The lines at the top that start with #, and blank ones among them.
    text: str  # What follows them.
    is_whole: bool  # The file ends here.


class SampleRow(NamedTuple):
    """A row of the sample that is not blank, with the traits that detection looks at."""

    lines_above: int
    follows_gap: bool
    cells: list[str]
    extent: int  # The number of cells, without the empty ones at the end.
    is_prose: bool  # Every comma is followed by a space, as in a sentence.
    is_comment: bool  # It starts with # and a space.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_figures(self) -> bool:
        return any(FIGURE.fullmatch(cell.removeprefix("#")) for cell in self.cells)

    @property
    def has_only_names(self) -> bool:
        return all(map(NAME.fullmatch, self.cells))


class DialectCandidate:
    """The table that the sample makes if it is read with one new cutter's delimiter.

    `find_header` asks for title lines to be told from the header. `names` is the number of column
    names that the user gave, if any.
    """

    def __init__(
        self, sample: Sample, cutter: RecordCutter, *, trim: bool, find_header: bool, names: int = 0
    ) -> None:
        self.delimiter = delimiter = cutter.delimiter
        self._trim, self._quoting = trim, cutter.quoting
        self._split = Syntax(delimiter, trim).cell_splitter()
        self._unquoted = _QUOTED.sub("", sample.text) if cutter.quoting else sample.text
        self._names = names
        rows = _sample_rows(sample, cutter, self._split)
        # The wrong delimiter can make a table, too, by taking the cells' quotes for stray ones.
        outside = re.sub(r'"[^"\r\n]*"', "", sample.text).count(delimiter)
        has_strays = cutter.quoting and bool(cutter.stray_line)
        self._splits_quoted_cells = has_strays and 2 * outside < sample.text.count(delimiter)
        start = _first_full_row(rows) if find_header and rows else 0
        self.is_clear = not start or _are_titles(rows[:start], rows[start:])
        if not self.is_clear and _could_head(rows[0], rows[start]):
            start, self.is_clear = 0, True
        elif find_header and not start:
            start = _titles_as_wide_as_table(rows)
        if find_header and self.is_clear and _names_groups(rows[start:]):
            start += 1
        self.titles, self.rows = rows[:start], rows[start:]
        self.comments = len(sample.comments)  # The number of comment lines that are skipped.
        self.possible_header: SampleRow | None = (
            None  # A comment line that could be the header as well.
        )
        if self.comments and find_header:
            self._look_for_header_in(sample.comments)
        elif self.comments:
            kept = self._comments_like_rows(sample.comments)
            self._start_at(kept, sample.comments)

    @property
    def extent(self) -> int:
        return max((row.extent for row in self.rows), default=0)

    @property
    def is_plain(self) -> bool:
        """Whether the sample is one full row after another, with nothing above them."""
        if len(self.rows) < 2 or self.titles or self.comments:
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
        """Give a sort key that is higher for a more consistent table."""
        fit = self._fit()
        uses = re.findall(DELIMITER_PATTERNS[self.delimiter], self._unquoted)
        is_exact = fit == 1 and not self.titles
        return (
            not self._splits_quoted_cells,
            is_exact,
            fit >= 0.75,
            len(uses),
            fit,
            self._evenness(),
        )

    def _look_for_header_in(self, comments: Sequence[str]) -> None:
        """Take a comment line with the table's columns for the header, or note the doubt."""
        candidates = self._comments_like_rows(comments)
        below = self.rows[0] if self.rows else None
        is_over_data = below is not None and below.has_figures
        if not candidates:
            if below and is_over_data and not self.titles and not below.follows_gap:
                self.is_clear = False
            return
        first, *others = candidates
        if heads_figures(self.rows):
            last = candidates[-1]
            could_head = last.extent == self.extent > 1 and last.has_only_names
            self.possible_header = last if could_head and not last.has_figures else None
            return
        if others:  # Rows may start with # too: `#1`, `#ff0000`.
            is_header = not first.has_figures and all(row.has_figures for row in others)
            is_header |= not first.has_figures and not below
        elif is_over_data or not below:
            is_header = first.has_only_names or not (first.is_prose or first.filled == 1)
        else:
            is_header = first.has_only_names and not first.is_comment and first.filled > 1
        if is_header:
            self._start_at(candidates, comments)
        else:
            self.possible_header = candidates[-1]

    def _comments_like_rows(self, comments: Sequence[str]) -> list[SampleRow]:
        """Give the last comment lines, as far back as they have the table's columns."""
        cutter = RecordCutter(self.delimiter, self._trim, self._quoting)
        found: list[SampleRow] = []
        for position in reversed(range(len(comments))):
            if not (line := comments[position].strip("\r\n")).strip():
                continue
            (record,), _ = cutter.cut(line + "\n", is_last=True)
            row = _sample_row(record, self._split, position, follows_gap=False)
            if not self._is_like_row(row, found[-1] if found else None):
                break
            found.append(row)
        return found[::-1]

    def _is_like_row(self, comment: SampleRow, later: SampleRow | None) -> bool:
        below = later or (self.rows[0] if self.rows else None)
        if comment.cells[0].startswith("##") or not any(c.strip("#-=* ") for c in comment.cells):
            return False
        if below is None:
            return not comment.is_comment or (comment.filled > 1 and not comment.is_prose)
        if comment.extent < below.extent and not (comment.filled > 1 and below.has_figures):
            return False
        is_sentence = comment.filled == 1 or (comment.is_prose and not below.is_prose)
        if comment.is_comment or not comment.has_only_names:
            if is_sentence and (later or not below.has_figures):
                return False
            return comment.extent <= len(below.cells) or (below.has_figures and not is_sentence)
        return True

    def _start_at(self, rows: list[SampleRow], comments: Sequence[str]) -> None:
        """Make these comment lines the first rows of the table."""
        if rows:
            self.comments = rows[0].lines_above
            self.titles, self.rows, self.is_clear = [], rows + self.titles + self.rows, True
            self._unquoted += "".join(comments[self.comments :])

    def _width(self) -> int:
        return self._names or len(self.rows[0].cells)

    def _fit(self) -> float:
        """Give the share of rows that have several cells and fit within the table's width."""
        width = self._width()
        return sum(len(row.cells) > 1 and row.extent <= width for row in self.rows) / len(self.rows)

    def _evenness(self) -> float:
        """Give the share of rows that have exactly the table's width."""
        width = self._width()
        return sum(len(row.cells) == width for row in self.rows) / len(self.rows)


def choose_dialect(tables: Sequence[DialectCandidate], source: str) -> DialectCandidate:
    """Choose the candidate that makes the most consistent table. A tie raises `CsvError`."""
    if len(tables) == 1:
        return tables[0]
    ranked = sorted(
        filter(DialectCandidate.is_table, tables), key=DialectCandidate.rank, reverse=True
    )
    if not ranked:  # One column: take a delimiter that leaves its cells whole.
        return min(tables, key=lambda table: (table.extent, len(table.titles)))
    for best, second in pairwise(ranked[:2]):
        if best.rank() == second.rank():
            raise CsvError(
                f"{source}: both {best.delimiter!r} and {second.delimiter!r} make a consistent "
                "table. Choose one with delimiter= (--delimiter)."
            )
    return ranked[0]


def is_comment_line(line: str) -> bool:
    """Whether the line starts with #, and is not the start of a header with a line break in it."""
    is_open = re.match(r"#\w*[,;\t|]", line) and line.count('"') % 2
    return line.lstrip(" ").startswith("#") and not is_open


def column_names(cells: Sequence[str]) -> list[str]:
    """Give header cells distinct names, never making up one that the header itself uses."""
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
    """Count the cells, without the empty ones at the end."""
    extent = len(cells)
    while extent and not cells[extent - 1].strip():
        extent -= 1
    return extent


def heads_figures(rows: Sequence[SampleRow]) -> bool:
    """Whether the first row has no figures, and has text above a column of them."""
    if len(rows) < 2 or rows[0].has_figures:
        return False
    for position, name in enumerate(rows[0].cells):
        cells = [cell for row in rows[1:] for cell in row.cells[position : position + 1]]
        values = [cell for cell in cells if not MISSING.fullmatch(cell)]
        is_text = not (MISSING.fullmatch(name) or _is_number(name))
        if is_text and values and all(FIGURE.fullmatch(v) or _is_number(v) for v in values):
            return True
    return False


def _is_number(cell: str) -> bool:
    """Whether the cell is a number that `FIGURE` leaves out, like 2020, .5 or 1e-3."""
    return re.fullmatch(r"[-+<>]?\d*\.?\d+(?:[eE][-+]?\d+)?", cell) is not None


def _sample_rows(sample: Sample, cutter: RecordCutter, split: Splitter) -> list[SampleRow]:
    records, rest = cutter.cut(sample.text + "\n", is_last=sample.is_whole)
    if rest and not any(records):  # The sample ends inside a quote of the first record.
        closed = rest + '"\n' if cutter.open_quote_at(rest) else rest
        records += cutter.cut(closed, is_last=True)[0]
    rows = []
    lines, gap = len(sample.comments), False
    for record in records:
        if (row := _sample_row(record, split, lines, gap)).extent:
            rows.append(row)
        lines, gap = lines + 1 + count_line_ends(record), not row.extent
    return rows


def _sample_row(record: str, split: Splitter, lines_above: int, follows_gap: bool) -> SampleRow:
    cells = [cell.strip() for cell in split(record)]
    is_prose = len(cells) > 1 and _QUOTED.sub("", record).count(", ") == len(cells) - 1
    is_comment = cells[0].startswith("# ") and record.lstrip().startswith("#")
    return SampleRow(lines_above, follows_gap, cells, extent_of(cells), is_prose, is_comment)


def _first_full_row(rows: list[SampleRow]) -> int:
    """Find the position of the first row that reaches the table's last column."""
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
    is_over_figures = len(rows) > 1 and all(row.has_figures for row in rows[1:])
    if all(row.filled == 1 or row.is_comment for row in above):
        # Under a lone name, `Lee, Bo` may be the first value of a single column.
        return header.follows_gap or is_over_figures or not header.is_prose or header.extent > 2
    if len(rows) == 1 and not header.follows_gap:
        return False
    narrow = all(row.filled * 2 <= header.extent for row in above)
    return header.follows_gap or is_over_figures or (narrow and not _heads_rows(above))


def _names_groups(rows: list[SampleRow]) -> bool:
    """Whether the first row names groups of columns, in merged cells, above the real header."""
    if not heads_figures(rows[1:]):
        return False
    groups, header = rows[:2]
    has_gaps = not all(groups.cells[1 : groups.extent])
    return has_gaps and not groups.has_figures and header.filled == header.extent >= groups.extent


def _heads_rows(rows: list[SampleRow]) -> bool:
    """Whether the rows look like the start of a table whose last columns have no names."""
    return len(rows) > 2 and rows[0].filled > 1 and len({len(row.cells) for row in rows}) == 1


def _could_head(first: SampleRow, wider: SampleRow) -> bool:
    """Whether `first` is the header, and `wider` a row with unnamed or surplus values."""
    if first.filled < 2 or first.has_figures:
        return False
    return wider.has_figures or len(first.cells) >= wider.extent or first.extent + 1 == wider.extent


def _titles_as_wide_as_table(rows: list[SampleRow]) -> int:
    """Count the leading rows that are titles, though no narrower than the table.

    That is so above a single column, and where a title has commas, like `Sales, May`. Such titles
    are set off by a blank row, or marked as comments.
    """
    for position, row in enumerate(rows[1:-1], 1):
        above, below = rows[:position], rows[position + 1 :]
        if not (above[-1].is_prose or above[-1].filled == 1) or row.has_figures:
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
