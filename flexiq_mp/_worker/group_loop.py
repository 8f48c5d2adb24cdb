"""The item loop for a function with a `batch_size`, which takes a group of items in each call."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from itertools import repeat
from typing import Any

from flexiq_mp._ipc import progress_page
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._worker.call_shapes import finished
from flexiq_mp._worker.item_loop import ItemLoop
from flexiq_mp._worker.memory_guard import NeedsMemory
from flexiq_mp.errors import OptionError


class GroupLoop(ItemLoop):
    """Calls the function on each group, and on the halves of one that raises.

    The pool takes back only whole groups, and halves one whose worker dies or overruns.
    """

    def _run_blocks(self) -> None:
        batch, page, start = self._batch, self._page, self._batch.start
        assert batch.groups
        while start < batch.stop and not (self.retiring or self.fatal or self._needs):
            stop = min(batch.stop, batch.groups.around(start)[1])
            page.publish(self._seq_of(start))
            if page.is_revoked(self._seq_of(start)):
                return
            self._run_group(start, stop)
            for _ in range(start, stop) if self._should_recycle else ():
                self.retiring |= bool(self._should_recycle and self._should_recycle())
            start = stop

    def _run_group(self, start: int, stop: int) -> None:
        task, words = self._task, self._page.words
        # Each half reads its items anew, since the call that failed may have changed them.
        read = [
            self._read(block, max(start, block.start), stop)
            for block in self._batch.blocks
            if block and block.start < stop and start < block.stop
        ]
        pieces = [items for items, _ in read]
        words[progress_page.STARTED_NS] = time.perf_counter_ns()
        self._page.publish(self._seq_of(start))
        words[progress_page.PHASE] = progress_page.RUNNING
        try:
            for _, broken in read:
                for at in broken.keys() & range(start, stop) if broken else ():
                    raise broken[at]
            if task.memory_guard:
                task.memory_guard.check(item for items in pieces for item in items)
            values = self._call(pieces, start)
        except NeedsMemory as held:
            self._needs = held.size
            return
        except self._passes_through:
            raise
        except BaseException as error:
            self._note_failure(error)
            if stop - start == 1:
                self._results.add_fault(self._describe(error))
                return
        else:
            self._record(pieces, values, stop - start)
            return
        middle = (start + stop) // 2
        self._run_group(start, middle)
        if not (self.fatal or self._needs):
            self._run_group(middle, stop)

    def _call(self, pieces: list[Any], start: int) -> Any:
        task, first = self._task, pieces[0]
        items = first.as_batch(pieces[1:]) if is_packed(first) else [i for p in pieces for i in p]
        if task.needs_seeding:
            task.seed(start, items)
        with task.files.group(pieces) if task.files else nullcontext():
            batch = _columns(items) if task.spec.kind == "starmap" else items
            return _listed(finished(task.call(batch)))

    def _record(self, pieces: list[Sequence[Any]], values: Any, count: int) -> None:
        if type(values) is not list or len(values) != count:
            # Halving would hide this: a function that sums its batch is right for one item.
            what = f"{len(values):,}" if type(values) is list else f"a {type(values).__name__}"
            error = OptionError(
                f"with batch_size, {self._task.spec.step} must return a list, an array or a frame"
                f" with one result for each item: it got {count:,} and returned {what}"
            )
            self.fatal = self._describe(error)
            return
        task, results = self._task, self._results
        snapshot = task.flattener.freeze if task.flattener else task.snapshot
        for task.ready_result, (call, argument) in zip(values, self._calls(pieces), strict=True):
            try:
                value = call(argument) if call else task.ready_result
                results.values.append(snapshot(value))
            except Exception as error:
                results.add_fault(self._describe(error))
        task.ready_result = None

    def _calls(self, pieces: list[Sequence[Any]]) -> Iterator[tuple[Any, Any]]:
        """Yield for each item what the adapter calls, and on what, to finish the item's result."""
        adapter = self._task.adapter
        for items in pieces:
            # The results are there, so the items need not be built again.
            given = items if adapter and adapter.skips_some(items) else range(len(items))
            arguments, call = adapter.prepare(given) if adapter else (given, None)
            yield from zip(repeat(call), arguments)


def _columns(items: Iterable[Any]) -> Any:
    """Turn the arguments of several calls into one list for each parameter."""
    items = list(items)
    if not isinstance(items[0], Mapping):
        return [list(column) for column in zip(*items, strict=True)]
    if any(item.keys() != items[0].keys() for item in items):
        raise OptionError("the items of one batch have different keys")
    return {key: [item[key] for item in items] for key in items[0]}


def _listed(returned: Any) -> Any:
    """Return a batch's results as a list, or else what was returned. A frame gives its records."""
    if hasattr(returned, "to_pylist"):  # Arrow
        return returned.to_pylist()
    if hasattr(returned, "to_dicts"):  # polars
        return returned.to_dicts()
    if hasattr(returned, "columns") and hasattr(returned, "to_dict"):  # pandas
        return returned.to_dict("records")
    is_listable = isinstance(returned, Iterable) and getattr(returned, "ndim", 1) != 0
    is_one_value = isinstance(returned, str | bytes | bytearray | Mapping | Set)
    return list(returned) if is_listable and not is_one_value else returned
