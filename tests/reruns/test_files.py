"""Which files a run sees, and which changes to them make a result stale."""

import contextlib
import dataclasses
import importlib
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import IS_WINDOWS, KILLED, c_library, note, notes, run_script

import flexiq_mp as fq
from flexiq_mp._model.records import Role, StoredSpan
from flexiq_mp._runs.file_checks import FileCheck
from flexiq_mp._store import runs
from flexiq_mp._store.database import Store, default_path


@contextlib.contextmanager
def checking(step=None, run_id=None, cwd=None):
    """A node's `FileCheck`, and the spans of its results."""
    with contextlib.closing(Store(default_path())) as store:
        query = (
            "SELECT run, nodes.key FROM nodes JOIN runs ON run = runs.key"
            " WHERE nodes.name = coalesce(?, nodes.name) AND id = coalesce(?, id)"
        )
        ((run, node),) = store.read(lambda tx: tx.rows(query, step, run_id))
        query = "SELECT start, stop, origin, parcel FROM spans WHERE node = ? AND role = ?"
        rows = store.read(lambda tx: tx.rows(query, node, Role.RESULTS))
        assert rows
        yield FileCheck(store, run, node, cwd), [StoredSpan(*row) for row in rows]


def seen(step=None, *, has_left=False, **which):
    """The stale indices, the changed shared paths, and the number of items whose file has gone."""
    with checking(step, **which) as (check, spans):
        stale = check.stale(spans, has_left=has_left)
        return stale, [os.path.relpath(each.path) for each in check.changed_shared()], check.gone


NOTHING = [], [], 0


def make(*names, text="old"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return [Path(name) for name in names]


def change(*names):
    make(*names, text="a longer text")


@pytest.fixture(params=[1, 0], ids=["worker", "inline"])
def run(request):
    return lambda fn, items, **options: fq.map(
        fn, items, run_id="r", workers=request.param, **options
    )


def test_own_and_shared_files(run):
    paths = make("in/a", "in/b", "in/c", "config")[:3]
    run(lambda path: path.read_text() + Path("config").read_text(), paths)
    assert seen() == NOTHING
    change("in/b", "config")
    os.remove("in/c")
    assert seen() == ([1], ["config"], 1)


@dataclasses.dataclass
class Job:
    source: Path


def test_which_items_name_a_file(run):
    a, b, c, d, *_ = make(*"abcdefg", "tree/deep/h")
    items = [(1, a), {"k": b}, Job(c), [[d]], "e", ("f",), ".", "no such file", Path("tree"), 7]
    run(repr, items)
    change(*"abcdefg", "tree/deep/h", "no such file")
    assert seen() == ([0, 1, 2, 4, 8], [], 0)


def test_strings_among_many_and_among_arguments():
    make("a", "sub/b", "c")
    words = [f"word {n}" for n in range(200)]
    flow = fq.Workflow("w").step("first", list, args=([*words, "a"],))
    flow.fan_out("bare", len, after="first").step("second", list, args=([*words, "sub/b"],))
    run_flow(flow.fan_out("nested", len, after="second"))
    change("a", "sub/b")
    assert seen("bare") == seen("nested") == ([200], [], 0)
    fq.starmap(max, [("x", "y"), ("x", "c"), ("\0", "\ud800")], run_id="star", workers=1)
    change("c")
    assert seen("max") == ([1], [], 0)


def test_depends_on_and_failed_neighbours(run):
    def task(n):
        if n % 3 == 0:
            raise ValueError(n)
        if n % 2:
            fq.depends_on(f"part{n}")

    make(*(f"part{n}" for n in range(10)))
    fq.depends_on("part2")  # outside a task
    run(task, range(12), on_error="collect")
    change(*(f"part{n}" for n in range(12)))
    assert seen() == ([1, 5, 7, 11], [], 0)


def test_missing_files_and_listings_are_shared(run):
    def task(_):
        with contextlib.suppress(FileNotFoundError):
            Path("override").read_text()
        return sorted(os.listdir("in"))

    make("in/a")
    run(task, range(3))
    change("in/a")
    assert seen() == NOTHING
    make("override", "in/b")
    assert seen() == ([], ["in", "override"], 0)
    with checking() as (check, _):
        assert check.changed_shared()[0].phrase == f"the folder {os.path.abspath('in')} changed (b)"
        check.accept_shared()
    assert seen() == NOTHING
    os.remove("in/b")
    assert seen() == ([], ["in"], 0)


def test_repairing_the_file_of_a_failed_item_is_no_change(run):
    make("0", "2", text="1")
    make("1", text="not a number")

    def task(n):
        with open(str(n)) as file:
            return int(file.read())

    run(task, range(4), on_error="collect")
    make("1", "3", text="5")
    assert seen() == NOTHING


def test_code_libraries_and_temporary_files_do_not_count(run, monkeypatch):
    def task(_):
        import importlib.metadata

        import late_module

        with tempfile.TemporaryDirectory(dir=".") as folder:
            make(f"{folder}/sub/x")[0].read_text()
        if sys.platform == "linux":
            Path("/proc/uptime").read_text()
        list(importlib.metadata.distributions(name="none"))
        return inspect.getsource(late_module)

    make("late_module.py", text="# one\n")
    monkeypatch.syspath_prepend(os.getcwd())
    run(task, range(2))
    sys.modules.pop("late_module", None)
    make("late_module.py", "sub", text="# another\n")
    with checking() as (check, spans):
        assert (check.stale(spans), check.changed_shared()) == ([], [])


def edit_in_place(path):
    path.write_text(path.read_text() + "!")


def edit_by_replacing(path):
    path.with_suffix(".tmp").write_text(path.read_text() + "!")
    path.with_suffix(".tmp").replace(path)


def edit_in_a_subprocess(path):
    subprocess.run(f"echo ! >> {path}", shell=True, check=True)


def log_and_read_the_log(path):
    note("log", len(notes("log")))


def list_and_write_beside(path):
    os.listdir(path.parent)
    path.with_suffix(f".{os.urandom(4).hex()}").write_text("thumbnail")


def list_and_copy_in_a_subprocess(path):
    os.listdir(path.parent)
    copy = ["cmd", "/c", "copy"] if os.name == "nt" else ["cp"]
    subprocess.run([*copy, path, path.with_suffix(f".{os.urandom(4).hex()}")], check=True)


def move_away(path):
    if path.name in os.listdir(path.parent):
        os.makedirs("done", exist_ok=True)
        shutil.move(path, "done")


EDITORS = [edit_in_place, edit_by_replacing, edit_in_a_subprocess]
WRITERS = [
    *EDITORS,
    log_and_read_the_log,
    list_and_write_beside,
    list_and_copy_in_a_subprocess,
    move_away,
]


@pytest.mark.parametrize("job", WRITERS)
def test_a_job_is_not_stale_by_its_own_writes(run, job):
    a, b = make("in/a", "in/b")
    run(job, [a, b, a])
    assert seen() == NOTHING
    assert seen(has_left=True)[0][:2] == [0, 1]
    change(b)
    assert seen()[0] == [1]


@pytest.mark.parametrize("job", WRITERS)
def test_nor_by_writes_that_a_kill_kept_from_being_reported(job):
    source = f"""
        import os, shutil, subprocess, time
        from pathlib import Path
        import flexiq_mp as fq
        from support import kill, note, notes, parent_pid, wait_for_file
        exec({inspect.getsource(job)!r})

        def task(item):
            path, _, is_last = item
            if is_last:
                wait_for_file("first is stored")
            {job.__name__}(path)
            if is_last:
                kill(parent_pid())
                time.sleep(30)

        a, b, folder = Path("in/a"), Path("in/b"), Path("in")
        items = [(a, folder, False), (b, folder, True)]
        for _ in fq.imap(task, items, run_id="r", workers=1):
            note("first is stored")
    """
    make("in/a", "in/b")
    run_script(source, code=KILLED)
    assert seen() == NOTHING
    with contextlib.closing(Store(default_path())) as store:
        store.write(runs.note_owner, 1)
    assert not list(Path(".flexiq_mp").glob("*/*/writes*"))
    assert seen() == NOTHING
    make("in/new")
    assert seen()[0] == [0]


def test_outputs_are_not_checked(run):
    make("in/a")
    run(lambda item: shutil.copy(item[0] / "a", item[1]), [(Path("in"), Path("in/copy"))])
    change("in/copy")
    assert seen() == NOTHING
    os.remove("in/copy")
    assert seen() == NOTHING


def test_native_code_may_fill_a_folder_that_all_items_name(run):
    def task(item):
        create = c_library()["_creat" if IS_WINDOWS else "creat"]
        os.close(create(bytes(item[1] / str(item[0])), 0o600))

    make("out/input")
    run(task, [(n, Path("out")) for n in range(3)])
    assert len(os.listdir("out")) == 4 and seen() == NOTHING
    change("out/input")
    assert seen()[0] == [0, 1, 2]


def test_a_file_that_appears_in_a_declared_folder_is_an_input(run):
    def task(number):
        fq.depends_on("in")
        if number == 1:  # as another program would, while the run goes on
            os.close(c_library()["_creat" if IS_WINDOWS else "creat"](b"in/new", 0o600))

    make("in/old")
    run(task, range(3))
    assert 0 in seen()[0]


def run_flow(flow):
    with fq.Executor(workers=1) as executor:
        return executor.submit_workflow(flow, run_id="flow").result()


def test_a_step_owns_all_that_it_uses_and_an_earlier_step_s_write_counts():
    make("in/a", "template")
    flow = fq.Workflow("w").step("list", lambda: sorted(Path("in").iterdir()))
    flow.step("write", lambda: Path("config").write_text(Path("template").read_text()))
    flow.step("count", len, args=(fq.result_of("list"),), after=["list", "write"])
    flow.step("numbers", lambda: [1], after="write")
    run_flow(flow.fan_out("read", lambda _: Path("config").read_text(), after="numbers"))
    change("in/a", "config")
    assert [seen(step)[0] for step in ("list", "write", "count")] == [[], [], [0]]
    make("in/b")
    change("template")
    assert [seen(step)[0] for step in ("list", "write")] == [[0], [0]]
    with checking("read") as (check, _):
        assert [each.is_by_run for each in check.changed_shared()] == [True]


HELPER = """
import functools
_text, _memo = None, {}

@functools.cache
def cached():
    with open("config") as file:
        return file.read()

def by_function(_):
    return cached()

def by_global(_):
    global _text
    if _text is None:
        with open("config") as file:
            _text = file.read()
    return _text

def by_dict(_):
    if not _memo:
        with open("config") as file:
            _memo[0] = file.read()
    return _memo[0]

def unrelated(_):
    return 1
"""


@pytest.mark.parametrize("name", ["by_function", "by_global", "by_dict"])
def test_a_warm_worker_s_cache_hides_no_file(name, monkeypatch):
    make("config")
    make(f"{name}_helper.py", text=HELPER)
    monkeypatch.syspath_prepend(os.getcwd())
    helper = importlib.import_module(f"{name}_helper")
    task = getattr(helper, name)
    with fq.Executor(workers=1) as executor:
        executor.submit_map(task, [1]).result()
        for run_id in ("one", "two"):
            executor.submit_map(task, [1], run_id=run_id).result()
        executor.submit_map(helper.unrelated, [1], run_id="other").result()
        change("config")
        assert seen(run_id="one") == seen(run_id="two") == ([], ["config"], 0)
        assert seen(run_id="other") == NOTHING
        assert executor.submit_map(task, [1], run_id="new").result() == ["a longer text"]
    del sys.modules[helper.__name__]


@pytest.mark.parametrize("workers", [1, 0])
def test_the_initializer_s_files_are_shared_by_every_run(workers):
    make("read", "named")
    options = {"initializer": lambda _: Path("read").read_text(), "initargs": ("named",)}
    with fq.Executor(workers=workers, **options) as executor:
        for run_id in (None, "one", "two"):
            executor.submit_map(abs, [1], run_id=run_id).result()
    change("read", "named")
    assert seen(run_id="one") == seen(run_id="two") == ([], ["named", "read"], 0)


def test_a_call_s_initializer_shares_what_it_reads_lists_and_declares(run):
    def prepare():
        Path("read").read_text(), os.listdir("listed"), fq.depends_on("declared")
        with open("log", "a+") as log:
            log.write("started")

    make("read", "listed/a", "declared/a")
    for _ in range(2):
        run(abs, [1], initializer=prepare)
    change("listed/a")
    assert seen() == NOTHING
    change("read", "listed/b", "declared/a")
    assert seen() == ([], ["declared", "listed", "read"], 0)


def test_a_moved_project_and_another_directory(monkeypatch, tmp_path):
    make("old/a", "old/config")
    monkeypatch.chdir("old")
    with fq.Executor(workers=1) as executor:
        config = Path("config").absolute()
        executor.submit_map(lambda _: config.read_text(), ["a"], run_id="r").result()
    monkeypatch.chdir(tmp_path)
    os.rename("old", "new")
    monkeypatch.chdir("new")
    assert seen(cwd=os.getcwd()) == NOTHING
    change("elsewhere/a")
    assert seen(cwd=os.path.abspath("elsewhere"))[0] == [0]


def test_a_rerun_finds_relative_paths_from_its_own_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("FLEXIQ_MP_STORE", str(tmp_path / "store.db"))
    make("one/a")
    change("two/a")
    for folder, text in (("one", "old"), ("two", "a longer text")):
        monkeypatch.chdir(tmp_path / folder)
        assert fq.map(Path.read_text, [Path("a")], run_id="r", workers=0) == [text]


@pytest.mark.parametrize("wrote_before", [True, False])
def test_a_failed_rerun_s_edit_does_not_revive_the_stale_result(wrote_before):
    def task(path):
        text = path.read_text()
        if wrote_before or text != "old":
            path.write_text(text + "!")
        if text == "a longer text":
            raise ValueError(text)
        return text

    paths = make("a")
    assert fq.map(task, paths, run_id="r", workers=0) == ["old"]
    change("a")
    with pytest.raises(ValueError, match="longer"):
        fq.map(task, paths, run_id="r", workers=0)
    assert fq.map(task, paths, run_id="r", workers=0) == ["a longer text!"]


def test_edits_in_later_calls_leave_earlier_results_fresh():
    (path,) = make("a")
    for count in (1, 2, 3, 3):
        items = [(n, path) for n in range(count)]
        fq.starmap(lambda _, path: edit_in_place(path), items, run_id="r", workers=0)
    assert path.read_text() == "old!!!"


def test_a_changed_shared_file_is_named_and_can_be_kept(run):
    def task(_):
        return Path("config").read_text()

    make("config")
    run(task, [1])
    change("config")
    with pytest.raises(fq.RunMismatchError, match="config changed"):
        run(task, [1])
    assert run(task, [1], on_change="keep") == run(task, [1]) == ["old"]
    make("config", text="newest")
    assert run(task, [1], on_change="restart") == run(task, [1]) == ["newest"]


def test_a_csv_job_s_cells_and_outputs_do_not_count():
    def task(row):
        return {"files": len(os.listdir()), "ratio": 1 / len(row["name"].strip("b"))}

    make("a")
    make("in.csv", text="name,n\na,1\nb,2\n")
    fq.map_csv(task, "in.csv", "out.csv", run_id="r", workers=1, on_error="collect")
    change("a")
    assert len(os.listdir()) == 5 and seen() == NOTHING


def test_a_call_without_a_run_id_does_not_listen():
    out, _ = run_script("""
        import pathlib
        import flexiq_mp as fq
        code = "[name for name in __import__('sys').modules if '_worker.file_' in name]"
        with fq.Executor("store.db", workers=1) as executor:
            executor.submit_map(str, [pathlib.Path("a")]).result()
            print(executor.submit_map(eval, [code]).result())
    """)
    assert out == "[[]]\n"


def test_dask_workers_report_reads_and_writes():
    import distributed

    from flexiq_mp.dask import DaskPool

    a, b, config = (path.absolute() for path in make("a", "b", "config"))
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "protocol": "tcp"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        fq.Executor(pool=DaskPool(client)) as executor,
    ):
        task = lambda path: path.write_text(path.read_text() + config.read_text())  # noqa: E731
        executor.submit_map(task, [a, b, a], run_id="r").result()
    assert seen() == NOTHING
    change(b, config)
    assert seen() == ([1], ["config"], 0)
