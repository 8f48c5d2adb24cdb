"""The joblib backend "flexiq_mp", which importing this module registers.

Example:
    import joblib
    import flexiq_mp.joblib

    with joblib.parallel_config(backend="flexiq_mp"):
        search = GridSearchCV(model, grid, n_jobs=4).fit(X, y)
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import cloudpickle  # noqa: F401  # imported here, so that the first call does not pay for it

from flexiq_mp import _worker
from flexiq_mp._futures.joblib_backend import BATCH_SECONDS, Callback, JoblibCall
from flexiq_mp._pool.local import worker_count
from flexiq_mp._scheduling.sizing import BatchSizer
from flexiq_mp.errors import MissingExtraError

try:
    import joblib
    from joblib.parallel import FallbackToBackend, ParallelBackendBase
except ModuleNotFoundError as error:
    raise MissingExtraError('the joblib backend needs: pip install "flexiq-mp[joblib]"') from error

_MAX_BATCH_SIZE = 4_096  # Larger batches outlive the garbage collector's young generations.
_PIECE_SECONDS = 0.01
_MAX_PIECES = 32


class Backend(ParallelBackendBase):  # type: ignore[misc]
    """The backend that joblib makes for the name "flexiq_mp". It holds only options.

    Every `Parallel` in a `parallel_config` block shares this object, and joblib's hooks do not say
    which of them is calling. So `configure` gives each `Parallel` a backend of its own.
    """

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 has no meaning")
        if _worker.is_this_process:
            return 1  # joblib then runs the calls itself, in this worker.
        return worker_count(n_jobs) or 1

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        raise FallbackToBackend(
            _OwnBackend(self.nesting_level, self.inner_max_num_threads, **self.backend_kwargs)
        )


class _OwnBackend(Backend):
    """The backend of one `Parallel`, which makes one call at a time.

    After an error, a `Parallel` keeps the batches that it had cut but not yet submitted, and would
    run them as part of its next call. These *leftovers* are answered with no results instead.
    """

    _call: JoblibCall | None = None
    _may_have_leftovers = False
    _batches_cut = 0  # by the latest callback

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        self._options = self.backend_kwargs | options
        self._sizer = BatchSizer(BATCH_SECONDS)
        self._leftovers: list[Callback] = []  # their callbacks
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._leftovers.clear()
        if self._may_have_leftovers:
            self._submit_cut_batches()
            self._may_have_leftovers = False
        workers = self.effective_n_jobs(self.parallel.n_jobs)
        self._call = JoblibCall(
            workers, self.inner_max_num_threads, self._options, self.get_nested_backend()
        )

    def compute_batch_size(self) -> int:
        return min(self._sizer.full_size(0.0), _MAX_BATCH_SIZE)

    def batch_completed(self, batch_size: int, duration: float) -> None:
        if not self._leftovers:
            # joblib keeps two batches in flight for each worker, so half of the time was waiting.
            self._sizer.observe(batch_size, duration / 2, 0)

    def submit(self, func: Any, callback: Callback) -> Future[Any]:
        if (call := self._call) is None:
            self._leftovers.append(callback)
            return Future()
        seconds = len(func) * (self._sizer.seconds_per_item or _PIECE_SECONDS)
        piece_count = min(int(seconds / _PIECE_SECONDS) + 1, _MAX_PIECES)
        return call.submit(func.items, piece_count, partial(self._on_done, call, callback))

    def get_nested_backend(self) -> Any:
        self._batches_cut += 1  # joblib asks once for each batch.
        return super().get_nested_backend()

    def _on_done(self, call: JoblibCall, callback: Callback, batch: Future[Any]) -> None:
        self._batches_cut = 0
        callback(batch)
        # joblib cuts the end of its input into many small batches, and would submit them one by
        # one. The pool shares them out just as well, in fewer round trips, if it has them all.
        if self._batches_cut > 2 * call.workers and self._call is call:
            self._submit_cut_batches()

    def _submit_cut_batches(self) -> None:
        """Make joblib submit the batches that it has cut already, and read no input."""
        while self.parallel.dispatch_one_batch(iter(())):
            pass

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        if call := self._call:
            # A callback reads more input, which joblib had not set up yet in `start_call`.
            for callback in self._leftovers:
                no_results: Future[Any] = Future()
                no_results.set_result([])
                callback(no_results)
            self._leftovers.clear()
            if self.parallel.return_as == "list" and self.parallel.timeout is None:
                call.wait()
        yield

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        call, self._call = self._call, None
        if call:
            call.close()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._may_have_leftovers = True
        call, self._call = self._call, None
        if call:
            call.abort()


joblib.register_parallel_backend("flexiq_mp", Backend)
