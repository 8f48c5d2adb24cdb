"""Packed columns.

Numbers and text are plain buffers, so a worker builds their values without any library. The
arguments of each class are part of the store's format.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Sequence
from importlib import import_module
from io import BytesIO
from itertools import accumulate, compress, count, repeat
from operator import is_, sub
from pickle import PickleBuffer
from typing import Any, Self

from flexiq_mp._formats.frames.library import library_named
from flexiq_mp._pickling.packed import Cells, Packed, dicts_of
from flexiq_mp._pickling.reading import LoadFailure
from flexiq_mp._pickling.reconstructors import ReconstructorCall
from flexiq_mp._pickling.serializer import SCALARS
from flexiq_mp.stored import stored_name

# The codes of `struct` for a kind of number, as NumPy names it, and its size.
CODES = {
    ("b", 1): "?",
    ("f", 4): "f",
    ("f", 8): "d",
    **{("i", 1 << power): code for power, code in enumerate("bhiq")},
    **{("u", 1 << power): code for power, code in enumerate("BHIQ")},
}
# pandas marks missing values with this very object, and functions test `value is numpy.nan`.
_NUMPY_NAN = ReconstructorCall("global", "numpy", "nan")


def keeping_nan(value: Any) -> Any:
    """Return what to pickle for a value, so that `numpy.nan` stays itself."""
    return _NUMPY_NAN if value is getattr(sys.modules.get("numpy"), "nan", _NUMPY_NAN) else value


def cells_of(values: Iterable[Any]) -> Cells:
    """Return what to pickle for a column of objects."""
    cells = Cells(values)
    if numpy := sys.modules.get("numpy"):
        for at in compress(count(), map(is_, cells, repeat(numpy.nan))):
            cells[at] = _NUMPY_NAN
    return cells


def _view(buffer: Any, code: Any = "B") -> Any:
    return memoryview(buffer).cast("B").cast(code)


def _pickled(view: Any) -> PickleBuffer | None:
    # Read-only, so that equal values give equal bytes, by which a rerun compares whole blocks.
    return None if view is None else PickleBuffer(view.toreadonly())


def _with_missing(values: list[Any], nulls: Any, missing: object) -> list[Any]:
    for at in compress(count(), nulls or ()):
        values[at] = missing
    return values


@stored_name
class Numbers(Packed):
    """Numbers of one `struct` code. `nulls` has a byte for each, and `missing` stands for those.

    With `is_numpy` the values are NumPy's scalars.
    """

    __slots__ = ("code", "is_numpy", "missing", "nulls", "view")

    def __init__(
        self, code: str, data: Any, nulls: Any = None, missing: Any = None, is_numpy: bool = False
    ) -> None:
        self.code, self.view, self.is_numpy = code, _view(data, code), is_numpy
        self.nulls: Any = None if nulls is None else _view(nulls)
        self.missing: Any = None if nulls is None else missing  # whose pickle may import pandas

    def __reduce__(self) -> tuple[Any, ...]:
        buffers = _pickled(self.view), _pickled(self.nulls)
        return Numbers, (self.code, *buffers, keeping_nan(self.missing), self.is_numpy)

    def __len__(self) -> int:
        return len(self.view)

    def cut(self, start: int, stop: int) -> Self:
        nulls = self.nulls and self.nulls[start:stop]
        return type(self)(self.code, self.view[start:stop], nulls, self.missing, self.is_numpy)

    def build(self) -> list[Any]:
        if self.is_numpy:
            return list(import_module("numpy").asarray(self.view, dtype=self.numpy_type))
        return _with_missing(self.view.tolist(), self.nulls, self.missing)

    @property
    def numpy_type(self) -> str:
        return "int64" if self.code == "q" else self.code  # NumPy's "q" may be another class.


@stored_name
class Text(Packed):
    """Strings as Arrow has them: UTF-8 `data`, and one more of `offsets` than there are strings."""

    __slots__ = ("data", "missing", "nulls", "offsets")

    def __init__(self, offsets: Any, data: Any, nulls: Any = None, missing: Any = None) -> None:
        self.offsets, self.data = _view(offsets, "q"), _view(data)
        self.nulls: Any = None if nulls is None else _view(nulls)
        self.missing: Any = None if nulls is None else missing  # whose pickle may import pandas

    @classmethod
    def of(cls, values: list[str]) -> Self:
        """Pack strings, or raise `UnicodeError` if one has a lone surrogate."""
        text = "".join(values)
        lengths = map(len, values if text.isascii() else map(str.encode, values))
        return cls(array("q", list(accumulate(lengths, initial=0))), text.encode())

    def __reduce__(self) -> tuple[Any, ...]:
        offsets, first, last = self.offsets, self.offsets[0], self.offsets[-1]
        if first:
            offsets = memoryview(array("q", [each - first for each in offsets]))
        buffers = offsets, self.data[first:last], self.nulls
        return Text, (*map(_pickled, buffers), keeping_nan(self.missing))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def cut(self, start: int, stop: int) -> Self:
        nulls = self.nulls and self.nulls[start:stop]
        return type(self)(self.offsets[start : stop + 1], self.data, nulls, self.missing)

    def build(self) -> list[Any]:
        offsets = self.offsets.tolist()
        read = BytesIO(self.data[offsets[0] : offsets[-1]]).read  # Its loop runs in C.
        values = list(map(bytes.decode, map(read, map(sub, offsets[1:], offsets))))
        return _with_missing(values, self.nulls, self.missing)


@stored_name
class Objects(Packed):
    """Any Python values. `codes` has positions among the `cells`, if those are categories.

    With `unboxes`, NumPy's scalars become Python's, as in pandas' `to_dict`.
    """

    __slots__ = ("cells", "codes", "unboxes")

    def __init__(self, cells: list[Any], unboxes: bool = False, codes: Numbers | None = None):
        self.cells, self.unboxes, self.codes = cells, unboxes, codes

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (cells_of(self.cells), self.unboxes, self.codes)

    def __len__(self) -> int:
        return len(self.cells if self.codes is None else self.codes)

    def cut(self, start: int, stop: int) -> Self:
        if self.codes is None:
            return type(self)(self.cells[start:stop], self.unboxes)
        return type(self)(self.cells, self.unboxes, self.codes.cut(start, stop))

    def build(self) -> list[Any]:
        values = self.contents()
        kinds = set(map(type, values)) - SCALARS
        if LoadFailure in kinds:
            raise next(each for each in values if type(each) is LoadFailure).as_error()
        if self.unboxes and any(map(_may_be_boxed, kinds)):
            return list(map(import_module("pandas.core.dtypes.cast").maybe_box_native, values))
        return values

    def contents(self) -> list[Any]:
        if self.codes is None:
            return list(self.cells)
        return list(map(self.cells.__getitem__, self.codes.build()))


def _may_be_boxed(kind: type) -> bool:
    return issubclass(kind, int | float) or str(kind.__module__).startswith(("numpy", "pandas"))


@stored_name
class LibraryColumn(Packed):
    """A column of its library, for the types that only it can turn into values."""

    __slots__ = ("column", "in_record", "library")

    def __init__(self, library: str, column: Any, in_record: bool) -> None:
        self.library, self.column, self.in_record = library_named(library), column, in_record

    def __reduce__(self) -> tuple[Any, ...]:
        return LibraryColumn, (self.library.name, self.column, self.in_record)

    def __len__(self) -> int:
        return len(self.column)

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.library.name, self.column[start:stop], self.in_record)

    def build(self) -> list[Any]:
        return self.library.values(self.column, self.in_record)

    def contents(self) -> Sequence[Any]:
        if (instants := self.library.instants(self.column)) is not None:
            kind = f"{self.library.name} {self.library.type_of(self.column)}"
            return list(zip(repeat(kind), instants))
        values, errors = self.build_each()
        for at, error in errors.items():
            values[at] = LoadFailure(error)
        return values


@stored_name
class Records(Packed):
    """Dicts with the same keys, as one packed column for each key."""

    __slots__ = ("columns", "length", "names")

    def __init__(self, names: list[Any], columns: list[Packed], length: int) -> None:
        self.names, self.columns, self.length = names, columns, length

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.names, self.columns, self.length)

    def __len__(self) -> int:
        return self.length

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.names, [x.cut(start, stop) for x in self.columns], stop - start)

    def build(self) -> list[Any]:
        return dicts_of(self.names, [column.build() for column in self.columns], self.length)

    def contents(self) -> list[Any]:
        return dicts_of(self.names, [column.contents() for column in self.columns], self.length)
