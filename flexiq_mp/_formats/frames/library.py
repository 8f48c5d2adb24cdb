"""`Library`: all that differs between pandas, polars and Arrow.

Here *data* is a frame or a series, and a *column* is an array of values with no name or index.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from flexiq_mp._pickling.packed import Packed

_MODULES = {"pandas": "pandas_library", "polars": "polars_library", "pyarrow": "arrow_library"}


class Grouping(NamedTuple):
    """A group-by, taken apart. Group `n` has the rows `order[bounds[n] : bounds[n + 1]]`."""

    data: Any
    order: Any
    bounds: list[int]
    keys: Any  # a frame with one row for each group; for pandas, an index
    key_values: list[Any]  # the same, as a value or a tuple for each group


class UnfitResultsError(Exception):
    """Raised where some results fit in no column. `errors` has the reason for each position."""

    def __init__(self, errors: dict[int, Any]) -> None:
        self.errors = errors


class Library:
    """The operations on one library's objects. The defaults suit a library that has no index."""

    name: str  # of its package. Stored blocks mention it.
    frame_types: Any
    series_types: Any
    grouped_types: Any

    # Reading, in the caller and in workers.

    def slice(self, data: Any, start: int, stop: int) -> Any:
        return data[start:stop]

    def group(self, data: Any, start: int, stop: int, key: object) -> Any:
        """Return these rows, as a function gets them when they are a group."""
        return self.slice(data, start, stop)

    def concat(self, pieces: list[Any]) -> Any:
        """Join frames, series or columns of the same types."""
        raise NotImplementedError

    def names(self, frame: Any) -> list[Any]:
        return list(frame.columns)

    def columns(self, data: Any) -> list[Any]:
        raise NotImplementedError

    def pack(self, column: Any, in_record: bool) -> Packed:
        """Pack a column's values, as a row's dict has them or else as the series lists them."""
        raise NotImplementedError

    def values(self, column: Any, in_record: bool) -> list[Any]:
        """Return the values that `pack` stands for."""
        raise NotImplementedError

    def instants(self, column: Any) -> list[int | None] | None:
        """Return times as integers, which reruns compare far quicker. None for other columns."""
        raise NotImplementedError

    def type_of(self, column: Any) -> Any:
        return column.dtype

    def schema(self, data: Any) -> Any:
        """Describe all that a function can see of some data, apart from its values and labels."""
        raise NotImplementedError

    def labels(self, data: Any) -> list[Any]:
        """Return the columns of the index."""
        return []

    def detach(self, data: Any) -> tuple[Any, dict[int, list[Any]]]:
        """Take out the columns of Python objects, so that each cell can fail alone."""
        return data, {}

    def attach(self, data: Any, objects: dict[int, list[Any]]) -> Any:
        """Undo `detach`."""
        raise NotImplementedError

    # Reading, in the caller.

    def select(self, data: Any, positions: list[int] | None) -> Any:
        """Return these columns or all, uncopied, and unaffected by later changes to `data`."""
        raise NotImplementedError

    def take(self, data: Any, positions: Any) -> Any:
        raise NotImplementedError

    def grouping(self, grouped: Any) -> Grouping:
        raise NotImplementedError

    def label(self, data: Any, position: int) -> object:
        return position

    # Results.

    def as_dicts(self, results: list[Any]) -> list[Any]:
        """Turn the results that stand for a row into dicts."""
        return results

    def column(self, values: Sequence[Any]) -> Any:
        """Make a column that holds all these results, or raise `UnfitResultsError`."""
        raise NotImplementedError

    @property
    def has_arrow_text(self) -> bool:
        """Whether a column of strings is an Arrow array, so that `text_column` can make it."""
        return False

    def text_column(self, pieces: Sequence[Any]) -> Any:
        """Do as `column` for the strings of some `Text`s, without an object for each."""
        raise NotImplementedError

    def frame(self, names: list[Any], columns: list[Any]) -> Any:
        raise NotImplementedError

    def by_row(
        self, data: Any, dropped: list[int], names: list[Any] | None, columns: list[Any]
    ) -> Any:
        """Return the results for the rows of `data` but `dropped`. No `names` means a series."""
        raise NotImplementedError

    def by_key(
        self,
        grouped: Any,
        grouping: Grouping,
        kept: list[int],
        names: list[Any] | None,
        columns: list[Any],
    ) -> Any:
        """Return the results of the groups `kept`, beside their keys."""
        return self.beside_keys(self.take(grouping.keys, kept), names or ["result"], columns)

    def beside_keys(self, keys: Any, names: list[Any], columns: list[Any]) -> Any:
        """Return a frame of the keys and the results. A result that repeats a key is left out."""
        whole = dict(zip(self.names(keys), self.columns(keys), strict=True))
        for name, column in zip(names, columns, strict=True):
            if name in whole:
                pairs = zip(self.values(whole[name], True), self.values(column, True), strict=True)
                if all(value is None or value != value or value == key for key, value in pairs):
                    continue
            while name in whole:
                name = f"{name}_result"
            whole[name] = column
        return self.frame(list(whole), list(whole.values()))

    def join(self, grouped: Any, grouping: Grouping, results: dict[int, Any]) -> Any:
        """Join the groups' results if they are frames, and else return None."""
        frames = list(results.values())
        if not all(isinstance(each, self.frame_types) for each in frames):
            return None
        schema = self.schema(frames[0])
        if all(self.schema(each) == schema for each in frames):
            return self.concat(frames)
        tables = [dict(zip(self.names(each), self.columns(each), strict=True)) for each in frames]
        names = list(dict.fromkeys(chain.from_iterable(tables)))
        lengths = list(map(len, frames))
        try:
            columns = [self.join_column([x.get(name) for x in tables], lengths) for name in names]
        except UnfitResultsError as unfit:
            owners = [at for at, each in results.items() for _ in range(len(each))]
            raise UnfitResultsError({owners[at]: e for at, e in unfit.errors.items()}) from None
        return self.frame(names, columns)

    def join_column(self, parts: list[Any], lengths: list[int]) -> Any:
        """Join columns, where None is an absent one, and settle their type if they differ."""
        types = [None if part is None else self.type_of(part) for part in parts]
        if all(each is not None and each == types[0] for each in types):
            return self.concat(parts)
        values: list[Any] = []
        for part, length in zip(parts, lengths, strict=True):
            values += [None] * length if part is None else self.values(part, True)
        return self.column(values)


@functools.cache
def library_named(name: str) -> Library:
    """Import a library, with our module for it."""
    library: Library = import_module(f"{__package__}.{_MODULES[name]}").LIBRARY
    return library


def library_of(data: object) -> Library | None:
    """Return the library from whose classes an object's class derives, if any."""
    packages = (str(kind.__module__).partition(".")[0] for kind in type(data).__mro__)
    name = next(filter(_MODULES.__contains__, packages), None)
    return library_named(name) if name else None
