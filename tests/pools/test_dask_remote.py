"""A Dask worker that shares nothing with the caller: what reaches it, and what stays there."""

import importlib
import os
import sys
import time
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
from pools import tasks
from support import notes, run_script, start_script, wait_until

import flexiq_mp as fq
from flexiq_mp._pool.dask import protocol
from flexiq_mp.dask import DaskPool


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def on_worker(client, expression):
    """Dask's own pickling could not take a function from this file there."""
    (value,) = client.run(eval, expression, {}).values()
    return value


def leftovers(client):
    worker = "next(iter(__import__('distributed').Worker._instances))"
    scheduler = client.cluster.scheduler
    names = on_worker(
        client, f"[*{worker}.handlers, *__import__('os').listdir({worker}.local_directory)]"
    )
    names += on_worker(client, "[each.name for each in __import__('threading').enumerate()]")
    return [
        *(name for name in [*names, *scheduler.handlers] if "flexiq" in name),
        *psutil.Process(on_worker(client, "__import__('os').getpid()")).children(),
        *scheduler.tasks,
    ]


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if name.startswith("mine"):
            del sys.modules[name]


def test_the_callers_environment_and_directory_stay_at_home(remote, monkeypatch):
    monkeypatch.setenv("CALLERS_SECRET", "1")
    with fq.Executor(pool=DaskPool(remote)) as executor:
        [(names, folder)] = fq.map(tasks.surroundings, [0], executor=executor)
    assert "CALLERS_SECRET" not in names
    assert Path(folder).name == "machine-0"


def test_a_task_that_lacks_a_change_to_its_library_says_so(remote):
    script = """
        import mimetypes, sys
        import flexiq_mp as fq
        from distributed import Client
        from flexiq_mp.dask import DaskPool

        def task(name):
            return mimetypes.suffix_map.get(name)

        def prepare():
            mimetypes.suffix_map[".z"] = ".archive.gz"

        mimetypes.suffix_map[".z"] = ".archive.gz"
        with Client(sys.argv[1]) as client, fq.Executor(pool=DaskPool(client)) as executor:
            try:
                fq.map(task, [".z"], executor=executor)
            except fq.WorkerStartError as error:
                print(error)
            print(fq.map(task, [".z"], executor=executor, initializer=prepare))
        """
    refusal, result = run_script(script, remote.scheduler.address)[0].splitlines()
    assert "lacks your change to mimetypes.suffix_map" in refusal
    assert result == "['.archive.gz']"


def test_the_users_modules_travel_and_an_edit_is_seen(remote, importable):
    write(
        {
            "mine/__init__.py": "",
            "mine/tasks.py": "def scale(x):\n  from mine_space import late\n  return x * late.K",
            "mine_space/late.py": "from mine_space.inner.deep import K",
            "mine_space/inner/deep.py": "from mine_lone import K",
            "mine_lone.py": "K = 2",
        }
    )
    scale = importlib.import_module("mine.tasks").scale
    with fq.Executor(pool=DaskPool(remote)) as executor:
        assert fq.map(scale, range(4), executor=executor) == [0, 2, 4, 6]
        write({"mine_lone.py": "K = 3"})
        assert fq.map(scale, range(4), executor=executor) == [0, 3, 6, 9]


def test_a_package_keeps_the_data_files_that_the_machine_has(remote, importable):
    theirs = Path(on_worker(remote, "__import__('os').getcwd()"), "mine_data")
    source = (
        "import pathlib\ndef read(name): return pathlib.Path(__file__).with_name(name).read_text()"
    )
    write({theirs / "__init__.py": "", theirs / "a.txt": "there", "mine_data/__init__.py": source})
    with fq.Executor(pool=DaskPool(remote)) as executor:
        read = importlib.import_module("mine_data").read
        assert fq.map(read, ["a.txt"], executor=executor) == ["there"]
    assert {path.name: path.read_text() for path in theirs.iterdir()} == {
        "__init__.py": "",
        "a.txt": "there",
    }


def test_runs_of_other_processes_get_their_own_modules_of_one_name(remote):
    script = """
        import flexiq_mp as fq, mine
        fq.Client("../job.db").submit_map(mine.name, range(20), run_id=mine.name(0))
    """
    for name in "ab":
        write({f"{name}/mine.py": f"def name(_): return {name!r}"})
        os.chdir(name)
        run_script(script)
        os.chdir("..")
    with fq.Executor("job.db", pool=DaskPool(remote)) as executor:
        runs = [executor.run(name).retry() for name in "ab"]
        assert [run.result() for run in runs] == [["a"] * 20, ["b"] * 20]


def test_what_a_function_captures_is_sent_once_for_all_threads(remote, monkeypatch):
    sent, mapped = [], protocol._reduce_blob
    monkeypatch.setattr(
        protocol, "_reduce_blob", lambda blob: sent.append(bytes(blob.map())) or mapped(blob)
    )
    table = np.arange(1 << 20)
    with fq.Executor(pool=DaskPool(remote)) as executor:
        pairs = fq.map(tasks.looking_up(table), range(2000), executor=executor)
    assert len({pid for _, pid in pairs}) == 2
    assert len(set(sent)) == len(sent)  # The source of the user's modules may be among them.
    assert sum(map(len, sent)) // table.nbytes == 1


@pytest.mark.parametrize("direct", [True, False])
def test_closing_leaves_nothing_and_the_client_open(remote, direct):
    address = remote.scheduler.address
    with distributed.Client(address, direct_to_workers=direct, set_as_default=False) as client:
        with fq.Executor(pool=DaskPool(client)) as executor:
            assert fq.map(np.negative, [np.ones(1 << 20)], executor=executor)[0].sum() == -(1 << 20)
            run = executor.submit_map(time.sleep, [60])
            wait_until(lambda: executor.stats().parents[0].running)
            assert client.gather(client.map(abs, [-1, -2])) == [1, 2]  # on the other thread
            run.cancel()
            wait_until(lambda: not remote.cluster.scheduler.tasks)
        wait_until(lambda: not leftovers(remote))
        assert client.submit(abs, -3).result() == 3


def test_a_killed_caller_leaves_nothing(remote, tmp_path):
    script = """
        import sys, time, distributed, flexiq_mp as fq
        from flexiq_mp.dask import DaskPool
        from support import note
        executor = fq.Executor(pool=DaskPool(distributed.Client(sys.argv[1])))
        fq.map(lambda path: note(path) and time.sleep(60), sys.argv[2:], executor=executor)
    """
    with start_script(script, remote.scheduler.address, tmp_path / "started") as caller:
        try:
            wait_until(lambda: notes(tmp_path / "started") and remote.cluster.scheduler.tasks)
            assert leftovers(remote)
        finally:
            caller.kill()
    wait_until(lambda: not leftovers(remote))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("fq.__version__ = '0.1.0'", "at tcp://.* has flexiq-mp 0.1.0 on .*, but this process has"),
        ("sys.implementation.cache_tag = 'cpython-39'", "on cpython-39, but this process has"),
        ("sys.modules['flexiq_mp'] = None", "at tcp://.* needs flexiq-mp .* installed"),
    ],
)
def test_another_version_is_an_error_and_the_run_resumes(remote, change, message):
    kept = "sys.modules['flexiq_mp'], fq.__version__, sys.implementation.cache_tag"
    remote.run(exec, f"import sys, flexiq_mp as fq; sys.kept = {kept}; {change}", {})
    run = fq.Client("job.db").submit_map(abs, [-1], run_id="job")
    try:
        with (
            pytest.raises(fq.PoolError, match=message),
            fq.Executor("job.db", pool=DaskPool(remote)) as executor,
        ):
            fq.map(abs, [-1], run_id=run.id, executor=executor)
    finally:
        remote.run(exec, f"import sys; fq = sys.kept[0]; {kept} = sys.kept", {})
    with fq.Executor("job.db", pool=DaskPool(remote)) as executor:
        assert fq.map(abs, [-1], run_id=run.id, executor=executor) == [1]


def test_a_pool_takes_a_client_and_serves_one_executor_at_a_time(remote):
    with pytest.raises(fq.OptionError, match=r"takes a distributed\.Client, not str"):
        DaskPool(remote.scheduler.address)
    pool = DaskPool(remote)
    with fq.Executor(pool=pool), pytest.raises(fq.OptionError, match="another executor"):
        fq.Executor(pool=pool)
    with fq.Executor(pool=pool) as executor:
        assert fq.map(abs, [-1], executor=executor) == [1]


def test_without_dask_the_import_says_what_to_install():
    out, _ = run_script("""
        import sys, flexiq_mp as fq
        sys.modules["distributed"] = None
        try:
            import flexiq_mp.dask
        except ImportError as error:
            print(isinstance(error, fq.FlexiqError), error)
    """)
    assert out.startswith("True") and 'pip install "flexiq-mp[dask]"' in out
