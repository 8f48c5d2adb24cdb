"""Calls the user's function in a worker, and turns what it returns into lines of JSON."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Callable, Mapping, Sequence, Set
from decimal import Decimal
from operator import countOf
from pathlib import PurePath
from typing import Any

from flexiq_mp._formats.column_types import nanoseconds_of
from flexiq_mp._formats.files.contracts import rows_in
from flexiq_mp._formats.files.lines import Lines
from flexiq_mp._formats.jsonl.rows import import_msgspec
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp.errors import RowsError

_REFUSALS = TypeError, ValueError, RecursionError
_NOT_FINITE = {"nan": b"NaN", "inf": b"Infinity", "-inf": b"-Infinity"}


class JsonTask(Adapter):
    """Gives for each row the number of output rows, and their lines."""

    safe_type = tuple

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        super().__init__(fn)
        self._msgspec = import_msgspec()
        self._encode = self._msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode
        self._decode = self._msgspec.json.Decoder().decode

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        fn, encode, line_of = self.fn, self._encode, self._line_of

        def call(row: Any) -> tuple[int, bytes]:
            result = fn(row)
            if isinstance(result, dict) and result:
                try:
                    line = encode(result)
                    # msgspec writes NaN as null, so each null must be one of the row's Nones.
                    nulls = line.count(b"null")
                    if not nulls or nulls == countOf(result.values(), None):
                        return 1, line + b"\n"
                except _REFUSALS:
                    line = b""
                return 1, line_of(result, line)
            rows = rows_in(result)
            return len(rows), b"".join(map(line_of, rows))

        return items, call

    def pack(self, snapshots: list[Any]) -> Lines | None:
        return Lines.of_outputs(snapshots, (0, b""))

    def _line_of(self, row: Mapping[Any, Any], line: bytes = b"") -> bytes:
        """Encode a row, or check a `line` for it. msgspec writes NaN and infinity as null."""
        with contextlib.suppress(*_REFUSALS):
            line = line or self._encode(row)
            if line.find(b"null") < 0 or self._decode(line) == row:
                return line + b"\n"
        try:
            return self._exact(row) + b"\n"
        except RecursionError:
            raise RowsError("the result holds itself, or is nested too deep") from None

    def _exact(self, value: Any) -> bytes:
        """Encode value by value, with what `json` writes and msgspec does not."""
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return _NOT_FINITE[repr(value)]
        if kind is str:  # Python's escape for a lone surrogate is also JSON's.
            try:
                return bytes(self._encode(value))
            except UnicodeError:
                import json

                return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
        if value is None or kind in {int, float, bool, Decimal}:
            return bytes(self._encode(value))
        if isinstance(value, Mapping):
            pairs = [self._key(key) + b":" + self._exact(each) for key, each in value.items()]
            return b"{%s}" % b",".join(pairs)
        if isinstance(value, list | tuple | Set):
            # To recurse through `map` would take C stack, of which Windows has too little.
            return b"[%s]" % b",".join([self._exact(each) for each in value])
        return self._exact(
            self._msgspec.to_builtins(value, builtin_types=[Decimal], enc_hook=_plain)
        )

    def _key(self, key: object) -> bytes:
        text = self._exact(key)
        if text.startswith((b"[", b"{")):
            raise RowsError(f"the result has the key {key!r}, which JSON cannot hold")
        return text if text.startswith(b'"') else b'"%s"' % text


def _plain(value: Any) -> Any:
    """Return a value of a type that msgspec does not know, as one of a type that it does."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if library == "pandas" and kind.__name__ in ("NAType", "NaTType"):
        return None
    if library == "numpy" and hasattr(value, "dtype"):
        if value.dtype.kind in "biuUO" or (value.dtype.kind == "f" and value.dtype.itemsize <= 8):
            return value.tolist()
        if value.dtype.kind == "M":  # `tolist` would give nanoseconds as an integer.
            return list(value) if value.ndim else None if value != value else str(value)
    elif isinstance(value, str):
        return str.__str__(value)
    elif isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    elif isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    elif isinstance(value, datetime.timedelta):
        span = datetime.timedelta(value.days, value.seconds, value.microseconds)
        if not (rest := nanoseconds_of(value)):
            return span
        total = span // datetime.timedelta(microseconds=1) * 1000 + rest
        return f"{'-' * (total < 0)}PT{abs(total) // 10**9}.{abs(total) % 10**9:09}S"
    elif isinstance(value, PurePath):
        return str(value)
    elif isinstance(value, Mapping):
        return dict(value)
    raise RowsError(f"the result holds a value of type {kind.__name__}, which JSON cannot hold")
