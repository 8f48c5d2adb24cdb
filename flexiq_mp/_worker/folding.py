"""Folds values and merges totals, in the order of `_model.fold_tree`."""

from __future__ import annotations

import copy
import datetime as dt
import numbers
import operator
import reprlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flexiq_mp._model.fold_tree import subtree_at
from flexiq_mp._model.payloads import Block
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._pickling.results import Unpacker
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp.errors import OptionError

# A total in a tuple, or an empty tuple if there has been no value. Totals are stored in this form.
# With `min` and `max`, *rivals* may come before it: values that only an earlier total can rule out.
# With `mul`, they are earlier factors.
Total = tuple[Any, ...]
Join = Callable[[Any, Any], Any]

IN_COMBINE = "flexiq-mp: raised in combine"
IN_MERGE = "flexiq-mp: raised in merge"
MAX_RIVALS = 50_000
_ADDS = operator.add, operator.iadd
_ORDERED = numbers.Number, str, bytes, dt.date, dt.timedelta
_KEEP_COUNTS = (
    "To keep all counts, give as combine and merge a function that calls total.update(value) and"
    " returns total"
)
_IN_CALLER = "For the loop's answer, call functools.reduce on the results of fq.imap"


class Fold(NamedTuple):
    """A `reduce`'s functions, and the totals that its first range and later ones start from."""

    combine: Join
    merge: Join
    first: Total
    later: Total

    @classmethod
    def of(cls, stored: tuple[Any, ...]) -> Fold:
        """It is stored in the form of a step's call, so that `retry` can replace `combine`."""
        combine, _, others = stored
        return cls(combine, **others)

    def start_of(self, index: int) -> Total:
        """Return a new total for the range that starts at this index."""
        return copy.deepcopy(self.later if index else self.first)

    def begun_with(self, start: int, value: Any) -> Total:
        """Return the total of the range at `start`, from its first value."""
        # The loop's `min` and `max` pass over a NaN. As a total, it would hide all later values.
        if start and self.combine in (min, max) and _is_unordered(value):
            return ()
        if start and isinstance(value, Counter) and (self._adds or self.combine is operator.or_):
            return (self.combine_for(start, value, [])(Counter(), value),)  # without zero counts
        # `combine` may change the total, and the same object may come again as a value.
        return (copy.deepcopy(value),)

    def combine_for(self, start: int, total: Any, rivals: list[Any]) -> Join:
        """Return `combine` for totals of this one's class, in the range or subtree at `start`.

        Only the first is folded as in the loop. In the others, an operator that is not associative
        for this class has a stand-in, which gives the loop's answer or raises.
        """
        if start and self._adds:
            if isinstance(total, Counter):
                return _add_counts
            if isinstance(total, dt.timedelta) and self.first and type(self.first[0]) is dt.date:
                return _add_days
            if _is_narrow(total):
                return _add_narrow
        elif start and self.combine is self.merge is operator.mul and isinstance(total, float):
            return _product_with(rivals)
        elif start and self.combine in (min, max) and self.merge is self.combine:
            # Without `==`, every tie would be a rival.
            equality: object = type(total).__eq__
            if not isinstance(total, _ORDERED) and equality is not object.__eq__:
                return _extreme_with(rivals, self.combine is max)
        return self.combine

    def merged(self, start: int, left: Total, right: Total) -> Total:
        """Return the total of the subtree at `start`, with that of its next child."""
        *rivals, total = left
        for value in right:
            if self.merge in _ADDS:
                _check_sum(total, value, self._adds)
            is_combine = self.merge is self.combine or self._adds
            merge = self.combine_for(start, total, rivals) if is_combine else self.merge
            total = merge(total, value)
        return *rivals, total

    @property
    def _adds(self) -> bool:
        return self.combine in _ADDS and self.merge in _ADDS

    def result(self, serializer: Serializer, whole: Sequence[Block]) -> Any:
        """Return the result, from the block of all the values' total if there were any."""
        if not (total := read_total(serializer, whole[0]) if whole else self.start_of(0)):
            raise OptionError("there is nothing to reduce, and no initial= to return instead")
        return total[0]

    def note_place(self, error: BaseException, index: int, total: Any, value: Any) -> None:
        error.add_note(f"{IN_COMBINE}, on item {index:,}'s {reprlib.repr(value)}")
        start = subtree_at(index)[0]
        if index == start + 1 and not (self.later if start else self.first):
            error.add_note(f"flexiq-mp: the total was item {start:,}'s {reprlib.repr(total)}")
        elif total is None and not isinstance(error, OptionError):
            error.add_note("flexiq-mp: the total is None. Does combine return it?")


def _is_unordered(value: Any) -> bool:
    """Tell whether a value is a NaN or NaT, or is compared by one, as `(score, name)` may be."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    try:
        return bool(value != value and not value >= value)
    except Exception:  # `combine` raises it then, as in the loop.
        return False


def _extreme_with(rivals: list[Any], is_max: bool) -> Join:
    """Return `min` or `max` for values that may have no order, as sets or `(1, nan)` may."""

    def extreme(total: Any, value: Any) -> Any:
        if value > total if is_max else value < total:
            return value
        if (total > value if is_max else total < value) or total == value or _is_unordered(value):
            return total
        if len(rivals) >= MAX_RIVALS:
            raise OptionError(
                f"over {MAX_RIVALS:,} values are neither less than, greater than nor equal to the"
                f" best so far, as sets or values with a NaN may be. {_IN_CALLER}"
            )
        rivals.append(total)
        return value

    return extreme


def _product_with(rivals: list[Any]) -> Join:
    """Return `mul` for floats. Where the loop's product may still be in range, a new one starts."""
    least, most = sys.float_info.min, sys.float_info.max

    def product(total: Any, value: Any) -> Any:
        result = total * value
        if not isinstance(result, float) or least <= abs(result) <= most:
            return result
        if not (0 < abs(total) <= most and 0 < abs(value) <= most):  # as in the loop
            return result
        rivals.append(total)
        return float(value) if isinstance(value, int) else value

    return product


def _add_counts(total: Any, value: Any) -> Any:
    result = total + value
    for count in value.values():
        if not count >= 0:
            raise OptionError(
                f"a Counter has the count {count!r}. Adding Counters drops a count whenever it is"
                f" not positive, so they cannot be added in parts. {_KEEP_COUNTS}. {_IN_CALLER}"
            )
    return result


def _add_days(total: Any, value: Any) -> Any:
    return dt.timedelta(total.days) + value  # A date takes only the whole days of each value.


def _is_narrow(total: Any) -> bool:
    """Tell whether this holds NumPy's bools or small integers, whose sums soon overflow."""
    dtype: Any = getattr(total, "dtype", None)
    return getattr(dtype, "kind", None) in ("b", "i", "u") and getattr(dtype, "itemsize", 8) < 4


def _add_narrow(total: Any, value: Any) -> Any:
    result = total + value
    if getattr(result, "dtype", "O") != total.dtype:
        raise OptionError(
            f"{total.dtype} values are added to values of a wider type, so a partial sum may"
            " overflow where the loop's does not. Give initial= a wide type, such as np.int64(0)"
        )
    return result


def _check_sum(left: Any, right: Any, is_of_sums: bool) -> None:
    """Raise if adding two totals may not give what the loop has."""
    if not is_of_sums:
        counters = [each for each in (left, right) if isinstance(each, Counter)]
        if not all(count > 0 for each in counters for count in each.values()):
            raise OptionError(
                "merge adds Counters, which drops the counts that are not positive. To keep them,"
                " give a merge that calls earlier.update(later) and returns earlier"
            )
    elif _is_narrow(right):
        _add_narrow(right, left)
    elif isinstance(left, dt.date) and not (
        isinstance(right, dt.timedelta) or hasattr(right, "dtype")
    ):
        raise OptionError(
            f"what a {type(right).__name__} adds depends on the date, so such values cannot be"
            f" added in parts, as timedeltas can. {_IN_CALLER}"
        )


def read_total(serializer: Serializer, block: Block) -> Total:
    (total,), broken = serializer.unpack(Block(0, 1, 0, block.payload))
    if broken:
        raise broken[0]
    return total  # type: ignore[no-any-return]


class FoldTask:
    """Folds blocks of values and totals into one total, with one block unpickled at a time.

    Indices that no block has are failed items, which are left out. `on_step` is called before each
    call of the user's functions, and `on_values` with each block's values.
    """

    def __init__(
        self,
        fold: Fold,
        serializer: Serializer,
        blocks: Iterable[Block],
        on_step: Callable[[], object] | None,
        on_values: Callable[[Sequence[Any]], object] | None = None,
    ) -> None:
        self._fold = fold
        self._serializer = serializer
        self._unpack = Unpacker(serializer)
        self._blocks = [part for block in blocks for part in _by_range(block)][::-1]
        self._on_step = on_step
        self._on_values = on_values

    def total(self, start: int, stop: int) -> Total:
        height = 0
        while subtree_at(start, height)[1] < stop:
            height += 1
        return self._subtree(start, height)

    def _subtree(self, start: int, height: int) -> Total:
        blocks, stop = self._blocks, subtree_at(start, height)[1]
        if height == 0:
            return self._range(start, stop)
        # A total that reaches beyond the first child is the start of this subtree's own.
        is_begun = blocks and blocks[-1].start == start and blocks[-1].payload.is_total
        if is_begun and blocks[-1].stop > subtree_at(start, height - 1)[1]:
            total = read_total(self._serializer, blocks.pop())
        else:
            total = self._subtree(start, height - 1)
        while blocks and blocks[-1].start < stop:
            child = subtree_at(blocks[-1].start, height - 1)[0]
            total = self._merged(start, total, self._subtree(child, height - 1), child)
        return total

    def _range(self, start: int, stop: int) -> Total:
        blocks = self._blocks
        is_begun = blocks and blocks[-1].start == start and blocks[-1].payload.is_total
        total = read_total(self._serializer, blocks.pop()) if is_begun else ()
        while blocks and blocks[-1].start < stop:
            total = self._combined(start, total or self._fold.start_of(start), blocks.pop())
        return total if total or start else self._fold.start_of(0)

    def _combined(self, start: int, total: Total, block: Block) -> Total:
        values, broken = self._unpack(block)
        if is_packed(values):
            values, errors = values.build_each()
            broken = {block.start + at: error for at, error in errors.items()}
        for at, error in sorted(broken.items()):
            error.add_note(f"flexiq-mp: raised on the value of item {at:,}")
            raise error
        if self._on_values:
            self._on_values(values)
        fold, rest, kind = self._fold, iter(values), None
        *rivals, result = total or [None]
        try:
            for value in () if total else rest:
                if total := fold.begun_with(start, value):
                    (result,) = total
                    break
            for value in rest:
                if type(result) is not kind:
                    kind = type(result)
                    combine = self._in_steps(fold.combine_for(start, result, rivals))
                result = combine(result, value)
        except Exception as error:
            fold.note_place(error, block.stop - 1 - len([*rest]), result, value)
            raise
        return total and (*rivals, result)

    def _in_steps(self, combine: Join) -> Join:
        if not (on_step := self._on_step):
            return combine

        def step(total: Any, value: Any) -> Any:
            on_step()
            return combine(total, value)

        return step

    def _merged(self, start: int, left: Total, right: Total, index: int) -> Total:
        if not (left and right):
            return left or right
        if self._on_step:
            self._on_step()
        try:
            return self._fold.merged(start, left, right)
        except Exception as error:
            error.add_note(f"{IN_MERGE}, on the total from item {index:,} on")
            raise


def _by_range(block: Block) -> Iterator[Block]:
    start = block.start
    while start < block.stop:
        stop = block.stop if block.payload.is_total else min(block.stop, subtree_at(start)[1])
        yield block._replace(start=start, stop=stop)
        start = stop
