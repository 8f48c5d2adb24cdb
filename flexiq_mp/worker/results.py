"""A batch's results and faults, from the item loop to the report."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterator
from typing import Any

from flexiq_mp.parcels import Block, ErrorRecord, Fault
from flexiq_mp.payload.cutting import compact
from flexiq_mp.payload.scope import Scope


class Results:
    """The item loop appends to `values` and adds faults without a lock. All else needs one."""

    def __init__(self, scope: Scope, start: int) -> None:
        self.values: list[Any] = []  # a scalar or a snapshot for each item; None if it failed
        self._scope = scope
        self._first = start  # the index of values[0]
        self._new_faults: list[Fault] = []
        self._packed_to = start
        self._blocks: list[Block] = []
        self._faults: list[Fault] = []

    @property
    def next_index(self) -> int:
        return self._first + len(self.values)

    def add_fault(self, error: ErrorRecord) -> None:
        self._new_faults.append(Fault(self.next_index, error))
        self.values.append(None)

    def pack_and_clear(self, common_type: type | None) -> None:
        """Only for the loop's own thread, between items."""
        self._pack(common_type)
        self._first = self._packed_to
        self.values.clear()

    def take(self) -> tuple[int, list[Block], list[Fault]]:
        """The index that has been reached, and what is new up to there."""
        self._pack()
        taken = self._packed_to, self._blocks, self._faults
        self._blocks, self._faults = [], []
        return taken

    def _pack(self, common_type: type | None = None) -> None:
        """Pickle the new values together, and leave gaps where items failed."""
        start, stop = self._packed_to, self.next_index
        faults = [fault for fault in self._new_faults[:] if fault.at < stop]
        del self._new_faults[: len(faults)]
        gaps = [fault.at for fault in reversed(faults)]
        for whole in self._whole_blocks(start, stop, faults, common_type):
            while gaps and gaps[-1] < whole.start:
                gaps.pop()
            low = whole.start
            while low < whole.stop:
                high = gaps.pop() if gaps and gaps[-1] < whole.stop else whole.stop
                if low < high:
                    self._blocks.append(Block(low, high, whole.origin, whole.parcel))
                low = high + 1
        self._faults += faults
        self._packed_to = stop

    def _whole_blocks(
        self, start: int, stop: int, faults: list[Fault], common_type: type | None
    ) -> Iterator[Block]:
        """A value that there is no room for, on disk or in memory, joins the faults."""
        while len(faults) < stop - self._packed_to and start < stop:
            values = self.values
            if common_type is None or start > self._first:  # Other than whole and at rest.
                values = values[start - self._first : stop - self._first]
            try:
                for block in self._scope.blocks(
                    compact(values, common_type), start, snapshots=True
                ):
                    start = block.stop
                    yield block
            except (OSError, MemoryError) as error:
                if all(fault.at != start for fault in faults):
                    message = f"there is no room for the result: {error!r}"
                    insort(faults, Fault(start, ErrorRecord("SerializationError", message)))
                start += 1
