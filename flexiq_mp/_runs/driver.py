"""`drive`, the one loop that feeds a run and reads its results, and its use for a map."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from queue import Empty
from typing import Any, Protocol

from flexiq_mp import _platform
from flexiq_mp._coordinator import commands
from flexiq_mp._coordinator.commands import ResultEvent
from flexiq_mp._coordinator.session import RunConfig, RunSession
from flexiq_mp._display import output
from flexiq_mp._display.progress import REFRESH_SECONDS, Bars
from flexiq_mp._formats.base import Source
from flexiq_mp._formats.files.contracts import Scan, Scanned
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._model.ranges import Span
from flexiq_mp._model.records import ItemChunk
from flexiq_mp._model.states import RunState
from flexiq_mp._platform import blobs, gil
from flexiq_mp._runs.read_ahead import ReadAhead, ResultReleaser
from flexiq_mp._runs.result_buffer import ResultBuffer, ResultCounter, Results
from flexiq_mp._runs.runtime import note_consumer
from flexiq_mp._runs.spec import ExecutionMode
from flexiq_mp._store import queries
from flexiq_mp._store.claims import Claim
from flexiq_mp.errors import FlexiqError, SerializationError, StoreError

_MIN_PORTION, _PORTION_GROWTH = 2_048, 3
_MIN_LISTED = 16_384
_BULK_SCALE = 3
_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_MIN_ROOM = 64 << 20


class Feeder(Protocol):
    """What `drive` needs of the side that gives a run its items."""

    def feed(self, *, has_result: bool) -> bool:
        """Send items if there is room for them. True if it should be asked again before a wait."""

    def expects_more(self) -> bool:
        """Whether any outcome is still to come."""

    def wait_seconds(self) -> float | None:
        """How long to wait for an event, before `feed` is called all the same."""

    def note(self, event: ResultEvent) -> None:
        """Hear of outcomes that have just joined the buffer."""


def drive(
    session: RunSession,
    buffer: ResultBuffer,
    feeder: Feeder,
    early_end: BaseException | None = None,
) -> Iterator[Results | DeadLetter]:
    """Feed a started run, and yield its outcomes until the feeder expects no more.

    If the run ends sooner, this raises its error, or else `early_end`.
    """
    events, must_wait, has_ended = session.events, False, False
    while True:
        gil.give_way()
        while must_wait or not events.empty():
            try:
                event: commands.Event | None = events.get(
                    timeout=feeder.wait_seconds() if must_wait else None
                )
            except Empty:
                break
            must_wait = False
            if isinstance(event, ResultEvent):
                buffer.add(event)
                feeder.note(event)
            elif isinstance(event, commands.InlineBatch):
                event.run()
                break  # Its outcome may be a reason to run no other.
            elif isinstance(event, commands.Ended):
                has_ended = True
        event = None  # It must not keep results alive while the consumer has its turn.
        has_result = buffer.has_next()
        has_fed = not has_ended and feeder.feed(has_result=has_result)
        must_wait = not (has_result or has_fed)
        if has_result:
            yield buffer.pop()
        elif must_wait and not feeder.expects_more():
            return
        elif has_ended:
            raise session.why_ended(early_end)


class Manager(Protocol):
    """What a driver needs of the `RunManager`."""

    @property
    def slots(self) -> int: ...

    @property
    def mode(self) -> ExecutionMode: ...

    def start(self, session: RunSession, config: RunConfig) -> None: ...

    def scan(self, scans: Iterable[Scan]) -> Iterator[Scanned]: ...

    def fail(self, claim: Claim, error: BaseException) -> None: ...

    def discard(self, key: int) -> None: ...

    def drop_now(self, claim: Claim) -> None: ...


class MapDriver:
    """Feeds a map from a source, on the thread that consumes its results.

    Call `start`, then `delivered` after each of `results`, and then `finish` or `abort`. A `lazy`
    one reads only so far ahead of its consumer, and a temporary store keeps nothing delivered.
    """

    def __init__(
        self,
        manager: Manager,
        session: RunSession,
        source: Source,
        name: str,
        bars: Bars,
        *,
        lazy: bool,
        keeps_all: bool = False,
    ) -> None:
        self.session = session
        self.source = source
        self.is_started = self.is_kept = False
        self.has_recorded_cause = False  # The error that ends the call is a stored dead letter's.
        self.deadline: float | None = None
        self.skipped = 0
        self.first_skipped: DeadLetter | None = None
        self._manager = manager
        self._name = name
        self._bars = bars
        self._lazy = lazy
        is_durable = session.claim.store.is_durable
        self._releaser = (
            None if is_durable or keeps_all else ResultReleaser(session, with_outcomes=lazy)
        )
        # So that `flexiq-mp resume` has all the items, they are stored early, and before a raise.
        self._stores_all = is_durable and source.is_in_memory and not lazy
        self._read_ahead = ReadAhead(counts_results=lazy)
        self._delivered = 0
        self._folds = self._has_promised_more = False
        self._source_error: Exception | None = None

    def start(
        self, config: RunConfig, *, ordered: bool = True, failures_first: bool = False
    ) -> None:
        session, source, store = self.session, self.source, self.session.claim.store
        done: list[Span] = []
        if held := store.unwritten.get(session.claim.run):
            node, is_sealed, plan = held.node, True, held.spec.nodes[0]
        else:
            node, done, is_sealed, plan = store.read(queries.map_progress, session.claim.run)
        self._read_ahead.group_size = plan.options.batch_size or 1
        self._folds = plan.folds
        self.buffer = (ResultCounter if plan.folds else ResultBuffer)(
            session, node, done, ordered=ordered, failures_first=failures_first
        )
        self.failure = source.failure_maker(store, node, self._name)
        self.is_started = self.is_kept = True
        if config.awaits_consumer:
            note_consumer(session)
        self._show_progress()
        if source.is_bulk:
            self._read_ahead.scale = _BULK_SCALE
            config = config._replace(batch_seconds=_BULK_SCALE * config.batch_seconds)
        self._manager.start(session, config)
        if source.is_exhausted and not is_sealed:
            self.add_items(ItemChunk(last=True))
        if self._stores_all and self._manager.mode.is_inline:  # There, to wait is to run items.
            while not source.is_exhausted:
                self._add_portion()
            self._wait_for_turn()

    def results(self, early_end: BaseException | None = None) -> Iterator[Results | DeadLetter]:
        return drive(self.session, self.buffer, self, early_end)

    def add_items(self, chunk: ItemChunk) -> None:
        if self._folds:
            self._has_promised_more = bool(chunk.blocks) and self.source.is_quick and not chunk.last
            chunk = chunk._replace(more_follows=self._has_promised_more)
        elif self.source.is_bulk and not chunk.last:
            chunk = chunk._replace(to_come=self.source.estimate_rest())
        self._read_ahead.note_items(chunk)
        if self.source.is_bulk and not chunk.reuse:
            self.session.send_when_needed(commands.AddItems(chunk))
        else:
            self.session.send(commands.AddItems(chunk))

    def delivered(self, start: int, count: int, *, failed: bool = False) -> None:
        self._delivered += count
        if self._releaser and self._folds:
            self._releaser.add_later(start, start + count, self._read_ahead.item_bytes)
        elif self._releaser and (self._lazy or not failed):  # A retry needs the item.
            self._releaser.add(start, start + count, is_large=self._read_ahead.has_large_values)

    def skip(self, letter: DeadLetter) -> None:
        """Pass over a failed item. It stays in the store, as the consumer never sees it."""
        self._delivered += 1
        self.skipped += 1
        self.first_skipped = self.first_skipped or letter

    def finish(self, summary: Mapping[str, Any] | None = None, *, keep: bool = False) -> None:
        """End the run. A temporary one is deleted, unless it has failures or is to be kept."""
        session = self.session
        self.is_kept = keep or bool(self.buffer.failed)
        must_record = self.is_kept or session.claim.store.is_durable
        output.flush()
        self._close()
        if self.is_kept and self._releaser:
            self._releaser.flush()
        # Workers let go of a run's files when it ends, and the program may delete them next.
        must_wait = must_record or _platform.PINS_OPEN_FILES
        session.send(commands.Finish(summary, must_record), urgent=must_wait)
        if self._folds and self._manager.mode.is_inline and not session.has_ended:
            session.run_inline_batches()
        if must_wait:
            session.wait()
        if not must_record:
            self._manager.discard(session.claim.run)
        elif session.error:
            raise session.error

    def abort(self, error: BaseException) -> None:
        """Stop the run because of an error. What had finished is kept, for a retry."""
        if self._releaser and self._lazy and self.session.coordinator:
            self._releaser.flush()  # so that a retry gives just what was not delivered
        if isinstance(error, Exception) and not isinstance(error, BrokenPipeError):
            self.session.stop(RunState.FAILED, None if self.has_recorded_cause else error)
        else:
            self.session.stop(RunState.INTERRUPTED)
        self._close()
        output.flush(0.5)
        self.is_kept &= bool(self.skipped) or not isinstance(error, GeneratorExit)
        if not self.is_kept:
            self._manager.discard(self.session.claim.run)

    def drop_if_disk_is_full(self, error: BaseException) -> bool:
        """Delete an aborted temporary run now, if to keep it would leave no room for any other."""
        if not self._has_filled_temporary_folder(error):
            return False
        self._manager.drop_now(self.session.claim)
        self.buffer.clear()
        while not self.session.events.empty():
            self.session.events.get()
        if isinstance(error, FlexiqError):  # The caller may keep the error, and so its frames.
            import traceback

            traceback.clear_frames(error.__traceback__)
        with contextlib.suppress(Exception):  # A frozen dataclass takes no note.
            error.add_note(
                "flexiq-mp: the temporary folder is full, so finished results were dropped. Set"
                " TMPDIR to a larger disk, or pass store= to keep them there"
            )
        return True

    # As a `Feeder`.

    def feed(self, *, has_result: bool) -> bool:
        has_fed = self._feed(has_result=has_result)
        if self._has_promised_more and not has_fed:
            self.add_items(ItemChunk())
        return has_fed

    def _feed(self, *, has_result: bool) -> bool:
        self._show_progress()
        source = self.source
        if source.is_exhausted or self._source_error:
            return False
        if self._stores_all:
            # A failure ends the call, so it waits until all the items are stored.
            while not source.is_exhausted and (self.buffer.failed or not has_result):
                self._add_portion()
                if not self.buffer.failed:
                    break
            return True
        if has_result and not source.is_quick:
            return False
        behind = self._delivered if self._lazy else self.buffer.settled
        room = self._read_ahead.room(source.position - behind, self._manager.slots)
        try:
            if room and source.is_in_memory and not self._lazy:
                # Its reads are bounded by bytes. Each short block would repeat what items share.
                room = max(room, _MIN_LISTED)
            if room:
                source.read_portion(room, self.add_items)
        except Exception as error:
            if not self._lazy:
                raise
            self._source_error = error  # The results of earlier items come first.
        return bool(room)

    def expects_more(self) -> bool:
        # After an error in the input, its last group will never be whole.
        stranded = self.source.position % self._read_ahead.group_size if self._source_error else 0
        if self._delivered < self.source.position - stranded:
            return True
        if self._source_error:
            raise self._source_error
        return not self.source.is_exhausted

    def wait_seconds(self) -> float | None:
        if self.deadline is None:
            return REFRESH_SECONDS if self._bars.is_on else None
        left = self.deadline - time.monotonic()
        if left <= 0 and self.session.events.empty():
            raise TimeoutError
        return max(0.0, left)

    def note(self, event: ResultEvent) -> None:
        self._read_ahead.note_results(event, self.buffer.stored_result_bytes)

    def _add_portion(self) -> None:
        """Send more of a list. Portions grow, and each waits for a turn of the coordinator.

        Pickling holds the GIL. The coordinator would wait 5 ms for it after every system call,
        and the workers would idle.
        """
        self._wait_for_turn()
        self.source.read(max(_MIN_PORTION, _PORTION_GROWTH * self.source.position), self.add_items)

    def _wait_for_turn(self) -> None:
        self.session.ask(commands.TakeTurn())

    def _show_progress(self) -> None:
        if self._bars.is_on:
            buffer = self.buffer
            self.source.show_progress(self._bars, self._name, buffer.settled, buffer.failed)

    def _close(self) -> None:
        if self.is_started:
            self._show_progress()
        self._bars.close()
        self.source.close()

    def _has_filled_temporary_folder(self, error: BaseException) -> bool:
        store, has_ended = self.session.claim.store, self.is_started and self.session.has_ended
        if store.is_durable or not has_ended or not isinstance(error, Exception):
            return False
        if isinstance(self.session.error, StoreError):
            return True
        # It may come from a worker, so there is only its text to go by.
        if isinstance(error, SerializationError) and any(
            os.strerror(number) in str(error) for number in _NO_ROOM
        ):
            return True
        room = blobs.temporary_room()
        with contextlib.suppress(StoreError):
            return room < _MIN_ROOM and room < store.read(queries.size)
        return True
