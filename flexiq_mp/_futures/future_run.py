"""One open-ended run whose items are futures, and the thread that delivers their results."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from flexiq_mp._coordinator.commands import (
    AddItems,
    HasStarted,
    ReportWithdrawn,
    ResultEvent,
    Wake,
    Withdraw,
)
from flexiq_mp._display import output
from flexiq_mp._futures.function_cache import FunctionCache
from flexiq_mp._futures.future import Future
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.ranges import Span
from flexiq_mp._model.records import ItemChunk
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import Latch
from flexiq_mp._runs.driver import drive
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.read_ahead import ResultReleaser
from flexiq_mp._runs.result_buffer import ResultBuffer, Results
from flexiq_mp._runs.spec import RunBuilder, announce_any_missed_seed
from flexiq_mp.errors import NotRunError, SerializationError


class FutureRun:
    """An open-ended run, each of whose items is a call that brings its own function.

    Any thread may submit, under `_lock`. A thread of its own sends the calls on in blocks, and
    settles their futures; it is the run's `Feeder`.
    """

    def __init__(self, manager: RunManager, batch_seconds: float) -> None:
        builder = RunBuilder(manager.mode, None).for_calls()
        config = builder.config(
            wants_results=True, awaits_consumer=True, batch_seconds=batch_seconds
        )
        self.function_cache = FunctionCache(builder.serializer, config.environment)
        self.futures: dict[int, Future] = {}
        self.is_open = True
        self._manager, self._world = manager, builder.serializer.world
        self._lock = threading.RLock()
        self._unsent: list[object] = []
        self._blocks: list[Block] = []  # cut, and not yet sent
        self._cut = 0
        self._is_done = Latch()
        self._thread = threading.Thread(target=self._main, name="flexiq-mp-futures", daemon=True)
        with manager.open(builder, None, "error", 0) as self.session:
            self._releaser = ResultReleaser(self.session, with_outcomes=True)
            self._buffer = ResultBuffer(self.session, ordered=False)
            manager.start(self.session, config)
            self._thread.start()

    def submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future | None:
        """None if this run takes no more, or not until `is_current` has said so."""
        with self._lock:
            if not self.is_open or self.function_cache.may_be_stale():
                return None
            try:
                item = self.function_cache.snapshot(fn, args, kwargs)
            except SerializationError as error:
                future = Future()
                future.set_exception(error)
                return future
            if self.function_cache.has_grown and self._missed_a_change():
                return None
            if not self._unsent:  # Later submissions join this one until the thread gets to it.
                self.session.events.put(Wake())
            # The list decides the index, and goes last, so that Ctrl-C leaves the two in step.
            future = self._new_future(self._cut + len(self._unsent))
            self._unsent.append(item)
        return future

    def submit_together(
        self, fn: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[concurrent.futures.Future[Any]] | None:
        with self._lock:
            if not self.is_open or self.function_cache.may_be_stale():
                return None
            self._cut_unsent()
            blocks = self.function_cache.blocks(fn, calls, self._cut)
            if self.function_cache.has_grown and self._missed_a_change():
                return None
            futures = [self._new_future(index) for index in range(self._cut, blocks[-1].stop)]
            self.session.events.put(Wake())
            self._blocks, self._cut = self._blocks + blocks, blocks[-1].stop
        return [*futures]

    def _missed_a_change(self) -> bool:
        announce_any_missed_seed(self._manager.mode, self._world)
        return self.function_cache.missed_a_change()

    def is_current(self) -> bool:
        with self._lock:
            self.send()
            return (
                self.is_open
                and not self.function_cache.is_full
                and not self.function_cache.is_stale()
            )

    def close(self) -> None:
        """Take no more, and end once all is delivered. Takes no lock, as finalizers call it."""
        self.is_open = False
        self.session.events.put(Wake())

    @property
    def is_calling_back(self) -> bool:
        return self._thread is threading.current_thread()

    def join(self) -> None:
        if self._thread.is_alive() and not self.is_calling_back:
            self._is_done.wait()

    def cancel(self, start: int = 0, stop: int = sys.maxsize) -> None:
        with self._lock:
            self.send()
            try:
                spans = self.session.ask(Withdraw(start, stop)) or ()
            except BaseException:  # Ctrl-C lost the answer, and those futures would never settle.
                self.session.send(ReportWithdrawn(start, stop))
                raise
        self._set_cancelled(spans)
        self.session.events.put(Wake())  # That may have been the last one.

    def has_started(self, index: int) -> bool:
        return bool(self.session.ask(HasStarted(index)))

    def send(self) -> None:
        with self._lock:
            self._cut_unsent()
            if self._blocks:
                chunk = ItemChunk(self._blocks, False, self.function_cache.take_definitions())
                self._blocks = []
                self.session.send(AddItems(chunk))

    def _cut_unsent(self) -> None:
        if self._unsent:
            blocks = list(self.session.serializer.blocks(self._unsent, self._cut, snapshots=True))
            self._blocks, self._unsent, self._cut = self._blocks + blocks, [], blocks[-1].stop

    def _new_future(self, index: int) -> Future:
        future = self.futures[index] = Future()
        future._run, future._index = self, index
        return future

    def _take(self, index: int) -> Future | None:
        if future := self.futures.pop(index, None):
            future._run = None
        return future

    def _main(self) -> None:
        try:
            for piece in drive(self.session, self._buffer, self):
                self._settle(piece)
                del piece  # A result is its future's alone.
            self.session.stop(RunState.COMPLETED)
        except BaseException as error:  # such as a callback's SystemExit, or a full disk
            # This does nothing if the run's own end was the error.
            self.session.stop(RunState.FAILED, NotRunError(f"delivering results failed: {error!r}"))
        try:
            with self._lock:
                self.is_open = False
            for future in filter(None, map(self._take, list(self.futures))):
                future.set_exception(self.session.why_ended())
            self._manager.discard(self.session.claim.run)
        finally:
            self._is_done.set()

    # As a `Feeder`.

    def feed(self, *, has_result: bool) -> bool:
        self.send()
        if not (has_result or self.futures):  # Keep nothing of the calls that are done.
            self._buffer.forget()
            self._releaser.flush()
            with self._lock:
                self.function_cache.forget()
        return False

    def expects_more(self) -> bool:
        with self._lock:
            return self.is_open or bool(self.futures)

    def wait_seconds(self) -> None:
        return None

    def note(self, event: ResultEvent) -> None:
        output.flush()
        self._set_cancelled(event.withdrawn)

    def _set_cancelled(self, spans: Sequence[Span]) -> None:
        with self._lock:
            cancelled = [self._take(index) for span in spans for index in range(*span)]
        for future in filter(None, cancelled):
            future._set_cancelled()

    def _settle(self, piece: Any) -> None:
        if isinstance(piece, Results):
            self._releaser.add(piece.start, piece.start + len(piece.values))
            for index, value in enumerate(piece.values, piece.start):
                if future := self._take(index):
                    future.set_result(value)
        else:
            self._releaser.add(piece.at, piece.at + 1)
            if future := self._take(piece.at):
                future.set_exception(self.session.serializer.load_error(piece.error))
