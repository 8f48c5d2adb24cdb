"""Folds values and merges totals, in the order of `_model.fold_tree`."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from flexiq_mp._model.fold_tree import FIRST_RANGE, subtree_at
from flexiq_mp._model.payloads import Block
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._pickling.results import Unpacker
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp.errors import OptionError

# A total in a tuple, or an empty tuple if there has been no value. Totals are stored in this form.
Total = tuple[Any, ...]

IN_COMBINE = "flexiq-mp: raised in combine"


class Fold(NamedTuple):
    """A `reduce`'s functions, and the totals that its first range and later ones start from."""

    combine: Callable[[Any, Any], Any]
    merge: Callable[[Any, Any], Any]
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

    def passes_over(self, index: int, value: Any) -> bool:
        """Tell whether a value must not be the one that its range starts from.

        The loop's `min` and `max` pass over a NaN. As a total, it would hide all later values.
        """
        is_extreme = self.combine is min or self.combine is max
        return is_extreme and index >= FIRST_RANGE and _is_unordered(value)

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
        elif total is None:
            error.add_note("flexiq-mp: the total is None. Does combine return it?")


def _is_unordered(value: Any) -> bool:
    """Tell whether a value is a NaN or NaT, or is compared by one, as `(score, name)` may be."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    try:
        return bool(value != value and not value >= value)
    except Exception:  # `combine` raises it then, as in the loop.
        return False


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
        self._combine = self._combine_in_steps if on_step else fold.combine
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
            total = self._merged(total, self._subtree(child, height - 1), child)
        return total

    def _range(self, start: int, stop: int) -> Total:
        blocks = self._blocks
        is_begun = blocks and blocks[-1].start == start and blocks[-1].payload.is_total
        total = read_total(self._serializer, blocks.pop()) if is_begun else ()
        while blocks and blocks[-1].start < stop:
            total = self._combined(total or self._fold.start_of(start), blocks.pop())
        return total if total or start else self._fold.start_of(0)

    def _combined(self, total: Total, block: Block) -> Total:
        values, broken = self._unpack(block)
        if is_packed(values):
            values, errors = values.build_each()
            broken = {block.start + at: error for at, error in errors.items()}
        for at, error in sorted(broken.items()):
            error.add_note(f"flexiq-mp: raised on the value of item {at:,}")
            raise error
        if self._on_values:
            self._on_values(values)
        combine, rest = self._combine, iter(values)
        if not total:
            numbered = enumerate(rest, block.start)
            firsts = (each for at, each in numbered if not self._fold.passes_over(at, each))
            # `combine` may change the total, and the same object may come again as a value.
            if not (total := copy.deepcopy(tuple(islice(firsts, 1)))):
                return ()
        (result,) = total
        for value in rest:
            try:
                result = combine(result, value)
            except Exception as error:
                self._fold.note_place(error, block.stop - 1 - len([*rest]), result, value)
                raise
        return (result,)

    def _combine_in_steps(self, total: Any, value: Any) -> Any:
        assert self._on_step
        self._on_step()
        return self._fold.combine(total, value)

    def _merged(self, left: Total, right: Total, index: int) -> Total:
        if not (left and right):
            return left or right
        if self._on_step:
            self._on_step()
        try:
            return (self._fold.merge(left[0], right[0]),)
        except Exception as error:
            error.add_note(f"flexiq-mp: raised in merge, on the total from item {index:,} on")
            raise


def _by_range(block: Block) -> Iterator[Block]:
    start = block.start
    while start < block.stop:
        stop = block.stop if block.payload.is_total else min(block.stop, subtree_at(start)[1])
        yield block._replace(start=start, stop=stop)
        start = stop
