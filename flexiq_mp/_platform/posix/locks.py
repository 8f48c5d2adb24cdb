"""Locks on byte ranges of a file, which the kernel drops when their process ends.

A classic POSIX lock is also dropped when its process closes *any* descriptor of the file. Linux
has open file description (OFD) locks, which last until their own descriptor closes, and this
module uses those where it can.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import sys
from collections.abc import Callable
from typing import TypeVar

assert sys.platform != "win32"

from flexiq_mp._platform.posix import USES_LINUX_CALLS

T = TypeVar("T")

SHARED, EXCLUSIVE, UNLOCKED = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
_OFD_GETLK, _OFD_SETLK = 36, 37  # Linux's numbers, which conda's builds of Python lack
_LOCKF_KINDS = {
    SHARED: fcntl.LOCK_SH | fcntl.LOCK_NB,
    EXCLUSIVE: fcntl.LOCK_EX | fcntl.LOCK_NB,
    UNLOCKED: fcntl.LOCK_UN,
}


def _request(kind: int, start: int, length: int = 1) -> bytes:
    """Pack Linux's `struct flock`."""
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


def _probe_for_ofd_locks() -> bool:
    if USES_LINUX_CALLS:
        with contextlib.suppress(OSError), open(os.devnull, "rb") as file:
            return bool(fcntl.fcntl(file, _OFD_GETLK, _request(SHARED, 0)))
    return False


HAS_OFD_LOCKS = _probe_for_ofd_locks()
SQLITE_CAN_LOSE_LOCKS = True  # It takes classic locks.
RELEASE_SECONDS = 0.0  # A process's locks have gone by the time that anyone sees it dead.


def set_lock(descriptor: int, kind: int, start: int, length: int = 1) -> bool:
    """Lock or unlock a range without waiting. Return False if another's lock is in the way."""
    try:
        if HAS_OFD_LOCKS:
            fcntl.fcntl(descriptor, _OFD_SETLK, _request(kind, start, length))
        else:
            fcntl.lockf(descriptor, _LOCKF_KINDS[kind], length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(descriptor: int, byte: int) -> bool:
    """Tell whether someone else holds this byte exclusively."""
    if HAS_OFD_LOCKS:
        answer = fcntl.fcntl(descriptor, _OFD_GETLK, _request(SHARED, byte))
        return bool(struct.unpack_from("h", answer)[0] != UNLOCKED)
    os.lseek(descriptor, byte, os.SEEK_SET)
    try:
        os.lockf(descriptor, os.F_TEST, 1)
    except (BlockingIOError, PermissionError):
        return True
    return False


class ScopedLock:
    """An OFD lock on one byte, held for the length of a call. It needs `HAS_OFD_LOCKS`."""

    def __init__(self, kind: int, byte: int) -> None:
        self._lock, self._unlock = _request(kind, byte), _request(UNLOCKED, byte)

    def run(self, descriptor: int, function: Callable[[], T]) -> T:
        """Call `function` under the lock, or raise `BlockingIOError` if another's is in the way."""
        try:
            fcntl.fcntl(descriptor, _OFD_SETLK, self._lock)
            return function()
        finally:
            # This is one call into C, so Ctrl-C cannot come before the lock is released.
            fcntl.fcntl(descriptor, _OFD_SETLK, self._unlock)
