"""The forms for pandas' `engine=`. pandas' own code joins the results, and so infers the dtypes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.apply import frame_apply
from pandas.core.dtypes.inference import is_sequence

from flexiq_mp._formats.frames.adapters import CategoryAdapter, SeriesRowAdapter
from flexiq_mp._formats.frames.columns import Numbers, Objects
from flexiq_mp._formats.frames.forms import Form, RowForm
from flexiq_mp._formats.frames.pandas_library import LIBRARY, MASKED, TEMPORAL
from flexiq_mp._formats.frames.sink import Pieces, flattened, joined
from flexiq_mp._formats.frames.slices import SeriesRows
from flexiq_mp._formats.frames.source import array_piece
from flexiq_mp._pickling.packed import Packed
from flexiq_mp.errors import OptionError


class MapForm(RowForm):
    """The values on which `Series.map` would call a function."""

    def __init__(self, series: Any, skips_missing: bool) -> None:
        self._series = series.copy(deep=False)
        self._na_action = "ignore" if skips_missing else None
        array = series.array
        maps_each = type(array).map is pd.api.extensions.ExtensionArray.map
        if maps_each or isinstance(array, TEMPORAL):
            is_plain = isinstance(series.dtype, np.dtype | pd.StringDtype)
            is_plain |= isinstance(array, MASKED + TEMPORAL)
            values = series if is_plain else series.astype(object)
            values = values[values.notna().to_numpy()] if skips_missing else values
        else:  # It chooses the values itself, as a categorical maps its categories.
            seen: list[Any] = []

            def note(value: Any) -> int:
                seen.append(value)
                return len(seen)

            series.map(note, self._na_action)
            values = pd.Series(np.fromiter(seen, object, len(seen)), dtype=object)
            values.index = pd.Index(values, object, tupleize_cols=False)
            self.unit, self.adapter = "value", CategoryAdapter
        super().__init__(LIBRARY, values.copy(deep=False))

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        _refuse_dropped(dropped)
        # `next` takes the value that pandas passes for its default, and never needs it.
        return self._series.map(partial(next, iter(flattened(pieces))), self._na_action)


class ApplyForm(Form):
    """A frame's rows or columns, each as a `Series`."""

    def __init__(self, frame: Any, axis: int) -> None:
        self._frame, self._axis = frame.copy(deep=False), axis
        self._labels = frame.index if axis else frame.columns
        self.total, self.unit = len(self._labels), "row" if axis else "column"
        self.adapter = SeriesRowAdapter
        self._rows = _with_one_row_type(self._frame) if axis else None

    def piece(self, start: int, stop: int) -> Packed:
        if self._axis:
            return SeriesRows(LIBRARY.name, LIBRARY.slice(self._rows, start, stop))
        return Objects([self._frame.iloc[:, at] for at in range(start, stop)])

    def label(self, index: int) -> object:
        return self._labels[index : index + 1].tolist()[0]

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        _refuse_dropped(dropped)
        results, frame = joined(pieces), self._frame
        if is_sequence(results[0]):
            operation = frame_apply(frame, len, axis=self._axis, kwargs={})
            result = operation.wrap_results(dict(enumerate(results)), self._labels)
        else:  # as `wrap_results` does, without a dict of all the rows
            is_numbers = isinstance(results, Numbers)
            result = frame._constructor_sliced(LIBRARY.column(results) if is_numbers else results)
            result.index = self._labels
        return result.__finalize__(frame, method="apply")


class RawForm(Form):
    """The rows or columns of a frame's array, for `raw=True`. pandas passes no labels."""

    def __init__(self, array: Any, axis: int) -> None:
        self._array, self._axis = array, axis
        self._piece = array_piece(array if axis else array.T)
        self.total, self.unit = array.shape[1 - axis], "row" if axis else "column"

    def piece(self, start: int, stop: int) -> Packed:
        return self._piece(start, stop)

    def label(self, index: int) -> object:
        return index

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        _refuse_dropped(dropped)
        if isinstance(results := joined(pieces), Numbers):
            return LIBRARY.column(results)
        # NumPy would cut all strings to the length of the first, and pandas prevents that so.
        following = (np.array(x, object) if isinstance(x, str) else x for x in results)
        return np.apply_along_axis(partial(next, following), self._axis, self._array)


def _with_one_row_type(frame: Any) -> Any:
    """Return the frame, or the same rows in a form whose dtype is the same in every slice.

    pandas takes all rows' dtype from the first, which is another if an integer category is missing.
    """
    columns = (column for _, column in frame.items())
    has_gaps = any(isinstance(x.dtype, pd.CategoricalDtype) and x.hasnans for x in columns)
    if has_gaps and isinstance(kind := frame.iloc[0].dtype, np.dtype) and kind.kind in "iubf":
        values = frame.values
        return frame._constructor(values, frame.index, frame.columns).__finalize__(frame)
    return frame


def _refuse_dropped(dropped: list[int]) -> None:
    if dropped:
        raise OptionError('a run of engine=flexiq_mp cannot leave rows out: use on_error="collect"')
