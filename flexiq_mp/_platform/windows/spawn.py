"""Starts and kills worker processes. Only a pool imports this, as `subprocess` is slow to import.

Each worker is in a *job object* of its own, with all that it starts. The pool has the job's only
handle, so Windows kills them all when the pool's process dies. A worker also has its own process
group, so Ctrl-C in a console does not reach it.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import msvcrt
import os
import subprocess
from collections.abc import Mapping, Sequence
from ctypes import c_int, c_int64, c_size_t, c_uint64

from flexiq_mp._platform.windows import nameless_file
from flexiq_mp._platform.windows.kernel32 import DWORD, HANDLE, POINTER, function

_CreateJobObject = function("CreateJobObjectW", HANDLE, POINTER, POINTER)
_SetInformationJobObject = function("SetInformationJobObject", c_int, HANDLE, c_int, POINTER, DWORD)
_AssignProcessToJobObject = function("AssignProcessToJobObject", c_int, HANDLE, HANDLE)
_TerminateJobObject = function("TerminateJobObject", c_int, HANDLE, DWORD)
_GetConsoleCodePage = function("GetConsoleCP", DWORD, is_checked=False)

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # or a crash would wait behind a dialog
# Whoever kills a process picks its exit code: Task Manager and `Popen.kill`, `os.kill`, psutil,
# and PowerShell.
_KILL_CODES = 1, 9, 15, 0xFFFF_FFFF
_CRASHES = {
    0xC000_0005: "an access violation",
    0xC000_0006: "an error in reading a mapped file",
    0xC000_0017: "a lack of memory",
    0xC000_001D: "an illegal instruction",
    0xC000_0094: "a division by zero",
    0xC000_00FD: "a stack overflow",
    0xC000_012D: "a lack of memory",
    0xC000_0135: "a missing DLL",
    0xC000_0142: "a DLL that failed to start",
    0xC000_0374: "a corrupt heap",
    0xC000_0409: "an abort or a stack overrun",
}


class _JobLimits(ctypes.Structure):
    """The `JOBOBJECT_EXTENDED_LIMIT_INFORMATION` structure."""

    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
        ("io", c_uint64 * 6),
        ("memory", c_size_t * 4),
    )


class Worker:
    """A worker process, and all that it starts. See `posix.spawn.Worker`."""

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
        handles = [*map(msvcrt.get_osfhandle, inherited)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        start = f"sys.path[:] = {list(path)!a}; inherited = {handles}; lifeline = -1; {program}"
        with contextlib.ExitStack() as on_error, open(nameless_file(), "w+b") as script:
            self._job = _CreateJobObject(None, None)
            on_error.callback(self.close)
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
            _SetInformationJobObject(
                self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            # A command line has room for 32,767 characters, which `sys.path` may pass.
            script.write(start.encode())
            script.seek(0)
            python, variables = _interpreter()
            self.process = subprocess.Popen(
                [python, *flags, "-c", "import sys; exec(sys.stdin.buffer.read())"],
                stdin=script,
                stdout=stdout,
                stderr=stderr,
                env={**environment, **variables},
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                # If the caller has no console, Windows must not open one for the worker.
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP
                | (0 if _GetConsoleCodePage() else subprocess.DETACHED_PROCESS),
            )
            on_error.callback(self.process.kill)
            # A worker starts nothing before its first message, and exits if the pool has gone.
            _AssignProcessToJobObject(self._job, int(vars(self.process)["_handle"]))
            on_error.pop_all()

    def kill(self) -> None:
        _TerminateJobObject(self._job, _KILL_CODES[0])

    def close(self) -> None:
        _winapi.CloseHandle(self._job)


def _interpreter() -> tuple[str, dict[str, str]]:
    """Return the program to start, and the variables that it needs.

    A virtual environment's python.exe is a launcher, which would stand between us and the worker.
    """
    base = getattr(sys, "_base_executable", sys.executable)
    if os.path.normcase(base) == os.path.normcase(sys.executable):
        return sys.executable, {}
    return base, {"__PYVENV_LAUNCHER__": sys.executable}


def was_killed(exit_code: int) -> bool:
    """Tell whether a process may have been ended from outside."""
    return exit_code in _KILL_CODES


def describe_exit(code: int) -> str:
    """Say how a process ended, as a phrase that follows "the worker"."""
    if was_killed(code):
        return f"exited with code {code}, or was killed"
    if code < 0xC000_0000:
        return f"exited with code {code}"
    return f"crashed with {_CRASHES.get(code, 'an exception')} (0x{code:08X})"
