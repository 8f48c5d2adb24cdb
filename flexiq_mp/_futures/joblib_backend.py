"""Runs the batches of one call of a `joblib.Parallel`. `flexiq_mp.joblib` has joblib's hooks.

Each batch is cut into *pieces*, and each piece is a future. The engine can then move a piece to
an idle worker, and repeats only that piece after a crash.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from flexiq_mp._futures.executor_calls import Futures
from flexiq_mp._ipc.messages import THREAD_LIMITS, Limits
from flexiq_mp._model.options import check_initializer, check_optional_integer
from flexiq_mp._pool.local import LocalPool, thread_share
from flexiq_mp._pool.protocol import Batch
from flexiq_mp._runs.default import IDLE_SECONDS, default_manager
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.runtime import Runtime
from flexiq_mp._runs.spec import Initializer
from flexiq_mp._store.database import Store
from flexiq_mp._worker.calls import call_joblib_piece

Callback = Callable[[Future[Any]], None]

BATCH_SECONDS = 0.3  # Longer than usual: nothing is stored, and joblib takes only whole batches.
_MAX_WAIT_SECONDS = 0.5


class _FixedThreadsPool(LocalPool):
    """A pool whose workers' thread count overrides the caller's environment, as joblib's does."""

    def __init__(self, size: int, threads: int) -> None:
        super().__init__(size)
        self._variables = dict.fromkeys(THREAD_LIMITS, str(threads))

    def send(self, slot: int, batch: Batch) -> None:
        spec = batch.job.spec
        given = spec.context.environment or {}
        if not self._variables.items() <= given.items():
            context = spec.context._replace(environment={**given, **self._variables})
            batch.job.spec = spec._replace(context=context)
        super().send(slot, batch)


class _CustomPool:
    """Workers with an initializer or a thread count, which other calls must not inherit.

    The latest pool stays warm for calls with the same options. Others close with their last call.
    """

    _latest: _CustomPool | None = None
    _lock = threading.RLock()

    def __init__(
        self, key: object, workers: int, threads: int | None, initializer: Initializer | None
    ) -> None:
        pool = LocalPool(workers) if threads is None else _FixedThreadsPool(workers, threads)
        self._key = key
        self._runtime = Runtime(
            pool, limits=Limits(thread_share(workers)), idle_seconds=IDLE_SECONDS
        )
        self.manager = RunManager(Store(), self._runtime, initializer)
        weakref.finalize(self, self._runtime.close, interrupt=False, wait=False).atexit = False

    @classmethod
    def for_options(
        cls, workers: int, threads: int | None, options: Mapping[str, Any]
    ) -> _CustomPool | None:
        """Return a pool with these options, or None if the shared pool will do."""
        threads = check_optional_integer("inner_max_num_threads", threads, 1)
        fn = options.get("initializer")
        arguments = check_initializer(fn, options.get("initargs", ()))
        if fn is None and threads is None:
            return None
        initializer = None if fn is None else Initializer(fn, arguments)
        pickles = initializer and ([*initializer.payloads.values()], initializer.definitions)
        key = workers, threads, pickles
        with cls._lock:
            if not (cls._latest and cls._latest._can_serve(key)):
                cls._latest = cls(key, workers, threads, initializer)
            return cls._latest

    def _can_serve(self, key: object) -> bool:
        coordinator = self._runtime.coordinator
        return self._key == key and coordinator is not None and coordinator.is_usable


class JoblibCall:
    """One call of a `Parallel`: submits its batches, and runs joblib's callback for each.

    The callback reads more input, which may be the output of another call. So each call has its
    own `Futures`, and with them its own thread for callbacks.
    """

    def __init__(
        self,
        workers: int,
        threads: int | None,
        options: Mapping[str, Any],
        nested: tuple[Any, int | None],
    ) -> None:
        """`nested` is the backend and the `n_jobs` for any `Parallel` inside a task."""
        self.workers = workers
        self._threads = threads
        self._options = options
        self._nested = nested
        self._pool: _CustomPool | None = None  # held, so that it stays open
        self._futures: Futures | None = None
        self._changed = threading.Condition()  # guards the rest
        self._is_aborted = self._has_failed = False
        self._submitted = self._finished = self._running_callbacks = 0

    def submit(self, tasks: list[Any], piece_count: int, callback: Callback) -> Future[Any]:
        """Submit a batch of `(function, args, kwargs)`. The future gives their results."""
        try:
            futures = self._futures or self._start()
            pieces = [(self._nested, *piece) for piece in _cut(tasks, piece_count)]
            batch = _gather(futures.submit_together(call_joblib_piece, pieces))
            if self._is_aborted:  # on another thread, which may have missed these pieces
                futures.interrupt()
        except Exception as error:  # If this is a callback's thread, nobody would see it raised.
            batch = Future()
            batch.set_exception(error)
        with self._changed:
            self._submitted += 1
        batch.add_done_callback(partial(self._run_callback, callback))
        return batch

    def wait(self) -> None:
        """Wait for the last result or the first error, which saves joblib's polling for them.

        joblib tells a backend nothing of an error in the input, but submits no more after one.
        So this also returns when no batch has been submitted for a while.
        """
        with self._changed:
            submitted = 0
            while submitted < self._submitted:
                submitted = self._submitted
                if self._changed.wait_for(self._has_ended, _MAX_WAIT_SECONDS):
                    return

    def close(self) -> None:
        if self._futures:
            self._futures.close(cancel=False)

    def abort(self) -> None:
        """Stop the work, and see that no callback runs into the `Parallel`'s next call."""
        with self._changed:
            self._is_aborted = True
        if self._futures:
            self._futures.interrupt()
        # A callback that takes longer is reading input, and joblib's next call waits for that.
        with self._changed:
            self._changed.wait_for(lambda: not self._running_callbacks, _MAX_WAIT_SECONDS)

    def _has_ended(self) -> bool:
        return self._has_failed or self._finished == self._submitted

    def _start(self) -> Futures:
        self._pool = _CustomPool.for_options(self.workers, self._threads, self._options)
        manager = self._pool.manager if self._pool else default_manager(self.workers)
        self._futures = Futures(manager, BATCH_SECONDS)
        return self._futures

    def _run_callback(self, callback: Callback, batch: Future[Any]) -> None:
        with self._changed:
            if self._is_aborted:
                return
            self._running_callbacks += 1
        try:
            callback(batch)  # It takes joblib's lock, so ours must not be held.
        finally:
            with self._changed:
                self._running_callbacks -= 1
                self._finished += 1
                self._has_failed |= batch.exception() is not None
                if self._is_aborted or self._has_ended():
                    self._changed.notify_all()


def _cut(tasks: list[Any], count: int) -> list[tuple[Any, list[Any]]]:
    """Cut tasks into at most `count` pieces, each a `fn` and `calls` for `call_joblib_piece`."""
    # Calls of one function without keywords pickle in half the time as a list of arguments.
    common = tasks[0][0]
    calls = [args for fn, args, kwargs in tasks if fn is common and not kwargs]
    if len(calls) < len(tasks):
        common, calls = None, tasks
    size = math.ceil(len(calls) / count)
    return [(common, calls[start : start + size]) for start in range(0, len(calls), size)]


def _gather(pieces: list[Future[Any]]) -> Future[Any]:
    """Return a future of all the pieces' results in one list, or of the first error."""
    batch: Future[Any] = Future()
    unfinished = set(pieces)
    lock = threading.Lock()  # A piece that is done already reports on the submitting thread.

    def on_done(piece: Future[Any]) -> None:
        error = piece.exception()
        with lock:
            if piece not in unfinished:  # Another piece has failed.
                return
            unfinished.remove(piece)
            if unfinished and error is None:
                return
            unfinished.clear()
        if error is None:
            batch.set_result([result for each in pieces for result in each.result()])
        else:
            batch.set_exception(error)
        pieces.clear()  # Each refers to this function, so its results would stay in a cycle.

    for piece in list(pieces):
        piece.add_done_callback(on_done)
    return batch
