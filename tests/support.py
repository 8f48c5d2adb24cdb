"""Helpers for tests, and for the tasks and scripts that they run.

Most workers import this module, so it imports what is slow only where that is used.
"""

import os
import sys
import time
from pathlib import Path

TESTS = str(Path(__file__).parent)
FOR_WORKERS = os.path.join(TESTS, "for_workers")  # holds only a quick stand-in for pytest
IS_WINDOWS = sys.platform == "win32"
KILLED = 9 if IS_WINDOWS else -9  # the exit code after `kill`
INTERRUPTED = 0xC000013A if IS_WINDOWS else -2  # the exit code after an uncaught Ctrl-C
SEGFAULT = "(?i:access.violation)" if IS_WINDOWS else "SIGSEGV"  # how an error names `segfault`
# Popen's options for a process that `interrupt` can reach alone: its own console or session.
INTERRUPTIBLE = {"creationflags": 0x08000000} if IS_WINDOWS else {"start_new_session": True}
OWN_GROUP = {"creationflags": 0x200} if IS_WINDOWS else {"process_group": 0}
# Anything longer is taken for a hang. Processes start slowly on Windows, and more so under Wine.
MAX_WAIT_SECONDS, MAX_SCRIPT_SECONDS = (120, 240) if IS_WINDOWS else (30, 50)
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def _skip_if(condition, reason):
    import pytest

    return pytest.mark.skipif(condition, reason=reason)


def posix_only(reason):
    """A mark for a test of something that Windows lacks."""
    return _skip_if(IS_WINDOWS, reason)


def linux_only(reason):
    """A mark for a test of Linux's own calls, which macOS's path does not make."""
    from flexiq_mp._platform import USES_LINUX_CALLS

    return _skip_if(not USES_LINUX_CALLS, reason)


def not_under_wine(reason):
    """A mark for a test that Wine cannot run, or that could not fail there."""
    return _skip_if(is_wine(), reason)


def posix_signal(name):
    """A parameter for `send_signal` that is skipped on Windows."""
    import pytest

    return pytest.param(name, marks=posix_only(f"Windows has no {name}"))


def is_wine():
    if not IS_WINDOWS:
        return False
    import ctypes

    return hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def wait_until(condition, timeout=MAX_WAIT_SECONDS):
    """The condition's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {condition}")
        time.sleep(pause)
        pause = min(pause * 1.1, 0.02)  # Polling takes the CPU from what we wait for.
    return value


def wait_for_file(path, timeout=MAX_WAIT_SECONDS):
    wait_until(Path(path).exists, timeout)


def note(path, value=""):
    """Append a line, from any process, and give its number. No two calls get the same."""
    with open(path, "ab", buffering=0) as file:
        if IS_WINDOWS:  # There, to append is to seek and then to write.
            wait_until(lambda: _lock_until_closed(file))
        file.write(f"{value}\n".encode())
        end = file.tell()
    return Path(path).read_bytes()[:end].count(b"\n") if os.path.exists(path) else 0


def _lock_until_closed(file):
    import msvcrt

    file.seek(1 << 30)  # past the content, as nobody can read a locked byte
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


def notes(path):
    return Path(path).read_text("utf-8").splitlines() if os.path.exists(path) else []


def kill(pid=None):
    """End a process at once, with no clean-up. The default is this one."""
    os.kill(pid or os.getpid(), 9)  # SIGKILL, or on Windows the code for TerminateProcess


def suspend(pid):
    import psutil

    process = psutil.Process(pid)
    process.suspend()
    if not IS_WINDOWS:  # A signal takes effect later.
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def unsuspend(pid):
    import psutil

    psutil.Process(pid).resume()


def interrupt(pid=None):
    """Press Ctrl-C for this process, or for the group of one started with `INTERRUPTIBLE`."""
    import signal

    if not IS_WINDOWS:
        os.kill(-pid if pid else os.getpid(), signal.SIGINT)
    elif pid:
        with start_python("-c", _PRESS_CTRL_C, pid) as sender:
            assert sender.wait() == 0, sender.stderr.read()
    else:
        signal.raise_signal(signal.SIGINT)


def send_signal(pid, name):
    """Send a signal by its name. "SIGKILL" and "SIGINT" work on Windows too."""
    import signal

    if portable := {"SIGKILL": kill, "SIGINT": interrupt}.get(name):
        portable(pid)
    else:
        os.kill(pid, signal.Signals[name])


def parent_pid():
    if not IS_WINDOWS:
        return os.getppid()
    import psutil

    return psutil.Process().ppid()  # `os.getppid` aborts Wine.


def c_library():
    import ctypes

    return ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)


def segfault():
    """Crash this process as faulty native code does, leaving no core file."""
    if IS_WINDOWS:  # There, ctypes turns a bad access into an exception.
        import faulthandler

        faulthandler._raise_exception(0xC0000005)
    else:
        import ctypes
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)


def count_open_files():
    """This process's descriptors, or on Windows its handles. Wine always says 0."""
    import psutil

    return psutil.Process().num_handles() if IS_WINDOWS else psutil.Process().num_fds()


def start_python(*args, env=None, **options):
    """Start Python with its output piped as text. It may import this module."""
    import subprocess

    python, environment = sys.executable, {**os.environ, "PYTHONPATH": TESTS}
    if IS_WINDOWS:  # A virtual environment's python.exe is a launcher, with a pid of its own.
        python = sys._base_executable
        environment |= {"__PYVENV_LAUNCHER__": sys.executable, "PYTHONIOENCODING": "utf-8"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    if options["text"]:
        options.setdefault("encoding", "utf-8")
    return subprocess.Popen([python, *map(str, args)], env=environment | (env or {}), **options)


def start_sleeper(**options):
    """Start a process that does nothing for ten minutes, with this one's stdout and stderr."""
    source = "import time; time.sleep(600)"
    return start_python("-S", "-c", source, stdout=None, stderr=None, **options)


def start_script(source, *args, name="script.py", **options):
    """Start a user's script in the current directory."""
    import textwrap

    Path(name).write_text(textwrap.dedent(source), "utf-8")
    return start_python(name, *args, **options)


def run_script(source, *args, code=0, **options):
    """Run a script to its end, check its exit code, and give its stdout and stderr."""
    with start_script(source, *args, **options) as process:
        try:
            out, err = process.communicate(timeout=MAX_SCRIPT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
    return out, err
