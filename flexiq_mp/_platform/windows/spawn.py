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
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_wchar_p

from flexiq_mp._platform.windows import nameless_file
from flexiq_mp._platform.windows.kernel32 import DWORD, HANDLE, POINTER, function

_CreateJobObject = function("CreateJobObjectW", HANDLE, POINTER, POINTER)
_SetInformationJobObject = function("SetInformationJobObject", c_int, HANDLE, c_int, POINTER, DWORD)
_TerminateJobObject = function("TerminateJobObject", c_int, HANDLE, DWORD)
_InitializeAttributes = function(
    "InitializeProcThreadAttributeList", c_int, POINTER, DWORD, DWORD, POINTER
)
_UpdateAttribute = function(
    "UpdateProcThreadAttribute", c_int, POINTER, DWORD, c_size_t, POINTER, c_size_t, *[POINTER] * 2
)
_DeleteAttributes = function("DeleteProcThreadAttributeList", None, POINTER, is_checked=False)
_CreateProcess = function(
    "CreateProcessW", c_int, c_wchar_p, *[POINTER] * 3, c_int, DWORD, *[POINTER] * 4
)
_GetConsoleCodePage = function("GetConsoleCP", DWORD, is_checked=False)

_HANDLE_LIST, _JOB_LIST = 0x2_0002, 0x2_000D
_EXTENDED_STARTUP_INFO, _UNICODE_ENVIRONMENT = 0x8_0000, 0x400
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # or a crash would wait behind a dialog
# Whoever kills a process picks its exit code: Task Manager and `Popen.kill`, `os.kill`, psutil,
# and PowerShell.
_KILL_CODES = 1, 9, 15, 0xFFFF_FFFF
_MAX_START_ATTEMPTS = 4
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


class _StartupInfo(ctypes.Structure):
    """The `STARTUPINFOEXW` structure."""

    _fields_ = (
        ("size", DWORD),
        ("names", POINTER * 3),
        ("window", DWORD * 7),
        ("flags", DWORD),
        ("reserved", POINTER * 2),
        ("streams", HANDLE * 3),
        ("attributes", POINTER),
    )


class _ProcessInformation(ctypes.Structure):
    """The `PROCESS_INFORMATION` structure."""

    _fields_ = (("process", HANDLE), ("thread", HANDLE), ("pid", DWORD), ("thread_id", DWORD))


class _Process:
    """A process that is born in a job, with the part of `Popen`'s interface that a pool uses.

    `Popen` could add it to the job only afterwards, and a kill of the caller in between would
    leave it suspended for ever.
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], handles: list[int], job: int
    ) -> None:
        """The process inherits only `handles`, of which the first three are its streams."""
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        size = c_size_t(1024)
        attributes = ctypes.create_string_buffer(size.value)
        lists = {_HANDLE_LIST: (HANDLE * len(handles))(*handles), _JOB_LIST: (HANDLE * 1)(job)}
        startup = _StartupInfo(
            size=ctypes.sizeof(_StartupInfo),
            flags=_winapi.STARTF_USESTDHANDLES,
            streams=tuple(handles[:3]),
            attributes=ctypes.addressof(attributes),
        )
        flags = _EXTENDED_STARTUP_INFO | _UNICODE_ENVIRONMENT | _winapi.CREATE_NEW_PROCESS_GROUP
        if not _GetConsoleCodePage():  # The caller has no console, so none must open.
            flags |= _winapi.DETACHED_PROCESS
        line = ctypes.create_unicode_buffer(subprocess.list2cmdline(command))
        variables = "".join(f"{name}={environment[name]}\0" for name in sorted(environment))
        block, made = f"{variables}\0".encode("utf-16-le", "surrogatepass"), _ProcessInformation()
        _InitializeAttributes(attributes, len(lists), 0, byref(size))
        try:
            for kind, values in lists.items():
                _UpdateAttribute(attributes, 0, kind, values, ctypes.sizeof(values), None, None)
            _CreateProcess(
                command[0], line, None, None, True, flags, block, None, byref(startup), byref(made)
            )
        except OSError as error:
            error.filename = command[0]
            raise
        finally:
            _DeleteAttributes(attributes)
        _winapi.CloseHandle(made.thread)
        self.handle: int = made.process
        self.pid: int = made.pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            milliseconds = _winapi.INFINITE if timeout is None else int(timeout * 1000)
            if _winapi.WaitForSingleObject(self.handle, milliseconds):
                raise subprocess.TimeoutExpired("worker", milliseconds / 1000)
            self.returncode = _winapi.GetExitCodeProcess(self.handle)
        return self.returncode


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
        with contextlib.ExitStack() as on_error, open(nameless_file(), "w+b") as script:
            self._job = _CreateJobObject(None, None)
            on_error.callback(_winapi.CloseHandle, self._job)
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
            _SetInformationJobObject(
                self._job, _EXTENDED_LIMIT_INFORMATION, byref(limits), ctypes.sizeof(limits)
            )
            handles = [*map(msvcrt.get_osfhandle, (script.fileno(), stdout, stderr, *inherited))]
            # A command line has room for 32,767 characters, which `sys.path` may pass.
            start = f"sys.path[:] = {list(path)!a}; inherited = {handles[3:]}; lifeline = -1"
            script.write(f"{start}; {program}".encode())
            script.seek(0)
            python, launcher = _interpreter()
            variables = {**environment, **launcher}
            command = [python, *flags, "-c", "import sys; exec(sys.stdin.buffer.read())"]
            # The call itself fails if the process is killed while it is being made.
            for attempts_left in reversed(range(_MAX_START_ATTEMPTS)):
                try:
                    self.process = _Process(command, variables, handles, self._job)
                    break
                except OSError:
                    if not attempts_left:
                        raise
            on_error.pop_all()

    def kill(self) -> None:
        _TerminateJobObject(self._job, _KILL_CODES[0])

    def close(self) -> None:
        _winapi.CloseHandle(self._job)
        _winapi.CloseHandle(self.process.handle)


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
