import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import notes, run_script, start_script, wait_for_file

import flexiq_mp as fq

LIVE = """
    import flexiq_mp as fq
    from support import note, wait_for_file
    fq.map(lambda _: (note("holding"), wait_for_file("go")), [1], run_id="live", workers=1)
"""


def run_ids(cli):
    return [run["id"] for run in cli.json("runs")]


def test_no_command_that_reads_creates_a_store(cli, inline):
    assert inline.json("runs") == []
    assert "deleted 0 runs" in inline("prune", "--older-than", "1d")[1]
    assert "there is no store at typo.db" in inline("runs", "--store", "typo.db", code=2)[1]
    for name in ("status", "report", "cancel", "delete"):
        assert "there is no store" in inline(name, "job", code=2)[1]
    for name in ("failures", "resume"):
        assert "there is no store" in cli(name, "job", code=2)[1]
    assert os.listdir() == []


def test_a_failed_run_is_shown_without_its_classes_and_resumed(cli, write):
    module = """
        import os
        from support import note
        note("imports")
        print("noise")

        class Bad(Exception):
            pass

        class Item(int):
            pass

        def check(n):
            note("calls", n)
            if n == 1 and not os.path.exists("mended"):
                raise Bad("\\x1b[2J<script>")
    """
    write("mine.py", module)
    run_script("""
        import flexiq_mp as fq, mine
        fq.map(mine.check, map(mine.Item, range(3)), run_id="job", on_error="collect", workers=1)
    """)
    os.remove("imports")
    (listed,) = cli.json("runs")
    assert [listed[key] for key in ("id", "state", "completed", "failed")] == [
        "job",
        "failed",
        2,
        1,
    ]
    assert cli("runs")[0].splitlines()[1].split()[:5] == ["job", "map", "check", "failed", "2/3"]
    assert r"Bad: \x1b[2J" in cli("status", "job", "check[1]")[0]
    assert "has no node 'other'" in cli("status", "job", "other", code=2)[1]
    cli("report", "job", "-o", "run.html")
    assert "&lt;script&gt;" in Path("run.html").read_text("utf-8")
    assert not os.path.exists("imports")

    (failure,) = cli.json("failures", "job")
    assert (failure["index"], failure["item"], failure["message"]) == (1, "1", "\x1b[2J<script>")
    os.rename("mine.py", "away.py")
    out, _ = cli("failures", "job")
    assert out.startswith(r"check[1]: Bad: \x1b[2J") and "in check" in out and "\x1b" not in out
    os.rename("away.py", "mine.py")

    assert "check[1]: Bad" in cli("resume", "job", code=1)[1]
    write("mended", "")
    assert "run 'job' completed" in cli("resume", "job")[1]
    assert notes("calls") == list("01211")


def test_failures_name_a_rows_file_and_line(cli, write):
    write("in.csv", 'id,text\n1,"two\nlines"\nx,\n')
    write("job.py", "def parse(row): return {'id': int(row['id'])}")
    command = ["csv", "job.py:parse", "in.csv", "-o", "out.csv", "--on-error", "collect"]
    assert "1 rejected (see out.rejects.csv)" in cli(*command, "--run-id", "job", code=1)[1]
    out, _ = cli("failures", "job")
    assert out.startswith("in.csv, line 4: ValueError") and "row: {'id': 'x', 'text': ''}" in out


def test_resume_refuses_an_iterator_that_was_never_drained(cli):
    run_script("""
        import itertools, flexiq_mp as fq
        next(fq.imap(abs, itertools.count(), run_id="endless", workers=1))
    """)
    assert "run the script again" in cli("resume", "endless", code=1)[1]


def test_a_live_run_can_only_be_cancelled(cli, inline):
    with start_script(LIVE) as script:
        wait_for_file("holding")
        assert f"live process {script.pid}" in cli("resume", "live", code=1)[1]
        assert f"live process {script.pid}" in inline("delete", "live", code=1)[1]
        assert inline("prune", "--older-than", "0s")[0] == ""
        assert "is cancelled" in cli("cancel", "live")[1]
        _, err = cli("delete", "other", "live", code=2)
        script.communicate()
    assert "no run 'other'" in err and run_ids(inline) == []


def test_prune_removes_only_runs_that_ended_long_ago(inline):
    with fq.Executor(workers=0) as executor:
        for run_id in ("old", "new"):
            executor.submit_map(bytes, [50_000] * 40 if run_id == "old" else [1], run_id=run_id)
    with fq.Client() as client:
        client.submit_map(abs, [1], run_id="waiting")
    with closing(sqlite3.connect(".flexiq_mp/store.db")) as database, database:
        database.execute("UPDATE runs SET created_at = created_at - 30 * 86400")
        database.execute("UPDATE runs SET finished_at = finished_at - 8 * 86400 WHERE id = 'old'")
    assert inline("prune", "--older-than", "2w")[0] == ""
    assert inline("prune", "--older-than", "7d")[0] == "old\n"
    assert run_ids(inline) == ["new", "waiting"]
    assert sum(path.stat().st_size for path in Path().rglob("*") if path.is_file()) < 1_000_000


@pytest.mark.parametrize("age", ["7", "-1d"])
def test_an_age_needs_its_unit(inline, age):
    assert "is not an age" in inline("prune", "--older-than", age, code=2)[1]
