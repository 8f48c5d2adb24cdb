"""The limits on a run in flight: how far a call reads ahead, and when it frees what it read."""

from __future__ import annotations

from collections import deque

from flexiq_mp._coordinator.commands import DropItems, ResultEvent
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.ranges import IndexSet, count_in
from flexiq_mp._model.records import ItemChunk

_RELEASE_AFTER_PIECES, _RELEASE_AFTER_ITEMS = 16, 4_096
_BYTES_PER_SLOT, _MAX_BYTES = 8 << 20, 128 << 20
_MIN_PER_SLOT, _MAX_PER_SLOT = 2, 163_840
_BATCHES_PER_SLOT = 5
_SLOW_ITEMS_PER_SLOT = 32  # so that one slow item in an ordered stream does not idle the others
_LARGE_BYTES = 1 << 16
_MAX_HELD_BYTES, _MAX_HELD_PIECES = 8 << 20, 1 << 15


class ReadAhead:
    """How far a call reads ahead: enough to keep every slot busy, within a budget of bytes.

    With `counts_results`, results pile up until the consumer takes them, so they count too.
    """

    def __init__(self, *, counts_results: bool) -> None:
        self._counts_results = counts_results
        self.group_size = 1
        self.scale = 1  # of the budget for each slot
        self._batch_size: int | None = None
        self.item_bytes = self._result_bytes = 1.0

    @property
    def has_large_values(self) -> bool:
        return self.item_bytes + self._result_bytes > _LARGE_BYTES

    def note_items(self, chunk: ItemChunk) -> None:
        if blocks := chunk.blocks:
            size = sum(block.payload.size for block in blocks)
            self.item_bytes = size / (blocks[-1].stop - blocks[0].start)

    def note_results(self, event: ResultEvent, stored_result_bytes: float) -> None:
        """Learn the pace from an event. Reused results count as a batch that took no time."""
        reused = count_in(event.reused)
        self._batch_size = max(reused, self._batch_size or 0) if reused else event.batch_size
        if self._counts_results:
            self._result_bytes = stored_result_bytes if reused else event.bytes_per_result

    def room(self, outstanding: int, slots: int) -> int:
        """How many items to read now; none until that is worth a block."""
        if not self._counts_results:
            wanted = _MAX_PER_SLOT
        elif self._batch_size is None:
            wanted = _MIN_PER_SLOT
        else:
            wanted = max(_BATCHES_PER_SLOT * self._batch_size, _SLOW_ITEMS_PER_SLOT)
        budget = min(self.scale * _BYTES_PER_SLOT, _MAX_BYTES / max(slots, 1))
        affordable = int(budget / (self.item_bytes + self._result_bytes))
        limit = slots * max(_MIN_PER_SLOT * self.group_size, min(wanted, affordable, _MAX_PER_SLOT))
        room = limit - outstanding
        return room if room > 0 and room >= limit // 5 else 0


class ResultReleaser:
    """Tells a temporary store, now and then, which items its consumer has finished with.

    With `with_outcomes`, their results and failures are dropped too.
    """

    def __init__(self, session: RunSession, *, with_outcomes: bool) -> None:
        self.with_outcomes = with_outcomes
        self._session = session
        self._unreleased = IndexSet()
        self._pieces = 0
        self._held: deque[tuple[int, int, float]] = deque()  # spans, with their bytes
        self._held_bytes = 0.0

    def add_later(self, start: int, stop: int, item_bytes: float) -> None:
        """Hold the latest items back, since `combine` may yet reject their values."""
        self._held.append((start, stop, size := (stop - start) * item_bytes))
        self._held_bytes += size
        while self._held_bytes > _MAX_HELD_BYTES or len(self._held) > _MAX_HELD_PIECES:
            start, stop, size = self._held.popleft()
            self._held_bytes -= size
            self.add(start, stop, is_large=item_bytes > _LARGE_BYTES)

    def add(self, start: int, stop: int, *, is_large: bool = False) -> None:
        self._unreleased.add(start, stop)
        self._pieces += 1
        is_due = self._pieces >= _RELEASE_AFTER_PIECES
        if is_large or is_due or len(self._unreleased) >= _RELEASE_AFTER_ITEMS:
            self.flush(urgent=is_large)

    def flush(self, *, urgent: bool = False) -> None:
        spans, self._unreleased, self._pieces = list(self._unreleased), IndexSet(), 0
        if spans:
            self._session.send(DropItems(spans, self.with_outcomes), urgent=urgent)
