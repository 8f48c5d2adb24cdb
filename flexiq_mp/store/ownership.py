"""Who owns a run: whoever holds a lock on the run's byte in the store's `-owners` file.

The kernel drops the lock when its process ends, and a forked child does not inherit it. So there is
no heartbeat, and a reused pid or another container's pid misleads nobody.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref

_guard = threading.RLock()
_by_file: weakref.WeakValueDictionary[tuple[int, int], Owners] = weakref.WeakValueDictionary()


class Owners:
    """The claims of this process on one store. Without a file, there is no other process."""

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._claims: dict[int, object] = {}
        self._descriptor: int | None = None

    @staticmethod
    def of(path: str) -> Owners:
        """One for each file, as closing any descriptor of it drops all the process's locks."""
        with _guard:
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            status = os.stat(path)
            return _by_file.setdefault((status.st_dev, status.st_ino), Owners(path))

    def claim(self, run: int, claimant: object) -> bool:
        with _guard:
            if self._claims.setdefault(run, claimant) is not claimant:
                return False
            if self._lock(run, os.F_TLOCK):
                return True
            del self._claims[run]
            return False

    def release(self, run: int, claimant: object) -> None:
        with _guard:
            if self._claims.get(run) is claimant:
                self._lock(run, os.F_ULOCK)
                del self._claims[run]

    def is_owned(self, run: int) -> bool:
        with _guard:
            return run in self._claims or not self._lock(run, os.F_TEST)

    def disown(self) -> None:
        self._claims.clear()
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            os.close(descriptor)

    __del__ = disown

    def _lock(self, run: int, command: int) -> bool:
        if self._path is None:
            return True
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        os.lseek(self._descriptor, run, os.SEEK_SET)
        try:
            os.lockf(self._descriptor, command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _after_fork() -> None:
    """The child owns nothing, and must not move the position that it shares with its parent."""
    global _guard
    _guard = threading.RLock()
    for owners in list(_by_file.values()):
        owners.disown()


os.register_at_fork(after_in_child=_after_fork)
