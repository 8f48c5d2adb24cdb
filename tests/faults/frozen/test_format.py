"""A store of format 1 stays readable and resumable, and a later format can take it over."""

import contextlib
import json
import os
import pickle
import sqlite3
import sys

import pytest
from faults import kit
from faults.frozen import make_dump
from support import posix_only

import flexiq_mp as fq
from flexiq_mp._fingerprint.digests import fingerprint
from flexiq_mp._store import format
from flexiq_mp._store.database import Store

OLD = [f"old {name}" for name in make_dump.NAMES]
RESUMED = ["old a", "old b", "new c", "old d"]
RUNS = [f"{k}-{end}" for end in ("completed", "failed", "interrupted") for k in make_dump.KINDS]


@pytest.fixture(autouse=True)
def frozen_store(no_leaked_process):
    script = make_dump.DUMP.read_text().replace('["<path>"]', json.dumps(sys.path))
    with contextlib.closing(sqlite3.connect("job.db")) as connection:
        connection.executescript(script.replace("<directory>", json.dumps(os.getcwd())[1:-1]))


def children(run, **options):
    return run.result("read" if run.id.startswith("flow") else None, **options)


def test_the_frozen_schema_once_opened_equals_a_new_stores():
    def schema(path):
        Store(path).close()
        marks = kit.sql(path, "SELECT * FROM pragma_application_id, pragma_user_version")
        return marks, sorted(kit.sql(path, "SELECT name, type, sql FROM sqlite_master"))

    fq.map(abs, [1], store="new.db", workers=0)
    assert schema("job.db") == schema("new.db")


def test_its_runs_can_be_read():
    with fq.Client("job.db") as client:
        assert [run.id for run in client.runs()] == RUNS
        assert client.statuses() == [run.status() for run in client.runs()]
        for run in client.runs():
            assert run.id.endswith(run.status().state)
            a, b, c, d = children(run, on_error="collect")
            assert [a, b, d] == ["old a", "old b", "old d"]
            assert c == "old c" if run.id.endswith("completed") else isinstance(c, fq.Failure)
        assert client.run("flow-completed").result() == 4
        assert client.run("flow-failed").status().failed_step == "read"
        assert client.run("flow-failed").result("alert") == "alert"
        for run_id in ("map-failed", "flow-failed"):
            (failure,) = client.run(run_id).failures()
            assert (failure.index, failure.item, failure.attempts) == (2, "c", 2)
            assert isinstance(failure.exception, FileNotFoundError)


@posix_only("the frozen runs read symbolic links and call cat")
@pytest.mark.parametrize(
    "resume",
    [make_dump.submit, lambda executor, run_id: executor.run(run_id).retry()],
    ids=["submitted again", "retried"],
)
def test_its_runs_can_be_resumed(resume):
    make_dump.write_inputs("new")
    with fq.Executor("job.db", workers=1) as executor:
        for run_id in RUNS:
            run = resume(executor, run_id)
            expected = OLD if run_id.endswith("completed") else RESUMED
            assert run.wait().state == "completed" and children(run) == expected
            assert run_id.startswith("map") or run.result("all") == tuple(expected)
    assert kit.is_intact("job.db")


def add_a_column(connection):
    connection.execute("ALTER TABLE runs ADD COLUMN colour TEXT")


def fill_the_column(connection):
    connection.execute("UPDATE runs SET colour = coalesce(colour, '') || 'red'")


def test_migrations_run_in_order_and_once(monkeypatch):
    before = format.current_format()
    monkeypatch.setattr(format, "MIGRATIONS", [*format.MIGRATIONS, add_a_column, fill_the_column])
    for _ in range(2):
        with fq.Client("job.db") as client:
            assert client.run("map-completed").result() == OLD
    assert kit.sql("job.db", "SELECT DISTINCT colour FROM runs") == [("red",)]
    monkeypatch.setattr(format, "MIGRATIONS", format.MIGRATIONS[:-2])
    with pytest.raises(fq.StoreError, match=f"has format {before + 2}"):
        fq.Client("job.db")


def test_a_migration_that_fails_alters_nothing(monkeypatch):
    before = kit.dump("job.db")
    monkeypatch.setattr(format, "MIGRATIONS", [*format.MIGRATIONS, add_a_column, add_a_column])
    with pytest.raises(fq.StoreError, match="colour"):
        fq.Client("job.db")
    assert kit.dump("job.db") == before and kit.sql("job.db", "PRAGMA user_version") == [(1,)]


def test_a_captured_workflow_without_new_options_keeps_its_fingerprint():
    def build(**options):
        workflow = fq.Workflow("w").step("a", list).fan_out("b", abs, after="a", seed=1, **options)
        return workflow.fan_in("c", sum, after="b")

    of_format_1 = {"w": "cdb555cf9becb41eb7cb74e6"}
    for options in ({}, {"flatten": True}, {"batch_size": 2}):
        workflow = build(**options)
        assert (fingerprint(workflow, "w") == of_format_1) == (not options)
        assert pickle.loads(pickle.dumps(workflow)).steps["b"] == workflow.steps["b"]
