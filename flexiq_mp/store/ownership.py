"""Who owns a run: whoever holds a lock on the run's byte in the store's `-owners` file.

The kernel drops the lock when its process ends, and a forked child does not inherit it. So there is
no heartbeat, and a reused pid or another container's pid misleads nobody.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import weakref

from flexiq_mp.errors import StoreError

_TAKEN = BlockingIOError, PermissionError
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
            with contextlib.suppress(FileNotFoundError):
                if known := _by_file.get(_identity(os.stat(path))):
                    return known
            owners = Owners(path)
            owners._open()  # now, which keeps the inode from being given to another file
            return owners

    def claim(self, run: int, claimant: object) -> bool:
        with _guard:
            descriptor = self._open()
            if self._claims.setdefault(run, claimant) is not claimant:
                return False
            try:
                if descriptor is not None:
                    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, run)
            except OSError as error:
                del self._claims[run]
                if isinstance(error, _TAKEN):
                    return False
                raise StoreError(f"cannot lock {self._path}: {error}") from None
            return True

    def release(self, run: int, claimant: object) -> None:
        with _guard:
            if self._claims.get(run) is claimant:
                if self._descriptor is not None:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, run)
                del self._claims[run]

    def holds(self, run: int, claimant: object) -> bool:
        return self._claims.get(run) is claimant

    def is_owned(self, run: int) -> bool:
        with _guard:
            if run in self._claims or (descriptor := self._open()) is None:
                return run in self._claims
            os.lseek(descriptor, run, os.SEEK_SET)
            try:
                os.lockf(descriptor, os.F_TEST, 1)
            except _TAKEN:
                return True
            return False

    def disown(self) -> None:
        self._claims.clear()
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            os.close(descriptor)

    __del__ = disown

    def _open(self) -> int | None:
        if self._descriptor is None and self._path is not None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            _by_file[_identity(os.fstat(self._descriptor))] = self
        return self._descriptor


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _after_fork() -> None:
    """The child owns nothing, and must not move the position that it shares with its parent."""
    global _guard
    _guard = threading.RLock()
    for owners in list(_by_file.values()):
        owners.disown()


os.register_at_fork(after_in_child=_after_fork)
