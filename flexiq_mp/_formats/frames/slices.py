"""Packed slices of a frame or an array, for functions that get the library's own objects.

Such a function sees the labels and the column types, so for a rerun they are part of each item.
The arguments of each class are part of the store's format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import chain, pairwise, repeat
from typing import Any, Self

from flexiq_mp._formats.frames.columns import Objects, Records, cells_of
from flexiq_mp._formats.frames.library import Library, library_named
from flexiq_mp._pickling.packed import Packed
from flexiq_mp._pickling.reading import LoadFailure
from flexiq_mp.stored import stored_name

_CONVERTED_AT_ONCE = 4_096  # rows that pandas turns into one array of objects


def packed_values(
    library: Library, names: list[Any] | None, columns: list[Any], length: int
) -> Packed:
    """Pack a frame's columns as dicts, or without `names` a series' one column as its values."""
    if names is None:
        return library.pack(columns[0], False)
    return Records(names, [library.pack(column, True) for column in columns], length)


def _failures_in(cells: list[Any]) -> dict[int, LoadFailure]:
    if LoadFailure not in map(type, cells):
        return {}
    return {at: cell for at, cell in enumerate(cells) if type(cell) is LoadFailure}


@stored_name
class FrameRows(Packed):
    """Rows of a frame or a series, which a batch gets as they are. See `Library.detach`."""

    __slots__ = ("broken", "data", "library")

    def __init__(self, library: str, data: Any, objects: dict[int, list[Any]] | None = None):
        self.library = library_named(library)
        self.data = self.library.attach(data, objects) if objects else data
        self.broken: dict[int, LoadFailure] = {}  # by row
        for cells in (objects or {}).values():
            self.broken |= _failures_in(cells)

    def __reduce__(self) -> tuple[Any, ...]:
        rest, objects = self.library.detach(self.data)
        return type(self), (self.library.name, rest, {at: cells_of(x) for at, x in objects.items()})

    def __len__(self) -> int:
        return len(self.data)

    def cut(self, start: int, stop: int) -> Self:
        piece = type(self)(self.library.name, self.library.slice(self.data, start, stop))
        piece.broken = {at - start: each for at, each in self.broken.items() if start <= at < stop}
        return piece

    def require_intact(self, start: int, stop: int) -> None:
        for at, failure in self.broken.items():
            if start <= at < stop:
                raise failure.as_error()

    def build(self) -> list[Any]:
        library, data = self.library, self.data
        names = library.names(data) if isinstance(data, library.frame_types) else None
        return packed_values(library, names, library.columns(data), len(data)).build()

    def contents(self) -> list[Any]:
        return list(zip(*self.cells(), repeat(self.schema_digest(), len(self)), strict=True))

    def stand_in(self, at: int) -> Any:
        return self.library.slice(self.data, at, at + 1)

    def as_batch(self, following: Sequence[Self]) -> Any:
        for piece in (self, *following):
            piece.require_intact(0, len(piece))
        return self.library.concat([x.data for x in (self, *following)]) if following else self.data

    def schema_digest(self) -> bytes:
        from flexiq_mp._fingerprint.digests import stored_item_digests  # Only a rerun needs it.

        return stored_item_digests([self.library.schema(self.data)])[0]

    def cells(self) -> list[Sequence[Any]]:
        """Return the contents of each column, and of the index."""
        columns = self.library.columns(self.data) + self.library.labels(self.data)
        return [self.library.pack(column, True).contents() for column in columns]


@stored_name
class SeriesRows(FrameRows):
    """Rows of a pandas frame, each as the `Series` that `DataFrame.apply` makes of it."""

    __slots__ = ()

    def build(self) -> list[Any]:
        self.require_intact(0, len(self))
        return [row.copy() for row in self.refilled()]

    def refilled(self) -> Iterator[Any]:
        """Yield the rows by pandas' own means: as one `Series`, refilled for each."""
        operation = partial(
            import_module("pandas.core.apply").frame_apply, func=len, axis=1, kwargs={}
        )
        starts = range(0, len(self), _CONVERTED_AT_ONCE)
        frames = (self.library.slice(self.data, at, at + _CONVERTED_AT_ONCE) for at in starts)
        return chain.from_iterable(operation(x).series_generator for x in frames)


@stored_name
class Groups(Packed):
    """Groups whose rows follow each other. Group `n` is from `bounds[n]` to `bounds[n + 1]`."""

    __slots__ = ("bounds", "keys", "rows")

    def __init__(self, rows: FrameRows, bounds: list[int], keys: Objects) -> None:
        self.rows, self.bounds, self.keys = rows, bounds, keys

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (*self._trimmed(), self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.rows, self.bounds[start : stop + 1], self.keys.cut(start, stop))

    def build(self) -> list[Any]:
        self.rows.require_intact(self.bounds[0], self.bounds[-1])
        group, data = self.rows.library.group, self.rows.data
        spans = zip(pairwise(self.bounds), self.keys.build(), strict=True)
        return [group(data, start, stop, key) for (start, stop), key in spans]

    def contents(self) -> list[Any]:
        rows, bounds = self._trimmed()
        schema, cells = rows.schema_digest(), rows.cells()
        spans = zip(pairwise(bounds), self.keys.contents(), strict=True)
        return [(key, [each[a:b] for each in cells], b - a, schema) for (a, b), key in spans]

    def stand_in(self, at: int) -> Any:
        return self.rows.library.slice(self.rows.data, *self.bounds[at : at + 2])

    def _trimmed(self) -> tuple[FrameRows, list[int]]:
        first = self.bounds[0]
        return self.rows.cut(first, self.bounds[-1]), [each - first for each in self.bounds]


@stored_name
class ArrayRows(Packed):
    """A NumPy array, whose items lie along its first axis. `objects` are its cells, if any."""

    __slots__ = ("array",)

    def __init__(self, array: Any, objects: list[Any] | None = None) -> None:
        if objects is not None:
            numpy = import_module("numpy")
            array = numpy.fromiter(objects, object, len(objects)).reshape(array.shape)
        self.array = array

    @property
    def may_name_files(self) -> bool:  # type: ignore[override]
        return self.array.dtype.kind in "UTO"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._holds_objects:
            return ArrayRows, (self.array,)
        blank = import_module("numpy").zeros(self.array.shape, bool)
        return ArrayRows, (blank, cells_of(self.array.flat))

    def __len__(self) -> int:
        return len(self.array)

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.array[start:stop])

    def build(self) -> list[Any]:
        return list(self.as_batch([]))

    def contents(self) -> list[Any]:
        array = self.array
        if self._is_plain and array.dtype.kind not in "TV" and not array.dtype.hasobject:
            data, size = array.tobytes(), array[:1].nbytes
            values: Any = [data[at * size : (at + 1) * size] for at in range(len(array))]
        else:
            values = list(array)
        return list(zip(repeat(f"{array.dtype} {array.shape[1:]}"), values))

    def as_batch(self, following: Sequence[Self]) -> Any:
        array = self.array
        if following:
            numpy = import_module("numpy")
            joiner = numpy.ma if hasattr(array, "mask") else numpy
            array = joiner.concatenate([array, *[piece.array for piece in following]])
            array = array.view(type(self.array)).astype(self.array.dtype, copy=False)
            array.flags.writeable = self.array.flags.writeable
        for failure in _failures_in(list(array.flat)).values() if self._holds_objects else ():
            raise failure.as_error()
        return array

    @property
    def _is_plain(self) -> bool:
        return type(self.array) is import_module("numpy").ndarray

    @property
    def _holds_objects(self) -> bool:
        return self.array.dtype.kind == "O" and self._is_plain
