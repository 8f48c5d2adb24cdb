import gzip
import os
import random
import subprocess
from pathlib import Path

import pytest
from faults import kit
from support import (
    INTERRUPTIBLE,
    IS_WINDOWS,
    KILLED,
    kill,
    notes,
    posix_only,
    send_signal,
    wait_for_file,
    wait_until,
)

ROOT = Path(__file__).parents[2]
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
STOP = "SIGINT" if IS_WINDOWS else "SIGTERM"
INVERT = """
    def invert(row):
        return {"id": row["id"], "inverse": 6 // int(row["id"])}
"""
HELD = """
    from support import note, wait_for_file

    def held(row):
        note("calls", row["id"])
        if row["id"] == "3":
            note("holding")
            wait_for_file("go")
        return row
"""


def numbers(count, start=0):
    return "id\n" + "".join(f"{n}\n" for n in range(start, start + count))


def test_the_example_gives_a_known_schedule(cli):
    examples = ROOT / "examples"
    out, err = cli("csv", f"{examples}/loans.py:schedule", examples / "loans.csv", "-o", "-")
    assert out.splitlines()[1].startswith("house,1798.65,360,")
    assert err.startswith("flexiq-mp: 5 rows read, 5 written, in ") and err.count("\n") == 1
    assert os.listdir() == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipe_carries_only_data(cli, write, workers):
    write("lib/helper.py", "print('helper loads')\ndef twice(text): return text * 2")
    script = """
        from __future__ import annotations
        import dataclasses, os, helper
        print("script loads")
        os.system("echo shell at import")

        @dataclasses.dataclass
        class Cell:
            text: str

        def double(row):
            print("task prints")
            os.write(1, b"native prints\\n")
            return {"id": helper.twice(Cell(row["id"]).text)}

        if __name__ == "__main__":
            open("main ran", "w")
    """
    function = write("lib/my job.v2.py", script) + ":double"
    out, err = cli("csv", function, "-", "-o", "-", "--workers", workers, input=numbers(2))
    assert out == "id\n00\n11\n"
    for line in ("helper loads", "script loads", "shell at import", "task prints", "native prints"):
        assert line in err
    assert not os.path.exists("main ran")


def test_a_file_may_have_a_standard_modules_name(cli, write):
    function = write("csv.py", INVERT) + ":invert"
    assert cli("csv", function, "-", "-o", "-", input=numbers(1, 2))[0] == "id,inverse\n2,3\n"


def test_a_closed_pipe_ends_quietly(cli, write):
    process = cli.start("csv", "builtins:dict", write("in.csv", numbers(200_000)), "-o", "-")
    assert process.stdout.readline() == "id\n"
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_options_reach_a_modules_function(cli, write):
    write("pack/rows.py", "import random\ndef draw(row): return {**row, 'r': random.random()}")
    Path("in.csv").write_bytes("junk\n é:=1\n".encode("cp1252"))
    command = ["csv", "pack.rows:draw", "in.csv", "-o", "-", "--seed", 1, "--delimiter", ":"]
    command += ["--encoding", "cp1252", "--skip-rows", 1, "--header", 'a,"b,c"', "--no-trim"]
    command += ["--columns", '"b,c",a,r', "--no-escape-formulas", "--task-timeout", 30]
    out, _ = cli(*command, "--parents", 2, "--concurrency-per-parent", 1)
    assert out.startswith('"b,c",a,r\n=1,') and " é" in out
    assert cli(*command)[0] == out


@pytest.mark.parametrize(
    ("function", "rest", "message"),
    [
        ("job.py", "in.csv -o out.csv", "FILE.py:FUNC or MODULE:FUNC"),
        ("gone.py:f", "in.csv -o out.csv", "there is no file gone.py"),
        ("gone:f", "in.csv -o out.csv", "No module named 'gone'"),
        ("job.py:invret", "in.csv -o out.csv", "no function 'invret'; it has invert"),
        ("os:sep", "in.csv -o out.csv", "is a str, not a function"),
        ("job.py:invert", "gone.csv -o out.csv", "Cannot read gone.csv"),
        ("job.py:invert", "in.csv -o in.csv", "is the source"),
        ("job.py:invert", "in.csv -o job.py", "is the input job.py"),
        ("job.py:invert", "in.csv -o .", "is the input in.csv"),
        ("job.py:invert", "in.csv - -o out", "'-' works with one input"),
        ("job.py:invert", "in.csv job.py -o in.csv", "in.csv is a file"),
        ("job.py:invert", "in.csv -o out.csv --task-timeout 0", "more than 0"),
    ],
)
def test_a_mistake_gets_one_line(cli, write, function, rest, message):
    write("job.py", INVERT)
    write("in.csv", numbers(1, 1))
    _, err = cli("csv", function, *rest.split(), code=2)
    assert message in err and err.count("\n") == 1
    assert sorted(os.listdir()) == ["in.csv", "job.py"]


def test_a_file_that_cannot_load_shows_its_own_frames(cli, write):
    _, err = cli("csv", write("job.py", "\nimport gone") + ":f", "-", "-o", "-", code=2)
    assert 'job.py", line 2' in err and "No module named 'gone'" in err
    assert err.count('File "') == 1


def test_a_failing_row_shows_its_place_and_the_users_frames(cli, write):
    write("job.py", INVERT)
    write("out.csv", "earlier")
    _, err = cli("csv", "job.py:invert", write("in.csv", "id\n1\n0\n"), "-o", "out.csv", code=1)
    assert err.startswith("flexiq-mp: in.csv, line 3: ZeroDivisionError")
    assert 'job.py", line 3, in invert' in err and err.count('File "') == 1
    assert Path("out.csv").read_text() == "earlier"


def test_several_inputs_get_an_output_each_and_fail_alone(cli, write):
    write("job.py", INVERT)
    inputs = [write("a/in.csv", numbers(2)), write("b/in.csv", numbers(1, 2)), "gone.csv"]
    inputs += [write("in.rejects.csv", numbers(1, 3)), "in.csv.gz"]
    Path("in.csv.gz").write_bytes(gzip.compress(numbers(1).encode()))
    command = ["csv", "job.py:invert", *inputs, "-o", "out", "--on-error", "collect"]
    command += ["--parents", 2, "--max-buffered-tasks", 1, "--run-id", "all"]
    _, err = cli(*command, code=2)
    assert "gone.csv: No such file" in err and "b/in.csv goes to out/in-2.csv" in err.replace(
        os.sep, "/"
    )
    assert "4 of 5 files done: 5 rows read, 3 written, 2 rejected" in err.splitlines()[-1]
    outputs = {name: Path("out", name).read_bytes() for name in os.listdir("out")}
    assert outputs["in.csv"] == b"id,inverse\n1,6\n"
    assert outputs["in-2.csv"] == b"id,inverse\n2,3\n"
    assert outputs["in.rejects.csv"] == b"id,inverse\n3,2\n"
    assert b"Zero" in outputs["in.rejects-2.csv"]
    assert b"Zero" in gzip.decompress(outputs["in.rejects.csv.gz"])

    write("gone.csv", numbers(1, 6))
    _, err = cli(*command, code=1)
    assert "run 'all/in-2.csv': reusing 1 finished result" in err and "5 of 5 files done" in err
    assert all(Path("out", name).read_bytes() == data for name, data in outputs.items())


def test_text_under_a_workbooks_name_gets_a_csv_name(cli, write):
    cli("csv", "builtins:dict", write("export.xls", numbers(1)), "-o", "out/")
    assert os.listdir("out") == ["export.csv"]


def test_jobs_to_stdout_keep_each_others_rejects(cli, write):
    command = ["csv", write("job.py", INVERT) + ":invert", "-", "-o", "-", "--on-error", "collect"]
    for name in ("stdout.rejects.csv", "stdout.rejects-2.csv"):
        assert name in cli(*command, input=numbers(1), code=1)[1]
    cli(*command, input=numbers(1, 1))
    assert len(list(Path().glob("stdout.rejects*"))) == 2


@posix_only("symbolic links need a privilege on Windows")
def test_no_output_overwrites_another_input(cli, write):
    write("out/b.csv", numbers(1))
    os.symlink("out/b.csv", "a.csv")
    _, err = cli("csv", "builtins:dict", "a.csv", write("b.csv", numbers(2)), "-o", "out", code=2)
    assert "out/b.csv is the input a.csv" in err
    assert os.listdir("out") == ["b.csv"] and Path("a.csv").read_text() == numbers(1)


def test_an_edited_file_is_detected_on_resume(cli, write):
    command = ["csv", write("job.py", INVERT) + ":invert", write("in.csv", numbers(1, 1))]
    command += ["-o", "-", "--run-id", "job"]
    cli(*command)
    write("job.py", INVERT + "    # a comment\n")
    assert "reusing 1" in cli(*command)[1]
    write("job.py", INVERT.replace("6", "8"))
    assert "--on-change restart" in cli(*command, code=2)[1]
    assert cli(*command, "--on-change", "restart")[0] == "id,inverse\n1,8\n"


def test_a_job_killed_at_random_points_ends_with_the_same_bytes(cli, write):
    script = """
        import random, time
        from support import wait_for_file

        def slow(row):
            with open("calls", "a") as file:
                file.write("\\n")
            time.sleep(0.001)
            if row["id"] == "1999":
                wait_for_file("go")  # so that no kill comes too late
            return {**row, "draw": random.random() / (int(row["id"]) % 97)}
    """
    write("in.csv", "id,text\n" + "".join(f'{n},"a,\n{n}"\n' for n in range(2_000)))
    command = ["csv", write("job.py", script) + ":slow", "in.csv", "--seed", 1]
    command += ["--on-error", "collect", "--workers", 2]
    write("go", "")
    cli(*command, "-o", "whole.csv", code=1)
    os.remove("go")
    os.remove("calls")
    command += ["-o", "out.csv", "--run-id", "job"]
    for calls in sorted(random.Random(1).sample(range(1, 1_700), 5)):
        process = cli.start(*command)
        wait_until(lambda calls=calls: len(notes("calls")) >= calls)
        kill(process.pid)
        assert process.wait() == KILLED and not os.path.exists("out.csv")
    before = len(notes("calls"))
    write("go", "")
    cli(*command, code=1)
    assert len(notes("calls")) - before < 2_000
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert Path("out.rejects.csv").read_bytes() == Path("whole.rejects.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "output", "run_id"),
    [("SIGINT", "out.csv", "job"), (STOP, "out/", "job/in.csv")],
)
def test_a_signal_keeps_finished_rows_and_charges_none(cli, inline, write, name, output, run_id):
    command = ["csv", write("job.py", HELD) + ":held", write("in.csv", numbers(4)), "-o", output]
    process = cli.start(*command, "--run-id", "job", "--workers", 1, **INTERRUPTIBLE)
    wait_for_file("holding")
    wait_until(lambda: kit.completed(".flexiq_mp/store.db") == 3)
    send_signal(process.pid, name)
    assert cli.finish(process, 130)[1].strip() == "flexiq-mp: interrupted"
    status = inline.json("status", run_id)
    assert (status["state"], status["completed"]) == ("interrupted", 3)
    assert status["steps"]["held"]["attempts"] == 3
    write("go", "")
    assert "4 rows read, 4 written" in cli("resume", run_id)[1]
    assert notes("calls") == ["0", "1", "2", "3", "3"]
    assert Path("out.csv" if run_id == "job" else "out/in.csv").read_text() == numbers(4)


def test_a_signal_is_heard_while_nobody_reads_the_output(cli, write):
    script = """
        from support import note

        def flood(row):
            print("x" * 200_000)
            note("printed")
            while True:
                print("x" * 1000)
    """
    inputs = write("a.csv", numbers(1)), write("b.csv", numbers(1))
    process = cli.start(
        "csv", write("job.py", script) + ":flood", *inputs, "-o", "out", **INTERRUPTIBLE
    )
    wait_for_file("printed")
    send_signal(process.pid, STOP)
    assert process.wait(30) == 130


@posix_only("Windows has no pty")
@pytest.mark.parametrize("output", ["out.csv", "out/"])
def test_a_terminal_gets_a_bar(cli, write, output):
    import pty

    command = ["csv", write("job.py", HELD) + ":held", write("in.csv", numbers(4)), "-o", output]
    screen, terminal = pty.openpty()
    process = cli.start(*command, stderr=terminal, stdout=subprocess.DEVNULL)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        seen = b""
        while b"%|" not in seen:
            seen += shown.read(1000)
        write("go", "")
        while b"4 rows read" not in seen:
            seen += shown.read(1000)
        assert process.wait() == 0 and b"4/4" in seen


def test_without_dask_the_error_says_what_to_install(cli, write):
    write("hidden/distributed.py", "raise ModuleNotFoundError")
    command = ["csv", "builtins:dict", "-", "-o", "-", "--dask", "127.0.0.1:1"]
    assert "flexiq-mp[dask]" in cli(*command, code=2, env={"PYTHONPATH": "hidden"})[1]


def test_rows_run_on_a_dask_cluster(cli, write):
    from distributed import LocalCluster

    write("job.py", "import psutil\ndef parent(row): return {'parent': psutil.Process().ppid()}")
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=NO_DASHBOARD,
    ) as cluster:
        command = ["csv", "job.py:parent", "-", "-o", "-", "--dask", cluster.scheduler_address]
        assert cli(*command, input=numbers(1))[0] == f"parent\n{os.getpid()}\n"


def test_rows_joins_files_and_converts_pipes_and_folders(cli, write):
    write("a.jsonl", '{"n": 1, "x": 0}\n')
    write("b.tsv", 'n\tx\n"2"\t0\n')
    one = "rows", "builtins:dict", "--usecols", "n", "--workers", "0"
    cli(*one, "a.jsonl", "*.tsv", "--no-quoting", "-o", "all.jsonl")
    assert Path("all.jsonl").read_bytes() == b'{"n":1}\n{"n":"\\"2\\""}\n'
    out, _ = cli(*one, "-", "-o", "-", "--format", "jsonl", input='{"n": 3}\n')
    assert out == '{"n":3}\n'
    cli(*one, "a.jsonl", "b.tsv", "-o", "out/", "--target-format", "csv")
    assert [Path("out", name).read_bytes() for name in ("a.csv", "b.csv")] == [b"n\n1\n", b"n\n2\n"]
