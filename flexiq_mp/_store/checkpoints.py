"""Copies a store's write-ahead log (WAL) into its main file, on a side thread where it can.

Left to SQLite, a checkpoint and its two syncs would stall the coordinator. It would also be unsafe:
before 3.51.3, SQLite can lose a commit that resets the WAL just as another connection's checkpoint
starts. Only a WAL that is wholly copied is ever reset. So every checkpoint, in any process, holds
the *checkpoint lock*, and a side thread starts only after a commit that was made under that lock.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable

from flexiq_mp._store.run_locks import RunLocks

_CHECKPOINT_BYTE = 0  # the checkpoint lock: a byte of the `-owners` file that is no run's
_CHECKPOINT_AFTER_BYTES = 1 << 20
_BYTES_PER_COMMIT = 16 << 10
_MAX_WAL_SIZE = 64 << 20  # A busy writer keeps a side thread from ever catching up.


class Checkpointer:
    """Decides when one store's WAL is checkpointed, from the bytes that were written to it.

    Its methods are called under the store's lock. Only `_checkpoint` runs on the side thread.
    """

    def __init__(self, path: str, run_locks: RunLocks, sync_files: Callable[[], None]) -> None:
        self._path = path
        self._run_locks = run_locks
        self._sync_files = sync_files  # those that commits have named without waiting for them
        self._uncopied_bytes = 0
        self._lock_token: object | None = None  # set while the writer holds the checkpoint lock
        self._is_open = True
        self._working = threading.Lock()  # held for the length of a checkpoint

    def before_write(self) -> None:
        """Try to take the checkpoint lock, if a checkpoint is due after this write."""
        if self._uncopied_bytes >= _CHECKPOINT_AFTER_BYTES:
            self._try_checkpoint_lock()

    def after_write(self, connection: sqlite3.Connection, new_bytes: int) -> None:
        """Count a write, and start a checkpoint if `before_write` got the lock.

        `new_bytes` is the size of the payloads that were committed, and 0 if the transaction
        failed.
        """
        self._uncopied_bytes += new_bytes + _BYTES_PER_COMMIT
        if self._lock_token is None:
            return
        with contextlib.suppress(OSError, sqlite3.Error, RuntimeError):
            if os.path.getsize(f"{self._path}-wal") > _MAX_WAL_SIZE:
                self._uncopied_bytes = 0
                self._sync_files()
                connection.execute("PRAGMA wal_checkpoint(FULL)")  # It keeps writers out.
            elif new_bytes:
                token = self._lock_token
                _in_thread(lambda: self._checkpoint(token))
                self._uncopied_bytes, self._lock_token = 0, None  # The thread releases the lock.
        self._release_checkpoint_lock()

    def empty_wal(self, connection: sqlite3.Connection) -> None:
        """Copy the WAL now and truncate it, unless another checkpoint holds the lock."""
        with self._working:
            self._try_checkpoint_lock()
            try:
                if self._lock_token:
                    self._sync_files()
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._release_checkpoint_lock()

    def stop(self) -> None:
        """End checkpointing. After this, no side thread has or opens a connection."""
        with self._working:
            self._is_open = False
        self._release_checkpoint_lock()

    def _try_checkpoint_lock(self) -> None:
        self._release_checkpoint_lock()
        self._lock_token = object()
        if not self._run_locks.claim(_CHECKPOINT_BYTE, self._lock_token):
            self._lock_token = None

    def _release_checkpoint_lock(self) -> None:
        if self._lock_token:
            self._run_locks.release(_CHECKPOINT_BYTE, self._lock_token)
            self._lock_token = None

    def _checkpoint(self, token: object) -> None:
        with self._working:
            try:
                if self._is_open and os.path.exists(self._path):
                    self._sync_files()
                    with contextlib.closing(sqlite3.connect(self._path)) as connection:
                        connection.execute("PRAGMA fullfsync = ON")  # as `format` sets it
                        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            except sqlite3.Error:
                pass  # The next commit will report it.
            finally:
                self._run_locks.release(_CHECKPOINT_BYTE, token)


def _in_thread(work: Callable[[], None]) -> None:
    threading.Thread(None, work, "flexiq-mp-store", daemon=True).start()
