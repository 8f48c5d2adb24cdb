"""The item loop for a range of a `reduce`'s quick items, whose results are folded as they come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flexiq_mp._ipc import progress_page
from flexiq_mp._model.payloads import Block, FailedAttempt
from flexiq_mp._worker import call_shapes
from flexiq_mp._worker.folding import Total
from flexiq_mp._worker.item_loop import ItemLoop
from flexiq_mp._worker.memory_guard import NeedsMemory


class FoldLoop(ItemLoop):
    """Reports one total in place of all the results. It ends at the first item that fails.

    A failure of `combine` may leave the total half changed, so it ends the run.
    """

    _total: Total = ()
    _fault: FailedAttempt | None = None
    _block: Block | None = None

    def _run_blocks(self) -> None:
        batch, results, serializer = self._batch, self._results, self._task.serializer
        try:
            self._total = self._task.fold.start_of(batch.start)
            for block in batch.blocks:
                self._run_items(*self._read(block, results.next_index, batch.stop))
                assert block
                if results.next_index < block.stop or self.retiring:
                    break
            self._page.words[progress_page.PHASE] = progress_page.REPORTING
            if results.next_index > batch.start:
                payload = serializer.payload_of(self._total)._replace(is_total=True)
                self._block = Block(batch.start, results.next_index, batch.start, payload)
        except self._passes_through:
            raise
        except BaseException as error:
            self._fault, self.fatal = None, self._failed(error)

    def _run_items(self, items: Sequence[Any], broken: dict[int, BaseException]) -> None:
        task, results = self._task, self._results
        items, call = task.prepare(items)
        call = self._raising_for(broken, call) if broken else call
        is_plain = self._is_plain()
        finished = self._page.finished if is_plain else bytearray(1)
        count, unfinished = results.values.append, call_shapes.UNFINISHED
        fold, start, has_total = task.fold, self._batch.start, bool(self._total)
        *rivals, total = self._total or [None]
        combine, kind = fold.combine, None  # the class of total that `combine` is for
        try:
            for strip, positions in self._strips(items, is_plain):
                for at in positions:
                    try:
                        value = call(strip[at])
                        if type(value) in unfinished:
                            value = call_shapes.finished(value)
                    except NeedsMemory as held:
                        self._needs = held.size
                        return
                    except self._passes_through:
                        raise
                    except BaseException as error:
                        if at != progress_page.CLOSED:
                            self._fault = FailedAttempt(results.next_index, self._failed(error))
                        return
                    try:
                        if type(total) is kind:
                            total = combine(total, value)
                        elif has_total:
                            combine, kind = fold.combine_for(start, total, rivals), type(total)
                            total = combine(total, value)
                        elif begun := fold.begun_with(start, value):
                            total, has_total = begun[0], True
                    except Exception as error:
                        fold.note_place(error, results.next_index, total, value)
                        raise
                    count(None)
                    finished[0] = at
        finally:
            self._total = (*rivals, total) if has_total else ()

    def _take_results(self, *, final: bool) -> tuple[int, list[Block], list[FailedAttempt]]:
        if not final:  # The total is changing.
            return self._batch.start, [], []
        block, files = self._block, self._task.files
        blocks = [files.annotate(block) if files else block] if block else []
        faults = [self._fault] if self._fault else []
        return (block.stop if block else self._batch.start) + len(faults), blocks, faults
