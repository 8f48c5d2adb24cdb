"""Lets a thread that computes give way to one that makes many short system calls.

After each such call a thread waits 5 ms for the GIL, if another is computing. A turn of the
coordinator would take 200 ms in place of 2 while the caller pickles, and the workers would idle.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from flexiq_mp._platform.hooks import at_fork

if TYPE_CHECKING:
    from flexiq_mp._platform.sync import Latch

# Younger work may wait, so that one turn serves many reports. Older work has other delays.
_MIN_SECONDS, _MAX_SECONDS = 0.015, 0.1

_urgent: dict[int, tuple[float, Latch]] = {}  # by thread: when its work began, and its end
at_fork(after_in_child=_urgent.clear)


def begin_urgent(ended: Latch) -> None:
    """Have other threads give way to this one, until `end_urgent` sets the latch."""
    _urgent[threading.get_ident()] = time.monotonic(), ended


def end_urgent() -> None:
    if work := _urgent.pop(threading.get_ident(), None):
        work[1].set()


def give_way() -> None:
    """Wait for any urgent work of another thread. Call it every few milliseconds."""
    for thread, (began, ended) in _urgent.copy().items() if _urgent else ():
        age = time.monotonic() - began
        if _MIN_SECONDS < age < _MAX_SECONDS and thread != threading.get_ident():
            ended.wait(_MAX_SECONDS - age)
