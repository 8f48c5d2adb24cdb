"""The signals and streams of the command line."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _thread
import ctypes
import io
import signal
import time
from collections.abc import Callable

from flexiq_mp._platform.windows.kernel32 import DWORD, function

_Handler = ctypes.WINFUNCTYPE(ctypes.c_int, DWORD)
_SetConsoleCtrlHandler = function("SetConsoleCtrlHandler", ctypes.c_int, _Handler, ctypes.c_int)
_handlers: list[object] = []  # Windows calls these, so they must stay alive.


def interrupt_on_signals(grace_seconds: float, leave: Callable[[], object]) -> None:
    """Make Ctrl-C and Ctrl-Break raise `KeyboardInterrupt`, and call `leave` a bit later."""
    numbers = signal.SIGINT, signal.SIGBREAK, signal.SIGTERM

    def leave_later() -> None:
        time.sleep(grace_seconds)
        leave()

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        _thread.start_new_thread(leave_later, ())
        raise KeyboardInterrupt

    def on_key(event: int) -> bool:
        # This has a thread of its own, so it runs even while the main one is stuck on a pipe.
        _thread.start_new_thread(leave_later, ())
        return False  # Python's handler comes next.

    for number in numbers:
        signal.signal(number, interrupt)
    _handlers.append(_Handler(on_key))
    _SetConsoleCtrlHandler(_handlers[-1], True)


def prepare_stdout() -> None:
    """Fit `sys.stdout` to what descriptor 1 now is, and have it escape what it cannot encode.

    A console and a file need different kinds of stream, and a file gets a legacy code page.
    """
    if not isinstance(stream := sys.stdout, io.TextIOWrapper):
        return
    stream.reconfigure(errors="backslashreplace")
    with open(1, "wb", buffering=0, closefd=False) as now:
        is_same_kind = type(now) is type(getattr(stream.buffer, "raw", stream.buffer))
    if not is_same_kind:
        encoding = sys.stderr.encoding
        sys.stdout = open(1, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
