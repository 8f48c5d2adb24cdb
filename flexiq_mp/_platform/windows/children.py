"""A worker's side of its start and end. Its job object (see `spawn`) ends its children."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import msvcrt
import os
import signal


def adopt(inherited: int) -> int:
    """Return a descriptor for a handle that the pool passed, and keep it from our children."""
    os.set_handle_inheritable(inherited, False)
    return msvcrt.open_osfhandle(inherited, os.O_NOINHERIT)


def kill_own_group() -> None:
    """Kill this process. The job object does the same to the processes that it started."""
    _winapi.TerminateProcess(_winapi.GetCurrentProcess(), 1)


def watch(lifeline: int) -> None:
    """Leave it to the pool to end this process: Ctrl-Break reaches all groups of a console."""
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
