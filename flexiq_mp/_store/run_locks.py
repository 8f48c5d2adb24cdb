"""Decides who owns a run: whoever holds a lock on the run's byte in the store's `-owners` file.

The kernel drops the lock when its process ends, and a forked child closes its copy at once. So
there is no heartbeat, and a reused pid or another container's pid misleads nobody.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable

from flexiq_mp import _platform
from flexiq_mp._platform import locks
from flexiq_mp._store.locks import file_identity
from flexiq_mp.errors import StoreError

_RENEW_SECONDS = 0.05
_guard = threading.RLock()  # Any thread may claim. This guards `_by_file` and every `RunLocks`.
_by_file: weakref.WeakValueDictionary[object, RunLocks] = weakref.WeakValueDictionary()


class RunLocks:
    """The claims of this process on the runs of one store.

    A temporary store has no `path`, as no other process can reach it.
    """

    _descriptor: int | None = None  # also if Ctrl-C cuts `__init__` short

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._claims: dict[int, object] = {}
        self._renew_at = 0.0

    @staticmethod
    def of(path: str) -> RunLocks:
        """Return the one object for this file, so that it knows all claims of the process."""
        with _guard:
            # A closed file's inode may have been given to another.
            if (known := _by_file.get(file_identity(path))) and known._descriptor is not None:
                return known
            run_locks = RunLocks(path)
            run_locks._open()  # now, which keeps the inode from being given to another file
            return run_locks

    def claim(self, run: int, claimant: object) -> bool:
        """Lock a run for `claimant`, which is any object. Return False if another has it."""
        with _guard:
            descriptor = self._open()
            if self._claims.setdefault(run, claimant) is not claimant:
                return False
            try:
                if descriptor is None or locks.set_lock(descriptor, locks.EXCLUSIVE, run):
                    return True
            except OSError as error:
                del self._claims[run]
                raise StoreError(f"cannot lock {self._path}: {error}") from None
            del self._claims[run]
            return False

    def renew(self) -> None:
        """Take the locks again, on a system where closing a copy of the file drops them."""
        if locks.HAS_OFD_LOCKS or self._descriptor is None or time.monotonic() < self._renew_at:
            return
        with _guard:
            for run in list(self._claims):
                if not locks.set_lock(self._descriptor, locks.EXCLUSIVE, run):
                    raise StoreError(
                        f"another process took a run over, after this one had opened {self._path}"
                    )
            self._renew_at = time.monotonic() + _RENEW_SECONDS

    def release(self, run: int, claimant: object) -> None:
        with _guard:
            if self._claims.get(run) is claimant:
                if self._descriptor is not None:
                    locks.set_lock(self._descriptor, locks.UNLOCKED, run)
                del self._claims[run]

    def holds(self, run: int, claimant: object) -> bool:
        return self._claims.get(run) is claimant

    def is_owned(self, run: int) -> bool:
        """Tell whether any process, this one included, has claimed the run."""
        with _guard:
            if run in self._claims or (descriptor := self._open()) is None:
                return run in self._claims
            return locks.is_locked(descriptor, run)

    def close_if_unused(self) -> None:
        """Close the file until it is needed again, on a system where nobody could delete it."""
        with _guard:
            if _platform.PINS_OPEN_FILES and not self._claims:
                self.reset_after_fork()

    # The default outlasts the module's globals at exit.
    def reset_after_fork(self, close: Callable[[int], None] = os.close) -> None:
        """Forget all claims and close the file, which leaves a parent's locks in place."""
        self._claims = {}
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            close(descriptor)

    __del__ = reset_after_fork

    def _open(self) -> int | None:
        if self._descriptor is None and self._path is not None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            _by_file[file_identity(self._descriptor)] = self
        return self._descriptor


def _after_fork() -> None:
    """Drop the claims in a child, whose descriptor would keep a dead parent's locks alive."""
    global _guard
    _guard = threading.RLock()
    for run_locks in list(_by_file.values()):
        run_locks.reset_after_fork()


_platform.at_fork(after_in_child=_after_fork)
