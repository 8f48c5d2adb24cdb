"""Turns lines of JSON into rows, as the `json` module would, but with msgspec where that agrees."""

from __future__ import annotations

import functools
from collections.abc import Callable
from gc import get_referents
from types import ModuleType
from typing import Any

from flexiq_mp._formats.files.text_rows import TextRows
from flexiq_mp.errors import MissingExtraError, RowsError
from flexiq_mp.stored import stored_name

MAX_DEPTH = 256
_TOO_DEEP = f"the line's values are nested more than {MAX_DEPTH} deep"
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def import_msgspec() -> ModuleType:
    try:
        import msgspec
    except ImportError as error:
        raise MissingExtraError('JSON Lines needs: pip install "flexiq-mp[jsonl]"') from error
    return msgspec


@stored_name
class JsonRows(TextRows):
    """Lines that are not blank. The layout has only `usecols`."""

    __slots__ = ()

    def build(self) -> list[Any]:
        rows, errors = self.build_each()
        for error in errors.values():
            raise error
        return rows

    def build_each(self) -> tuple[list[Any], dict[int, BaseException]]:
        records, errors = self.records, dict[int, BaseException]()
        try:
            rows = list(map(_decoder(), records))
        except (ValueError, RecursionError):
            rows = [_row_or_error(record) for record in records]
            errors = {at: row for at, row in enumerate(rows) if type(row) is not dict}
        if max(map(len, records), default=0) > 2 * MAX_DEPTH:
            for at, record in enumerate(records):
                if len(record) > 2 * MAX_DEPTH and at not in errors and _is_too_deep(rows[at]):
                    errors[at] = RowsError(_TOO_DEEP)
        for at in errors:
            rows[at] = None
        if names := self.layout["usecols"]:
            rows = [row and {name: row[name] for name in names if name in row} for row in rows]
        return rows, dict(sorted(errors.items()))

    def shown(self, at: int) -> dict[str, Any]:
        record = self.records[at]
        (row,), _ = JsonRows({"usecols": None}, [record]).build_each()
        return {"text": record} if row is None else row

    def meaning(self) -> object:
        return "jsonl", self.layout["usecols"]


@functools.cache
def _decoder() -> Callable[[str], Any]:
    decode: Callable[[str], Any] = import_msgspec().json.Decoder(dict).decode
    return decode


def _row_or_error(record: str) -> Any:
    """Read one line. msgspec refuses some that Python writes: with NaN, or a lone surrogate."""
    try:
        return _decoder()(record)
    except (ValueError, RecursionError):
        import json
    try:
        record.encode()
        row = json.loads(record.removeprefix("\ufeff"))  # Files with a BOM may have been joined.
    except UnicodeError:
        return RowsError("the line has bytes that are not text in the file's encoding")
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        return RowsError(f"the line is not valid JSON: {problem} at character {error.pos + 1}")
    except ValueError as error:  # an integer with thousands of digits
        return RowsError(f"the line cannot be read: {error}")
    except RecursionError:
        return RowsError(_TOO_DEEP)
    if type(row) is not dict:
        return RowsError(f"the line is {_KINDS.get(type(row), 'a number')}, not a JSON object")
    return row


def _is_too_deep(row: object) -> bool:
    """Apply a limit of our own, as Python's depends on its version and on the caller's depth."""
    level = [row]
    for _ in range(MAX_DEPTH):
        if not (level := get_referents(*level)):
            return False
    return any(type(value) in (dict, list) for value in level)
