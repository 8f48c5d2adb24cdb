"""Formats values as lines of CSV that read back the same, and that no spreadsheet will run."""

import re
from collections.abc import Collection, Iterable, Sequence

from flexiq_mp._formats.csv.formulas import hides_formula, is_formula, may_hold_formula
from flexiq_mp._formats.csv.syntax import QUOTED

DELIMITERS = ",;\t|"  # Those that reading detects.
_LONE_CELL = re.compile(rf"{QUOTED}\n|[^{DELIMITERS}\n]*+\n|([^\n]++)\n".encode())


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def join_cells(values: Iterable[object], delimiter: str) -> str:
    """Join values as `csv.writer` would, but faster and without a line end.

    A value with spaces around it is quoted too, or reading would trim it.
    """
    cells = []
    for value in values:
        if not isinstance(value, str):
            value = "" if value is None else str(value)
        if '"' in value:
            value = quoted(value)
        elif delimiter in value or "\n" in value or "\r" in value or value.strip() != value:
            value = '"' + value + '"'
        cells.append(value)
    return delimiter.join(cells)


def format_line(values: Collection[object], delimiter: str, escape: bool) -> tuple[str, int]:
    """Format a whole line, and count the formulas that were escaped in it."""
    line = join_cells(values, delimiter)
    if escape and may_hold_formula(line) and has_formula(values):
        texts = ["" if value is None else text_of(value) for value in values]
        return _careful_line(texts, [False] * len(texts), delimiter, escape)
    return (line or '""') + "\n", 0


def format_header(names: Sequence[str], delimiter: str, escape: bool) -> tuple[str, int]:
    """Format a header like `format_line`, also quoting names that could mislead detection."""
    in_quotes = [any(mark in name for mark in DELIMITERS) for name in names]
    first = names[0]
    # `#CHROM` or `#` before plain names is known for a header, and other programs expect it bare.
    is_plain = len(names) > 1 and re.fullmatch(r"#\w*(?:,[\w.-]+)+", ",".join(names))
    is_like_comment = first.startswith("#") and not is_plain
    in_quotes[0] |= is_like_comment or first.startswith("\ufeff") or [*names] == [""]
    return _careful_line(names, in_quotes, delimiter, escape)


def quote_lone_cells(lines: bytes) -> bytes:
    """Quote the cells of a single column that hold a delimiter, which could pass for the file's."""
    if not any(mark in lines for mark in DELIMITERS.encode()):
        return lines
    return _LONE_CELL.sub(lambda cell: cell[0] if cell[1] is None else b'"%s"\n' % cell[1], lines)


def has_formula(values: Iterable[object]) -> bool:
    """Whether any value must be escaped, or quoted because of a formula inside it."""
    for value in values:
        if type(value) in {int, float} or value is None:
            continue
        text = value if isinstance(value, str) else str(value)
        if is_formula(text) or hides_formula(text):
            return True
    return False


def text_of(value: object) -> str:
    return value if isinstance(value, str) else str(value)


def _careful_line(
    texts: Sequence[str], in_quotes: Sequence[bool], delimiter: str, escape: bool
) -> tuple[str, int]:
    """Format a line cell by cell, escaping formulas and quoting where `in_quotes` says."""
    cells, escaped = [], 0
    for text, needs_quotes in zip(texts, in_quotes, strict=True):
        if escape and is_formula(text):
            text, escaped = "'" + text, escaped + 1
        needs_quotes = needs_quotes or (escape and hides_formula(text))
        cells.append(quoted(text) if needs_quotes else join_cells([text], delimiter))
    return delimiter.join(cells) + "\n", escaped
