"""JSON Lines as a `RowFormat`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flexiq_mp._formats.files.contracts import Options
from flexiq_mp._formats.files.input import InputFile
from flexiq_mp._formats.files.lines import label_counts, text_of_all
from flexiq_mp._formats.files.output import Target
from flexiq_mp._formats.files.text_reader import TextReader
from flexiq_mp._formats.jsonl.adapter import JsonTask
from flexiq_mp._formats.jsonl.packing import JsonPacker
from flexiq_mp._formats.jsonl.rows import import_msgspec
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp.errors import RowsError

_MAX_FIRST_LINE = 1 << 20
_ARRAY_START = re.compile(r'\[\s*(?:$|[\[\]{"]|-?\d[\d.]*\s*(?:,|\]\s*$))')


class JsonLinesFormat:
    """See `RowFormat`."""

    def open_reader(self, path: str, options: Options) -> JsonReader:
        return JsonReader(path, options["encoding"], options["usecols"])

    def open_writer(self, target: Target, options: Options, types: Iterable[Any]) -> JsonWriter:
        return JsonWriter(target)

    def open_rejects(
        self, target: Target, types: Iterable[Any], *, is_uniform: bool
    ) -> JsonRejects:
        return JsonRejects(target)


class JsonReader(TextReader):
    """Reads one object from each line. Bytes that do not decode spoil only their line."""

    def __init__(self, path: str, encoding: str, usecols: list[str] | None) -> None:
        import_msgspec()
        super().__init__(InputFile(path, encoding, "JSON Lines", RowsError, "surrogateescape"))
        try:
            self._source.refuse_other_formats()
            self._start(JsonPacker(usecols), self._read_head(), 1)
        except BaseException:
            self.close()
            raise

    def _read_head(self) -> str:
        """Read the first lines, and refuse a file that is one JSON document."""
        head = self._read_filled_line().removeprefix("\ufeff")
        first = head.strip()
        if "\0" in first[:4]:
            raise RowsError(
                f"{self.name} starts with NUL bytes. If it is text, give its encoding with "
                'encoding= (--encoding), such as "utf-16".'
            )
        if first == "{":
            raise RowsError(
                f"{self.name} is JSON spread over several lines, not JSON Lines, which has one "
                "object on each line."
            )
        if _ARRAY_START.match(first):
            following = self._read_filled_line() if _is_json(first) else ""
            if not following.strip():
                raise RowsError(
                    f"{self.name} is one JSON array, not JSON Lines, which has one object on each "
                    "line. Read it with json.load, and give that list to fq.map."
                )
            head += following
        return head

    def _read_filled_line(self) -> str:
        """Read a line that is not blank, with any blank ones above it."""
        text = line = self._source.read_line(_MAX_FIRST_LINE)
        while line.isspace() and len(text) < _MAX_FIRST_LINE:
            text += (line := self._source.read_line(_MAX_FIRST_LINE))
        return text


class JsonWriter:
    """Appends the lines that `JsonTask` has made."""

    adapter: Callable[[Any], Adapter] = JsonTask
    form: object = "JSON Lines"

    def __init__(self, target: Target) -> None:
        import_msgspec()
        self.rows_written = 0
        self._target = target

    def write(self, results: Sequence[Any]) -> Iterable[tuple[int, Exception]]:
        self.rows_written += sum(rows * count for rows, count in label_counts(results).items())
        self._target.write(text_of_all(results))
        return ()

    def finish(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """Only the target is open."""


class JsonRejects:
    """Writes each failed row as a line. It needs no extra, and any value becomes text."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def add(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row, ensure_ascii=False, separators=(",", ":"), default=str)
        self._target.write(line.encode(errors="backslashreplace") + b"\n")

    def finish(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """Only the target is open."""


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
