"""Keeps account of the items of a batch that a worker has."""

from __future__ import annotations

from flexiq_mp._ipc.messages import BatchReport
from flexiq_mp._model.payloads import ErrorRecord, FailedAttempt
from flexiq_mp._pool.protocol import Batch, BatchResult


class InFlightBatch:
    """A batch that was sent to a worker. Items `start` to `stop` are still unaccounted for.

    Reports move `start` up, and handing items back moves `stop` down. `seq` is the sequence number
    of the batch's first item. The reactor's thread owns it.
    """

    def __init__(self, batch: Batch, seq: int) -> None:
        self.batch = batch
        self.seq = seq
        self.start, self.stop = batch.start, batch.stop
        self.began = 0.0  # when it became the worker's first batch
        self.is_revoked = False
        self.is_closed = False  # its final result is out, though the worker may yet answer
        self.kill_at: float | None = None  # set when it is told to stop

    def index_of(self, seq: int) -> int:
        return self.batch.start + seq - self.seq

    def holds(self, seq: int) -> bool:
        """Tell whether the item with this sequence number is still unaccounted for."""
        return self.start <= self.index_of(seq) < self.stop

    def was_given(self, seq: int) -> bool:
        """Tell whether the item came with the batch, even if it was handed back since."""
        return self.batch.start <= self.index_of(seq) < self.batch.stop

    def revoke(self, last_seq: int, *, may_close: bool) -> BatchResult:
        """Hand back the items after the last one that the worker can have started."""
        self.is_revoked = True
        last = self.index_of(last_seq)
        stop = self.batch.group_of(last)[1] if last >= self.batch.start else self.start
        returned = self._shorten_to(max(self.start, min(self.stop, stop)))
        return BatchResult(may_close and self.stop == self.batch.start, returned=returned)

    def absorb(self, report: BatchReport) -> BatchResult:
        """Turn a worker's report into a result. A final one hands back what it did not reach."""
        # Should the worker ever get past a hand-back, the item's other run is the one that counts.
        reached = min(report.reached, self.stop)
        if any(block.payload.is_total and block.stop > reached for block in report.results):
            reached = self.start  # A total cannot be cut short.
        self.start = reached
        results = [
            b._replace(stop=min(b.stop, reached)) for b in report.results if b.start < reached
        ]
        faults = [fault for fault in report.faults if fault.at < reached]
        returned = self._shorten_to(reached) if report.final else []
        return BatchResult(
            report.final,
            results,
            faults,
            returned,
            report.parts,
            report.seconds,
            report.fatal,
            report.is_indexed,
            needs=None if report.needs is None else (report.reached, report.needs),
        )

    def blame(self, seq: int, error: ErrorRecord, seconds: float, *, crashed: bool) -> BatchResult:
        """Fail one item. The others run again, and for them this does not count as an attempt.

        If it was in a group, nobody knows yet which item is at fault, and the group is halved.
        """
        at = self.index_of(seq)
        start, stop = self.batch.group_of(at)
        if stop - start > 1:
            return self.abandon()._replace(halved_at=(start + stop) // 2)
        returned = [(a, b) for a, b in ((self.start, at), (at + 1, self.stop)) if a < b]
        return BatchResult(
            True, faults=[FailedAttempt(at, error, crashed)], returned=returned, seconds=seconds
        )

    def blame_all(self, error: ErrorRecord, *, crashed: bool = True) -> BatchResult:
        """Fail every item that is unaccounted for."""
        faults = [FailedAttempt(at, error, crashed) for at in range(self.start, self.stop)]
        return BatchResult(True, faults=faults)

    def abandon(self, fatal: ErrorRecord | None = None) -> BatchResult:
        """End the batch, and hand back every item that is unaccounted for."""
        return BatchResult(True, returned=self._shorten_to(self.start), fatal=fatal)

    def _shorten_to(self, stop: int) -> list[tuple[int, int]]:
        """Move `stop` down, and return the range that this cuts off, if any."""
        before, self.stop = self.stop, stop
        return [(stop, before)] if stop < before else []
