"""`retry()` looks for changed files, as a repeated call does."""

from pathlib import Path

import pytest

import flexiq_mp as fq


def write(**files):
    for name, text in files.items():
        Path(name).write_text(text)


def scaled(name):
    print("ran", name)
    return int(Path(name).read_text()) * int(Path("factor").read_text())


def as_map(executor):
    return executor.submit_map(scaled, ["a", "b", "c"], run_id="r")


def as_workflow(executor):
    workflow = fq.Workflow("w").step("names", list, args=("abc",))
    workflow.fan_out("scaled", scaled, after="names").fan_in("all", list, after="scaled")
    return executor.submit_workflow(workflow, run_id="r")


@pytest.fixture(params=[as_map, as_workflow])
def run(request, capsys):
    write(a="1", b="x", c="3", factor="1")
    with fq.Executor("runs.db", workers=0) as executor:
        run = request.param(executor)
        assert run.wait().state == "failed"
        capsys.readouterr()
        yield run


def test_items_whose_own_files_changed_run_again(run, capsys):
    write(a="10", b="2")
    assert run.retry().result() == [10, 2, 3]
    write(c="30")
    assert run.retry(on_change="keep").result() == [10, 2, 3]
    assert run.retry().result() == [10, 2, 30]
    assert capsys.readouterr().out.split()[1::2] == ["a", "b", "c"]


def test_a_changed_shared_file_is_refused_unless_kept(run):
    write(b="2", factor="10")
    with pytest.raises(fq.RunMismatchError, match="factor changed"):
        run.retry()
    assert run.status().state == "failed"
    assert run.retry(on_change="keep").result() == run.retry().result() == [1, 20, 3]


def test_a_step_whose_file_changed_runs_again_with_the_steps_below():
    write(names="1 x")
    workflow = fq.Workflow("w").step("words", lambda: Path("names").read_text().split())
    with fq.Executor("runs.db", workers=0) as executor:
        run = executor.submit_workflow(workflow.fan_out("number", int, after="words"), run_id="r")
        write(names="1 2 3")
        assert run.retry().result() == [1, 2, 3]
