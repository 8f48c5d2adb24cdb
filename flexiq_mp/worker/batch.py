"""The item loop."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock
from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from flexiq_mp.channel import cell
from flexiq_mp.channel.messages import Order, Report
from flexiq_mp.parcels import Block, ErrorRecord, Fault
from flexiq_mp.payload.scope import SCALARS
from flexiq_mp.worker.task import LoadedTask


class BatchRun:
    """Runs one order. `is_worn_out`, if given, is asked between items whether to stop."""

    def __init__(
        self,
        task: LoadedTask,
        order: Order,
        words: memoryview,
        send: Callable[[Report], object],
        is_worn_out: Callable[[], bool] | None = None,
        passes_through: type[BaseException] | tuple[()] = (),
    ) -> None:
        self._task = task
        self._order = order
        self._words = words
        self._send = send
        self._is_worn_out = is_worn_out
        self._passes_through = passes_through
        self._values: list[Any] = []  # one for each item so far; None if it failed
        self._faults: list[Fault] = []
        self._reported = self._reported_faults = 0
        self._reporting = allocate_lock()
        self._is_over = False
        self._pid = os.getpid()
        self._began = time.perf_counter()
        self.retiring = False

    def run(self) -> None:
        order, words = self._order, self._words
        with self._task.own_randomness:
            for block in order.blocks or [None]:
                words[cell.PHASE] = cell.DECODING
                start = order.start + len(self._values)
                items, broken = self._task.items(order, block, start)
                self._run_items(items, broken, start)
                if self.retiring or words[cell.FLOOR] > order.ticket:
                    break
        words[cell.PHASE] = cell.REPORTING

    def report(self, *, final: bool) -> None:
        """Send what has finished. A second thread calls this while a long item runs."""
        with self._reporting:
            done = len(self._values)
            if self._is_over or (done == self._reported and not final):
                return
            self._is_over = final
            reached = self._order.start + done
            faults = [each for each in self._faults[self._reported_faults :] if each.at < reached]
            self._reported_faults += len(faults)
            results = self._pack(done, faults)
            self._reported = done
            parts = self._task.parts if results else None
            seconds = time.perf_counter() - self._began
            retiring = final and self.retiring
            self._send(Report(reached, final, results, faults, parts, seconds, None, retiring))

    def _run_items(
        self, items: Iterable[Any], broken: dict[int, BaseException], start: int
    ) -> None:
        task, words, first_ticket = self._task, self._words, self._order.ticket
        call, snapshot, keep, scalars = task.call, task.scope.snapshot, self._values.append, SCALARS
        if broken:
            call = self._raising_for(broken)
        if task.seed or task.spec.timeout or self._is_worn_out:
            items = self._with_preparation(items, start)
        words[cell.STARTED_NS] = time.monotonic_ns()
        words[cell.PHASE] = cell.RUNNING
        ticket, floor = cell.TICKET, cell.FLOOR
        for words[ticket], item in zip(count(first_ticket + len(self._values)), items):
            if words[floor] > first_ticket:
                break
            try:
                value = call(item)
                keep(value if type(value) in scalars else snapshot(value))
            except self._passes_through:
                raise
            except BaseException as error:
                if os.getpid() != self._pid:
                    raise  # in a child that the task forked, which is no worker
                self._faults.append(Fault(self._index, self._describe(error)))
                keep(None)

    @property
    def _index(self) -> int:
        return self._order.start + len(self._values)

    def _raising_for(self, broken: dict[int, BaseException]) -> Callable[[Any], Any]:
        def call(item: Any) -> Any:
            if self._index in broken:
                raise broken[self._index]
            return self._task.call(item)

        return call

    def _with_preparation(self, items: Iterable[Any], start: int) -> Iterator[Any]:
        """The per-item work that only some options need, kept out of the common loop."""
        seed, is_worn_out, words = self._task.seed, self._is_worn_out, self._words
        now, started = time.monotonic_ns, cell.STARTED_NS
        for index, item in enumerate(items, start):
            if seed:
                seed(index)
            words[started] = now()
            yield item
            if is_worn_out and is_worn_out():
                self.retiring = True
                return

    def _describe(self, error: BaseException) -> ErrorRecord:
        record = self._task.scope.pack_error(error)
        if isinstance(error, SystemExit):  # Raised again as it is, it would end the caller quietly.
            message = f"the task called sys.exit({error.code!r})"
            return ErrorRecord("WorkerCrashedError", message, record.traceback)
        return record

    def _pack(self, done: int, faults: list[Fault]) -> list[Block]:
        """Pickle the new values together, and leave gaps where items failed."""
        first = self._order.start + self._reported
        if done - self._reported == len(faults):
            return []
        values = self._values[self._reported : done]
        gaps = [fault.at for fault in reversed(faults)]
        blocks = []
        for whole in self._whole_blocks(values, first, faults):
            while gaps and gaps[-1] < whole.start:
                gaps.pop()
            start = whole.start
            while start < whole.stop:
                stop = gaps.pop() if gaps and gaps[-1] < whole.stop else whole.stop
                if start < stop:
                    blocks.append(Block(start, stop, whole.origin, whole.parcel))
                start = stop + 1
        return blocks

    def _whole_blocks(self, values: list[Any], first: int, faults: list[Fault]) -> Iterator[Block]:
        """A value that there is no room for, on disk or in memory, joins the faults."""
        reached = first
        while rest := values[reached - first :]:
            try:
                for block in self._task.scope.blocks(rest, reached, snapshots=True):
                    reached = block.stop
                    yield block
            except (OSError, MemoryError) as error:
                if all(fault.at != reached for fault in faults):
                    message = f"there is no room for the result: {error!r}"
                    insort(faults, Fault(reached, ErrorRecord("SerializationError", message)))
                reached += 1
