"""Files of rows as a map's input: each row is one item."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flexiq_mp._display.progress import Bars
from flexiq_mp._formats.base import Give, Job, MakeFailure, Source
from flexiq_mp._formats.files.contracts import PackedRows, Piece
from flexiq_mp._formats.rows.inputs import Inputs
from flexiq_mp._model.payloads import Block, DeadLetter
from flexiq_mp._model.records import (
    INPUT_FILE,
    INPUT_FORM,
    OUTPUT_FORM,
    Fingerprint,
    Role,
    repr_values,
)
from flexiq_mp._model.status import Failure
from flexiq_mp._pickling.results import FailureMaker
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._store import blocks
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer

# A block's stored line is that in its file, plus this for each file before it.
_LINES_PER_FILE = 1 << 40
_MAX_OVERSHOOT = 4  # A piece is given whole if it has up to so many times the rows asked for.
_HEADER = "the header"  # a part of the form, only in a run of format 1


class RowSource(Source):
    """`form` is a writer's, if there is one. With `digests`, the fingerprint has whole files."""

    def __init__(
        self,
        serializer: CallerSerializer,
        is_durable: bool,
        inputs: Inputs,
        form: object = None,
        *,
        digests: bool = False,
    ) -> None:
        super().__init__(serializer, is_durable)
        self.inputs = inputs
        self.settings = {"sources": inputs.names}
        self.keeps_blanks = False
        self.is_quick = inputs.fraction_read() is not None
        self._pieces = inputs.pieces(lambda scans: self.scanner(scans))
        self._piece: Piece | None = None
        self._used = 0  # rows of that piece
        self._offsets: Sequence[int] = ()  # of its rows, once it is cut
        self._rows_read = 0  # given or not
        self._fingerprint: dict[str, Mapping[str, str]] = {}
        if is_durable:
            self._fingerprint[INPUT_FORM] = repr_values({OUTPUT_FORM: form})
            self._fingerprint[INPUT_FILE] = _digests(inputs) if digests else {}

    def follow(self, stored: Fingerprint) -> None:
        """A CSV run of format 1 goes on with its blank rows as items, or the indices would move."""
        form, inputs = stored.get(INPUT_FORM, {}), self.inputs
        layout = getattr(inputs.reader, "layout", None)
        if _HEADER not in form or layout is None or inputs.paths[1:]:
            return
        if form[OUTPUT_FORM] == self._fingerprint[INPUT_FORM][OUTPUT_FORM]:
            self.keeps_blanks = layout["keeps_blanks"] = True
            syntax = layout["delimiter"], layout["trim"]
            parts = repr_values({_HEADER: layout["columns"], "the delimiter or trim": syntax})
            self._fingerprint[INPUT_FORM] = {**parts, **self._fingerprint[INPUT_FORM]}

    def read(self, most: int, give: Give) -> None:
        self.is_exhausted = not self.has_more()
        given, lines = [], []
        if self._piece:
            rows, line = self._take(self._piece, most)
            if isinstance(rows, Block):
                stop = self.position + rows.stop - rows.start
                given.append(Block(self.position, stop, self.position, rows.payload))
            else:
                given.append(self._serializer.packed_block(rows, self.position))
            lines.append(line)
        fingerprint, self._fingerprint = self._fingerprint, {}
        give(self._chunk_of(given, lines, fingerprint))

    def has_more(self) -> bool:
        if self._piece is None and (found := next(self._pieces, None)):
            number, piece = found
            self._piece = piece._replace(line=number * _LINES_PER_FILE + piece.line)
            self._used, self._offsets = 0, ()
            self._rows_read += piece.length
        return self._piece is not None

    def estimate_rest(self) -> int:
        read = self.inputs.fraction_read()
        return max(0, int(self._rows_read / read) - self.position) if read else 0

    def continue_at(self, position: int) -> None:
        if not all(map(os.path.isfile, self.inputs.paths)):
            super().continue_at(position)
        self.close()
        self.inputs.rewind()
        self._pieces = self.inputs.pieces(lambda scans: self.scanner(scans))
        self._piece, self.position, self.is_exhausted = None, 0, False
        while self.position < position and self.has_more() and self._piece:
            self.position += self._take(self._piece, position - self.position).length

    def place_of(self, index: int) -> str:
        names = self.inputs.names
        return f"row {index + 1:,} of {'the input' if names[1:] else names[0]}"

    def failure_maker(self, store: Store, node: int, step: str) -> MakeFailure:
        self.rows = StoredRows(store, self._serializer, node, step, self.settings)
        return self.rows.failure

    def show_progress(self, bars: Bars, name: str, settled: int, failed: int) -> None:
        if self.is_exhausted:
            bars.update(name, settled, failed, self.position)
        else:
            read = self.inputs.fraction_read()
            fraction = read * settled / self._rows_read if read and self._rows_read else None
            bars.update(name, settled, failed, self.total, fraction=fraction)

    def close(self) -> None:
        self._pieces.close()
        self.inputs.close()

    def _portion(self, most: int) -> int:
        """Give a piece whole if it is near the size, as to cut it is work for each row."""
        return sys.maxsize if self.is_bulk else _MAX_OVERSHOOT * most

    def _take(self, piece: Piece, most: int) -> Piece:
        """Take up to `most` of the rows that are left of the present piece."""
        start, stop = self._used, min(piece.length, self._used + most)
        if start or stop < piece.length:
            rows = piece.unpacked()
            self._offsets = self._offsets or rows.offsets()
            self._piece, self._used = Piece(rows, piece.line) if stop < len(rows) else None, stop
            return Piece(rows.cut(start, stop), piece.line + self._offsets[start])
        self._piece = None
        return piece


class FoundRow(NamedTuple):
    """A failed row, as position `at` in `rows`. Those are None if the store has lost them."""

    file: str
    line: int
    rows: PackedRows | None
    at: int

    @property
    def unit(self) -> str:
        return self.rows.unit if self.rows else PackedRows.unit


class StoredRows:
    """Finds a failed row and its place again, among the items in the store."""

    def __init__(
        self, store: Store, serializer: Serializer, node: int, step: str, settings: Job
    ) -> None:
        self._store, self._serializer, self._node = store, serializer, node
        self._make = FailureMaker(serializer, step, lambda _: None).with_item
        self._settings = settings
        self._start, self._line = 0, 1
        self._rows: PackedRows | None = None
        self._offsets: Sequence[int] = ()

    def find(self, index: int) -> FoundRow:
        if not 0 <= index - self._start < len(self._offsets):
            self._start, self._line = self._store.read(blocks.line_anchor, self._node, index)
            found = self._store.read(blocks.blocks, self._node, Role.ITEMS, self._start, index + 1)
            self._rows = self._rows_in([self._serializer.unpack(block)[0] for block in found])
            self._offsets = self._rows.offsets() if self._rows else range(index + 1 - self._start)
        number, line = divmod(self._line + self._offsets[index - self._start], _LINES_PER_FILE)
        files = self._settings.get("sources") or [self._settings["file"]]
        return FoundRow(files[min(number, len(files) - 1)], line, self._rows, index - self._start)

    def failure(self, letter: DeadLetter) -> Failure:
        row = self.find(letter.at)
        failure = self._make(letter, row.rows[row.at] if row.rows else {})
        return dataclasses.replace(failure, place=f"{row.file}, {row.unit} {row.line}")

    def _rows_in(self, unpacked: list[Sequence[Any]]) -> PackedRows | None:
        if unpacked and isinstance(unpacked[0], PackedRows):
            return unpacked[0]
        if "layout" not in self._settings:
            return None
        from flexiq_mp._formats.csv.rows import CsvRows

        # Format 1 has lists of records, and a line only for some of its blocks.
        return CsvRows(self._settings["layout"], [each or "" for part in unpacked for each in part])


def _digests(inputs: Inputs) -> dict[str, str]:
    """Digest the files, since comparing rows misses a change in those that were never read."""
    digests = []
    for path in inputs.paths:
        if path != "-" and os.path.isfile(path):
            with open(path, "rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return {"the input file": " ".join(digests)} if digests else {}
