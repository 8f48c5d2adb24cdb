"""Cuts the text of a JSON Lines file into rows, without parsing them."""

from __future__ import annotations

import re
from typing import NamedTuple, Self

from flexiq_mp._formats.files.text_rows import Segment, cut_lines, encoded, segment_without
from flexiq_mp._formats.jsonl.rows import JsonRows

_find_odd_start = re.compile(r"\n[^{]").search


class JsonPacker(NamedTuple):
    """A `Packer` for which each line that is not blank is a record."""

    usecols: list[str] | None

    def pack(self, text: str, line: int) -> Segment:
        layout = {"usecols": self.usecols}
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if text.startswith("{") and not _find_odd_start(text) and (lines := text.count("\n")):
            whole, _, rest = text.rpartition("\n")
            return Segment(JsonRows(layout, (encoded(whole), "\n", lines)), 0, lines, rest)
        records, rest = cut_lines(text)
        blanks = [at for at, record in enumerate(records) if not record.strip(" \t\ufeff")]
        segment = segment_without(blanks, JsonRows, layout, records)
        return segment._replace(lines=len(records), rest=rest)

    def pack_overlong(self, text: str, line: int) -> Segment:
        return Segment(rest=text)

    def pack_last(self, text: str, line: int) -> Segment:
        return self.pack(text + "\n", line)

    def guess_start(self, data: bytes) -> int:
        return 0

    def fork(self) -> Self:
        return self

    def join(self, forked: Self, line: int) -> bool:
        return True
