"""Copies a store's WAL into its file on a side thread.

Left to SQLite, that and its two syncs would stall the coordinator, and then the call that closes
the store.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from _thread import allocate_lock
from collections.abc import Callable

_AFTER_BYTES = 1 << 20


class Checkpointer:
    """Used under the store's lock."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._unsaved = 0
        self._has_worked = False
        self._working = allocate_lock()

    def note(self, written: int) -> None:
        self._unsaved += written
        if self._unsaved >= _AFTER_BYTES and not self._working.locked():
            self._unsaved, self._has_worked = 0, True
            _aside(self._work)

    def close_last(self, connection: sqlite3.Connection) -> None:
        """Once this returns, no connection of ours is open, or will be."""
        with self._working:
            path, self._path = self._path, None
        wal = None
        if self._has_worked:
            # Closing removes the WAL. While we hold it open, that need not wait for the disk.
            with contextlib.suppress(OSError):
                wal = open(f"{path}-wal", "rb")  # noqa: SIM115
        connection.close()
        if wal:
            _aside(wal.close)

    def _work(self) -> None:
        with self._working, contextlib.suppress(sqlite3.Error):
            if self._path and os.path.exists(self._path):
                with contextlib.closing(sqlite3.connect(self._path)) as connection:
                    connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _aside(work: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # No thread is to be had, and none is needed.
        threading.Thread(None, work, "flexiq-mp-store", daemon=True).start()
