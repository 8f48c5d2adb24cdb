"""Starts and kills worker processes. Only a pool imports this, as `subprocess` is slow to import.

Each worker leads a session of its own, so Ctrl-C in a terminal does not reach it, and the pool can
kill all that it has started. A worker also holds the read end of its *lifeline*, a pipe that nobody
writes to. The pool has the only write end, so the pipe closes when the pool's process dies, and
that kills the worker.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

assert sys.platform != "win32"

from flexiq_mp._platform.posix import USES_LINUX_CALLS


class Worker:
    """A worker process, and all that it starts.

    It runs `program` with `path` as its `sys.path`. The program finds the numbers of the
    `inherited` descriptors in a list of that name, for `children.adopt`, and `lifeline` for
    `children.watch`.
    """

    def __init__(
        self,
        flags: Sequence[str],
        path: Sequence[str],
        program: str,
        environment: Mapping[str, str],
        *,
        stdout: int,
        stderr: int,
        inherited: Sequence[int],
    ) -> None:
        lifeline, self._lifeline = os.pipe()
        start = (
            "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
            f"inherited = {list(inherited)}; lifeline = {lifeline}; {program}"
        )
        try:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", start, *path],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(*inherited, lifeline),
                env=environment,
                start_new_session=True,
            )
            _arm_lifeline(lifeline, self.process.pid)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(lifeline)

    def kill(self) -> None:
        """Kill the processes of the worker's session."""
        leader = self.process.pid
        _kill_group(leader)
        killed = {leader}
        while groups := _groups_in(leader) - killed:  # One may have started another meanwhile.
            for group in groups:
                _kill_group(group)
            killed |= groups

    def close(self) -> None:
        """Let go of the worker, which dies unless another process holds the lifeline."""
        os.close(self._lifeline)


def was_killed(exit_code: int) -> bool:
    """Tell whether a process was ended from outside, as the kernel does when memory runs out."""
    return exit_code == -signal.SIGKILL


def describe_exit(code: int) -> str:
    """Say how a process ended, as a phrase that follows "the worker"."""
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", perhaps for lack of memory" if was_killed(code) else ""
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code}){hint}"


def _arm_lifeline(read_end: int, group: int) -> None:
    """Have the kernel kill the process group once the pipe's write end closes.

    Only Linux can. Elsewhere a watchdog does it (see `children`).
    """
    if sys.platform == "linux" and USES_LINUX_CALLS:
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, fcntl.fcntl(read_end, fcntl.F_GETFL) | os.O_ASYNC)


def _groups_in(session: int) -> set[int]:
    groups = set()
    for pid in _all_pids():
        with contextlib.suppress(OSError):
            if pid and os.getsid(pid) == session:
                groups.add(os.getpgid(pid))
    return groups


def _all_pids() -> list[int]:
    if not USES_LINUX_CALLS:
        import psutil

        return psutil.pids()
    names = os.listdir("/proc") if os.path.isdir("/proc/self") else ()
    return [int(name) for name in names if name.isdecimal()]


def _kill_group(group: int) -> None:
    # macOS answers with a permission error when only zombies are left.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
