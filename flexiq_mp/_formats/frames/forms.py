"""The forms of `apply`: what the items of a frame or a group-by are, and how results are joined."""

from __future__ import annotations

import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flexiq_mp._formats.frames.adapters import PackingAdapter, TextAdapter
from flexiq_mp._formats.frames.columns import Objects
from flexiq_mp._formats.frames.library import Library, UnfitResultsError, library_of
from flexiq_mp._formats.frames.sink import FrameSink, Pieces, columns_of, flattened
from flexiq_mp._formats.frames.slices import FrameRows, Groups, packed_values
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._model.status import Failure
from flexiq_mp._pickling.packed import Packed
from flexiq_mp.errors import OptionError

_WINDOWS = 16  # Grouped rows are put in order one part at a time, which bounds the copy.
_MIN_WINDOW_ROWS = 65_536
_MIN_ROWS_TO_PACK_TEXT = 1_000


class Form:
    """One way to read some data as items, and to give their results back."""

    unit = "row"
    adapter: Callable[[Any], Adapter] = PackingAdapter
    may_refuse_results = False  # whether `assemble` may raise `UnfitResultsError`
    total: int

    def piece(self, start: int, stop: int) -> Packed:
        raise NotImplementedError

    def label(self, index: int) -> object:
        raise NotImplementedError

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        """Join the results of all items but `dropped`. That of a failed one is None."""
        raise NotImplementedError

    def place_of(self, index: int) -> str:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 80
        return f"{self.unit} {short.repr(self.label(index))}"

    def result(self, values: list[Any], failures: Sequence[Failure], *, skips: bool) -> Any:
        """Join stored results, among which stand these failures."""
        sink, start = FrameSink(skips=skips), 0
        for at in [failure.index or 0 for failure in failures]:
            sink.write(values[start:at])
            sink.reject(at)
            start = at + 1
        sink.write(values[start:])
        try:
            return self.assemble(sink.pieces, sink.dropped)
        except UnfitResultsError as unfit:
            at, error = min(sink.withdraw(unfit.errors).items())
            error.add_note(f"flexiq-mp: raised for the result of {self.place_of(at)}")
            raise error from None


class RowForm(Form):
    """A frame's rows as dicts, or a series' values. With `as_slices`, slices of either."""

    def __init__(self, library: Library, data: Any, *, as_slices: bool = False) -> None:
        self.total, self.may_refuse_results = len(data), library.name == "pyarrow"
        self._library, self._data, self._as_slices = library, data, as_slices
        self._names = library.names(data) if isinstance(data, library.frame_types) else None
        if self.total >= _MIN_ROWS_TO_PACK_TEXT and library.has_arrow_text:
            self.adapter = TextAdapter
        self._columns = [] if as_slices else library.columns(data)
        repeated = [name for name, count in Counter(self._names or ()).items() if count > 1]
        if repeated and not as_slices:
            message = f"a row's dict has only the last of the columns named {repeated[0]!r}"
            warnings.warn(message, stacklevel=4)

    def piece(self, start: int, stop: int) -> Packed:
        if self._as_slices:
            return FrameRows(self._library.name, self._library.slice(self._data, start, stop))
        columns = [column[start:stop] for column in self._columns]
        return packed_values(self._library, self._names, columns, stop - start)

    def label(self, index: int) -> object:
        return self._library.label(self._data, index)

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        return self._library.by_row(self._data, dropped, *columns_of(self._library, pieces))


class GroupForm(Form):
    """The groups of a group-by, each as its library's frame or series."""

    unit = "group"

    def __init__(self, library: Library, grouped: Any, usecols: Any) -> None:
        grouping = library.grouping(grouped)
        self._grouping = grouping._replace(data=_selected(library, grouping.data, usecols))
        self.total, self.may_refuse_results = len(grouping.key_values), library.name == "pyarrow"
        self._library, self._grouped = library, grouped
        self._window_start, self._window = 0, None

    def piece(self, start: int, stop: int) -> Packed:
        bounds = self._grouping.bounds[start : stop + 1]
        rows = FrameRows(self._library.name, self._rows(bounds[0], bounds[-1]))
        keys = Objects(self._grouping.key_values[start:stop])
        return Groups(rows, [each - bounds[0] for each in bounds], keys)

    def label(self, index: int) -> object:
        return self._grouping.key_values[index]

    def assemble(self, pieces: Pieces, dropped: list[int]) -> Any:
        library, self._window = self._library, None
        kept = sorted(set(range(self.total)).difference(dropped))
        results = flattened(pieces)
        present = {at: each for at, each in zip(kept, results, strict=True) if each is not None}
        try:
            joined = library.join(self._grouped, self._grouping, present) if present else None
        except UnfitResultsError as unfit:
            positions = {group: at for at, group in enumerate(kept)}
            raise UnfitResultsError({positions[at]: e for at, e in unfit.errors.items()}) from None
        if joined is not None:
            return joined
        return library.by_key(self._grouped, self._grouping, kept, *columns_of(library, [results]))

    def _rows(self, start: int, stop: int) -> Any:
        """Return these of the rows, counted group by group."""
        window, first, order = self._window, self._window_start, self._grouping.order
        if window is None or start < first or stop > first + len(window):
            length = max(stop - start, len(order) // _WINDOWS, _MIN_WINDOW_ROWS)
            window = self._window = None
            window = self._library.take(self._grouping.data, order[start : start + length])
            self._window, self._window_start = window, (first := start)
        return self._library.slice(window, start - first, stop - first)


def form_of(data: Any, usecols: Any, *, has_batches: bool) -> Form:
    """Return the form in which `apply` reads this, or raise `OptionError`."""
    library = library_of(data)
    if library and isinstance(data, library.grouped_types):
        return GroupForm(library, data, usecols)
    if library and isinstance(data, (library.frame_types, library.series_types)):
        return RowForm(library, _selected(library, data, usecols), as_slices=has_batches)
    name = type(data).__name__
    advice = "Use fq.map for other items"
    if name.startswith("Lazy"):
        advice = "Call collect() first"
    elif name.endswith("Resampler"):
        advice = "Use groupby(pandas.Grouper(freq=...)) in place of resample()"
    raise OptionError(
        "data must be a frame, a series or a group-by of pandas, polars or Arrow, not"
        f" {name}. {advice}"
    )


def _selected(library: Library, data: Any, usecols: Any) -> Any:
    if usecols is None:
        return library.select(data, None)
    if not isinstance(data, library.frame_types):
        raise OptionError("usecols picks the columns of a frame, and a series has none")
    if isinstance(usecols, str | bytes | Mapping) or not isinstance(usecols, Iterable):
        raise OptionError(f"usecols must be a list of column names, not {usecols!r}")
    names, wanted = library.names(data), list(usecols)
    if isinstance(usecols, set | frozenset):  # Its order differs from one process to the next.
        wanted.sort(key=lambda name: names.index(name) if name in names else -1)
    if unknown := [name for name in wanted if name not in names]:
        known = ", ".join(map(repr, names[:30])) + (", ..." if names[30:] else "")
        raise OptionError(f"usecols names {unknown[0]!r}, but the columns are {known}")
    if not wanted:
        raise OptionError("usecols must name at least one column")
    positions = [at for name in wanted for at, each in enumerate(names) if each == name]
    return library.select(data, list(dict.fromkeys(positions)))
