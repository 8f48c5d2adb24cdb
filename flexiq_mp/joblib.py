"""Importing this registers the joblib backend "flexiq_mp"."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle  # noqa: F401  # now, as joblib does with its own, and not in the first call

from flexiq_mp import system, worker
from flexiq_mp.api.futures import Futures
from flexiq_mp.api.shared import shared_venue
from flexiq_mp.errors import MissingExtraError
from flexiq_mp.scheduling.sizing import BatchSizer
from flexiq_mp.worker.calls import call_joblib_batch

try:
    import joblib
    from joblib.parallel import ParallelBackendBase
except ModuleNotFoundError as error:
    raise MissingExtraError('the joblib backend needs: pip install "flexiq-mp[joblib]"') from error

# Its batches are then some 0.1 s long. joblib itself cuts the last ones finer.
_DISPATCH_SECONDS = 0.03
_guard = threading.RLock()


def _as_call(batch: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Many calls of one function without keywords pickle in half the time as a bare list."""
    calls: list[Any] = getattr(batch, "items", [])
    if len(calls) > 1:
        first = calls[0][0]
        arguments = [args for fn, args, kwargs in calls if fn is first and not kwargs]
        if len(arguments) == len(calls):
            batch.items = []
            return call_joblib_batch, (batch, (first, arguments))
    return operator.call, (batch,)


class Backend(ParallelBackendBase):  # type: ignore[misc]
    """Each of joblib's batches is one future on the shared pool."""

    supports_retrieve_callback = True
    _futures: Futures | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning")
        if worker.is_this_process:
            return 1  # joblib then runs the calls itself, in this worker.
        n_jobs = n_jobs or 1
        return n_jobs if n_jobs > 0 else max(1, system.usable_cpus() + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        self._sizer = BatchSizer()
        self._n_jobs = self.effective_n_jobs(n_jobs)
        return self._n_jobs

    def compute_batch_size(self) -> int:
        return self._sizer.full_size(_DISPATCH_SECONDS)

    def batch_completed(self, batch_size: int, duration: float) -> None:
        self._sizer.observe(batch_size, duration, 0)

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        # Two calls may share one backend, so one may go on after the other has terminated it.
        with _guard:
            futures = self._futures = self._futures or Futures(shared_venue(self._n_jobs))
            future = futures.submit(*_as_call(func), {})
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        if futures := self._take_futures():
            futures.close(cancel=False)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if futures := self._take_futures():
            futures.interrupt()
        # joblib would run the batches that it had prepared as part of its next call.
        prepared = getattr(self.parallel, "_ready_batches", None)
        while prepared and not prepared.empty():
            prepared.get_nowait()

    def _take_futures(self) -> Futures | None:
        with _guard:
            futures, self._futures = self._futures, None
        return futures


joblib.register_parallel_backend("flexiq_mp", Backend)
