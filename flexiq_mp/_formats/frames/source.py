"""`FrameSource`, which gives the items of a frame or an array as packed blocks."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flexiq_mp._formats.base import Give, MakeFailure, Source
from flexiq_mp._formats.frames.slices import ArrayRows
from flexiq_mp._model.payloads import Block, DeadLetter
from flexiq_mp._model.status import Failure
from flexiq_mp._pickling.layout import SizeLimitReached
from flexiq_mp._pickling.packed import Packed
from flexiq_mp._pickling.results import FailureMaker
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer

_FIRST_BLOCK_ITEMS = 256
_MAX_BLOCK_ITEMS = 32_768  # A column of as many floats is mapped by workers, and not copied.
_BLOCK_BYTES = 2 << 20
_READ_BYTES = 4 << 20
_STEADY_BLOCKS = 16  # after one that was too large, before a larger one is tried


class FrameSource(Source):
    """Gives `total` items. `piece(start, stop)` packs some, and `place` names one in a failure.

    The size of a cell is unknown until it is pickled. So blocks grow until one is too large.
    """

    is_in_memory = is_bulk = True
    total: int

    def __init__(
        self,
        serializer: CallerSerializer,
        is_durable: bool,
        total: int,
        piece: Callable[[int, int], Packed],
        place: Callable[[int], str] | None = None,
    ) -> None:
        super().__init__(serializer, is_durable)
        self.total = total
        self._piece, self._place = piece, place
        self._block_items, self._max_bytes, self._steady = _FIRST_BLOCK_ITEMS, _BLOCK_BYTES, 0

    def read(self, most: int, give: Give) -> None:
        at, stop, size = self.position, min(self.total, self.position + most), 0
        blocks = []
        while at < stop and size < _READ_BYTES:
            blocks.append(block := self._next_block(at, min(stop - at, self._block_items)))
            at, size = block.stop, size + block.payload.size
        self.is_exhausted = at >= self.total
        give(self._chunk_of(blocks))

    def has_more(self) -> bool:
        return self.position < self.total

    def continue_at(self, position: int) -> None:
        self.position, self.is_exhausted = position, False

    def place_of(self, index: int) -> str:
        return self._place(index) if self._place else super().place_of(index)

    def failure_maker(self, store: Store, node: int, step: str) -> MakeFailure:
        """With the caller's own cells, even those that cannot be pickled."""
        make = FailureMaker(self._serializer, step, lambda _: None).with_item

        def failure(letter: DeadLetter) -> Failure:
            made = make(letter, self._piece(letter.at, letter.at + 1)[0])
            return dataclasses.replace(made, place=self._place(letter.at)) if self._place else made

        return failure

    def _next_block(self, start: int, count: int) -> Block:
        if block := self._block(start, count):
            if self._steady:
                self._steady -= 1
            else:
                self._block_items = min(4 * self._block_items, _MAX_BLOCK_ITEMS)
            return block
        # What all items share, such as categories, must leave room for more than one of them.
        first = self._serializer.packed_block(self._piece(start, start + 1), start)
        was, self._max_bytes = self._max_bytes, _BLOCK_BYTES + first.payload.size * 3 // 2
        block = self._block(start, count) if self._max_bytes > was * 5 // 4 else None
        while not block and count > 1:
            self._block_items = count = count // 2
            self._steady = _STEADY_BLOCKS
            block = self._block(start, count) if count > 1 else None
        return block or first

    def _block(self, start: int, count: int) -> Block | None:
        """Return the block of these items, or None if that would be too large."""
        limit = self._max_bytes if count > 1 else sys.maxsize
        with suppress(SizeLimitReached):
            return self._serializer.packed_block(self._piece(start, start + count), start, limit)
        return None


def array_piece(array: Any) -> Callable[[int, int], Packed]:
    """Return the function that packs some items of a NumPy array."""
    numpy = sys.modules["numpy"]
    is_mapped = isinstance(array, numpy.memmap)

    def piece(start: int, stop: int) -> Packed:
        # A copy, since a view of a memmap would be stored as its place in the file.
        rows = numpy.array(array[start:stop], order="C", subok=not is_mapped)
        rows.flags.writeable = not is_mapped  # What a task wrote there would not reach the file.
        return ArrayRows(rows)

    return piece
