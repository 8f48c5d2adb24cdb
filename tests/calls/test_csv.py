import os
import random
from pathlib import Path

import pytest
from support import kill, note, notes, run_script, start_script, wait_for_file, wait_until

import flexiq_mp as fq

TABLE = 'id,note\n1,"two\nlines"\n\n0,zero\n2,5" disk\n'


def invert(row):
    return {"id": row["ID"], "inverse": 2 // int(row["id"])}


def numbers(path="in.csv", count=20_000):
    Path(path).write_text("id,note\n" + "".join(f'{n},"a,\n{n}"\n' for n in range(count)))
    return path


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_go_out_in_order(workers):
    report = fq.map_csv(dict, numbers(), "out.csv", workers=workers)
    assert Path("out.csv").read_text() == Path("in.csv").read_text()
    assert report == fq.CsvReport(rows_read=20_000, rows_written=20_000)


def test_a_failure_names_file_and_line_and_spares_the_target():
    Path("in.csv").write_text(TABLE)
    Path("out.csv").write_text("earlier")
    with pytest.raises(ZeroDivisionError) as caught:
        fq.map_csv(invert, "in.csv", "out.csv")
    assert "in.csv, line 5" in caught.value.__notes__[-1]
    assert Path("out.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["in.csv", "out.csv"]
    assert fq.last_run().retry(dict).result().rows_written == 3


def test_failed_crashed_and_hung_rows_go_to_the_rejects():
    def task(row):
        number = int(row["id"])
        if number == 9_000:
            kill()
        if number == 15_000:
            wait_for_file("never")
        return {"other": 1} if number == 19_999 else {"id": 1 // (number - 7)}

    report = fq.map_csv(task, numbers(), "out.csv", on_error="collect", task_timeout=0.5)
    assert (report.rows_read, report.rows_written, report.rows_rejected) == (20_000, 19_996, 4)
    rejects = [
        (row["id"], row["line"], row["error"].partition(":")[0])
        for row in fq.imap_csv(dict, "out.rejects.csv")
    ]
    assert rejects == [
        ("7", "16", "ZeroDivisionError"),
        ("9000", "18002", "WorkerCrashedError"),
        ("15000", "30002", "TaskTimeoutError"),
        ("19999", "40000", "CsvError"),
    ]


def test_imap_csv_gives_one_result_for_each_row():
    Path("in.csv").write_text(TABLE)
    first, failure, last = fq.imap_csv(invert, "in.csv", on_error="collect")
    assert (first, last) == ({"id": "1", "inverse": 2}, {"id": "2", "inverse": 1})
    assert (failure.item, failure.place) == ({"id": "0", "note": "zero"}, "in.csv, line 5")


@pytest.mark.parametrize("workers", [0, 2])
def test_late_notices_come_once(capfd, workers):
    rows = "".join(f"{n}\t{'x' * 100}\n" for n in range(4_000))
    Path("in.tsv").write_text(f'id\ttext\n{rows}7\t"No\n8\t"Yes"\nTotal\t9\n')
    found = list(fq.imap_csv(dict, "in.tsv", workers=workers))
    assert [row["text"] for row in found[4_000:]] == ['"No', '"Yes"', "9"]
    quoting, total = capfd.readouterr().err.splitlines()
    assert "in.tsv: line 4002 " in quoting and "quoting is off" in quoting
    assert "in.tsv: line 4004 starts with 'Total'" in total


def test_a_row_that_now_reads_differently_is_not_reused():
    def call(first):
        Path("in.tsv").write_text(f'id\ttext\n1\t{first}\n2\t"b"\n')
        return list(fq.imap_csv(lambda row: row["text"], "in.tsv", run_id="r", on_change="keep"))

    assert call('"a"') == ["a", "b"]
    assert call('"a" c') == ['"a" c', '"b"']


def test_a_small_file_of_slow_rows_uses_every_worker():
    def meet(row):
        note("met")
        wait_until(lambda: len(notes("met")) >= 2)
        return os.getpid()

    assert len(set(fq.imap_csv(meet, numbers(count=2), workers=2))) == 2


def test_seeds_apply_to_the_single_row():
    def draws(workers):
        return list(fq.imap_csv(lambda row: random.random(), "in.csv", seed=1, workers=workers))

    numbers(count=50)
    assert draws(0) == draws(2)


@pytest.mark.parametrize("text", ["", "id,note\n"])
def test_a_file_without_rows(text):
    Path("in.csv").write_text(text)
    for _ in range(2):
        assert fq.map_csv(dict, "in.csv", "out.csv", run_id="r") == fq.CsvReport()
    assert list(fq.imap_csv(dict, "in.csv")) == []


@pytest.mark.parametrize("store", [None, "jobs.db"])
def test_submitted_files_fail_alone_and_can_be_mended(store):
    Path("in.csv").write_text(TABLE)
    with fq.Executor(store, throttle=fq.Throttle(2, 1, 50)) as executor:
        missing = executor.submit_csv(dict, "missing.csv", "a.csv")
        raising = executor.submit_csv(invert, "in.csv", "b.csv")
        collecting = executor.submit_csv(invert, "in.csv", "c.csv", on_error="collect")
        many = [executor.submit_csv(dict, numbers(f"{n}.csv", 30), f"{n}.tsv") for n in range(20)]
        with pytest.raises(fq.CsvError, match=r"missing\.csv"):
            missing.result()
        with pytest.raises(ZeroDivisionError):
            raising.result()
        assert collecting.result().rows_rejected == 1
        (failure,) = collecting.failures()
        assert failure.place.endswith("in.csv, line 5") and failure.item["note"] == "zero"
        mended = collecting.retry(lambda row: {"id": row["id"], "inverse": "none"})
        assert mended.result().rows_written == 3
    assert Path("c.csv").read_text() == "id,inverse\n1,2\n0,none\n2,1\n"
    assert not Path("c.rejects.csv").exists() and not Path("b.csv").exists()
    assert [run.result().rows_written for run in many] == [30] * 20


def test_a_submitted_file_can_be_cancelled():
    with fq.Executor(workers=1) as executor:
        run = executor.submit_csv(
            lambda row: note("ran") and wait_for_file("no"), numbers(), "o.csv"
        )
        wait_for_file("ran")
        run.cancel()
        assert run.wait().state == "cancelled"
    assert not Path("o.csv").exists()


JOB = """
    import os, sys
    import flexiq_mp as fq
    from support import note, wait_for_file

    def task(row):
        number = int(row["id"])
        if number % 1000 == 0:
            note("ran", number)
        if number in (3_500, 12_500) and number >= int(os.environ.get("HOLD", sys.maxsize)):
            wait_for_file("never")
        return {"id": number, "share": 1 / (number % 777), "note": row["note"]}

    fq.map_csv(task, "in.csv", sys.argv[1], on_error="collect", run_id=sys.argv[1])
"""


def test_a_killed_job_resumes_to_the_same_bytes():
    numbers()
    run_script(JOB, "whole.csv")
    for hold in (3_500, 12_500):
        with start_script(JOB, "cut.csv", env={"HOLD": str(hold)}) as job, fq.Client() as client:

            def is_held(client=client, hold=hold):
                status = client.runs()[-1].status()
                count = status.id == "cut.csv" and status.node("task").fan_out_count
                return count > hold and status.node(f"task[{hold - 500}]").state == "completed"

            wait_until(is_held)
            job.kill()
        assert not Path("cut.csv").exists()
        Path("ran").unlink(missing_ok=True)  # The first run may have got this far already.
    _, err = run_script(JOB, "cut.csv")
    assert "reusing" in err and "12000" not in notes("ran")
    for ending in (".csv", ".rejects.csv"):
        assert Path("cut" + ending).read_bytes() == Path("whole" + ending).read_bytes()


def test_a_changed_input_is_detected_and_unchanged_rows_can_be_kept():
    def task(row):
        note("ran", row["id"])
        return invert(row)

    def call(target="out.csv", **options):
        return fq.map_csv(task, "in.csv", target, on_error="collect", run_id="r", **options)

    Path("in.csv").write_text(TABLE)
    call()
    with pytest.raises(fq.RunMismatchError, match="trim"):
        call(trim=False)
    Path("in.csv").write_text(TABLE.replace("two\n", "three\nmore\n") + "4,new\n")
    with pytest.raises(fq.RunMismatchError, match=r"row 1 of in\.csv changed"):
        call(on_change="error")
    os.remove("ran")
    assert call().rows_written == 3
    assert sorted(notes("ran")) == ["0", "1", "4"]
    assert "zero,6," in Path("out.rejects.csv").read_text()
    with pytest.raises(fq.RunMismatchError, match="form of the output"):
        call("out.tsv")
    call("out.tsv", on_change="keep")
    assert Path("out.tsv").read_text() == "id\tinverse\n1\t2\n2\t1\n4\t0\n"
