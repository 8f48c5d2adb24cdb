"""Drives a real ipykernel."""

import contextlib
import os
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import KernelManager
from support import MAX_WAIT_SECONDS, TESTS, notes, wait_for_file, wait_until

PRELUDE = "import logging, os, sys, time, warnings; import flexiq_mp as fq; from support import *"


class Kernel:
    def __init__(self):
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.start_kernel(env={**os.environ, "PYTHONPATH": TESTS})
        self.connect()

    def connect(self):
        self._messages = defaultdict(list)  # by the id of a cell, which a new client uses again
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(30)
        self.run(PRELUDE)

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False)

    def finish(self, cell):
        while {"execution_state": "idle"} not in self.contents(cell, "status"):
            self.listen()
        return cell

    def listen(self):
        message = self.client.get_iopub_msg(timeout=MAX_WAIT_SECONDS)
        self._messages[message["parent_header"].get("msg_id")].append(message)

    def run(self, code):
        cell = self.finish(self.start(code))
        assert not self.contents(cell, "error")
        return cell

    def value(self, code):
        return self.contents(self.run(code), "execute_result")[0]["data"]["text/plain"]

    def contents(self, cell, *kinds):
        return [each["content"] for each in self._messages[cell] if each["msg_type"] in kinds]

    def printed(self, cell, stream="stdout"):
        return "".join(c["text"] for c in self.contents(cell, "stream") if c["name"] == stream)


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel = Kernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_an_interrupt_keeps_finished_work(kernel):
    cell = kernel.start("""
        def work(item):
            note("ran", item)
            if item == 5:
                note("stuck")
                wait_for_file("go")
            return item * item
        fq.map(work, range(8), workers=1, progress=True)
    """)
    while " 5/8 " not in str(kernel.contents(cell, "update_display_data")):
        kernel.listen()
    wait_for_file("stuck")
    kernel.manager.interrupt_kernel()
    errors = kernel.contents(kernel.finish(cell), "error")
    assert [error["ename"] for error in errors] == ["KeyboardInterrupt"]
    assert kernel.value("fq.map(abs, [-1, -2], workers=1)") == "[1, 2]"
    Path("go").touch()
    assert kernel.value("fq.last_run().retry().result()") == str([n * n for n in range(8)])
    assert notes("ran") == list("012345567")


def test_redefined_functions_classes_and_globals_take_effect(kernel):
    for version in (1, 2):
        kernel.run(f"""
            from dataclasses import dataclass
            SCALE = {version}
            @dataclass
            class Point:
                x: int
                def version(self): return {version}
            def helper(): return {version}
        """)
        if version == 1:
            kernel.run("def work(p): return Point(p.x), p.version(), helper(), SCALE")
        expected = f"[(Point(7), {version}, {version}, {version})]"
        assert kernel.value(f"fq.map(work, [Point(7)], workers=1) == {expected}") == "True"
    kernel.run("def work(p): return 'new'")
    assert kernel.value("fq.map(work, [Point(7)], workers=1)") == "['new']"


def test_autoreload_takes_effect(kernel):
    model = Path("model.py")
    source = "class Model:\n    def fit(self, x): return x + {0}\ndef fit(x): return x + {0}\n"
    model.write_text(source.format(1))
    os.utime(model, (1e9, 1e9))  # so that the edit is newer on any file system
    kernel.run("%load_ext autoreload\n%autoreload 2")
    kernel.run("from model import Model, fit; instance = Model()")
    both = "[fq.map(f, [0], workers=1)[0] for f in (fit, instance.fit, lambda x: fit(x))]"
    assert kernel.value(both) == "[1, 1, 1]"
    model.write_text(source.format(2))
    assert kernel.value(both) == "[2, 2, 2]"


def test_output_reaches_the_cell_that_started_the_run(kernel):
    kernel.run("""
        logging.basicConfig(format="%(message)s")
        def talk(word):
            print(word)
            logging.warning("log " + word)
            warnings.warn("warned " + word)
    """)
    background = kernel.run("""
        executor = fq.Executor(workers=1)
        run = executor.submit_map(lambda word: (wait_for_file("go"), talk(word)), ["late"])
    """)
    first = kernel.run("fq.map(talk, ['one'], progress=False)")
    second = kernel.run("fq.map(talk, ['two'], progress=False)")
    waiting = kernel.run("note('go'); run.wait(progress=False)")
    for cell, word in ((first, "one"), (second, "two"), (background, "late")):
        assert kernel.printed(cell) == f"{word}\n"
        assert re.findall(r"(?:log|warned) \w+", kernel.printed(cell, "stderr")) == [
            f"log {word}",
            f"warned {word}",
        ]
    assert not kernel.contents(waiting, "stream")


def test_a_flood_is_cut_short(kernel):
    cell = kernel.run("fq.map(lambda _: print('x' * 9_999), range(3_000), progress=False);")
    assert 10_000_000 <= len(kernel.printed(cell)) < 10_100_000
    assert kernel.printed(cell, "stderr").count("the rest is not shown") == 1
    assert kernel.printed(kernel.run("fq.map(print, ['next'], progress=False);")) == "next\n"


@pytest.mark.parametrize(
    "first", ["import ipywidgets, tqdm.auto", "sys.modules['ipywidgets'] = None"]
)
def test_a_bar_is_one_output_that_updates(kernel, first):
    cell = kernel.run(f"{first}\nfq.map(time.sleep, [0.7, 0, '<b>'], on_error='collect');")
    (shown,) = kernel.contents(cell, "display_data")
    last = kernel.contents(cell, "update_display_data")[-1]
    assert last["transient"] == shown["transient"]
    for kind in ("text/plain", "text/html"):
        assert re.search(r"sleep.*3/3 .*1 failed", last["data"][kind])
    assert not kernel.contents(cell, "stream", "comm_open")


def test_a_restart_leaves_no_worker(kernel):
    kernel.run("fq.map(lambda _: note('pids', os.getpid()), [1], workers=1)")
    kernel.start("""
        def work(_):
            note("pids", start_sleeper().pid)
            note("pids", os.getpid())
            time.sleep(60)
        fq.Executor(workers=1).submit_map(work, [1]).wait()
    """)
    wait_until(lambda: len(notes("pids")) == 3)
    processes = [psutil.Process(int(pid)) for pid in notes("pids")]
    kernel.client.stop_channels()
    kernel.manager.restart_kernel()

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)), timeout=5)
    kernel.connect()
    assert kernel.value("fq.map(abs, [-1])") == "[1]"
