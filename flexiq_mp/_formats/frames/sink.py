"""Gathers the results of `apply`, and turns them into columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from operator import is_
from typing import Any

from flexiq_mp._formats.column_types import field_of, keys_of
from flexiq_mp._formats.frames.columns import Numbers, Records, Text
from flexiq_mp._formats.frames.library import Library, UnfitResultsError
from flexiq_mp._pickling.packed import is_packed

Pieces = list[Sequence[Any]]  # consecutive results, each piece packed or not
_NAN = float("nan")


class FrameSink:
    """Keeps results in item order, as they came. A failed item gets None, unless it `skips`."""

    def __init__(self, *, skips: bool) -> None:
        self.pieces: Pieces = []
        self.failed: list[int] = []
        self._skips = skips

    @property
    def dropped(self) -> list[int]:
        return self.failed if self._skips else []

    def write(self, values: Sequence[Any]) -> None:
        if len(values):
            self.pieces.append(values)

    def reject(self, index: int) -> None:
        self.failed.append(index)
        if not self._skips:
            self.pieces.append([None])

    def withdraw(self, errors: Mapping[int, Exception]) -> dict[int, Exception]:
        """Treat the results at these positions as failed. Return the errors by item."""
        values = flattened(self.pieces)
        items = sorted(set(range(len(values) + len(self.dropped))).difference(self.dropped))
        if self._skips:
            self.pieces = [[value for at, value in enumerate(values) if at not in errors]]
        else:
            self.pieces = [[None if at in errors else value for at, value in enumerate(values)]]
        self.failed = sorted(self.failed + [items[at] for at in errors])
        return {items[at]: errors[at] for at in sorted(errors)}


def flattened(pieces: Pieces) -> list[Any]:
    values: list[Any] = []
    for piece in pieces:
        values += piece.build() if is_packed(piece) else piece
    return values


def joined(pieces: Pieces) -> Sequence[Any]:
    """Join pieces into one `Numbers` if all are numbers of one type, and else into a list."""
    numbers = [piece for piece in pieces if type(piece) is Numbers]
    if len(numbers) < len(pieces) or len({(x.code, x.is_numpy) for x in numbers}) != 1:
        return flattened(pieces)
    data = bytearray().join([piece.view for piece in numbers])
    return Numbers(numbers[0].code, data, is_numpy=numbers[0].is_numpy)


def columns_of(library: Library, pieces: Pieces) -> tuple[list[Any] | None, list[Any]]:
    """Return the names and the columns of results that are dicts, or else None and one column."""
    if set(map(type, pieces)) == {Text} and library.has_arrow_text:
        return None, [library.text_column(pieces)]
    tables = _tables(library, pieces)
    if tables is None:
        return None, [library.column(joined(pieces))]
    names, columns, errors = keys_of(tables), [], dict[int, Any]()
    for name in names:
        parts = [
            x.get(name) or [None] * len(piece) for x, piece in zip(tables, pieces, strict=True)
        ]
        try:
            columns.append(library.column(joined(parts)))
        except UnfitResultsError as unfit:
            errors |= {at: type(e)(f"in column {name!r}, {e}") for at, e in unfit.errors.items()}
    if errors:
        raise UnfitResultsError(errors)
    return names, columns


def _tables(library: Library, pieces: Pieces) -> list[dict[Any, Sequence[Any]]] | None:
    """Return each piece's columns by name, if some results are dicts and the others are None."""
    tables: list[dict[Any, Sequence[Any]]] = []
    has_dicts = False
    for piece in pieces:
        if isinstance(piece, Records):
            tables.append(dict(zip(piece.names, piece.columns, strict=True)))
            has_dicts = True
            continue
        if is_packed(piece):
            return None
        values = library.as_dicts(list(piece))
        kinds = set(map(type, values))
        if not all(issubclass(kind, Mapping | None) for kind in kinds):
            return None
        has_dicts |= bool(kinds - {type(None)})
        if type(None) in kinds:
            values = [{} if each is None else each for each in values]
        names = keys_of(values)
        if any(_with_shared_nan(name) is not name for name in names):
            names = keys_of(values := list(map(_with_shared_nan_keys, values)))
        tables.append({name: field_of(values, name) for name in names})
    return tables if has_dicts else None


def _with_shared_nan_keys(result: Mapping[Any, Any]) -> dict[Any, Any]:
    """NaNs are unequal, so each result's would get a column, as from `value_counts`."""
    shared: dict[Any, Any] = {}
    for key, value in result.items():
        name = _with_shared_nan(key)
        shared[key if name in shared else name] = value
    return shared


def _with_shared_nan(key: Any) -> Any:
    """Return a key with `_NAN` for each of its NaNs, or the very same key if it has none."""
    if type(key) is tuple:
        parts = tuple(map(_with_shared_nan, key))
        return key if all(map(is_, parts, key)) else parts
    return _NAN if isinstance(key, Real) and key != key else key
