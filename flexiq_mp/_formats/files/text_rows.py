"""Defines the packed form of rows of text. A record is the unparsed text of one row."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, count, repeat
from operator import add
from pickle import PickleBuffer
from typing import Any, NamedTuple, Self

from flexiq_mp._formats.files.contracts import PackedRows

_LONE_RETURN = re.compile(r"\r(?!\n)")

# Records in UTF-8, the character between them, and their number.
Joined = tuple[Any, str, int]


def count_line_ends(text: str) -> int:
    if "\r" not in text or not _LONE_RETURN.search(text):
        return text.count("\n")
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def cut_lines(text: str) -> tuple[list[str], str]:
    """Return the whole lines of a text, without their ends, and the unfinished rest."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    records = text.split("\n")
    return records, records.pop()


def line_offsets(records: Sequence[str]) -> list[int]:
    """Return how many lines each of these adjacent records starts below the first."""
    has_returns = _LONE_RETURN.search("\0".join(records))
    ends = map(count_line_ends, records) if has_returns else map(str.count, records, repeat("\n"))
    inner = accumulate(ends, initial=0)
    return list(map(add, inner, range(len(records))))


class TextRows(PackedRows):
    """Records, with the layout that turns one into a row. They are split when first needed.

    `lines` numbers the records where blank lines lay between them.
    """

    __slots__ = ("_lines", "_records", "layout")

    def __init__(
        self,
        layout: Mapping[str, Any],
        records: list[str] | Joined,
        lines: Sequence[int] | None = None,
    ) -> None:
        self.layout = layout
        self._records = records
        self._lines = lines

    @property
    def records(self) -> list[str]:
        if isinstance(self._records, tuple):
            data, separator, _ = self._records
            self._records = str(data, "utf-8", "surrogatepass").split(separator)
        return self._records

    def __len__(self) -> int:
        return self._records[2] if isinstance(self._records, tuple) else len(self._records)

    def cut(self, start: int, stop: int) -> Self:
        lines = self._lines and self._lines[start:stop]
        return type(self)(self.layout, self.records[start:stop], lines)

    def offsets(self) -> Sequence[int]:
        if self._lines:
            return [line - self._lines[0] for line in self._lines]
        return line_offsets(self.records)

    def contents(self) -> Sequence[str]:
        """Return each record after a digest of the layout, as the same text may be another row."""
        import hashlib

        meaning = hashlib.blake2s(ascii(self.meaning()).encode(), digest_size=12).hexdigest()
        return [meaning + record for record in self.records]

    def meaning(self) -> object:
        """Return all else that decides which row a record is."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        records = self._records
        data, separator, length = records if isinstance(records, tuple) else _joined(records)
        lines = array("I", self.offsets()) if self._lines else None
        return type(self), (self.layout, (PickleBuffer(data), separator, length), lines)


class Segment(NamedTuple):
    """The rows that were cut from a text, and what else it held."""

    rows: TextRows | None = None
    lines_above: int = 0  # the first row
    lines: int = 0  # without those of `rest`
    rest: str = ""  # an unfinished record
    blank: int = 0
    padded: int = 0


def segment_without(
    blanks: Sequence[int], kind: type[TextRows], layout: Mapping[str, Any], records: list[str]
) -> Segment:
    """Pack adjacent records, but for the blank ones at these positions."""
    if not blanks:
        return Segment(kind(layout, records) if records else None)
    kept = sorted(set(range(len(records))).difference(blanks))
    if not kept:
        return Segment(blank=len(blanks))
    offsets = line_offsets(records)
    rows = kind(layout, [records[at] for at in kept], [offsets[at] for at in kept])
    return Segment(rows, offsets[kept[0]], blank=len(blanks))


def encoded(text: str) -> bytes:
    """Encode records, which may stand for bytes that were no text."""
    return text.encode("utf-8", "surrogatepass")


def _joined(records: list[str]) -> Joined:
    separator, text = "\0", "\0".join(records)
    if text.count("\0") >= len(records):
        used = set(text)
        separator = next(each for each in map(chr, count()) if each not in used)
        text = separator.join(records)
    return encoded(text), separator, len(records)
