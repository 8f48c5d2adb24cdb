"""Importing this registers the joblib backend "flexiq_mp"."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from flexiq_mp import system, worker
from flexiq_mp.api.futures import Futures
from flexiq_mp.api.shared import shared_venue
from flexiq_mp.errors import MissingExtraError

try:
    import joblib
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ModuleNotFoundError as error:
    raise MissingExtraError('the joblib backend needs: pip install "flexiq-mp[joblib]"') from error

_guard = threading.RLock()


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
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
        self._n_jobs = self.effective_n_jobs(n_jobs)
        return self._n_jobs

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        # Two calls may share one backend, so one may go on after the other has terminated it.
        with _guard:
            futures = self._futures = self._futures or Futures(shared_venue(self._n_jobs))
            future = futures.submit(operator.call, (func,), {})
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        if futures := self._take_futures():
            futures.close(cancel=False)
        self.reset_batch_stats()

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
