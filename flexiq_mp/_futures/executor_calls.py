"""An executor's `submit` and `map`. Nothing could resume them, so their store is temporary."""

from __future__ import annotations

import concurrent.futures
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeVar

from flexiq_mp import _platform
from flexiq_mp._coordinator.commands import Withdraw
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._display import output
from flexiq_mp._display.progress import Bars
from flexiq_mp._formats.iterables import source_of
from flexiq_mp._futures.future import Future
from flexiq_mp._futures.future_run import FutureRun
from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.records import NodeKind
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import WeakBag
from flexiq_mp._runs.driver import MapDriver
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.result_buffer import Results
from flexiq_mp._runs.spec import RunBuilder
from flexiq_mp._scheduling.sizing import TARGET_SECONDS

T = TypeVar("T")

_LOOK_EVERY_SECONDS = 0.1
_LOOKING_SHARE = 0.05
_unfinished: WeakBag[FutureRun | RunSession] = WeakBag()  # of all executors


class Futures:
    """Keeps one `FutureRun` open for submissions, and starts another when that one is stale."""

    def __init__(self, manager: RunManager, batch_seconds: float = TARGET_SECONDS) -> None:
        assert manager.runtime
        self._runtime = manager.runtime
        self._is_inline = manager.runtime.is_inline
        self._manager = manager
        self._batch_seconds = batch_seconds
        self._maps: WeakBag[RunSession] = WeakBag()
        self._lock = threading.RLock()
        self._run: FutureRun | None = None
        self._runs: WeakBag[FutureRun] = WeakBag()
        self._next_look = 0.0

    def submit(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> concurrent.futures.Future[Any]:
        if self._is_inline:
            return self._run_now(functools.partial(fn, **kwargs), args)
        return self._on_current_run(FutureRun.submit, fn, args, kwargs)

    def submit_together(
        self, fn: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[concurrent.futures.Future[Any]]:
        """Calls that are pickled as one, so that what they share travels once."""
        return self._on_current_run(FutureRun.submit_together, fn, calls)

    def map(
        self,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        timeout: float | None,
        *,
        is_submit: bool = False,
    ) -> Iterator[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._run:
            self._run.send()  # Earlier submissions go first.
        is_star = len(iterables) != 1
        kind = NodeKind.STARMAP if is_star else NodeKind.MAP
        builder = RunBuilder(self._manager.mode, None)
        builder.serializer.streams.is_for_futures = is_submit
        builder.for_map(fn, TaskOptions(), kind)
        items = zip(*iterables, strict=False) if is_star else iterables[0]
        manager, source = self._manager, source_of(builder.serializer, False, items)
        is_inline = self._runtime.is_inline  # There, `start` returns only when the run has ended.
        with manager.open(builder, source, "error", None if is_inline else 0) as session:
            driver = MapDriver(manager, session, source, "", Bars(False), lazy=True, keeps_all=True)
            driver.deadline = deadline
            driver.start(builder.config(wants_results=True))
            manager.discard(session.claim.run)
            if not is_inline:
                source.drain(driver.add_items)
        self._maps.add(session)
        _unfinished.add(session)
        return _values_of(driver)

    def close(self, *, cancel: bool) -> None:
        runs = self._runs.members()
        for run in runs:
            run.close()
        if cancel:
            for run in runs:
                run.cancel()
            for session in self._maps.members():
                _withdraw_all(session)

    def interrupt(self) -> None:
        """Stop the submitted calls, running or not."""
        for run in self._runs.members():
            run.session.stop(RunState.INTERRUPTED)

    @property
    def is_calling_back(self) -> bool:
        return any(run.is_calling_back for run in self._runs.members())

    def join(self) -> None:
        for run in self._runs.members():
            run.join()

    def _on_current_run(self, submit: Callable[..., T | None], *what: Any) -> T:
        with self._lock:
            while True:
                self._runtime.check()
                run = self._run
                is_busy = run and run.futures and time.perf_counter() < self._next_look
                if is_busy and (submitted := submit(run, *what)):
                    return submitted
                if submitted := self._submit_after_stale_check(submit, *what):
                    return submitted

    def _submit_after_stale_check(self, submit: Callable[..., T | None], *what: Any) -> T | None:
        began, run = time.perf_counter(), self._run
        if run and not run.is_current():
            run.close()
            run = None
        if run is None:
            run = self._run = FutureRun(self._manager, self._batch_seconds)
            self._runs.add(run)
            _unfinished.add(run)
            if self._runtime.is_closed:  # A shutdown on another thread may have missed it.
                run.close()
        submitted = submit(run, *what)
        now = time.perf_counter()
        self._next_look = now + max(_LOOK_EVERY_SECONDS, (now - began) / _LOOKING_SHARE)
        return submitted

    def _run_now(
        self, fn: Callable[..., Any], args: tuple[Any, ...]
    ) -> concurrent.futures.Future[Any]:
        results = self.map(functools.partial(_apply, fn), ([args],), None, is_submit=True)
        future = Future()
        try:
            future.set_result(next(results))
        except Exception as error:
            future.set_exception(error)
        return future


def _values_of(driver: MapDriver) -> Iterator[Any]:
    is_complete = False
    try:
        for piece in driver.results(concurrent.futures.CancelledError()):
            output.flush()
            if not isinstance(piece, Results):
                raise driver.session.serializer.load_error(piece.error)
            driver.delivered(piece.start, len(piece.values))
            if type(piece.values) is not list:  # packed integers
                yield from piece.values
                continue
            values = deque(piece.values)
            del piece  # A result that has been yielded is the caller's alone.
            yield from map(deque.popleft, repeat(values, len(values)))
        is_complete = True
    finally:
        if not is_complete:
            _withdraw_all(driver.session)


def _apply(fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    return fn(*args)


def _withdraw_all(session: RunSession) -> None:
    """Cancel what has not started, and let the rest finish."""
    session.send(Withdraw(0, sys.maxsize))


def _finish_everything() -> None:
    """As in `concurrent.futures`, a program does not exit before its futures are done."""
    while pending := _unfinished.take_all():
        for each in pending:
            if isinstance(each, RunSession):
                each.wait()
            else:
                each.close()
                each.join()


_platform.at_exit(_platform.ExitStage.FINISH_FUTURES, _finish_everything)
_platform.at_fork(after_in_child=_unfinished.take_all)
