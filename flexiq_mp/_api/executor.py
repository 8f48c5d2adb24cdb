"""The executor: a pool of its own, with a throttle in front."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from flexiq_mp import _platform
from flexiq_mp._api.client import BaseClient, Managers
from flexiq_mp._coordinator.commands import StopIdleWorkers
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._model.options import (
    DEFAULT_QUEUE,
    Throttle,
    check_initializer,
    check_integer,
    check_name,
    check_optional_integer,
)
from flexiq_mp._model.states import RunState
from flexiq_mp._model.status import Stats
from flexiq_mp._pool.local import LocalPool, thread_share, worker_count
from flexiq_mp._pool.protocol import Pool
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.runtime import Runtime
from flexiq_mp._runs.spec import Initializer
from flexiq_mp._store.database import Store, StorePath, check_creatable
from flexiq_mp.errors import OptionError
from flexiq_mp.stored import public

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from flexiq_mp._futures.executor_calls import Futures

P = ParamSpec("P")
T = TypeVar("T")


@public
class Executor(BaseClient, concurrent.futures.Executor):
    """A pool of worker processes of its own, with a throttle in front and a store behind.

    It runs maps, workflows and CSV jobs in the background, and stands in for
    `concurrent.futures.ProcessPoolExecutor`. Leaving its `with` block waits for all runs. If an
    exception is leaving it, they are interrupted.

    Options:
        store: The SQLite file that records its runs. Without one, runs that have a `run_id` go to
            the default store, and others leave nothing on disk.
        workers: How many processes. By default one for each usable CPU; 0 runs tasks on the
            calling thread, and -1 or less counts back from the usable CPUs. `max_workers` means
            the same, but must be positive.
        throttle: A `Throttle`, which limits how many tasks run and wait.
        queues: A `Throttle` for each queue that is to have its own, by name.
        pool: Another pool to run on, such as `flexiq_mp.dask.DaskPool`.
        initializer: Called with `initargs` once in each worker. Tasks see what it sets.
        max_tasks_per_child: Replace a worker after so many items.
        max_worker_memory: Replace a worker between items, once it has so many resident bytes.
        mp_context: Accepted and ignored, as workers are always fresh interpreters.

    Example:
        import flexiq_mp as fq

        with fq.Executor("jobs.db", workers=2) as executor:
            run = executor.submit_map(abs, [-1, -2], run_id="sizes")
            future = executor.submit(pow, 2, 10)
            print(run.result(), future.result())  # [1, 2] 1024
    """

    def __init__(
        self,
        store: StorePath | None = None,
        *,
        workers: int | None = None,
        throttle: Throttle | None = None,
        queues: Mapping[str, Throttle] | None = None,
        pool: Pool | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        max_worker_memory: int | None = None,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
    ) -> None:
        # It is only checked: workers are fresh interpreters, whatever its start method.
        if mp_context is not None and not hasattr(mp_context, "get_start_method"):
            raise OptionError(f"mp_context must be a multiprocessing context, not {mp_context!r}")
        if isinstance(store, int):
            raise OptionError(f"the first argument is the store: write Executor(workers={store})")
        throttles = _throttles(throttle, queues)
        size = _pool_size(_workers(workers, max_workers, pool), throttles)
        limits = Limits(
            thread_share(size),
            check_optional_integer("max_tasks_per_child", max_tasks_per_child, 1),
            check_optional_integer("max_worker_memory", max_worker_memory, 1),
        )
        arguments = check_initializer(initializer, initargs)
        is_inline = not (pool or size)
        reads: dict[Any, Any] = {}
        pickled = functools.cache(
            lambda: initializer and Initializer(initializer, arguments, reads=reads)
        )
        if not is_inline or store is not None:
            pickled()  # What cannot be pickled is refused now.

        def initializer_for(is_durable: bool) -> Initializer | None:
            # Inline, only a stored run needs it, for another process to resume.
            return pickled() if is_durable or not is_inline else None

        if is_inline and initializer is not None:
            from flexiq_mp._worker.inline_initializer import run_noting_reads

            reads |= run_noting_reads(initializer, arguments)
        runtime = Runtime(pool or (LocalPool(size) if size else None), throttles, limits)
        self._closer = _Closer(runtime, Managers(runtime, initializer_for))
        try:
            super().__init__(store, self._closer.managers)
            if self.path:
                check_creatable(self.path)
        except BaseException:
            runtime.close(interrupt=False, wait=True)
            raise
        self._runtime = runtime
        self._lock = threading.RLock()
        self._max_workers = max(1, size)  # Libraries such as Dask size their work by this.
        weakref.finalize(self, self._closer.let_go).atexit = False

    def stats(self) -> Stats:
        """Return how many requests are waiting, and what each parent of the throttle is doing."""
        return self._runtime.stats()

    def serve(
        self,
        *,
        drain: bool = False,
        on_end: Callable[[str, RunState, str | None], object] | None = None,
    ) -> None:
        """Run what clients submit to the store, as `flexiq-mp worker` does, until interrupted.

        Options:
            drain: Return once no submitted run is left, here or with another worker.
            on_end: Called with the id, state and error of each run that ends here.

        Example:
            import flexiq_mp as fq

            run = fq.Client("jobs.db").submit_map(abs, [-1])
            with fq.Executor("jobs.db") as executor:
                executor.serve(drain=True)
            run.result()  # [1]
        """
        from flexiq_mp._runs.store_worker import StoreWorker

        if self.path is None or self._runtime.is_inline:
            raise OptionError("to serve, an executor needs a store, and one worker or more")
        manager = self._managers.open(self.path)
        StoreWorker(manager, on_end or (lambda *_: None)).serve(drain=drain)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Call `fn(*args, **kwargs)` in a worker, and return a future for its result."""
        return (self._closer.futures or self._start_futures()).submit(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Return an iterator of `fn`'s results, as in `concurrent.futures`.

        Options:
            timeout: Seconds from this call, after which the iterator raises `TimeoutError`.
            chunksize: Accepted and ignored, as batches size themselves.
            buffersize: From Python 3.14, the most results to compute ahead of the iterator.
        """
        check_integer("chunksize", chunksize, 1)
        if buffersize is not None:  # Python 3.14's lazy form, which is made of futures.
            lazily: Any = super().map
            return lazily(fn, *iterables, timeout=timeout, buffersize=buffersize)  # type: ignore[no-any-return]
        return (self._closer.futures or self._start_futures()).map(fn, iterables, timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more work, and end the workers once the present work is done.

        Options:
            wait: Whether to wait for that.
            cancel_futures: Whether to cancel the futures that have not started.
        """
        try:
            self._closer.close(wait=wait, cancel_futures=cancel_futures)
        except BaseException:
            self.kill_workers()
            raise

    def kill_workers(self) -> None:
        """Shut down at once: cancel waiting futures, interrupt runs, and kill busy workers.

        Running futures get `NotRunError`. A stored run keeps its results, and can be resumed.
        """
        self._closer.close(wait=True, interrupt=True)

    def terminate_workers(self) -> None:
        """The same as `kill_workers`. `ProcessPoolExecutor` has both."""
        self.kill_workers()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        if kind is None:
            self.shutdown()
        else:
            self.kill_workers()
        return False

    def _start_futures(self) -> Futures:
        from flexiq_mp._futures.executor_calls import Futures

        with self._lock:
            self._runtime.check()
            if self._closer.futures is None:
                initializer = self._managers.initializer(False)
                self._closer.futures = Futures(RunManager(Store(), self._runtime, initializer))
            return self._closer.futures


class _Closer:
    """Shuts an executor down without referring to it, so that a finalizer can hold it."""

    def __init__(self, runtime: Runtime, managers: Managers) -> None:
        self.futures: Futures | None = None
        self.managers = managers
        self._runtime = runtime

    def let_go(self) -> None:
        """The executor was dropped. Its runs can still be retried, so only idle workers leave."""
        if self.futures:
            self.futures.close(cancel=False)
        self._runtime.send(StopIdleWorkers(always=True))

    def close(self, *, wait: bool, interrupt: bool = False, cancel_futures: bool = False) -> None:
        self._runtime.is_closed = True
        if self.futures:
            self.futures.close(cancel=cancel_futures or interrupt)
            wait = wait and not self.futures.is_calling_back  # It would wait for itself.
        self._runtime.close(interrupt=interrupt, wait=wait)
        if wait:
            if self.futures:
                self.futures.join()
            self.managers.close_stores()


def _throttles(
    default: Throttle | None, queues: Mapping[str, Throttle] | None
) -> dict[str, Throttle]:
    if not isinstance(queues, Mapping | None):
        raise OptionError(f"queues must be a dict of names and Throttles, not {queues!r}")
    throttles = {DEFAULT_QUEUE: Throttle() if default is None else default, **(queues or {})}
    for name, throttle in throttles.items():
        check_name("a queue's name", name)
        if not isinstance(throttle, Throttle):
            raise OptionError(
                f"the throttle of queue {name!r} must be a Throttle, not {throttle!r}"
            )
    return throttles


def _workers(workers: int | None, max_workers: int | None, pool: Pool | None) -> int | None:
    if max_workers is not None and workers is not None:
        raise OptionError("give workers or max_workers, not both")
    if isinstance(max_workers, int) and max_workers <= 0:
        raise OptionError("max_workers must be greater than 0")
    count = check_optional_integer("max_workers", max_workers, 1) or workers
    if pool is not None and not hasattr(pool, "slots"):
        raise OptionError(f"pool must be a pool such as flexiq_mp.dask.DaskPool, not {pool!r}")
    if pool is not None and count is not None:
        raise OptionError("workers cannot be given with pool, which has its own")
    return worker_count(count)


def _pool_size(workers: int | None, throttles: Mapping[str, Throttle]) -> int:
    slots = [each.parents * (each.concurrency_per_parent or 0) for each in throttles.values()]
    if all(slots):
        return sum(slots) if workers is None else min(workers, sum(slots))
    return max(sum(slots), _platform.usable_cpus()) if workers is None else workers
