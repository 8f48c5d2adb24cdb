"""The signals and streams of the command line."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable

assert sys.platform != "win32"


def interrupt_on_signals(grace_seconds: float, leave: Callable[[], object]) -> None:
    """Make Ctrl-C and a request to end raise `KeyboardInterrupt`, and call `leave` a bit later."""

    def interrupt(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, lambda *_: leave())
        signal.setitimer(signal.ITIMER_REAL, grace_seconds)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, interrupt)


def prepare_stdout() -> None:
    """Do nothing, as `sys.stdout` has the user's encoding and writes to any kind of file."""
