"""What each system's layer does in its own way, and must do alike."""

import concurrent.futures
import os
import shutil
import sys
import threading
from _thread import interrupt_main
from pathlib import Path

import pytest
from support import not_under_wine, note, notes, run_script, start_python, wait_for_file

import flexiq_mp as fq


def stuck(_):
    note("stuck")
    wait_for_file("go", 300)


WAITS = {
    "map": lambda executor: fq.map(stuck, [0], executor=executor),
    "imap": lambda executor: next(fq.imap(stuck, [0], executor=executor)),
    "run": lambda executor: executor.submit_map(stuck, [0]).result(),
    "result": lambda executor: executor.submit(stuck, 0).result(),
    "exception": lambda executor: executor.submit(stuck, 0).exception(),
    "wait": lambda executor: concurrent.futures.wait([executor.submit(stuck, 0)]),
    "as_completed": lambda e: next(concurrent.futures.as_completed([e.submit(stuck, 0)])),
}


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere Jupyter sends a signal")
@pytest.mark.parametrize("name", WAITS)
def test_jupyters_interrupt_ends_every_wait(name):
    def interrupt():
        wait_for_file("stuck")
        interrupt_main()

    with fq.Executor(workers=1) as executor:
        threading.Thread(target=interrupt).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                WAITS[name](executor)
        finally:
            note("go")
        assert executor.submit(abs, -1).result() == 1


def test_a_futures_timeout_is_kept():
    with fq.Executor(workers=1) as executor:
        future = executor.submit(stuck, 0)
        for wait in (future.result, future.exception):
            with pytest.raises(TimeoutError):
                wait(0.15)
        assert concurrent.futures.wait([future], 0.15).not_done == {future}
        note("go")
        assert future.exception() is future.result() is None


def test_a_kernel_is_interrupted_and_carries_on(monkeypatch, tmp_path):
    from jupyter_client.manager import KernelManager

    def run(code):
        return client.execute(code, reply=True, timeout=120)["content"]["status"]

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        define = """
import flexiq_mp as fq
from support import not_under_wine
from support import note, wait_for_file

def square(x):
    note("ran", x)
    if x == 3:
        note("stuck")
        wait_for_file("go", 300)
    return x * x
"""
        assert run(define) == "ok"
        call = "assert fq.map(square, range(5), workers=1, run_id='job') == [0, 1, 4, 9, 16]"
        client.execute(call, stop_on_error=False)
        wait_for_file("stuck", 120)
        with fq.Client() as store:
            finished = store.run("job").completed()
            assert [next(finished)[0] for _ in range(3)] == [0, 1, 2]
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
        note("go")
        assert run(call) == "ok"
        assert notes("ran") == [*"012334"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_every_byte_survives_the_channel_and_the_store():
    # Text mode would change line ends, and stop at Ctrl-Z.
    items = [bytes(range(256)) * count + b"\r\n\n\x1a" for count in (1, 500, 1_500, 12_000)]
    for _ in range(2):
        results = fq.map(lambda data: note("ran") and data[::-1], items, run_id="bytes")
        assert results == [data[::-1] for data in items]
    assert len(notes("ran")) == len(items)


def test_integers_beyond_32_bits_come_back():
    for base in (2**31, 2**32, 2**63, -(2**40)):
        assert fq.map(lambda x, base=base: base + x, range(3_000)) == [*range(base, base + 3_000)]


def test_printed_line_ends_are_the_loops(capsys):
    fq.map(lambda _: print("a\nb\r\nc\rd é ж"), [0])
    assert capsys.readouterr().out == "a\nb\r\nc\rd é ж\n"


def test_a_folder_can_be_deleted_after_a_call_in_it(tmp_path):
    os.mkdir("scratch")
    os.chdir("scratch")
    folders = fq.map(lambda _: os.getcwd(), range(4), store="job.db")
    with fq.Executor("other.db", workers=0) as executor:
        run = executor.submit_map(abs, [-1])
        assert run.result() == [1]
    assert set(folders) == {os.getcwd()}
    os.chdir(tmp_path)
    shutil.rmtree("scratch")
    assert fq.map(lambda _: os.getcwd(), [0]) == [str(tmp_path)]


@not_under_wine("Wine has no limit on the length of a command")
def test_a_long_import_path_reaches_workers(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, *(f"é{n:0200}" for n in range(200))])
    with fq.Executor(workers=1) as executor:
        assert executor.submit(lambda: sys.path).result() == sys.path


def test_a_task_reads_nothing_from_standard_input():
    assert fq.map(lambda _: sys.stdin.read(), [0]) == [""]


@not_under_wine("Wine has no limit on the length of a path")
def test_a_store_and_an_output_may_have_long_paths(tmp_path):
    folder = tmp_path / ("x" * max(1, 235 - len(str(tmp_path))))
    folder.mkdir()
    Path("in.csv").write_bytes(b"a\n1\n")
    for _ in range(2):
        fq.map_csv(dict, "in.csv", folder / "out.csv")
        sizes = fq.map(lambda n: note("ran") and bytes(n), [10**6], store=folder / "s", run_id="a")
    assert (sizes, len(notes("ran"))) == ([bytes(10**6)], 1)
    assert (folder / "out.csv").read_bytes() == b"a\n1\n"


@not_under_wine("under Wine even the time of creation moves with an edit")
def test_an_edit_that_keeps_a_files_size_and_time_is_a_change():
    from flexiq_mp._platform import change_time_ns

    path = Path("module.py")
    path.write_bytes(b"a = 1")
    status = path.stat()
    before = change_time_ns(str(path), status)
    while change_time_ns(str(path), path.stat()) == before:  # until the files' clock ticks
        path.write_bytes(b"a = 2")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert change_time_ns(str(path), path.stat()) > before


def test_looking_at_a_runs_lock_never_keeps_its_owner_out():
    from flexiq_mp._platform import locks

    watcher = """
import os
from flexiq_mp._platform import locks
file = os.open("owners", os.O_RDWR)
print(locks.is_locked(file, 7), flush=True)
while True:
    locks.is_locked(file, 7)
"""
    with open("owners", "w+b") as file:
        assert locks.set_lock(file.fileno(), locks.EXCLUSIVE, 7)
        with start_python("-c", watcher) as process:
            try:
                assert process.stdout.readline() == "True\n"
                for kind in (locks.UNLOCKED, locks.EXCLUSIVE) * 200:
                    assert locks.set_lock(file.fileno(), kind, 7)
            finally:
                process.kill()


def test_the_command_expands_patterns_that_the_shell_left():
    for name in ("a.csv", "b[1].csv", "b1.csv", "c.txt"):
        Path(name).write_text(f"name\n{name}\n", "utf-8")
    command = ["csv", "builtins:dict", "a*.csv", "b[1].cs?", "-o", "out/", "--workers", "0"]
    with start_python("-m", "flexiq_mp", *command) as process:
        assert process.wait() == 0, process.stderr.read()
    assert sorted(os.listdir("out")) == ["a.csv", "b[1].csv"]


def test_workers_import_only_their_own_part_of_the_layer():
    out, _ = run_script("""
        import sys
        import flexiq_mp as fq

        (modules,) = fq.map(lambda _: list(sys.modules), [0], workers=1)
        print(*{name.rpartition(".")[2] for name in modules if "._platform." in name})
    """)
    assert {"channel", "children"} <= set(out.split())
    assert not {"console", "directory", "locks", "selector", "spawn", "sync"} & set(out.split())
