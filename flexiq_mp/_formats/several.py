"""Checks the iterables of a map, and joins several into one of tuples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from flexiq_mp._formats.iterables import Zipped, check_iterable, is_listed, length_of
from flexiq_mp.errors import OptionError

# By library, the classes that do not iterate over their rows or groups.
_FRAMES = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame", "LazyGroupBy"),
    "pyarrow": ("Table", "RecordBatch", "TableGroupBy"),
}


def items_of(iterables: Sequence[Iterable[Any]]) -> tuple[Iterable[Any], int | None]:
    """Return a map's items, which end with the shortest iterable, and their number if known."""
    for each in iterables:
        if not is_listed(each):
            _refuse_frame(each)
            check_iterable(each)
    if len(iterables) == 1:
        return iterables[0], None
    if len(listed := [each for each in iterables if is_listed(each)]) == len(iterables):
        return Zipped(listed), None
    lengths = [length for length in map(length_of, iterables) if length is not None]
    return zip(*iterables, strict=False), min(lengths) if len(lengths) == len(iterables) else None


def _refuse_frame(items: object) -> None:
    for kind in type(items).__mro__:
        library = str(kind.__module__).partition(".")[0]
        if kind.__name__ in _FRAMES.get(library, ()):
            raise OptionError(
                f"the items are a {library} {kind.__name__}, and iterating that does not give its"
                " rows or groups. Use fq.apply(fn, frame) for those, or pass frame.columns"
            )
