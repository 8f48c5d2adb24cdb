"""The sources for a sequence and for an iterator."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any, TypeGuard

from flexiq_mp._formats.base import Give, MakeFailure, Source
from flexiq_mp._pickling.packed import PackedIterable
from flexiq_mp._pickling.results import FailureMaker
from flexiq_mp._pickling.serializer import SCALARS
from flexiq_mp._platform import gil
from flexiq_mp._platform.sync import SimpleQueue
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp.errors import OptionError, SerializationError

_MAX_ITEMS = 65_536
_MAX_LISTED = 262_144
_MAX_BYTES = 4 << 20
_HOLD_SECONDS = 0.02  # the longest that an item waits for others to fill its block or chunk
_STRIP = 256
_NOTHING = object()


class Zipped(Sequence[Any]):
    """Several lists as one sequence of tuples, which are made only when they are read."""

    def __init__(self, columns: Sequence[Sequence[Any]]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return min(map(len, self._columns))

    def __iter__(self) -> Iterator[Any]:
        return zip(*self._columns, strict=False)

    def __getitem__(self, at: Any) -> Any:
        """`at` is an index or a slice that counts from the start."""
        parts = [column[at] for column in self._columns]
        return list(zip(*parts, strict=False)) if type(at) is slice else tuple(parts)


class SequenceSource(Source):
    """A list, a tuple, a range or a `Zipped`, whose items are pickled in place, many at a time."""

    is_in_memory = True

    def __init__(
        self, serializer: CallerSerializer, is_durable: bool, items: Sequence[Any]
    ) -> None:
        super().__init__(serializer, is_durable)
        self.items = items
        self.total = len(items)

    def read(self, most: int, give: Give) -> None:
        start, blocks, size = self.position, [], 0
        within = range(start, min(len(self.items), start + min(most, _MAX_LISTED)))
        due = time.monotonic() + _HOLD_SECONDS
        for block in self._serializer.blocks(self.items, 0, snapshots=False, within=within):
            blocks.append(block)
            if (size := size + block.payload.size) >= _MAX_BYTES or time.monotonic() > due:
                break
        self.is_exhausted = (blocks[-1].stop if blocks else start) >= len(self.items)
        give(self._chunk_of(blocks))

    def has_more(self) -> bool:
        return self.position < len(self.items)

    def continue_at(self, position: int) -> None:
        self.position, self.is_exhausted = position, False

    def failure_maker(self, store: Store, node: int, step: str) -> MakeFailure:
        """With the caller's own item, even one that cannot be pickled."""
        make = FailureMaker(self._serializer, step, lambda _: None).with_item
        return lambda letter: make(letter, self.items[letter.at])


class IteratorSource(Source):
    """Any other iterable, whose items are frozen one by one, as they are yielded.

    While the caller waits inside the iterator, a second thread gives what it has yielded so far.
    """

    def __init__(
        self,
        serializer: CallerSerializer,
        is_durable: bool,
        items: Iterator[Any],
        total: int | None,
    ) -> None:
        super().__init__(serializer, is_durable)
        self.total = total
        self._items = items
        self._held: list[Any] = []
        self._giving = threading.Lock()
        self._give: Give | None = None  # set while a read is under way
        self._reads: SimpleQueue[bool] | None = None
        self._is_intact = True
        self._error: Exception | None = None  # from the second thread

    def read(self, most: int, give: Give) -> None:
        most = min(most, _MAX_ITEMS)
        hold, snapshot, scalars = self._held.append, self._serializer.snapshot, SCALARS
        stop = self.position + most
        self._is_intact, self.is_quick, self._give = False, True, give
        self._announce_read()
        is_at_end = False
        try:
            for item in chain.from_iterable(self._strips(islice(self._items, most))):
                try:
                    hold(item if type(item) in scalars else snapshot(item))
                except SerializationError as error:
                    hold(self._serializer.broken(error))
                if not self.is_quick:
                    break
            else:
                is_at_end = True
        finally:
            with self._giving:
                self._give = None
                if self._error:
                    raise self._error
                self.is_exhausted = is_at_end and self.position + len(self._held) < stop
                self._give_held(give)
        self._is_intact = True

    def drain(self, give: Give) -> None:
        try:
            super().drain(give)
        finally:
            self.close()

    def has_more(self) -> bool:
        if (item := next(self._items, _NOTHING)) is not _NOTHING:
            self._items = chain([item], self._items)
        return item is not _NOTHING

    def continue_at(self, position: int) -> None:
        if not self._is_intact or position != self.position:
            super().continue_at(position)

    def close(self) -> None:
        if reads := self._reads:
            self._reads = None
            reads.put(False)

    def _strips(self, items: Iterator[Any]) -> Iterator[Iterable[Any]]:
        for first in items:
            refer, rest = self._serializer.referrer_for(first), islice(items, _STRIP - 1)
            yield (refer(first) if refer else first,)
            yield map(refer, rest) if refer else rest
            gil.give_way()

    def _announce_read(self) -> None:
        if self._reads is None:
            self._reads = SimpleQueue()
            threading.Thread(
                None, self._watch, "flexiq-mp-feed", [self._reads], daemon=True
            ).start()
        if self._reads.empty():
            self._reads.put(True)

    def _watch(self, reads: SimpleQueue[bool]) -> None:
        while reads.get():
            while self._give is not None:
                position = self.position
                time.sleep(_HOLD_SECONDS)
                with self._giving:
                    if (give := self._give) is not None and self.position == position:
                        self.is_quick = False
                        try:
                            if self._held:
                                self._give_held(give)
                        except Exception as error:
                            self._error = error
                            return

    def _give_held(self, give: Give) -> None:
        values = self._held[:]
        blocks = list(self._serializer.blocks(values, self.position, snapshots=True))
        del self._held[: len(values)]
        give(self._chunk_of(blocks))


def is_listed(items: object) -> TypeGuard[Sequence[Any]]:
    """Whether the items are all in memory, and can be counted."""
    return type(items) in {list, tuple, range, Zipped} and not _is_endless(items)


def _is_endless(items: object) -> bool:
    return type(items) is range and bool(items[sys.maxsize :])  # len() would overflow


def check_iterable(items: object) -> None:
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise OptionError(f"items must be iterable, not {type(items).__name__}")


def length_of(items: object) -> int | None:
    return len(items) if isinstance(items, Sized) and not _is_endless(items) else None


def source_of(
    serializer: CallerSerializer,
    is_durable: bool,
    items: Iterable[Any],
    total: int | None = None,
    *,
    has_batches: bool = False,
) -> Source:
    """With `has_batches`, the function gets slices of an array, in place of lists of its rows."""
    array: Any = items
    numpy = sys.modules.get("numpy") if has_batches else None
    if numpy and isinstance(array, numpy.ndarray) and array.ndim:
        from flexiq_mp._formats.frames.source import FrameSource, array_piece

        return FrameSource(serializer, is_durable, len(array), array_piece(array))
    if is_listed(items):
        return SequenceSource(serializer, is_durable, items)
    if isinstance(items, PackedIterable):
        from flexiq_mp._formats.rows.iterable import Rows
        from flexiq_mp._formats.rows.source import RowSource

        assert isinstance(items, Rows)
        source = RowSource(serializer, is_durable, items.open())
        source.total = total
        return source
    check_iterable(items)
    if total is None:
        total = length_of(items)
    return IteratorSource(serializer, is_durable, iter(items), total)
