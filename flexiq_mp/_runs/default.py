"""The warm pool and the temporary store that calls without an executor share.

This module imports no more than a pool needs, so that the first workers start before the rest.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from flexiq_mp import _platform, _worker
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._pool.local import LocalPool, thread_share, worker_count

if TYPE_CHECKING:
    from flexiq_mp._runs.manager import RunManager

IDLE_SECONDS = 300.0
_MAX_COUNTED = 64  # A range may be too long for `len`.


class _Defaults:
    """The managers in use. Any thread may touch them, under `lock`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        # By worker count. An earlier one lasts while a call or `last_run()` needs it.
        self.managers: weakref.WeakValueDictionary[int, RunManager] = weakref.WeakValueDictionary()
        self.inline: RunManager | None = None  # only keeps it in `managers`
        self.warm: RunManager | None = None
        self.workers = 0


_defaults = _Defaults()
_platform.at_fork(after_in_child=_defaults.reset)


def _new_manager(workers: int, items: int = 0) -> RunManager:
    pool, limits = LocalPool(workers) if workers else None, Limits(thread_share(workers))
    try:
        if pool:
            pool.spawn(items, limits)
        from flexiq_mp._runs.manager import RunManager
        from flexiq_mp._runs.runtime import Runtime
        from flexiq_mp._store.database import Store

        return RunManager(Store(), Runtime(pool, limits=limits, idle_seconds=IDLE_SECONDS))
    finally:
        if pool:
            pool.kill_spawned()


def start_first_pool(workers: int | None, items: object) -> None:
    """Make the shared pool if there is none yet, with workers for the items of a list."""
    if _defaults.warm is None and (
        type(items) is list or type(items) is tuple or type(items) is range
    ):
        default_manager(workers, len(items[:_MAX_COUNTED]))


def private_manager(workers: int | None) -> RunManager:
    """Return a manager with workers of its own, for a call whose initializer would spoil others."""
    workers = worker_count(workers)
    if workers == 0 or _worker.is_this_process:
        return default_manager(0)
    return _new_manager(workers or _platform.usable_cpus())


def default_manager(workers: int | None, items: int = 0) -> RunManager:
    """The shared manager with so many workers. Only the latest one keeps its workers.

    A new one starts workers at once for so many `items`.
    """
    workers = worker_count(workers)
    with _defaults.lock:
        if _worker.is_this_process:
            workers = 0
        elif workers is None:
            workers = _defaults.workers = _defaults.workers or _platform.usable_cpus()
        manager = _defaults.managers.get(workers)
        coordinator = manager and manager.runtime and manager.runtime.coordinator
        if manager is None or (coordinator and not coordinator.is_usable):
            manager = _defaults.managers[workers] = _new_manager(workers, items)
        if not workers:
            _defaults.inline = manager
        elif manager is not (earlier := _defaults.warm):
            _defaults.warm = manager
            if earlier and earlier.runtime:
                from flexiq_mp._coordinator.commands import StopIdleWorkers

                earlier.runtime.send(StopIdleWorkers())
        return manager
