"""What only Windows does."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import (
    INTERRUPTIBLE,
    count_open_files,
    interrupt,
    kill,
    not_under_wine,
    note,
    notes,
    segfault,
    start_python,
    start_script,
    wait_for_file,
    wait_until,
)

import flexiq_mp as fq
from flexiq_mp import _platform

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def test_a_killed_caller_takes_workers_children_and_temporary_files_along():
    os.mkdir("temp")
    script = """
        import ctypes, os
        import flexiq_mp as fq
        from support import note, start_sleeper

        def task(data):
            note("pids", f"{os.getpid()} {start_sleeper().pid}")
            ctypes.PyDLL("kernel32").Sleep(600_000)  # with the GIL

        fq.map(task, [bytes(5_000_000)], workers=1)
    """
    with start_script(script, env={"TMPDIR": os.path.abspath("temp")}) as caller:
        try:
            pids = [*map(int, wait_until(lambda: notes("pids"))[0].split())]
            assert os.listdir("temp")
        finally:
            caller.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    wait_until(lambda: not os.listdir("temp"))


def test_a_crash_and_a_kill_are_named():
    crashed, killed = fq.map(lambda end: end(), [segfault, kill], on_error="collect")
    assert "crashed with an access violation (0xC0000005)" in str(crashed.exception)
    assert "in segfault" in str(crashed.exception)
    assert "exited with code 9, or was killed" in str(killed.exception)


def test_a_virtual_environments_launcher_is_passed_by():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    script = """
import os, sys, psutil
import flexiq_mp as fq

((pid, prefix),) = fq.map(lambda _: (os.getpid(), sys.prefix), [0], workers=1)
assert psutil.Process(pid).ppid() == os.getpid() and prefix == sys.prefix != sys.base_prefix
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([r"env\Scripts\python.exe", "-c", script], env=environment, check=True)


def test_one_thread_waits_for_more_pipes_than_windows_own_wait_can():
    from flexiq_mp._platform import channel
    from flexiq_mp._pool.reactor import Reactor

    def read(pipe):
        got.append(pipe.read(100))
        if not got[-1]:
            reactor.unwatch(pipe)
            pipe.close()

    reactor, got = Reactor(), []
    for number in range(600):
        pipe, end = channel.open_pipe(we_read=True)
        reactor.watch(pipe, lambda _, pipe=pipe: read(pipe))
        reactor.post(lambda end=end, data=b"%d" % number: (os.write(end, data), os.close(end)))
    while got.count(b"") < 600:
        reactor.turn()
    reactor.close()
    assert sorted(map(int, filter(None, got))) == [*range(600)]


@pytest.fixture
def source():
    Path("in.csv").write_bytes(b"a\n1\n0\n")
    for name in ("out.csv", "out.rejects.csv"):
        Path(name).write_bytes(b"old")
    return "in.csv"


def test_an_output_is_kept_if_its_target_is_open(source):
    with open("out.csv", "rb"), pytest.raises(fq.CsvError, match=r"Excel.* is in .*out-2\.csv"):
        fq.map_csv(dict, source, "out.csv")
    files = {path.name: path.read_bytes() for path in Path().glob("[.o]*")}
    assert files == {"out.csv": b"old", "out-2.csv": b"a\n1\n0\n"}


@pytest.mark.parametrize("offset", [0, 1], ids=["with rejects", "without"])
def test_open_rejects_do_not_cost_the_output(source, offset):
    def invert(row):
        return {"a": 2 // (int(row["a"]) + offset)}

    with open("out.rejects.csv", "rb"), pytest.raises(fq.CsvError, match=r"rejects.*Excel"):
        fq.map_csv(invert, source, "out.csv", on_error="collect")
    assert Path("out.csv").read_bytes() == (b"a\n1\n2\n" if offset else b"a\n2\n")


def test_a_scanner_that_holds_the_target_for_a_moment_is_waited_for(source, monkeypatch):
    def replace(*paths):
        try:
            real_replace(*paths)
        except PermissionError:
            threading.Thread(target=scanner.close).start()
            raise

    real_replace = os.replace
    monkeypatch.setattr(os, "replace", replace)
    with open("out.csv", "rb") as scanner:
        fq.map_csv(dict, source, "out.csv")
        assert scanner.closed
    assert Path("out.csv").read_bytes() == b"a\n1\n0\n"


def test_a_run_is_taken_over_though_its_dead_owners_lock_lags(monkeypatch):
    from flexiq_mp._platform import locks

    def set_lock(descriptor, kind, start):
        was_taken = real_set_lock(descriptor, kind, start)
        if not was_taken:
            owners.close()
        return was_taken

    fq.map(abs, [-1], store="job.db", run_id="job")
    real_set_lock = locks.set_lock
    with open("job.db-owners", "r+b") as owners:
        assert locks.set_lock(owners.fileno(), locks.EXCLUSIVE, 1)
        monkeypatch.setattr(locks, "set_lock", set_lock)
        assert fq.map(abs, [-1, -2], store="job.db", run_id="job") == [1, 2]
        assert owners.closed


def test_every_spelling_of_a_path_is_the_same_file():
    def read(name):
        note("ran", name)
        return Path(name.upper().replace("/", "\\")).read_text("utf-8")

    os.mkdir("Data")
    for name in "ab":
        Path(f"Data/{name}.txt").write_text(name, "utf-8")
    names = ["data/a.txt", os.path.abspath("Data/b.txt").replace("\\", "/")]
    assert fq.map(read, names, run_id="job") == ["a", "b"]
    Path("Data/b.txt").write_text("new", "utf-8")
    assert fq.map(read, names, run_id="job") == ["a", "new"]
    assert sorted(notes("ran")) == sorted([*names, names[1]])


def test_a_copied_file_counts_as_read():
    Path("model").write_bytes(b"1")
    fq.map(lambda n: shutil.copy2("model", f"copy-{n}"), [0], run_id="job")
    Path("model").write_bytes(b"22")
    with pytest.raises(fq.RunMismatchError, match="model"):
        fq.map(lambda n: shutil.copy2("model", f"copy-{n}"), [0], run_id="job")


def test_pythons_own_extensions_are_not_the_users():
    import _sqlite3

    from flexiq_mp._pickling.origins import is_user_file

    assert not any(map(is_user_file, (_sqlite3.__file__, os.__file__.upper(), fq.__file__.lower())))
    assert is_user_file(__file__)


def test_a_folder_in_the_environment_is_no_secret(monkeypatch):
    from flexiq_mp._world.secrets import current_secrets

    monkeypatch.setenv("DATA_FOLDER", r"C:\Users\ann\data")
    monkeypatch.setenv("DATABASE", "postgres://ann:horse@db")
    assert current_secrets().keys() & {"DATA_FOLDER", "DATABASE", "USERPROFILE"} == {"DATABASE"}


def test_shares_are_on_the_network_and_long_paths_keep_their_meaning(tmp_path):
    share, local = "\\\\server\\share\\" + "x" * 200, str(tmp_path / ("x" * 200))
    for path in (share, local):
        assert (long := _platform.long_path(path)).startswith("\\\\?\\")
        assert _platform.is_on_network(path) == _platform.is_on_network(long) == (path == share)
        assert _platform.absolute_path("C:\\", long) == path.lower()


def test_a_legacy_code_page_does_not_stop_a_command():
    fq.map(abs, [1], run_id="ж", workers=0)
    with start_python("-m", "flexiq_mp", "runs", env={"PYTHONIOENCODING": "cp1252"}) as command:
        out, err = command.communicate()
    assert (command.returncode, err) == (0, "") and r"\u0436" in out


def test_a_reader_that_leaves_ends_the_command_quietly():
    Path("in.csv").write_bytes(b"a\n" + b"0123456789\n" * 50_000)
    arguments = "csv", "builtins:dict", "in.csv", "-o", "-", "--workers", "0"
    with start_python("-m", "flexiq_mp", *arguments) as command:
        assert command.stdout.readline() == "a\n"
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == ("", 0)


def test_ctrl_c_ends_a_command_that_waits_for_its_input():
    Path("job.py").write_text("open('loaded', 'w').close()\nf = dict", "utf-8")
    arguments = "csv", "job.py:f", "-", "-o", "out.csv"
    options = {"stdin": subprocess.PIPE, **INTERRUPTIBLE}
    with start_python("-m", "flexiq_mp", *arguments, **options) as command:
        wait_for_file("loaded")
        interrupt(command.pid)
        assert command.wait(30) == 130
    wait_until(lambda: sorted(os.listdir()) == ["job.py", "loaded"])


@not_under_wine("Wine counts no handles and lists no connections")
def test_workers_leave_no_handles_and_open_no_port():
    def use_a_pool():
        with fq.Executor(workers=2) as executor:
            assert executor.submit_map(len, [bytes(10**6)] * 4).result() == [10**6] * 4
            ours = psutil.Process()
            assert not any(each.net_connections() for each in ours.children())

    use_a_pool()
    before = count_open_files()
    for _ in range(10):
        use_a_pool()
    wait_until(lambda: count_open_files() < before + 10)
