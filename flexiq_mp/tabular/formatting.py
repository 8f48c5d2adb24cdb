"""Turning values into lines of CSV that a spreadsheet will not run."""

import re
from collections.abc import Collection, Iterable

CALL_OR_REFERENCE = re.compile(
    r"""
      [^\W\d]\d{0,3} (?: \( | \s+\(\s*" )   # SUM(  LOG10(  HYPERLINK ("
    | [\w'\]]![\w$']                        # [book]Sheet!A1  cmd|' /C calc'!A0
    | '\#\$?\w                              # 'file:///book.ods'#$Sheet.A1
    | \w\|\s*'                              # cmd|'
    """,
    re.VERBOSE,
)


def join_cells(values: Iterable[object], delimiter: str) -> str:
    """The values as `csv.writer` gives them, which takes longer, without a line end."""
    cells = []
    for value in values:
        if not isinstance(value, str):
            value = "" if value is None else str(value)
        if '"' in value:
            value = '"' + value.replace('"', '""') + '"'
        elif delimiter in value or "\n" in value or "\r" in value:
            value = '"' + value + '"'
        cells.append(value)
    return delimiter.join(cells)


def format_line(values: Collection[object], delimiter: str, escape: bool) -> tuple[str, int]:
    """A whole line, and the number of formulas that were escaped in it."""
    line, escaped = join_cells(values, delimiter), 0
    if escape and may_hold_formula(line):
        formulas = [*map(is_formula, values)]
        safe = ["'" + text_of(v) if bad else v for v, bad in zip(values, formulas, strict=True)]
        line, escaped = join_cells(safe, delimiter), sum(formulas)
    return (line or '""') + "\n", escaped


def may_hold_formula(line: str) -> bool:
    """A quick test that spares most lines a look at each cell."""
    return "=" in line or "(" in line or "!" in line or "'" in line


def is_formula(value: object) -> bool:
    text = text_of(value).lstrip()
    if not text or text[0] not in "=+-@":
        return False
    return text[0] == "=" or CALL_OR_REFERENCE.search(text) is not None


def text_of(value: object) -> str:
    return value if isinstance(value, str) else str(value)
