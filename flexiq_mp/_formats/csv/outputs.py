"""Defines and makes outputs, the form in which a worker hands a row's result to the writer."""

import json
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple, TypedDict

from flexiq_mp._formats.csv.formatting import format_line, text_of
from flexiq_mp._formats.csv.rows import listed
from flexiq_mp._formats.csv.syntax import QUOTED
from flexiq_mp._formats.files.contracts import rows_in
from flexiq_mp.errors import CsvError

# An encoded `RowMeta`, and the lines in UTF-8. Rows with equal metadata share one string, which is
# cheap to pickle and to compare. Outputs are stored, so their form is part of the store's format.
Output = tuple[str, bytes]


class OutputOptions(TypedDict):
    """The options that decide how results become lines. `encode_options` builds them."""

    delimiter: str
    columns: list[str] | None
    escape_formulas: bool


class RowMeta(NamedTuple):
    """The column names and counts that the writer needs for the lines that one record gave."""

    keys: tuple[str, ...] = ()
    written: int = 0
    escaped: int = 0
    rules: int = 0  # The version of the rules for quoting and escaping. Release 0.1.0 stored none.


RULES = 1


def encode_options(delimiter: str, columns: list[str] | None, escape: bool) -> OutputOptions:
    """Build the options in their stored form.

    A run's fingerprint holds the `repr` of this dict, so its keys and their order must not change.
    """
    return {"delimiter": delimiter, "columns": columns, "escape_formulas": escape}


def encode_meta(meta: RowMeta) -> str:
    """Give the stored form of `meta`: a JSON list in this order, which may grow only at its end."""
    # The numbers hold the places of format 1's counts of read, blank and padded rows.
    return json.dumps([meta.keys, 1, meta.written, 0, 0, meta.escaped, meta.rules])


NO_ROW: Output = (encode_meta(RowMeta(rules=RULES)), b"")


@lru_cache(maxsize=1024)
def decode_meta(text: str) -> RowMeta:
    """Read what `encode_meta` wrote, or release 0.1.0, which left out `rules`."""
    keys, _, written, _, _, escaped, *later = json.loads(text)
    return RowMeta(tuple(keys), written, escaped, later[0] if later else 0)


def reformatted(output: Output, style: OutputOptions) -> Output:
    """Rewrite a stored output by today's rules. Its cells are exact, so no row runs again."""
    meta = decode_meta(output[0])
    if meta.rules == RULES:
        return output
    delimiter, width = style["delimiter"], len(meta.keys)
    cells = [
        cell[1:-1].replace('""', '"') if cell.startswith('"') else cell
        for cell in re.findall(written_cell(delimiter), output[1].decode())
    ]
    lines = [
        format_line(cells[row * width : (row + 1) * width], delimiter, style["escape_formulas"])
        for row in range(meta.written)
    ]
    meta = meta._replace(escaped=meta.escaped + sum(count for _, count in lines), rules=RULES)
    return encode_meta(meta), "".join(line for line, _ in lines).encode()


def written_cell(delimiter: str) -> str:
    """Give the regular expression for one cell in an output's lines."""
    return rf"({QUOTED}|[^{delimiter}\n]*+)[{delimiter}\n]"


def unknown_keys_error(keys: Iterable[str], columns: Collection[str]) -> CsvError | None:
    known = set(columns)
    if not (unknown := [key for key in keys if key not in known]):
        return None
    return CsvError(
        f"the result has {listed(unknown)}, but the output's columns are {listed(columns)}; "
        "name them all with columns= (--columns)"
    )


class Formatter:
    """Checks whatever a function returned, and makes an output of it."""

    def __init__(self, style: OutputOptions) -> None:
        self._delimiter = style["delimiter"]
        self._columns = style["columns"]
        self._escape = style["escape_formulas"]
        self.encoded_meta = lru_cache(maxsize=1024)(self._encode_meta)

    def output(self, result: object) -> Output:
        rows = rows_in(result, CsvError)
        empty_row: dict[object, None] = {}
        for row in rows:
            empty_row |= dict.fromkeys(row)
        lines, escaped = [], 0
        for row in rows:
            line, count = format_line({**empty_row, **row}.values(), self._delimiter, self._escape)
            lines.append(line)
            escaped += count
        return self.encoded_meta(tuple(empty_row), len(rows), escaped), "".join(lines).encode()

    def _encode_meta(self, keys: tuple[object, ...], written: int, escaped: int) -> str:
        # A name that UTF-8 cannot hold fails here, as its row, and not later in the writer.
        names = tuple(text_of(key).encode().decode() for key in keys)
        if len(set(names)) < len(names):
            raise CsvError(f"the result's keys give two columns one name: {listed(keys)}")
        if self._columns and (error := unknown_keys_error(names, self._columns)):
            raise error
        return encode_meta(RowMeta(names, written, escaped, RULES))
