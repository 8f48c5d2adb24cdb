"""Ends a worker, and the processes that its tasks started, when the caller dies.

When the lifeline closes (see `spawn`), the kernel kills only the worker's own process group. So
before a task first starts a process, the worker starts a *watchdog*: a small shell that waits on
the lifeline, and then kills the other groups of the worker's session.

On macOS the kernel kills nothing, so the watchdog starts at once and kills the worker too. A thread
of the worker could not, while native code holds the GIL.
"""

from __future__ import annotations

import _posixsubprocess
import os
import posix
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from flexiq_mp._platform.hooks import at_fork

assert sys.platform != "win32"

from flexiq_mp._platform.posix import USES_LINUX_CALLS

# $1 is the session, and $$ the shell's own group. In a process's `stat`, $3 is the group and $4
# the session. The loop is left as an orphan, so that no task waits for it.
_WATCHDOG = """
cd /; exec 3<&0; session=$1
{
    read -r _ <&3
    for pass in 1 2; do for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        set -- ${line##*) }
        [ "$4" = "$session" ] && [ "$3" != $$ ] && kill -9 "-$3"
    done; done
} &
"""
# Without `/proc` a shell cannot tell a process's session, so in the end it asks Python, at $2.
_PORTABLE_WATCHDOG = """
cd /; exec 3<&0
{
    read -r _ <&3
    kill -9 "-$1"
    for pass in 1 2; do "$2" -I -S -c '
import contextlib, os, sys
session, *pids = map(int, sys.argv[1:])
for pid in filter(None, pids):
    with contextlib.suppress(OSError):
        if os.getsid(pid) == session and os.getpgid(pid) != os.getpgrp():
            os.killpg(os.getpgid(pid), 9)
' "$1" $(command -p ps -A -o pid=); done
} &
"""
# The functions that start a process without `os.fork`, and the modules that export each.
_STARTERS = {
    "system": ("posix", "os"),
    "posix_spawn": ("posix", "os"),
    "posix_spawnp": ("posix", "os"),
    "fork_exec": ("_posixsubprocess",),
}


def adopt(inherited: int) -> int:
    """Return a descriptor that the pool passed, and keep it from our children."""
    os.set_inheritable(inherited, False)
    return inherited


def kill_own_group() -> None:
    """Kill this process, and the processes that it started in its own group."""
    os.killpg(0, 9)  # SIGKILL on every POSIX system; `signal` is slow to import


def watch(lifeline: int) -> None:
    """Arrange for the watchdog to start just before this process first starts another.

    This wraps the functions that start processes, because an audit hook would slow every `id()`
    down.
    """
    adopt(lifeline)
    if not USES_LINUX_CALLS:
        with suppress(OSError):  # There is no shell, or SIGCHLD is ignored and the wait fails.
            _start_watchdog(posix.posix_spawn, lifeline)
        return
    unstarted = [partial(_start_watchdog, posix.posix_spawn, lifeline)]

    def start_once() -> None:
        with suppress(IndexError, OSError):  # It has been started, or there is no shell.
            unstarted.pop()()

    def wrapped(start: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start)
        def starter(*args: Any, **kwargs: Any) -> Any:
            start_once()
            return start(*args, **kwargs)

        return starter

    at_fork(before=start_once)
    for name, homes in _STARTERS.items():
        starter = wrapped(getattr(sys.modules[homes[0]], name))
        for home in homes:
            setattr(sys.modules[home], name, starter)
    if subprocess := sys.modules.get("subprocess"):  # A `.pth` file has imported it already.
        vars(subprocess)["_fork_exec"] = _posixsubprocess.fork_exec


def _start_watchdog(spawn: Callable[..., int], lifeline: int) -> None:
    streams = [
        (os.POSIX_SPAWN_DUP2, lifeline, 0),
        *((os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)),
    ]
    script = _WATCHDOG if USES_LINUX_CALLS else _PORTABLE_WATCHDOG
    command = ["sh", "-c", script, "flexiq-mp-watchdog", str(os.getsid(0)), sys.executable]
    os.waitpid(spawn("/bin/sh", command, {}, file_actions=streams, setpgroup=0), 0)
