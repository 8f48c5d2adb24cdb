"""Writes the rejects, the file of rows that failed."""

import os
from contextlib import suppress

from flexiq_mp._formats.csv.detect import column_names
from flexiq_mp._formats.csv.formatting import format_header, format_line
from flexiq_mp._formats.csv.rows import Layout, row_reader
from flexiq_mp._formats.files.output import FileInUseError, Target, is_stream
from flexiq_mp._formats.files.suffixes import delimiter_for, split_name
from flexiq_mp._platform import is_in_use, retry_while_in_use
from flexiq_mp.errors import CsvError


def default_rejects_path(target: str) -> str:
    """Put `.rejects` before the target's suffixes, so that no two targets share a file."""
    if is_stream(target):
        return "stdout.rejects.csv"
    stem, suffix, compression = split_name(target)
    return f"{stem}.rejects{suffix}{compression}"


def remove_stale(path: str) -> None:
    """Remove an earlier run's rejects, which would pass for this run's."""
    if is_stream(path):
        return
    try:
        with suppress(FileNotFoundError):
            retry_while_in_use(os.unlink, path)
    except OSError as error:
        if is_in_use(error):
            raise FileInUseError(
                f"Cannot remove the earlier rejects {path}: it is open in another program, such as"
                " Excel, or protected. This run rejected no row."
            ) from None
        raise CsvError(f"Cannot remove the earlier rejects {path}: {error.strerror}.") from None


class RejectsWriter:
    """Writes each failed row's cells, line and error. Formulas in it are always escaped."""

    def __init__(self, path: str, layout: Layout) -> None:
        self._target = Target(path)
        self._delimiter = delimiter_for(path)
        self._row_of = row_reader(layout)
        self._header = column_names([*layout["columns"], "line", "error"])

    def add(self, record: str, line: int, reason: str) -> None:
        if self._header:
            self._write(format_header(self._header, self._delimiter, escape=True)[0])
            self._header = []
        values = [*self._row_of(record).values(), line, reason]
        self._write(format_line(values, self._delimiter, escape=True)[0])

    def commit(self) -> None:
        self._target.commit()

    def commit_under_free_name(self) -> str:
        return self._target.commit_under_free_name()

    def close(self) -> None:
        self._target.close()

    def _write(self, line: str) -> None:
        self._target.write(line.encode(errors="backslashreplace"))
