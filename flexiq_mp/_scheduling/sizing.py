"""How many items make a batch."""

from __future__ import annotations

from flexiq_mp._model.fold_tree import subtree_at

TARGET_SECONDS = 0.06
MAX_ITEMS = 131_072
MAX_BYTES = 2 << 20
_NOT_WORTH_SHARING_SECONDS = 0.001
_MIN_SHARE, _MAX_SMALLEST_BATCH_SECONDS = 0.01, 0.004
_MIN_PATIENCE_SECONDS = 0.015
_MAX_FOLDED_SECONDS = 1.0  # all of which a crash would cost
MIN_FOLDED_ITEMS, MAX_FOLDED_BYTES = 256, 8 << 20
_UNFOLDED_BYTES_PER_SLOT, _MIN_UNFOLDED_PER_SLOT = 64 << 20, 2
MAX_TRIAL_ITEMS, TRIAL_SECONDS = 16, 0.002
_SERVICE_SECONDS, _MAX_ROUND_SECONDS = 0.0003, 0.04
_PAUSE_SHARE, _MAX_UNREAD_BYTES = 0.05, 64 << 10


def round_seconds(slots: int) -> float:
    """Estimate how long the coordinator takes to give every slot a batch.

    A worker may wait that long for its next one, so this counts like a network's round trip.
    """
    return min(slots * _SERVICE_SECONDS, _MAX_ROUND_SECONDS)


class BatchSizer:
    """Sizes one node's batches from what its earlier ones took, in time and in bytes.

    The first batches have one item each. But a few items may go as one *trial* batch, which is
    taken back unless it ends at once: sharing instant items costs more than running them.
    """

    __slots__ = (
        "_seconds_spent",
        "bytes_per_item",
        "max_items",
        "seconds_per_item",
        "target",
        "trial",
    )

    def __init__(self, target: float = TARGET_SECONDS) -> None:
        self.target = target
        self.max_items = MAX_ITEMS
        self.seconds_per_item: float | None = None
        self.bytes_per_item = 1.0
        self.trial = 0  # the size of the trial batch, until it is sent
        self._seconds_spent = 0.0

    @property
    def max_bytes(self) -> int:
        """The most that a batch should hold, in items and again in results."""
        return int(MAX_BYTES * self._scale)

    @property
    def _scale(self) -> float:
        return max(1.0, self.target / TARGET_SECONDS)

    def observe(self, items: int, seconds: float, result_bytes: int) -> None:
        self._seconds_spent += seconds
        seconds_per_item = max(seconds / items, 1e-9)
        # Slower items count at once. Quicker ones may be luck, the less so the more there are.
        least = (self.seconds_per_item or 0) / max(4, items)
        self.seconds_per_item = max(seconds_per_item, least)
        self.bytes_per_item = max(result_bytes / items, self.bytes_per_item / 4, 1.0)

    def forget(self) -> None:
        """Have the next item measured on its own, as a batch overran."""
        self.seconds_per_item = None

    def full_size(self, round_trip: float) -> int:
        if self.seconds_per_item is None:
            return 1
        by_time = self._target_seconds(round_trip) / self.seconds_per_item
        return max(1, int(min(by_time, self.max_bytes / self.bytes_per_item, self.max_items)))

    def size(self, waiting: int, slots: int, round_trip: float) -> int:
        """Return the next batch's size. It shrinks near the end, so the slots finish together."""
        if self.seconds_per_item is None:
            size, self.trial = self.trial or 1, 0
            return size
        # The longer the node has run, the less its last millisecond is worth a batch.
        negligible = min(
            self._seconds_spent * _MIN_SHARE, _MAX_SMALLEST_BATCH_SECONDS * self._scale
        )
        least = int(max(_NOT_WORTH_SHARING_SECONDS, negligible, round_trip) / self.seconds_per_item)
        return min(self.full_size(round_trip), max(waiting // (2 * slots), least, 1))

    def size_to_fold(self, size: int, start: int, waiting: int, slots: int) -> int:
        """Return a `reduce`'s batch size: a whole range, if that leaves the others enough to do."""
        first, stop = subtree_at(start)
        count = min(stop - start, waiting)
        seconds = count * (self.seconds_per_item or _MAX_FOLDED_SECONDS + 1)
        limit = _MAX_FOLDED_SECONDS if 2 * waiting >= slots * (stop - first) else self.target
        return count if start == first and seconds <= limit else min(size, count)

    def max_unfolded(self, slots: int) -> int:
        """Return how many of a `reduce`'s results may wait for `combine` before its items do."""
        affordable = int(_UNFOLDED_BYTES_PER_SLOT / self.bytes_per_item)
        return slots * max(_MIN_UNFOLDED_PER_SLOT, affordable)

    def is_quick(self, round_trip: float) -> bool:
        """Whether a batch will be over so soon that another may wait behind it."""
        seconds = self.seconds_per_item
        return seconds is not None and seconds <= 1.5 * self._target_seconds(round_trip)

    def steal_after(self, items: int) -> float:
        """The seconds after which a batch hands back what it has not started."""
        return _MIN_PATIENCE_SECONDS + 2 * items * (self.seconds_per_item or 0)

    def pause_seconds(self, items: int) -> float:
        """How long reports may lie unread while a worker has a batch of this size to go on with."""
        if items * self.bytes_per_item > _MAX_UNREAD_BYTES:  # A worker would block on its socket.
            return 0.0
        return _PAUSE_SHARE * items * (self.seconds_per_item or 0)

    def _target_seconds(self, round_trip: float) -> float:
        return max(self.target, 5 * round_trip)
