"""Cuts a sequence into blocks, learning the values' sizes from the pickler as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flexiq_mp.parcels import Block, Parcel
from flexiq_mp.payload.catalog import Catalog
from flexiq_mp.payload.layout import LARGE, Full
from flexiq_mp.payload.pickler import Large, ValuePickler, pickling_error
from flexiq_mp.payload.reading import FAILURES, failure
from flexiq_mp.payload.records import stand_in

MOST_VALUES = 32_768
_BLOCK_BYTES = LARGE
_SLACK = _BLOCK_BYTES // 4
_GROWTH = 4
_FEW = 256

Shape = Callable[[Sequence[Any]], Sequence[Any]]  # list or tuple: see `layout`


def cut(catalog: Catalog, values: Sequence[Any], start: int, shape: Shape) -> Iterator[Block]:
    if type(values) is range:
        return _cut_range(catalog, values, start)
    return _cut(catalog, values, start, shape)


def _cut_range(catalog: Catalog, values: range, start: int) -> Iterator[Block]:
    for at in range(0, len(values), MOST_VALUES):
        part = values[at : at + MOST_VALUES]
        pickler = ValuePickler(catalog)
        pickler.dump(part)
        yield Block(start + at, start + at + len(part), start + at, pickler.sink.parcel())


def _cut(catalog: Catalog, values: Sequence[Any], start: int, shape: Shape) -> Iterator[Block]:
    if 0 < len(values) <= _FEW:
        pickler = ValuePickler(catalog)
        if _append(pickler, shape(values), _BLOCK_BYTES):
            yield Block(start, start + len(values), start, pickler.sink.parcel())
            return
    at = 0
    while at < len(values):
        try:
            count, parcel = _fill(catalog, values, at, shape)
        except _Unpicklable as first:
            vetted = [first.stand_in, *(_vet(catalog, v) for v in values[at + 1 : at + _FEW])]
            yield from _cut(catalog, vetted, start + at, shape)
            at += len(vetted)
        else:
            yield Block(start + at, start + at + count, start + at, parcel)
            at += count


class _Unpicklable(Exception):
    def __init__(self, stand_in: object) -> None:
        self.stand_in = stand_in


def _fill(catalog: Catalog, values: Sequence[Any], first: int, shape: Shape) -> tuple[int, Parcel]:
    """One value of any size, then ever longer slices while they fit.

    The first value takes no room from the others, and they share its memo. So values that share
    one large object make one block, with one copy of it.
    """
    if type(values[first]) is Large:
        return 1, values[first].parcel
    pickler = ValuePickler(catalog)
    sink = pickler.sink
    try:
        pickler.dump(shape(values[first : first + 1]))
    except FAILURES as cause:
        raise _Unpicklable(_stand_in_for(catalog, values[first], cause)) from None
    at, stop = first + 1, min(len(values), first + MOST_VALUES)
    goal = sink.size + _BLOCK_BYTES
    step = 1 if sink.size > _SLACK // _GROWTH else _GROWTH
    while step := min(step, stop - at):
        before = sink.size
        if not _append(pickler, shape(values[at : at + step]), goal + _SLACK):
            break
        at += step
        fitting = (goal - sink.size) * step // (sink.size - before)
        step = max(0, min(step * _GROWTH, fitting))
    return at - first, sink.parcel()


def _append(pickler: ValuePickler, part: Sequence[Any], limit: int) -> bool:
    """Add a slice, or leave the sink as it was. After that the pickler's memo is spoiled."""
    sink = pickler.sink
    mark, sink.limit = sink.mark(), limit
    try:
        pickler.dump(part)
    except (Full, *FAILURES):
        sink.rewind(mark)
        return False
    return True


def _vet(catalog: Catalog, value: object) -> object:
    cause = None if type(value) is Large else pickling_error(catalog, value)
    return value if cause is None else _stand_in_for(catalog, value, cause)


def _stand_in_for(catalog: Catalog, value: object, cause: BaseException) -> object:
    return stand_in(catalog, failure(f"pickle a value of type {type(value).__name__}", cause))
