"""Writes format-1.sql. That file stands for users' stores: once released, never make it again.

The functions are the standard library's, so that any Python can load them. They read files, so a
test can tell a reused result from a new one.
"""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import flexiq_mp as fq

NAMES = ["a", "b", "c", "d"]
COMMANDS = [f"cat {name}.txt" for name in NAMES]
KINDS = ["map", "flow"]
DUMP = Path(__file__).with_name("format-1.sql")


def submit(executor, run_id):
    kind, ending = run_id.split("-")
    fn, items = (
        (subprocess.getoutput, COMMANDS) if ending == "interrupted" else (os.readlink, NAMES)
    )
    if kind == "map":
        return executor.submit_map(fn, items, run_id=run_id, max_retries=1)
    workflow = (
        fq.Workflow("flow")
        .step("names", list, args=(items,))
        .fan_out("read", fn, after="names", max_retries=1)
        .fan_in("all", tuple, after="read")
        .step("count", len, args=(fq.result_of("all"),))
        .step("alert", str, args=("alert",), after="read", condition="on_failure")
    )
    return executor.submit_workflow(workflow, run_id=run_id)


def write_inputs(age):
    for name in NAMES:
        for path in (name, f"{name}.txt"):
            Path(path).unlink(missing_ok=True)
        os.symlink(f"{age} {name}", name)
        Path(f"{name}.txt").write_text(f"{age} {name}")


def _run_and_die():
    with fq.Executor("job.db", workers=3) as executor:
        write_inputs("old")
        for kind in KINDS:
            submit(executor, f"{kind}-completed").wait()
        os.remove("c")
        for kind in KINDS:
            submit(executor, f"{kind}-failed").wait()
        os.remove("c.txt")
        os.mkfifo("c.txt")  # Reading it never ends.
        for kind in KINDS:
            run = submit(executor, f"{kind}-interrupted")
            while not any(step.completed == 3 for step in run.status().steps.values()):
                with contextlib.suppress(TimeoutError):
                    run.wait(timeout=0.05)
        os.kill(os.getpid(), signal.SIGKILL)


def _dump(connection):
    nowhere = json.dumps({"cwd": "<directory>", "path": ["<path>"]})
    connection.execute("UPDATE recipes SET settings = json_patch(settings, ?)", [nowhere])
    for name in ("page_size", "auto_vacuum", "application_id", "user_version"):
        yield f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};"
    yield from connection.iterdump()


def main():
    with tempfile.TemporaryDirectory() as folder:
        owner = subprocess.run([sys.executable, os.path.abspath(__file__), "run"], cwd=folder)
        assert owner.returncode == -signal.SIGKILL
        with contextlib.closing(sqlite3.connect(f"{folder}/job.db")) as connection:
            DUMP.write_text("\n".join(_dump(connection)) + "\n")


if __name__ == "__main__":
    _run_and_die() if sys.argv[1:] else main()
