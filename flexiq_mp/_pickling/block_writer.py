"""Cuts a sequence into blocks, learning the values' sizes from the pickler as it goes."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._pickling.error_records import stand_in
from flexiq_mp._pickling.generators import ITEMS
from flexiq_mp._pickling.layout import LARGE, SizeLimitReached
from flexiq_mp._pickling.packed import Cells, Packed
from flexiq_mp._pickling.pickler import LargeSnapshot, ValuePickler, pickling_error
from flexiq_mp._pickling.reading import PICKLING_ERRORS, failure
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._platform import gil

MAX_VALUES = 16_384
_GROWTH = 4
_SMALL_COUNT = 256
_MIN_FOR_COLUMNS, _REPEATS_SAMPLE = 48, 1_024
_MAX_SHARED_BUFFERS = 8
# The unsigned kinds fill three times as fast. On Windows a `long` has only 32 bits.
_INTEGER_CODES = "ILl" if array("l").itemsize == 8 else "IQq"


def compact(values: list[Any], common_type: type | None) -> Sequence[Any]:
    """Turn a long list of integers into an array, which is much quicker to pickle."""
    if common_type is int and len(values) > _SMALL_COUNT:
        for code in _INTEGER_CODES:
            with contextlib.suppress(OverflowError):
                integers = array(code)
                integers.fromlist(values)
                return integers
    return values


class _Unpicklable(Exception):
    """Raised when a block's first value cannot be pickled. The argument is its stand-in."""


class _CellPickler(ValuePickler):
    """Pickles what `checked` gives for each member of any `Cells`."""

    checked: Callable[[object], object]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Cells:
            return Cells, (), None, map(self.checked, obj)
        return super().reducer_override(obj)


class BlockWriter:
    """Pickles values into blocks of bounded size. A value that fails gets a stand-in.

    `items` has all the values if they are the user's own objects, and is None for snapshots. With
    `is_strict`, a value that fails raises `SerializationError` instead.
    """

    def __init__(
        self,
        registry: DefinitionRegistry,
        has_pickles: bool,
        items: Sequence[Any] | None,
        is_strict: bool = False,
    ) -> None:
        self._is_strict = is_strict
        self._holder = None if items is None else (ITEMS, items)
        self._registry = registry
        self._has_pickles = has_pickles
        self._sent_buffers: list[object] = []
        self._may_use_columns = False
        self.refer: Callable[[Any], Any] | None = None  # see `CapturedItems`

    def cut(self, values: Sequence[Any], origin: int, within: range) -> Iterator[Block]:
        """Yield blocks of the values at the positions `within`. `values[0]` has index `origin`."""
        at, stop = within.start, within.stop
        if stop - at >= _MIN_FOR_COLUMNS and not SCALARS.issuperset(map(type, values[at : at + 4])):
            # Columns would copy a value for each time that it comes.
            sample = values[at : min(stop, at + _REPEATS_SAMPLE)]
            self._may_use_columns = 2 * len(set(map(id, sample))) > len(sample)
        if 0 < stop - at <= _SMALL_COUNT:
            pickler = self._new_pickler()
            pickler.sink.limit = LARGE
            if self._append(pickler, values[at:stop]):
                yield Block(origin + at, origin + stop, origin + at, pickler.sink.block_payload())
                return
        while at < stop:
            try:
                count, payload = self._fill(values, at, min(stop, at + MAX_VALUES))
            except _Unpicklable as first:
                # Each further failure would end a block too, so check the next values now.
                checked = [
                    *first.args,
                    *map(self._value_or_stand_in, values[at + 1 : min(stop, at + _SMALL_COUNT)]),
                ]
            else:
                yield Block(origin + at, origin + at + count, origin + at, payload)
                at += count
                continue
            yield from self.cut(checked, origin + at, range(len(checked)))
            at += len(checked)

    def whole(self, values: Packed, limit: int, *, on_disk: bool = False) -> Payload:
        """Pickle packed values. Beyond `limit` bytes, this raises `SizeLimitReached`."""
        pickler = self._new_pickler()
        pickler.sink.limit = limit
        if on_disk:
            pickler.sink.max_inline = 0
        try:
            pickler.dump(values)
        except PICKLING_ERRORS:
            pickler = _CellPickler(self._registry)
            pickler.sink.limit, pickler.checked = limit, self._value_or_stand_in
            try:
                pickler.dump(values)
            except PICKLING_ERRORS as cause:
                raise failure("pickle the values", cause) from cause
        return pickler.sink.block_payload()

    def _new_pickler(self) -> ValuePickler:
        pickler = ValuePickler(self._registry)
        pickler.holder = self._holder
        return pickler

    def _fill(self, values: Sequence[Any], first: int, stop: int) -> tuple[int, Payload]:
        """Pickle one value of any size, then those that fit. Return their count and payload.

        The first value takes no room from the others, and they share its memo. So values that
        share one large object make one block, with one copy of it.
        """
        if type(values[first]) is LargeSnapshot:
            return 1, values[first].payload
        pickler = self._new_pickler()
        if type(values) in {range, array}:
            pickler.dump(values[first:stop])
            return stop - first, pickler.sink.block_payload()
        try:
            pickler.dump(self._slice(values[first : first + 1], pickler))
        except PICKLING_ERRORS as cause:
            raise _Unpicklable(self._stand_in(values[first], cause)) from None
        stop = self._extend(pickler, values, first + 1, stop)
        self._sent_buffers += pickler.sink.owners
        del self._sent_buffers[:-_MAX_SHARED_BUFFERS]
        return stop - first, pickler.sink.block_payload()

    def _extend(self, pickler: ValuePickler, values: Sequence[Any], at: int, stop: int) -> int:
        """Add ever longer slices while they fit, and return the position after the last."""
        sink = pickler.sink
        size = self._registry.block_bytes
        slack = size // 4  # by which a slice may overrun a block, as its size is a guess
        sink.limit = sink.size + size + slack
        # Otherwise, values that alternate between a few large arrays would cost a copy each.
        sink.exempt = self._sent_buffers
        step = 1 if sink.size * _GROWTH > slack else _GROWTH
        while (step := min(step, stop - at)) > 0:
            gil.give_way()
            room = sink.limit - sink.size
            if not self._append(pickler, values[at : at + step]):
                break
            at += step
            left = sink.limit - sink.size
            step = min(step * _GROWTH, (left - slack) * step // (room - left))
        return at

    def _slice(self, part: Sequence[Any], pickler: ValuePickler) -> object:
        """Wrap values in the form that `layout` prescribes for one pickle."""
        if type(part) is range:
            return part
        listed = part if type(part) is list else list(part)
        if self.refer:
            listed = [*map(self.refer, listed)]
        elif self._may_use_columns and len(listed) >= _MIN_FOR_COLUMNS:
            from flexiq_mp._pickling.columnar import by_columns

            if (columns := by_columns(listed, pickler)) is not None:
                return columns
        return (listed,) if self._has_pickles else listed

    def _append(self, pickler: ValuePickler, part: Sequence[Any]) -> bool:
        """Try to add a slice. A failure leaves the sink as it was, but the pickler unusable."""
        mark = pickler.sink.mark()
        try:
            pickler.dump(self._slice(part, pickler))
        except (SizeLimitReached, *PICKLING_ERRORS):
            pickler.sink.rewind(mark)
            return False
        return True

    def _value_or_stand_in(self, value: object) -> object:
        cause = None if type(value) is LargeSnapshot else pickling_error(self._registry, value)
        return value if cause is None else self._stand_in(value, cause)

    def _stand_in(self, value: object, cause: BaseException) -> object:
        error = failure(f"pickle a value of type {type(value).__name__}", cause)
        if self._is_strict:
            raise error
        return stand_in(self._registry, error)
