"""Writes this Python's archive of a store that holds runs of project/job.py.

An archive stands for users' stores, so never make one again. To add one for a newer Python, run
this with release 0.1.0 on PYTHONPATH.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import flexiq_mp as fq

HERE = Path(__file__).parent.absolute()
ARCHIVE = HERE / "format-1-python-{}.{}.tar.xz".format(*sys.version_info)
KINDS = ["map", "arrays", "texts", "flow", "csv", "tsv"]
RUNS = [f"{kind}-{end}" for end in ("completed", "failed", "interrupted") for kind in KINDS]
UNPICKLABLE = "unpicklable-failed"


def write_project(age):
    for name in ("job.py", "rates.py"):
        shutil.copy(HERE / "project" / name, name)
    table = 'x,name\n0,Zoë\n1,"two\nlines"\n2,=1+1\n3,last\n'
    Path("in.csv").write_text(table, encoding="utf-8", newline="")
    Path("in.tsv").write_text(table.replace(",", "\t"), encoding="utf-8", newline="")
    Path("age").write_text(age)
    Path("ending").write_text("completed")


def _has_three_results(run_id):
    with fq.Client("job.db") as client, contextlib.suppress(fq.UnknownRunError):
        return any(step.completed == 3 for step in client.run(run_id).status().steps.values())
    return False


def _make_runs():
    for run_id in [*RUNS, UNPICKLABLE]:
        ending = run_id.partition("-")[2]
        Path("ending").write_text(ending)
        with subprocess.Popen([sys.executable, "job.py", run_id]) as script:
            if ending == "interrupted":
                while not _has_three_results(run_id):
                    assert script.poll() is None
                    time.sleep(0.1)
                script.kill()


def _remove_paths():
    """Those in settings become placeholders. Those in pickles must keep their length."""
    folders = [os.getcwd(), str(Path(fq.__file__).parent), sys.prefix, os.path.dirname(os.__file__)]

    def blank(value):
        for folder in sorted(folders, key=len, reverse=True):
            pair = [folder, "_" * len(folder)]
            value = value and value.replace(
                *(pair if type(value) is str else map(str.encode, pair))
            )
        return value

    with contextlib.closing(sqlite3.connect("job.db", isolation_level=None)) as connection:
        connection.create_function("blank", 1, blank)
        connection.execute(
            "UPDATE recipes SET settings = replace(json_patch(settings, ?), ?, '<directory>')",
            [json.dumps({"path": ["<path>"]}), os.getcwd()],
        )
        connection.executescript(
            "UPDATE parcels SET data = blank(data);"
            "UPDATE failures SET traceback = blank(traceback);"
            "UPDATE runs SET error = blank(error); UPDATE nodes SET error = blank(error); VACUUM"
        )
    for file in [Path("job.db"), *Path("job.db-blobs").glob("*/*")]:
        content = file.read_bytes()
        if file.name != "job.db":
            file.write_bytes(blank(content))
        else:
            assert content == blank(content)


def _anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def unpack():
    """Put the project and its store in the current directory."""
    write_project("new")
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall()
    with contextlib.closing(sqlite3.connect("job.db", isolation_level=None)) as connection:
        connection.execute(
            "UPDATE recipes SET settings = replace(replace(settings, ?, ?), '<directory>', ?)",
            ['["<path>"]', json.dumps([os.getcwd(), *sys.path]), json.dumps(os.getcwd())[1:-1]],
        )


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_project("old")
        _make_runs()
        _remove_paths()
        with tarfile.open(ARCHIVE, "x:xz") as archive:
            for name in ("job.db", "job.db-blobs"):
                archive.add(name, filter=_anonymous)


if __name__ == "__main__":
    main()
