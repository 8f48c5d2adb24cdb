import compileall
import gc
import os
import signal
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import FOR_WORKERS, TESTS, wait_until

import flexiq_mp
from flexiq_mp._runs import default

# Under PYTHONDONTWRITEBYTECODE, each of thousands of processes would compile the package anew.
compileall.compile_dir(os.path.dirname(flexiq_mp.__file__), quiet=2)
for shared in ("support.py", "faults/kit.py"):
    compileall.compile_file(os.path.join(TESTS, shared), quiet=2)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Started in a shell's background, we ignore Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
    signal.signal(signal.SIGHUP, lambda *_: None)  # Unlike ignoring, a handler is not inherited.

# Each of xdist's workers sets its own mark, and so sees only the processes of its own tests.
MARK = "FLEXIQ_MP_TEST_SESSION"
os.environ[MARK] = str(os.getpid())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking pandas, scikit-learn and Dask again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    sys.path.insert(0, FOR_WORKERS)  # Workers inherit the path.


def pytest_make_parametrize_id(val):
    """A test's id goes into the environment, where Windows allows 32,767 characters."""
    if isinstance(val, str | bytes) and len(val) > 200:
        return f"{val[:40]!a} and more"
    return None


def _shared_workers():
    coordinators = [manager.runtime.coordinator for manager in default._defaults.managers.values()]
    pools = [coordinator._pool for coordinator in coordinators if coordinator]
    supervisors = [each for pool in pools for each in getattr(pool, "_supervisors", ())]
    return {process.pid for each in supervisors if (process := each.process)}


def _strays(known):
    """Our descendants, and orphans that carry our mark, apart from the shared pool's workers."""
    found = []
    for pid in set(psutil.pids()) - known - _shared_workers():
        try:
            process = psutil.Process(pid)
            is_ours = process.environ().get(MARK) == os.environ[MARK]
            if is_ours and "resource_tracker" not in " ".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            pass
    return found


@pytest.fixture(autouse=True)
def no_leaked_process(tmp_path, monkeypatch):
    """Also gives each test its own directory and default store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLEXIQ_MP_STORE", raising=False)
    known = set(psutil.pids())
    yield
    try:
        wait_until(lambda: not _strays(known), timeout=5)
    except TimeoutError:
        strays = _strays(known)
        commands = [process.cmdline()[:4] for process in strays]
        for process in strays:
            process.kill()
        pytest.fail(f"leaked processes: {commands}")


@pytest.fixture
def without_links(monkeypatch):
    """Send large results through the caller, as on Dask or where files cannot be linked."""
    monkeypatch.setattr("flexiq_mp._store.blob_store.FileBlobStore.nearest_folder", lambda _: "")
