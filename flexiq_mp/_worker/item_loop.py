"""The loop that calls a task's function on each item of a batch, and reports the results.

This is the hot path. `_ipc.progress_page` explains its strips and gate, with an example.
"""

from __future__ import annotations

import os
import threading
import time
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any

from flexiq_mp._ipc import progress_page
from flexiq_mp._ipc.messages import BatchReport, RunBatch
from flexiq_mp._model.payloads import Block, ErrorRecord, FailedAttempt
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._pickling.block_writer import compact
from flexiq_mp._pickling.packed import Packed, is_packed
from flexiq_mp._pickling.serializer import SCALARS
from flexiq_mp._platform import HAS_WEAK_MEMORY_ORDER
from flexiq_mp._worker import call_shapes
from flexiq_mp._worker.memory_guard import NeedsMemory
from flexiq_mp._worker.task import LoadedTask

_SAMPLE = 32  # the items from which an adapter learns, before the rest of a worker's first block


class _PendingResults:
    """The results and failures of a batch that have not been reported yet.

    The loop's thread appends to `values` and calls `add_fault` without a lock. The other methods
    need the `ItemLoop`'s lock, because the side thread also takes results.
    """

    def __init__(self, task: LoadedTask, start: int) -> None:
        self.values: list[Any] = []  # a scalar or a snapshot for each item; None if it failed
        self._serializer = task.serializer
        self._files = task.files
        self._adapter = task.adapter
        self._flattener = task.flattener
        self._first = start  # the index of values[0]
        self._new_faults: list[FailedAttempt] = []
        self._packed_to = start
        self._blocks: list[Block] = []
        self._faults: list[FailedAttempt] = []

    @property
    def next_index(self) -> int:
        return self._first + len(self.values)

    def add_fault(self, error: ErrorRecord) -> None:
        self._new_faults.append(FailedAttempt(self.next_index, error))
        self.values.append(None)

    def pack_and_clear(self, common_type: type | None) -> None:
        """Pickle the values and free them. Only the loop's thread may, between items."""
        self._pack(common_type)
        self._first = self._packed_to
        self.values.clear()

    def continue_at(self, index: int) -> None:
        """Leave a gap. The values must have been cleared."""
        self._first = self._packed_to = index

    def take(self) -> tuple[int, list[Block], list[FailedAttempt]]:
        """Return the index that has been reached, and the new blocks and failures before it."""
        self._pack()
        taken = self._packed_to, self._blocks, self._faults
        self._blocks, self._faults = [], []
        return taken

    def _pack(self, common_type: type | None = None) -> None:
        """Pickle the new values together, and leave gaps where items failed."""
        start, stop = self._packed_to, self.next_index
        if start == stop:
            return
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
                    self._blocks.append(Block(low, high, whole.origin, whole.payload))
                low = high + 1
        self._faults += faults
        self._packed_to = stop

    def _whole_blocks(
        self, start: int, stop: int, faults: list[FailedAttempt], common_type: type | None
    ) -> Iterator[Block]:
        """Pickle a range of values. One that fits neither disk nor memory joins `faults`."""
        while len(faults) < stop - self._packed_to and start < stop:
            values = self.values
            if common_type is None or start > self._first:  # Copy, as the loop may still append.
                values = values[start - self._first : stop - self._first]
            try:
                for block in self._blocks_of(values, start, common_type):
                    start = block.stop
                    yield self._files.annotate(block) if self._files else block
            except (OSError, MemoryError) as error:
                if all(fault.at != start for fault in faults):
                    message = f"there is no room for the result: {error!r}"
                    insort(faults, FailedAttempt(start, ErrorRecord("SerializationError", message)))
                start += 1

    def _blocks_of(self, values: list[Any], start: int, common: type | None) -> Iterable[Block]:
        if self._flattener:
            return self._flattener.pack(values, start)
        if self._adapter and (packed := self._adapter.pack(values)) is not None:
            return [self._serializer.packed_block(packed, start)]
        return self._serializer.blocks(compact(values, common), start, snapshots=True)


class _PartlyBuilt(list[Any]):
    """A strip of packed items, in which one that could not be built raises when it is taken."""

    errors: dict[int, BaseException]

    def __getitem__(self, at: Any) -> Any:
        if at in self.errors:
            raise self.errors[at]
        return super().__getitem__(at)


def _built(strip: Packed) -> list[Any]:
    values, errors = strip.build_each()
    if errors:
        values = _PartlyBuilt(values)
        values.errors = errors
    return values


class ItemLoop:
    """Runs one batch, and sends its reports.

    `should_recycle`, if given, is asked after each item whether the worker should stop. An
    exception of the type `passes_through` ends the batch, where any other fails one item.
    """

    def __init__(
        self,
        task: LoadedTask,
        batch: RunBatch,
        page: progress_page.ProgressPage,
        send: Callable[[BatchReport], object],
        should_recycle: Callable[[], bool] | None = None,
        passes_through: type[BaseException] | tuple[()] = (),
    ) -> None:
        self._task = task
        self._batch = batch
        self._page = page
        self._send = send
        self._should_recycle = should_recycle
        self._passes_through = passes_through
        self._results = _PendingResults(task, batch.start)
        self._results_lock = threading.Lock()
        self._is_over = False
        self._pid = os.getpid()
        self._began = time.perf_counter()
        self._needs: int | None = None  # the bytes for the item at which the batch stopped
        self.retiring = False
        self.fatal: ErrorRecord | None = None  # why no further item of the task may run

    def run(self) -> None:
        """Run the items, until they end or the pool takes the rest back."""
        results = self._results
        self._page.open_gate()
        if guard := self._task.memory_guard:
            guard.start_batch(self._batch.allowance)
        running = self._task.running_batch(lambda: results.next_index)
        files = self._task.files
        tracking = files.tracking(lambda: results.next_index) if files else nullcontext()
        with running, self._task.own_randomness, self._task.streams, tracking:
            self._run_blocks()
            self._page.words[progress_page.PHASE] = progress_page.REPORTING

    def report(self, *, final: bool) -> None:
        """Send what has finished. A second thread calls this while a long item runs."""
        with self._results_lock:
            if self._is_over:
                return
            self._is_over = final
            reached, blocks, faults = self._take_results(final=final)
            if final or blocks or faults:
                parts = self._task.parts if blocks else None
                seconds = time.perf_counter() - self._began
                retiring = final and self.retiring
                self._send(
                    BatchReport(
                        reached,
                        final,
                        blocks,
                        faults,
                        parts,
                        seconds,
                        self.fatal if final else None,
                        retiring=retiring,
                        is_indexed=self._task.is_indexed,
                        needs=self._needs if final else None,
                    )
                )

    def _take_results(self, *, final: bool) -> tuple[int, list[Block], list[FailedAttempt]]:
        return self._results.take()

    def _run_blocks(self) -> None:
        batch, results = self._batch, self._results
        for block, stop in self._stretches():
            common_type = self._run_items(*self._read(block, results.next_index, stop))
            self._page.words[progress_page.PHASE] = progress_page.REPORTING
            with self._results_lock:
                results.pack_and_clear(common_type)  # while they are still in the CPU's cache
            if self.retiring or self._needs or self._page.is_revoked(batch.seq):
                break

    def _stretches(self) -> Iterator[tuple[Block | None, int]]:
        """Yield each block with the index up to which it runs, and pass over the batch's gaps."""
        batch = self._batch
        if not batch.spans:
            first = batch.blocks[0] if self._task.needs_sample and batch.blocks else None
            if first and batch.start + _SAMPLE < min(first.stop, batch.stop):
                yield first, batch.start + _SAMPLE
            yield from zip(batch.blocks or [None], repeat(batch.stop))
            return
        within = IndexSet(batch.spans).within
        for block in filter(None, batch.blocks):
            for start, stop in within(block.start, block.stop):
                with self._results_lock:
                    self._results.continue_at(start)
                yield block, stop

    def _seq_of(self, index: int) -> int:
        return self._batch.seq + index - self._batch.start

    def _read(
        self, block: Block | None, start: int, stop: int
    ) -> tuple[Sequence[Any], dict[int, BaseException]]:
        words = self._page.words
        words[progress_page.STARTED_NS], words[progress_page.STEP] = time.perf_counter_ns(), -1
        words[progress_page.DECODING_SEQ] = self._seq_of(start)
        words[progress_page.PHASE] = progress_page.DECODING
        return self._task.items(self._batch, block, start, stop, self._page)

    def _run_items(self, items: Sequence[Any], broken: dict[int, BaseException]) -> type | None:
        """Run one block's items, and return the type that all results share, if it is known.

        `broken` has the error of each item that could not be unpickled, by index.
        """
        task, page, results = self._task, self._page, self._results
        items, call = task.prepare(items)
        snapshot, values, scalars = task.snapshot, results.values, SCALARS
        if broken:
            call = self._raising_for(broken, call)
        is_plain = self._is_plain()
        finished = page.finished if is_plain else bytearray(1)
        # Results of this type need no snapshot. Integers are the first guess, as they pack best.
        expected_type, is_mixed = task.safe_type or int, False
        for strip, positions in self._strips(items, is_plain):
            for at in positions:
                try:
                    value = call(strip[at])
                    if type(value) is expected_type:
                        values.append(value)
                    elif type(value) in scalars:
                        values.append(value)
                        expected_type, is_mixed = type(value), True
                    else:
                        if type(value) in call_shapes.UNFINISHED:  # as a lambda may return
                            value = call_shapes.finished(value)
                        values.append(snapshot(value))
                        is_mixed = True
                except NeedsMemory as held:
                    self._needs = held.size
                    return None
                except self._passes_through:
                    raise
                except BaseException as error:
                    # A closed gate gives a position beyond every strip, so `strip[at]` raised
                    # IndexError. Testing for it only here keeps that test out of every item.
                    if at == progress_page.CLOSED:
                        return None
                    results.add_fault(self._failed(error))
                    is_mixed = True
                finished[0] = at
        return None if is_mixed else expected_type

    def _is_plain(self) -> bool:
        """Tell whether the items that were read last need no work between them."""
        return not (self._task.needs_seeding or self._task.spec.timeout or self._should_recycle)

    def _strips(
        self, items: Sequence[Any], is_plain: bool
    ) -> Iterator[tuple[Sequence[Any], Iterable[int]]]:
        """Yield each strip of the items, with the positions in it to run."""
        page, start = self._page, self._results.next_index
        seq = self._seq_of(start)
        page.words[progress_page.STARTED_NS] = time.perf_counter_ns()
        page.publish(seq)
        page.words[progress_page.PHASE] = progress_page.RUNNING
        if page.is_revoked(seq):
            return
        for at in range(0, len(items), progress_page.STRIP):
            strip = items[at : at + progress_page.STRIP]
            if is_packed(strip):
                strip = _built(strip)
            if is_plain:
                page.publish(seq + at)
                yield strip, page.gate[: len(strip)]
            else:
                yield strip, self._with_preparation(strip, start + at, seq + at)

    def _raising_for(
        self, broken: dict[int, BaseException], usual: Callable[[Any], Any]
    ) -> Callable[[Any], Any]:
        """Wrap `usual` so that an item that could not be unpickled raises its error."""

        def call(item: Any) -> Any:
            if self._results.next_index in broken:
                raise broken[self._results.next_index]
            return usual(item)

        return call

    def _with_preparation(self, strip: Sequence[Any], start: int, seq: int) -> Iterator[int]:
        """Yield a strip's positions, and between them seed, time and check for recycling.

        Only some options need this work, so it is kept out of the common loop.
        """
        seed = self._task.seed if self._task.needs_seeding else None
        should_recycle, page = self._should_recycle, self._page
        words, gate, finished = page.words, page.gate, page.finished
        now, started = time.perf_counter_ns, progress_page.STARTED_NS
        needs_fence = HAS_WEAK_MEMORY_ORDER and self._task.spec.timeout
        for at, item in enumerate(strip):
            if seed:
                seed(start + at, item)
            # The time goes first, or the pool could time this item from the last one's start.
            words[started] = now()
            if needs_fence:
                progress_page.fence()
            if at:
                finished[0] = at - 1
            else:
                page.publish(seq)
            yield gate[at]
            if should_recycle and should_recycle():
                self.retiring = True
                yield progress_page.CLOSED

    def _note_failure(self, error: BaseException) -> None:
        if os.getpid() != self._pid:
            raise error  # in a child that the task forked, which is no worker
        if self._task.files:
            self._task.files.on_failure(error)

    def _failed(self, error: BaseException) -> ErrorRecord:
        self._note_failure(error)
        return self._describe(error)

    def _describe(self, error: BaseException) -> ErrorRecord:
        record = self._task.serializer.pack_error(error)
        if isinstance(error, SystemExit):  # Raised again as it is, it would end the caller quietly.
            message = f"the task called sys.exit({error.code!r})"
            return ErrorRecord("WorkerCrashedError", message, record.traceback)
        return record
