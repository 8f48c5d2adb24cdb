"""Keeps a store locked even if the caller's own code opens the store's files.

A process loses all its POSIX locks on a file, SQLite's included, when it closes *any* descriptor of
that file, as a copy of the store's folder does. So this module doubles SQLite's locks with OFD
locks (see `_platform.locks`). Where there are none, it takes the locks again before each
transaction.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from flexiq_mp import _platform
from flexiq_mp._platform import locks
from flexiq_mp.errors import StoreError

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

# What an open connection to a WAL database keeps locked, as (file's suffix, start, length).
_SQLITE_LOCKS = ("", 0x4000_0002, 510), ("-shm", 128, 1)
_TRANSACTION_BYTE = 2**31 - 2  # of the `-owners` file, far above any run's byte
_READ_LOCK = locks.ScopedLock(locks.SHARED, _TRANSACTION_BYTE)
_WRITE_LOCK = locks.ScopedLock(locks.EXCLUSIVE, _TRANSACTION_BYTE)


def file_identity(file: int | str) -> tuple[int, int | str] | None:
    """Return the device and inode of a descriptor or path, or None if there is no such file."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino or file  # Some network drives number no files.


class _WalLocks:
    """A copy of the locks that tell other processes that the WAL is in use.

    Without them, a process that closes the store deletes the WAL under us. All our connections to
    one file share this object, because closing its descriptors drops SQLite's own locks.
    """

    def __init__(self, path: str) -> None:
        self.users: set[ConnectionLocks] = set()
        self._path = path
        self._wal = file_identity(f"{path}-wal")
        self._files = [io.FileIO(path + suffix) for suffix, *_ in _SQLITE_LOCKS]

    def take(self) -> None:
        """Take the locks, and raise `StoreError` if the WAL was removed while we lacked them."""
        if not self._set_all(locks.SHARED) or file_identity(f"{self._path}-wal") != self._wal:
            raise StoreError(
                f"{self._path}-wal was removed while the store was open. Close the store and run"
                " it again, and do not open or copy a store's files from a process that uses it"
            )

    def release(self) -> None:
        self._set_all(locks.UNLOCKED)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _set_all(self, kind: int) -> bool:
        ranges = zip(self._files, _SQLITE_LOCKS, strict=True)
        return all(locks.set_lock(file.fileno(), kind, *span) for file, (_, *span) in ranges)


class ConnectionLocks:
    """The locks that back up SQLite's own for one connection to a store's file.

    Any thread may use it while it holds the store's lock.
    """

    def __init__(self) -> None:
        self.has_wal = False
        self._wal_locks: _WalLocks | None = None
        self._owners_descriptor: int | None = None  # only where there are OFD locks

    def open(self, path: str, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA user_version").fetchall()  # A read opens the WAL.
        self.has_wal = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        if self.has_wal and locks.SQLITE_CAN_LOSE_LOCKS:
            with _registry_lock:
                self._key = file_identity(path), file_identity(f"{path}-shm")
                if self._key not in _wal_locks:
                    _wal_locks[self._key] = _WalLocks(path)
                self._wal_locks = shared = _wal_locks[self._key]
                shared.users.add(self)
                shared.take()
        if locks.HAS_OFD_LOCKS:
            self._owners_descriptor = os.open(f"{path}-owners", os.O_RDWR | os.O_CREAT, 0o600)

    def during(self, transaction: Callable[[], T], *, writes: bool) -> T:
        """Run a transaction under a lock that no other thread can drop by closing a file.

        Raises `BlockingIOError` while another connection's transaction is in the way.
        """
        if self._owners_descriptor is None:
            self._take_again()
            result = transaction()
            if writes:
                self._take_again()  # Nobody may hear of a commit that went to a deleted WAL.
            return result
        if self.has_wal and not writes:  # With a WAL, readers and writers do not conflict.
            return transaction()
        lock = _WRITE_LOCK if writes else _READ_LOCK
        return lock.run(self._owners_descriptor, transaction)

    def close(self, close_connection: Callable[[], None]) -> None:
        """Call `close_connection`, and release the locks in the order that SQLite needs."""
        with _registry_lock, contextlib.ExitStack() as afterwards:
            if self._owners_descriptor is not None:
                afterwards.callback(os.close, self._owners_descriptor)
            if shared := self._wal_locks:
                shared.users.discard(self)
                if not shared.users:
                    afterwards.callback(_wal_locks.pop(self._key).close)
                    shared.release()  # or SQLite would leave the WAL for "another" connection
            close_connection()

    def _take_again(self) -> None:
        if self._wal_locks:
            self._wal_locks.take()


# One `_WalLocks` for each open file, shared by all threads under this lock.
_registry_lock = threading.RLock()
_wal_locks: dict[object, _WalLocks] = {}


def _after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()


_platform.at_fork(after_in_child=_after_fork)
