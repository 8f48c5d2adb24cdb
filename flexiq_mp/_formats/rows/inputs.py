"""Reads a source's files one after another."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.files.contracts import Options, Piece, Reader, Scanner, stamp_of
from flexiq_mp._formats.rows import formats, paths
from flexiq_mp._formats.rows.formats import FORMATS
from flexiq_mp.errors import RowsError


class Inputs:
    """The files of `source`. The first is opened at once, and each other when its turn comes.

    `fixed` is a format that all are read in, unless the options name one.
    """

    def __init__(self, source: str | list[str], options: Options, fixed: str | None = None) -> None:
        given = options["format"] or fixed
        self.paths = paths.files_of(source, FORMATS[given].error if given else RowsError)
        self.names = ["standard input" if path == "-" else path for path in self.paths]
        self.formats = [formats.source_format(path, given) for path in self.paths]
        self.blank = self.padded = 0  # in the files that have been read to their end
        formats.refuse_unused(options, formats.READING, self.formats)
        self._options = options
        self._cwd = os.getcwd()
        self._said: set[str] = set()
        self._number = 0
        self._stamps: dict[int, tuple[int, int, int]] = {}
        self.reader = self._open(0)

    def pieces(self, scanner: Scanner) -> Generator[tuple[int, Piece], None, None]:
        """Yield each piece of rows with the number of its file."""
        for number in range(len(self.paths)):
            if number:
                self.reader = self._open(number)
            with closing(self.reader) as reader:
                for piece in reader.pieces(scanner):
                    self._say_notices(reader)
                    yield number, piece
            self._say_notices(reader)
            self.blank += reader.blank
            self.padded += reader.padded

    def rewind(self) -> None:
        """Get ready to yield all the pieces again. A file that has changed will raise."""
        self.close()
        self.blank = self.padded = 0
        self.reader = self._open(0)

    def statuses(self) -> list[os.stat_result]:
        """Return the status of each file that is there."""
        found = [self.reader.status]
        for path in self.paths[1:]:
            with suppress(OSError):
                found.append(os.stat(path))
        return found

    def types(self) -> Iterator[Any]:
        """Yield the columns' types of each file that has such. Those files are opened now."""
        for number, name in enumerate(self.formats):
            if FORMATS[name].has_types:
                with closing(self._reader_of(number)) as reader:
                    yield reader.types

    def fraction_read(self) -> float | None:
        fraction = self.reader.fraction_read()
        return None if fraction is None else (self._number + fraction) / len(self.paths)

    def close(self) -> None:
        self.reader.close()

    def _open(self, number: int) -> Reader:
        reader, self._number = self._reader_of(number), number
        self._say_notices(reader)
        return reader

    def _reader_of(self, number: int) -> Reader:
        path = self.paths[number]
        if path != "-" and os.getcwd() != self._cwd:
            path = os.path.join(self._cwd, path)
        reader = FORMATS[self.formats[number]].load().open_reader(path, self._options)
        if self._stamps.setdefault(number, stamp_of(reader.status)) != stamp_of(reader.status):
            reader.close()
            raise RowsError(f"{reader.name} has changed since it was read: make the call again.")
        return reader

    def _say_notices(self, reader: Reader) -> None:
        for notice in reader.notices:
            if notice not in self._said:
                self._said.add(notice)
                print_notice(notice)
