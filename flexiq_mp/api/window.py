"""How far a call reads ahead."""

from __future__ import annotations

from flexiq_mp.coordinator.handle import News
from flexiq_mp.records import Feed

_BYTES_PER_SLOT = 8 << 20
_LEAST_PER_SLOT, _MOST_PER_SLOT = 2, 163_840
_BATCHES_PER_SLOT = 5
_SLOW_ITEMS_PER_SLOT = 32  # so that one slow item in an ordered stream does not idle the others
_LARGE_BYTES = 1 << 16


class Window:
    """Enough to keep every slot busy, within a budget of bytes.

    With `counts_results`, results pile up until the consumer takes them, so they count too.
    """

    def __init__(self, *, counts_results: bool) -> None:
        self._counts_results = counts_results
        self._batch_size: int | None = None
        self._item_bytes = self._result_bytes = 1.0

    @property
    def has_large_values(self) -> bool:
        return self._item_bytes + self._result_bytes > _LARGE_BYTES

    def note_feed(self, feed: Feed) -> None:
        if blocks := feed.blocks:
            size = sum(block.parcel.size for block in blocks)
            self._item_bytes = size / (blocks[-1].stop - blocks[0].start)

    def note_news(self, news: News) -> None:
        self._batch_size = news.batch_size
        if self._counts_results:
            self._result_bytes = news.bytes_per_result

    def room(self, outstanding: int, slots: int) -> int:
        """How many items to read now; none until that is worth a block."""
        if not self._counts_results:
            wanted = _MOST_PER_SLOT
        elif self._batch_size is None:
            wanted = _LEAST_PER_SLOT
        else:
            wanted = max(_BATCHES_PER_SLOT * self._batch_size, _SLOW_ITEMS_PER_SLOT)
        affordable = int(_BYTES_PER_SLOT / (self._item_bytes + self._result_bytes))
        limit = slots * max(_LEAST_PER_SLOT, min(wanted, affordable, _MOST_PER_SLOT))
        room = limit - outstanding
        return room if room > 0 and room >= limit // 5 else 0
