"""Writes CSV in the caller: appends the workers' lines in order, and counts them."""

import functools
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp._formats.csv.adapter import RowTask
from flexiq_mp._formats.csv.formatting import format_header, quote_lone_cells
from flexiq_mp._formats.csv.outputs import (
    RULES,
    Output,
    OutputOptions,
    decode_meta,
    reformatted,
    unknown_keys_error,
    written_cell,
)
from flexiq_mp._formats.files.lines import label_counts, text_of_all
from flexiq_mp._formats.files.output import Target
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp.errors import CsvError


class CsvWriter:
    """Appends the outputs of `RowTask`. See `Writer`."""

    def __init__(self, target: Target, style: OutputOptions) -> None:
        self.adapter: Callable[[Any], Adapter] = functools.partial(RowTask, style=style)
        self.form: object = style
        self.rows_written = self.cells_escaped = 0
        self._target = target
        self._style = style
        self._columns: tuple[str, ...] = ()
        self._start(style["columns"] or ())

    def write(self, results: Sequence[Output]) -> list[tuple[int, CsvError]]:
        """A result with a key that is no column is neither written nor counted."""
        errors: dict[str, CsvError] = {}
        arrangers: dict[str, Callable[[bytes], bytes]] = {}
        counts = label_counts(results)
        if any(decode_meta(encoded).rules != RULES for encoded in counts):
            return self.write([reformatted(output, self._style) for output in results])
        for encoded, count in counts.items():
            meta = decode_meta(encoded)
            if not self._columns:
                self._start(meta.keys)
            if meta.written and meta.keys != self._columns:
                if error := unknown_keys_error(meta.keys, self._columns):
                    errors[encoded] = error
                    continue
                arrangers[encoded] = _arranger(meta.keys, self._columns, self._style["delimiter"])
            self.rows_written += meta.written * count
            self.cells_escaped += meta.escaped * count
        if not errors and not arrangers:
            self._append(text_of_all(results))
            return []
        outputs = list(results)
        lines = [
            arrangers[meta](text) if meta in arrangers else text
            for meta, text in outputs
            if meta not in errors
        ]
        self._append(b"".join(lines))
        return [(at, errors[meta]) for at, (meta, _) in enumerate(outputs) if meta in errors]

    def finish(self) -> None:
        if self.cells_escaped:
            cells = pluralize(self.cells_escaped, "cell")
            print_notice(f"put a ' before {cells} that a spreadsheet would run as a formula")

    def close(self) -> None:
        """Only the target is open."""

    def _append(self, data: bytes | memoryview) -> None:
        self._target.write(quote_lone_cells(bytes(data)) if len(self._columns) == 1 else data)

    def _start(self, columns: Sequence[str]) -> None:
        """Fix the output's columns and write the header, unless `columns` is empty."""
        if not columns:
            return
        self._columns = tuple(columns)
        style = self._style
        line, escaped = format_header(columns, style["delimiter"], style["escape_formulas"])
        self.cells_escaped += escaped
        self._target.write(line.encode())


@lru_cache(maxsize=1024)
def _arranger(
    keys: tuple[str, ...], columns: tuple[str, ...], delimiter: str
) -> Callable[[bytes], bytes]:
    """Make a function that moves formatted cells from the order of `keys` to that of `columns`."""
    mark, width = delimiter.encode(), len(keys)
    find_cells = re.compile(written_cell(delimiter).encode()).findall
    positions = {key: position for position, key in enumerate(keys)}
    # A column that the result lacks takes an empty cell, which is added at the end.
    pick = itemgetter(*[positions.get(column, -1) for column in columns])

    def arrange(text: bytes) -> bytes:
        cells = find_cells(text) if b'"' in text else text.replace(b"\n", mark).split(mark)[:-1]
        if len(cells) == width:
            cells.append(b"")
            return mark.join(pick(cells)) + b"\n"
        starts = range(0, len(cells), width)
        return b"".join([mark.join(pick([*cells[at : at + width], b""])) + b"\n" for at in starts])

    return arrange
