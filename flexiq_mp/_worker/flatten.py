"""Pickles the values of flattened children, as blocks that the next fan-out takes as its items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from flexiq_mp._model.payloads import Block, flattened_payload
from flexiq_mp._pickling.block_writer import MAX_VALUES
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._worker.call_shapes import awaited
from flexiq_mp._worker.steps import is_list_like
from flexiq_mp.errors import WorkflowError

# A child with fewer shares its blocks with its neighbours, at the cost of a snapshot of each value.
_MIN_VALUES_FOR_OWN_BLOCKS = 128


class Flattener:
    """Calls the children of a fan-out with `flatten=True`, and packs what they return.

    `freeze` gives the item loop a list in place of a snapshot. That holds either the snapshots of
    the child's values, or their blocks, numbered from 0.
    """

    def __init__(self, serializer: Serializer, step: str, fn: Callable[[Any], Any]) -> None:
        self._serializer = serializer
        self._step = step
        self._fn = fn

    def call(self, item: Any) -> list[Any]:
        return self.freeze(self._fn(item))

    def freeze(self, values: Any) -> list[Any]:
        """Take a child's values as they are now, or raise if it returned something else."""
        is_sequence = type(values) in {list, tuple, range}
        if not is_sequence and not is_list_like(values := awaited(values)):
            raise WorkflowError(
                f"{self._step!r} has flatten=True, so each child must return a list or yield its"
                f" values, and this one returned a value of type {type(values).__name__}"
            )
        serializer, streams = self._serializer, self._serializer.streams
        streams.start_sending_items()
        try:
            if not is_sequence:
                return self._drain(iter(values))
            if len(values) < _MIN_VALUES_FOR_OWN_BLOCKS:
                return list(map(serializer.snapshot, values))
            return list(serializer.blocks(values, 0, snapshots=False, strict=True))
        finally:
            streams.stop_sending_items()

    def pack(self, children: Sequence[list[Any] | None], start: int) -> Iterator[Block]:
        """Yield the results' blocks for what `freeze` gave, where a failed child has None."""
        for at in range(0, len(children), MAX_VALUES):
            part = children[at : at + MAX_VALUES]
            offsets = list(accumulate(map(_count, part), initial=0))
            payload = flattened_payload(offsets, list(self._value_blocks(part, offsets)))
            yield Block(start + at, start + at + len(part), start + at, payload)

    def _drain(self, values: Iterator[Any]) -> list[Any]:
        """Take each value as it comes, since a generator may change it to make the next."""
        snapshots = map(self._serializer.snapshot, values)
        part = list(islice(snapshots, MAX_VALUES))
        if len(part) < _MIN_VALUES_FOR_OWN_BLOCKS:
            return part
        blocks: list[Block] = []
        while part:
            start = blocks[-1].stop if blocks else 0
            blocks += self._serializer.blocks(part, start, snapshots=True, strict=True)
            part = list(islice(snapshots, MAX_VALUES))
        return blocks

    def _value_blocks(
        self, children: Iterable[list[Any] | None], offsets: Sequence[int]
    ) -> Iterator[Block]:
        shared: list[Any] = []
        for child, offset in zip(children, offsets, strict=False):
            if child and type(child[0]) is Block:
                yield from self._serializer.blocks(shared, offset - len(shared), snapshots=True)
                shared = []
                for start, stop, origin, payload in child:
                    yield Block(offset + start, offset + stop, offset + origin, payload)
            elif child:
                shared += child
        yield from self._serializer.blocks(shared, offsets[-1] - len(shared), snapshots=True)


def _count(child: list[Any] | None) -> int:
    if not child:
        return 0
    return child[-1].stop if type(child[0]) is Block else len(child)
