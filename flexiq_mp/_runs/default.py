"""The warm pool and the temporary store that calls without an executor share."""

from __future__ import annotations

import threading
import weakref

from flexiq_mp import _platform, _worker
from flexiq_mp._coordinator.commands import StopIdleWorkers
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._pool.local import LocalPool
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.runtime import Runtime, thread_share, worker_count
from flexiq_mp._store.database import Store

IDLE_SECONDS = 300.0


class _Defaults:
    """The managers in use. Any thread may touch them, under `lock`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        # By worker count. An earlier one lasts while a call or `last_run()` needs it.
        self.managers: weakref.WeakValueDictionary[int, RunManager] = weakref.WeakValueDictionary()
        self.inline: RunManager | None = None
        self.warm: RunManager | None = None
        self.workers = 0


_defaults = _Defaults()
_platform.at_fork(after_in_child=_defaults.reset)


def _new_manager(workers: int) -> RunManager:
    pool, limits = LocalPool(workers) if workers else None, Limits(thread_share(workers))
    return RunManager(Store(), Runtime(pool, limits=limits, idle_seconds=IDLE_SECONDS))


def private_manager(workers: int | None) -> RunManager:
    """Return a manager with workers of its own, for a call whose initializer would spoil others."""
    workers = worker_count(workers)
    if workers == 0 or _worker.is_this_process:
        return default_manager(0)
    return _new_manager(workers or _platform.usable_cpus())


def default_manager(workers: int | None) -> RunManager:
    """The shared manager with so many workers. Only the latest one keeps its workers."""
    workers = worker_count(workers)
    with _defaults.lock:
        if _worker.is_this_process:
            workers = 0
        elif workers is None:
            workers = _defaults.workers = _defaults.workers or _platform.usable_cpus()
        manager = _defaults.managers.get(workers)
        coordinator = manager and manager.runtime and manager.runtime.coordinator
        if manager is None or (coordinator and not coordinator.is_usable):
            manager = _defaults.managers[workers] = _new_manager(workers)
        if not workers:
            _defaults.inline = manager
        elif manager is not (earlier := _defaults.warm):
            _defaults.warm = manager
            if earlier and earlier.runtime:
                earlier.runtime.send(StopIdleWorkers())
        return manager
