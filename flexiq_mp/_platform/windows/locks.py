"""Locks on byte ranges of a file, which Windows drops when their process ends.

A lock belongs to its handle, as Linux's OFD locks do. It also makes other handles' reads fail, so
the locks are taken far beyond the end of any file.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import errno
import msvcrt
import time
from collections.abc import Callable
from typing import TypeVar

from flexiq_mp._platform.windows.kernel32 import DWORD, HANDLE, POINTER, at, function

T = TypeVar("T")

SHARED, EXCLUSIVE, UNLOCKED = 1, 3, 0  # `LockFileEx`'s flags, with the one for not waiting
HAS_OFD_LOCKS = True
SQLITE_CAN_LOSE_LOCKS = False
RELEASE_SECONDS = 0.5  # Windows may take a moment to drop the locks of a process that has died.
_FIRST_BYTE = 1 << 48
_ERROR_LOCK_VIOLATION = 33
_MAX_PROBE_SECONDS = 1.0
_LockFileEx = function("LockFileEx", ctypes.c_int, HANDLE, DWORD, DWORD, DWORD, DWORD, POINTER)
# Unchecked, since Ctrl-C may have come before the lock was taken.
_UnlockFileEx = function(
    "UnlockFileEx", ctypes.c_int, HANDLE, DWORD, DWORD, DWORD, POINTER, is_checked=False
)


def set_lock(descriptor: int, kind: int, start: int, length: int = 1) -> bool:
    """Lock or unlock a range. Return False if another's lock is in the way."""
    file = msvcrt.get_osfhandle(descriptor)
    if kind == UNLOCKED:
        _UnlockFileEx(file, 0, length, 0, at(_FIRST_BYTE + start))
        return True
    deadline = time.monotonic() + _MAX_PROBE_SECONDS
    while not _try_lock(file, kind, start, length):
        # A shared lock in the way is another's `is_locked`, which ends in a moment.
        if is_locked(descriptor, start) or time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def is_locked(descriptor: int, byte: int) -> bool:
    """Tell whether someone else holds this byte exclusively. Only taking a lock can tell."""
    try:
        return ScopedLock(SHARED, byte).run(descriptor, lambda: False)
    except BlockingIOError:
        return True


class ScopedLock:
    """A lock on one byte, held for the length of a call."""

    def __init__(self, kind: int, byte: int) -> None:
        self._kind, self._byte = kind, byte

    def run(self, descriptor: int, function: Callable[[], T]) -> T:
        """Call `function` under the lock, or raise `BlockingIOError` if another's is in the way."""
        file, place = msvcrt.get_osfhandle(descriptor), at(_FIRST_BYTE + self._byte)
        try:
            if not _try_lock(file, self._kind, self._byte, 1):
                raise BlockingIOError(errno.EAGAIN, "another process has locked the file")
            return function()
        finally:
            # This is one call into C, so Ctrl-C cannot come before the lock is released.
            _UnlockFileEx(file, 0, 1, 0, place)


def _try_lock(file: int, kind: int, start: int, length: int) -> bool:
    try:
        _LockFileEx(file, kind, 0, length, 0, at(_FIRST_BYTE + start))
    except OSError as error:
        if error.winerror != _ERROR_LOCK_VIOLATION:
            raise
        return False
    return True
