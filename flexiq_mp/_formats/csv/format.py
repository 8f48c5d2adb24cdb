"""CSV and TSV as a `RowFormat`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from flexiq_mp._formats.csv.outputs import encode_options
from flexiq_mp._formats.csv.reading import CsvReader
from flexiq_mp._formats.csv.rejects import CsvRejects
from flexiq_mp._formats.csv.writing import CsvWriter
from flexiq_mp._formats.files.contracts import Options
from flexiq_mp._formats.files.output import Target

_READING = "delimiter", "encoding", "skip_rows", "header", "trim", "quoting", "usecols"


class CsvFormat:
    """See `RowFormat`. `delimiter` is the output's. The input may have another."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter

    def open_reader(self, path: str, options: Options) -> CsvReader:
        reading = {name: options[name] for name in _READING}
        if options["format"] == "tsv":
            reading["delimiter"] = options["delimiter"] or "\t"
        return CsvReader(path, **reading, is_tsv=self._delimiter == "\t")

    def open_writer(self, target: Target, options: Options, types: Iterable[Any]) -> CsvWriter:
        style = encode_options(self._delimiter, options["columns"], options["escape_formulas"])
        return CsvWriter(target, style)

    def open_rejects(self, target: Target, types: Iterable[Any], *, is_uniform: bool) -> CsvRejects:
        return CsvRejects(target, self._delimiter, is_uniform=is_uniform)
