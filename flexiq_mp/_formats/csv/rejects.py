"""Writes failed rows as CSV."""

from collections.abc import Iterable, Mapping
from typing import Any

from flexiq_mp._formats.csv.formatting import format_header, format_line
from flexiq_mp._formats.files.output import Target
from flexiq_mp._formats.spilled_list import SpilledList


class CsvRejects:
    """See `Rejects`. Formulas are always escaped.

    Rows that may differ in their keys wait for `finish`, when all the columns are known.
    """

    def __init__(self, target: Target, delimiter: str, *, is_uniform: bool) -> None:
        self._target = target
        self._delimiter = delimiter
        self._is_uniform = is_uniform
        self._columns: dict[str, None] = {}
        self._waiting = SpilledList[Mapping[str, Any]]()

    def add(self, row: Mapping[str, Any]) -> None:
        is_first = not self._columns
        self._columns |= dict.fromkeys(row)
        if not self._is_uniform:
            self._waiting.add(row)
            return
        if is_first:
            self._write_header()
        self._write_row(row.values())

    def finish(self) -> None:
        if self._waiting:
            self._write_header()
            for row in self._waiting:
                self._write_row(map(row.get, self._columns))

    def close(self) -> None:
        self._waiting.close()

    def _write_header(self) -> None:
        self._write(format_header(list(self._columns), self._delimiter, escape=True)[0])

    def _write_row(self, values: Iterable[object]) -> None:
        self._write(format_line(list(values), self._delimiter, escape=True)[0])

    def _write(self, line: str) -> None:
        self._target.write(line.encode(errors="backslashreplace"))
