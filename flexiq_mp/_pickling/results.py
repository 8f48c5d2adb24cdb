"""Turns stored results and dead letters into values and `Failure`s, for steps and callers alike."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flexiq_mp._model.payloads import Block, DeadLetter, NodeResults, Payload
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp.errors import SerializationError, StoreError

if TYPE_CHECKING:
    from flexiq_mp._model.status import Failure

Unpacked = tuple[Sequence[Any], dict[int, BaseException]]


class Unpacker:
    """Unpacks blocks, keeping the values of the last two payloads that were read in part.

    Failed items cut a payload into many blocks, which must not cost one unpickling each.
    """

    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer
        self._recent: deque[tuple[Payload, Unpacked]] = deque(maxlen=2)

    def __call__(self, block: Block) -> Unpacked:
        entry = next((each for each in self._recent if each[0] is block.payload), None)
        if entry is None:
            try:
                whole = self._serializer.unpack(
                    Block(block.origin, sys.maxsize, block.origin, block.payload)
                )
            except (SerializationError, StoreError):  # This gives each value the error.
                return self._serializer.unpack(block)
            entry = block.payload, whole
        values, broken = entry[1]
        low, high = block.start - block.origin, block.stop - block.origin
        others = [each for each in self._recent if each is not entry]
        self._recent = deque([*others, entry] if high < len(values) else others, maxlen=2)
        if broken:
            broken = {at: error for at, error in broken.items() if block.start <= at < block.stop}
        return values if (low, high) == (0, len(values)) else values[low:high], broken


class FailureMaker:
    """Makes the `Failure` for each of a node's dead letters, with its item.

    `block_at` finds the block that holds an item. It is None for a plain step.
    """

    def __init__(
        self, serializer: Serializer, step: str, block_at: Callable[[int], Block | None] | None
    ) -> None:
        self._serializer = serializer
        self._step = step
        self._block_at = block_at
        self._start = 0
        self._items: Sequence[Any] = ()

    def __call__(self, letter: DeadLetter) -> Failure:
        at = letter.at
        if not 0 <= at - self._start < len(self._items):
            block = self._block_at and self._block_at(at)
            self._start = block.start if block else at
            self._items = self._serializer.unpack(block)[0] if block else [None]
        return self.with_item(letter, self._items[at - self._start])

    def with_item(self, letter: DeadLetter, item: Any) -> Failure:
        index = letter.at if self._block_at else None
        return self._serializer.load_failure(self._step, index, letter, item)


def finder(blocks: Sequence[Block]) -> Callable[[int], Block | None]:
    """Make a function that finds the block holding an index, among blocks in index order."""

    def block_at(index: int) -> Block | None:
        position = bisect_right(blocks, index, key=lambda block: block.stop)
        is_held = position < len(blocks) and blocks[position].start <= index
        return blocks[position] if is_held else None

    return block_at


def gather(serializer: Serializer, outcomes: NodeResults) -> tuple[list[Any], list[Failure]]:
    """Give one value for each item, with a `Failure` where there is no result; and the failures."""
    start, stop = outcomes.start, outcomes.stop
    values: list[Any] = [None] * (stop - start)
    dead_letters = {letter.at: letter for letter in outcomes.dead}
    unpack = Unpacker(serializer)
    # By payload, since after a reordering each one's values lie scattered.
    for block in sorted(outcomes.results, key=lambda b: (id(b.payload), b.start - b.origin)):
        low, high = max(block.start, start), min(block.stop, stop)
        values[low - start : high - start], broken = unpack(
            Block(low, high, block.origin, block.payload)
        )
        dead_letters |= {
            at: DeadLetter(at, serializer.pack_error(error), 1) for at, error in broken.items()
        }
    for at in _uncovered(outcomes):
        dead_letters.setdefault(at, DeadLetter(at, outcomes.unfinished, 0))
    make = FailureMaker(
        serializer, outcomes.step, finder(outcomes.items) if outcomes.has_children else None
    )
    failures = []
    for at in sorted(dead_letters):
        values[at - start] = failure = make(dead_letters[at])
        failures.append(failure)
    for low, high in reversed(outcomes.released):
        del values[low:high]
    return values, failures


def gather_values(serializer: Serializer, outcomes: NodeResults) -> tuple[list[Any], list[Failure]]:
    """Give a whole node's values, and those of its failures that its `on_error` does not cover."""
    results, failures = gather(serializer, outcomes)
    covered = set() if outcomes.on_error == "raise" else {letter.at for letter in outcomes.dead}
    skipped = covered if outcomes.on_error == "skip" else set()
    values = results
    if outcomes.flatten:
        values = []
        for at, result in enumerate(results):
            if at not in skipped:
                values += result if type(result) is list else [result]  # or it is a `Failure`
    elif skipped:
        values = [result for at, result in enumerate(results) if at not in skipped]
    return values, [each for each in failures if each.index not in covered]


def _uncovered(outcomes: NodeResults) -> Iterator[int]:
    """Yield the indices that have no result and were not released."""
    reached = outcomes.start
    covered = [(block.start, block.stop) for block in outcomes.results] + list(outcomes.released)
    for start, stop in sorted(covered):
        yield from range(reached, min(start, outcomes.stop))
        reached = max(reached, stop)
    yield from range(reached, outcomes.stop)
