"""pandas' frames, series and group-bys. A column is a NumPy array or an extension array."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from pandas.core.dtypes.cast import maybe_box_native
from pandas.core.sorting import get_group_index_sorter

from flexiq_mp._formats.column_types import MAX_EXACT_INTEGER, MisfitError, family_of, type_of
from flexiq_mp._formats.frames.columns import CODES, LibraryColumn, Numbers, Objects
from flexiq_mp._formats.frames.library import Grouping, Library
from flexiq_mp._pickling.packed import Packed

MASKED = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
TEMPORAL = pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.PeriodArray
_KNOWN_PACKAGES = "builtins", "datetime", "numpy", "pandas"  # Others' values stay as they are.


class PandasLibrary(Library):
    name = "pandas"
    frame_types = pd.DataFrame
    series_types = pd.Series
    grouped_types = DataFrameGroupBy, SeriesGroupBy

    def slice(self, data: Any, start: int, stop: int) -> Any:
        return data._slice(slice(start, stop))  # It takes half as long as `iloc`.

    def group(self, data: Any, start: int, stop: int, key: object) -> Any:
        group = self.slice(data, start, stop)
        object.__setattr__(group, "name", key)  # as pandas' own `apply` does
        return group

    def concat(self, pieces: list[Any]) -> Any:
        return pd.concat(pieces)

    def names(self, frame: Any) -> list[Any]:
        return frame.columns.tolist()  # type: ignore[no-any-return]

    def columns(self, data: Any) -> list[Any]:
        return [_array(data)] if data.ndim == 1 else [_array(each) for _, each in data.items()]

    def pack(self, column: Any, in_record: bool) -> Packed:
        dtype = column.dtype
        missing = getattr(dtype, "na_value", None)
        missing = None if in_record and missing is pd.NA else missing
        packed: Packed | None = None
        if isinstance(column, np.ndarray):
            packed = Objects(column.tolist(), in_record) if dtype.kind == "O" else _numbers(column)
        elif isinstance(column, MASKED):
            nulls = column.isna()
            filled = column.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            packed = _numbers(filled, np.ascontiguousarray(nulls) if nulls.any() else None, missing)
        elif isinstance(column, pd.Categorical):
            codes, used = pd.factorize(column.codes)
            cells = pd.Categorical.from_codes(used, dtype=dtype).tolist()
            packed = Objects(cells, in_record, _numbers(codes.astype(column.codes.dtype)))
        elif isinstance(column, pd.arrays.ArrowExtensionArray):
            from flexiq_mp._formats.frames.arrow_library import plain_column

            packed = plain_column(column.__arrow_array__(), missing)
        elif isinstance(dtype, pd.StringDtype):
            packed = Objects(column.to_numpy(object, na_value=missing).tolist())
        return LibraryColumn(self.name, column, in_record) if packed is None else packed

    def values(self, column: Any, in_record: bool) -> list[Any]:
        if isinstance(column, TEMPORAL):
            return column.astype(object).tolist()  # type: ignore[no-any-return]
        if in_record and not isinstance(column, np.ndarray):
            return list(map(maybe_box_native, column))
        return column.tolist()  # type: ignore[no-any-return]

    def instants(self, column: Any) -> list[int | None] | None:
        return column.asi8.tolist() if isinstance(column, TEMPORAL) else None

    def schema(self, data: Any) -> Any:
        names = [data.name] if data.ndim == 1 else [self.names(data), list(data.columns.names)]
        dtypes = [_described(each.dtype) for each in self.columns(data) + self.labels(data)]
        return [type(data).__name__, names, list(data.index.names), dtypes, data.attrs]

    def labels(self, data: Any) -> list[Any]:
        return list(map(_array, _levels(data.index)))

    def detach(self, data: Any) -> tuple[Any, dict[int, list[Any]]]:
        frame = data.to_frame() if data.ndim == 1 else data
        objects, blanks = {}, {}
        for at, dtype in enumerate(frame.dtypes):
            is_text = isinstance(dtype, pd.StringDtype) and dtype.storage == "python"
            if is_text or dtype == np.dtype(object):
                cells = np.asarray(frame.iloc[:, at])
                if pd.api.types.infer_dtype(cells, skipna=False) != "string":
                    objects[at] = cells.tolist()  # Text too, for the sake of `numpy.nan`.
                    blank = pd.array([""], dtype) if is_text else np.zeros(1, bool)
                    blanks[at] = blank.repeat(len(cells))
        return _with_columns(data, blanks), objects

    def attach(self, data: Any, objects: dict[int, list[Any]]) -> Any:
        dtypes = [data.dtype] if data.ndim == 1 else data.dtypes.tolist()
        columns = {
            at: _objects(cells) if dtypes[at].kind == "b" else pd.array(cells, dtypes[at])
            for at, cells in objects.items()
        }
        return _with_columns(data, columns)

    def select(self, data: Any, positions: list[int] | None) -> Any:
        if positions is None:
            return data.copy(deep=False)
        return pd.concat([data.iloc[:, at : at + 1] for at in positions], axis=1)

    def take(self, data: Any, positions: Any) -> Any:
        return data.take(positions)

    def grouping(self, grouped: Any) -> Grouping:
        # pandas has no public way to the order of the rows, short of a loop over the groups.
        data, grouper = grouped._selected_obj, grouped._grouper
        keys = grouper.result_index
        numbers = grouper.ids if hasattr(grouper, "ids") else grouper.group_info[0]  # pandas 2
        # A row of no group has the number -1, and so comes before the first bound.
        bounds = np.bincount(numbers + 1, minlength=len(keys) + 1).cumsum()
        order = get_group_index_sorter(numbers, len(keys))
        return Grouping(data, order, bounds.tolist(), keys, keys.tolist())

    def label(self, data: Any, position: int) -> object:
        return data.index[position : position + 1].tolist()[0]

    def as_dicts(self, results: list[Any]) -> list[Any]:
        if not any(issubclass(kind, pd.Series) for kind in set(map(type, results))):
            return results
        return [
            each.to_dict() if isinstance(each, pd.Series) and each.index.is_unique else each
            for each in results
        ]

    def column(self, values: Sequence[Any]) -> Any:
        if isinstance(values, Numbers):
            return np.frombuffer(values.view, values.numpy_type)
        kinds = set(map(type, values))
        if any(kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES for kind in kinds):
            return _objects(values)
        nulls = {kind for kind in kinds if family_of(kind) == "null"}
        families = set(map(family_of, kinds - nulls))
        plain = values
        if families and nulls - {type(None)}:
            plain = [None if type(each) in nulls else each for each in values]
        # pandas' own inference would round integers, and fails on text that is not Unicode.
        with suppress(MisfitError, UnicodeError):
            if families and families <= {"bool", "int", "float"}:
                return _number_column(plain, kinds - nulls, bool(nulls))
            if "int" not in families:
                inferred = pd.Series(_objects(plain), dtype=object, copy=False).infer_objects()
                if inferred.dtype != object:
                    return inferred.array
        return _objects(values)

    @property
    def has_arrow_text(self) -> bool:
        return isinstance(self.column([""]), pd.arrays.ArrowStringArray)

    def text_column(self, pieces: Sequence[Any]) -> Any:
        from flexiq_mp._formats.frames.arrow_library import large_strings

        return self.column([""]).dtype.__from_arrow__(large_strings(pieces))

    def frame(self, names: list[Any], columns: list[Any], length: int = 0) -> Any:
        series = dict(enumerate(map(_series, columns)))
        frame = pd.DataFrame(series, index=None if columns else range(length), copy=False)
        frame.columns = pd.Index(names)
        return frame

    def by_row(
        self, data: Any, dropped: list[int], names: list[Any] | None, columns: list[Any]
    ) -> Any:
        index = data.index.delete(dropped) if dropped else data.index
        return self._with_index(data, index, names, columns)

    def by_key(
        self,
        grouped: Any,
        grouping: Grouping,
        kept: list[int],
        names: list[Any] | None,
        columns: list[Any],
    ) -> Any:
        keys = grouping.keys if len(kept) == len(grouping.keys) else grouping.keys.take(kept)
        result = self._with_index(grouping.data, keys, names, columns)
        if grouped.as_index:
            return result
        names = ["result" if result.name is None else result.name] if names is None else names
        return self.beside_keys(keys.to_frame(index=False), names, columns)

    def join(self, grouped: Any, grouping: Grouping, results: dict[int, Any]) -> Any:
        """Join frames as pandas' own `apply` does, and series that are labelled by their rows."""
        parts = list(results.values())
        is_frames = all(isinstance(each, pd.DataFrame) for each in parts)
        if not (is_frames or _are_labelled_by_rows(grouping, results)):
            return None
        joined = self._unrounded(pd.concat(parts, sort=False), parts)
        if grouped.group_keys and grouped.as_index:
            keys = grouping.keys.take(np.repeat(list(results), list(map(len, parts))))
            joined.index = pd.MultiIndex.from_arrays(_levels(keys) + _levels(joined.index))
        elif not grouped.group_keys and joined.ndim == grouping.data.ndim:
            bounds, order = grouping.bounds, grouping.order
            rows = np.concatenate([order[bounds[at] : bounds[at + 1]] for at in results])
            if joined.index.equals(grouping.data.index.take(rows)):
                joined = joined.take(rows.argsort())
                joined.index = grouping.data.index.take(np.sort(rows))  # with its frequency
        return joined

    def _unrounded(self, joined: Any, parts: list[Any]) -> Any:
        """Redo the columns in which `concat` has turned large integers into floats."""
        names = [None] if joined.ndim == 1 else self.names(joined)
        exact, limit = {}, np.float64(MAX_EXACT_INTEGER)  # An `int` would be cast to a float16.
        for at, (name, column) in enumerate(zip(names, self.columns(joined), strict=True)):
            is_float = pd.api.types.is_float_dtype(column.dtype) and names.count(name) == 1
            if is_float and (abs(column) >= limit).any():
                series = parts if joined.ndim == 1 else [each.get(name) for each in parts]
                if any(each is not None and each.dtype.kind in "iu" for each in series):
                    arrays = [None if each is None else _array(each) for each in series]
                    exact[at] = self.join_column(arrays, list(map(len, parts)))
        return _with_columns(joined, exact)

    def _with_index(
        self, data: Any, index: Any, names: list[Any] | None, columns: list[Any]
    ) -> Any:
        if names is None:
            result = _series(columns[0], data.name if data.ndim == 1 else None)
        else:
            result = self.frame(names, columns, len(index))
        result.index = index.view()  # so that renaming it does not rename the input's
        return result


def _array(series: Any) -> Any:
    is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"
    return series.to_numpy() if is_plain else series.array


def _levels(index: Any) -> list[Any]:
    return [index.get_level_values(at) for at in range(index.nlevels)]


def _objects(values: Sequence[Any]) -> Any:
    return np.fromiter(values, object, len(values))


def _series(column: Any, name: object = None, index: Any = None) -> Any:
    """Wrap a column. Without the dtype, pandas would infer another for objects."""
    dtype = object if isinstance(column, np.ndarray) and column.dtype.kind == "O" else None
    return pd.Series(column, index=index, dtype=dtype, name=name, copy=False)


def _with_columns(data: Any, columns: dict[int, Any]) -> Any:
    """Return a frame or series with other columns at these positions."""
    if not columns:
        return data
    if data.ndim == 1:
        series = _series(columns[0], data.name, data.index)
        return data._constructor(series).__finalize__(data)
    frame = data.copy(deep=False)
    for at, column in columns.items():
        frame.isetitem(at, _series(column, index=frame.index))
    return frame


def _numbers(array: Any, nulls: Any = None, missing: object = None) -> Numbers | None:
    code = CODES.get((array.dtype.kind, array.dtype.itemsize)) if array.dtype.isnative else None
    return Numbers(code, np.ascontiguousarray(array), nulls, missing) if code else None


def _number_column(values: Sequence[Any], kinds: set[type], has_nulls: bool) -> Any:
    """Make a column of numbers or of bools, which is nullable where NaN would not do."""
    family, detail = type_of(values)
    dtype: Any = {"bool": np.bool_, "float": np.float64, "int": np.int64}[family]
    if len(kinds) == 1 and issubclass(kind := next(iter(kinds)), np.generic):
        dtype = kind
    elif family == "int" and not (detail[0] >= -(1 << 63) and detail[1] < 1 << 63):
        if detail[0] < 0 or detail[1] >= 1 << 64:
            raise MisfitError("they do not fit in 64 bits")
        dtype = np.uint64
    if family == "float" or not has_nulls:
        return np.array(values, dtype)
    cells = _objects(values)
    nulls = pd.isna(cells)
    cells[nulls] = 0
    masked = pd.arrays.BooleanArray if family == "bool" else pd.arrays.IntegerArray
    return masked(cells.astype(dtype), nulls)


def _described(dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        return [dtype.ordered, str(dtype.categories.dtype), dtype.categories.tolist()]
    return repr(dtype)


def _are_labelled_by_rows(grouping: Grouping, results: dict[int, Any]) -> bool:
    """Tell whether the groups gave series of their own rows, as `cumsum` and `nlargest` do.

    Series that share one index are rows of a frame, as in pandas.
    """
    parts = list(results.values())
    if not all(isinstance(each, pd.Series) for each in parts):
        return False
    if not all(each.index.is_unique for each in parts):
        return True  # No frame could hold them.
    if len(parts) > 1 and all(each.index.equals(parts[0].index) for each in parts):
        return False
    index, order, bounds = grouping.data.index, grouping.order, grouping.bounds
    for at, series in results.items():
        labels = index.take(order[bounds[at] : bounds[at + 1]])
        if not series.index.equals(labels) and (
            series.index.nlevels != labels.nlevels
            or (len(parts) == 1 and _has_own_labels(series, grouping.data))
            or not series.index.isin(labels).all()
        ):
            return False
    return True


def _has_own_labels(series: Any, data: Any) -> bool:
    """Tell whether a series is labelled by something else than rows, even if rows have its labels.

    Among several groups that shows in their labels. With one, their kind has to tell.
    """
    index = series.index
    if index.names != data.index.names or index.dtype != data.index.dtype:
        return True  # as from `value_counts` or `quantile`
    if series.name is not None or index.empty:
        return False
    is_numbered = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
    return bool(is_numbered or (data.ndim == 2 and index.isin(data.columns).all()))


LIBRARY = PandasLibrary()
