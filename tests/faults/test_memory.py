"""Memory: what the pool reads, the option `memory`, and the kernel's kills in a real cgroup."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest
from support import linux_only, note, notes, run_script, wait_until

import flexiq_mp as fq
from flexiq_mp._platform.memory import MemoryGauge, private_memory

MB = 1 << 20
ALL = 1 << 50  # more than any machine has


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n", encoding="ascii", newline="\n")


def gauge_of(membership, files):
    machine = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   8000 kB"}
    write({"proc/self/cgroup": membership, **machine, **files})
    return MemoryGauge("groups", "proc")


def test_the_tightest_of_nested_version_2_limits_counts_and_the_page_cache_is_free():
    gauge = gauge_of(
        "0::/a b/c",
        {
            "groups/a b/c/memory.max": "max",
            "groups/a b/c/memory.high": 5000,
            "groups/a b/c/memory.current": 1000,
            "groups/a b/memory.max": 9000,
            "groups/a b/memory.current": 8000,
            "groups/a b/memory.stat": "file 900\nshmem 200\nactive_file 300\ninactive_file 400",
        },
    )
    assert gauge.free() == 1700
    write({"groups/a b/memory.current": 2000})
    assert gauge.free() == 4000


def test_a_version_1_container_sees_its_own_group_at_the_top():
    files = {
        "groups/memory/memory.limit_in_bytes": 5000,
        "groups/memory/memory.usage_in_bytes": 4500,
        "groups/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 700",
        "groups/memory/memory.oom_control": "under_oom 0\noom_kill 3",
    }
    gauge = gauge_of("5:cpu:/other\n4:memory:/docker/abc\n0::/", files)
    assert gauge.free() == 1200 and not gauge.take_kill()
    write({"groups/memory/memory.oom_control": "oom_kill 5"})
    assert [gauge.take_kill() for _ in range(3)] == [True, True, False]


def test_without_a_limit_the_machine_counts():
    gauge = gauge_of("0::/", {"proc/vmstat": "oom_kill 0"})
    write({"proc/vmstat": "oom_kill 1"})
    assert gauge.free() == 8000 * 1024 and gauge.take_kill()
    assert 0 < MemoryGauge("none", "none").free() <= psutil.virtual_memory().total


def test_private_memory_follows_what_a_process_takes():
    before = private_memory(os.getpid())
    taken = b"x" * (64 * MB)
    assert private_memory(os.getpid()) - before == pytest.approx(len(taken), rel=0.2)


def trace(item):
    """Note the item's start and end, and return it."""
    note("trace", f"+{item}")
    time.sleep(0.02)
    note("trace", f"-{item}")
    return item


def overlaps():
    """The sets of items that ran at once, each as one of them started."""
    running, found = set(), []
    for line in notes("trace"):
        running ^= {line[1:]}
        found += [set(running)] * (line[0] == "+")
    return found


def test_items_that_need_all_the_memory_run_one_at_a_time_and_one_line_says_so(capfd):
    assert fq.map(trace, range(5), memory=ALL, workers=2) == list(range(5))
    assert overlaps() == [{str(n)} for n in range(5)]
    assert capfd.readouterr().err.count("memory holds workers back: 1 of 2 are running") == 1


def test_a_function_tells_large_items_from_small_ones():
    def task(n):
        if n < 2:  # These two can only end together.
            note("small")
            wait_until(lambda: len(notes("small")) == 2)
        return trace(n)

    results = fq.map(task, range(7), memory=lambda n: ALL if 1 < n < 5 else 1e3, workers=2)
    assert results == list(range(7))
    assert sorted(sorted(each) for each in overlaps() if each & set("234")) == [["2"], ["3"], ["4"]]


def test_quick_items_run_once_each_whatever_they_declare():
    def task(a, b):
        note("ran", a)
        return a + b

    pairs = [(n, 1) for n in range(300)]
    results = fq.starmap(task, pairs, memory=lambda pair: ALL * (pair[0] % 70 == 69), workers=2)
    assert results == list(range(1, 301))
    assert sorted(map(int, notes("ran"))) == list(range(300))


def test_a_group_needs_the_sum_of_its_items_and_keeps_its_bounds():
    def task(group):
        trace(group)
        return group

    size = psutil.virtual_memory().total // 5
    assert fq.map(task, range(7), batch_size=3, memory=lambda _: size, workers=2) == [*range(7)]
    assert set.union(*overlaps()) == {"[0, 1, 2]", "[3, 4, 5]", "[6]"}
    assert {"[0, 1, 2]", "[3, 4, 5]"} not in overlaps()


def test_the_function_gets_the_rows_of_a_file():
    write({"in.csv": "n,size\n1,0\n2,1e15\n3,0"})
    rows = fq.imap_csv(lambda each: each, "in.csv", memory=lambda row: float(row["size"]))
    assert [row["n"] for row in rows] == ["1", "2", "3"]


def test_a_stored_workflow_keeps_its_memory_options_for_another_executor():
    workflow = fq.Workflow("w").step("numbers", range, args=(4,), memory=ALL)
    workflow.fan_out("traced", trace, after="numbers", memory=lambda n: ALL + n)
    workflow.fan_in("total", sum, after="traced", memory=MB)
    with fq.Client("s.db") as client:
        client.submit_workflow(workflow, run_id="w")
    with fq.Executor("s.db", workers=2) as executor:
        assert executor.run("w").retry().result() == 6
    assert list(map(len, overlaps())) == [1] * 4


def test_memory_is_no_part_of_the_fingerprint_and_a_rerun_takes_the_new_value():
    import decimal

    def call(count, **options):
        return fq.map(trace, range(count), run_id="r", workers=2, **options)

    call(1, memory=lambda n: decimal.Decimal(n))
    for options in ({}, {"memory": 5}, {"memory": lambda n: 7}):
        assert call(1, on_change="error", **options) == [0]
    assert call(5, memory=lambda n: ALL) == list(range(5))
    assert list(map(len, overlaps())) == [1] * 5


def test_the_option_is_accepted_where_no_worker_runs():
    assert fq.map(abs, [-1], workers=0, memory=lambda _: ALL) == [1]


@pytest.mark.parametrize("value", ["2GB", -1, True, float("nan")])
def test_a_value_that_is_no_size_is_refused(value):
    with pytest.raises(fq.OptionError, match="memory must be a number of bytes"):
        fq.map(abs, [1], memory=value)
    with pytest.raises(fq.OptionError, match="function given as memory= must be a number"):
        fq.map(abs, [1], memory=lambda _: value)


def test_a_function_that_raises_fails_its_item_and_a_step_takes_none():
    failure, result = fq.map(abs, [0, 1], memory=lambda n: 1 / n, on_error="collect")
    assert result == 1 and "memory=" in failure.exception.__notes__[0]
    with pytest.raises(fq.WorkflowError, match="has no items"):
        fq.Workflow("w").step("a", int, memory=len)


@pytest.fixture
def cgroup():
    """The folder of a new cgroup inside our own, with 300 MB and no swap."""
    lines = Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in own:
        parent, files = f"/sys/fs/cgroup/memory{own['memory']}", "limit_in_bytes swappiness"
    else:
        parent, files = f"/sys/fs/cgroup{own.get('', '')}", "max swap.max"
    folder = Path(parent, f"flexiq-mp-test-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            for name, value in zip(files.split(), (300 * MB, 0), strict=True):
                (folder / f"memory.{name}").write_text(str(value), encoding="ascii")
        except OSError as error:
            pytest.skip(f"no memory cgroup can be made here: {error}")
        yield folder
    finally:
        if folder.exists():
            wait_until(lambda: not (folder / "cgroup.procs").read_bytes())
            folder.rmdir()


JOB = """
    import json, os, sys, time
    with open(sys.argv[1] + "/cgroup.procs", "w") as file:
        file.write(str(os.getpid()))
    import flexiq_mp as fq
    from support import note, notes

    def task(size):
        note("starts", size)
        taken = b"x" * (size << 20)
        if size == 2:  # These linger until four of them have run at once.
            note("trace", f"+{os.getpid()}")
            if sum(1 if line[0] == "+" else -1 for line in notes("trace")) == 4:
                note("all")
            time.sleep(0 if notes("all") else 0.2)
            note("trace", f"-{os.getpid()}")
        else:
            time.sleep(0.3 if size > 1 else 0.05)
        return len(taken) >> 20

    sizes, memory = json.loads(sys.argv[2]), eval(sys.argv[3])
    with fq.Executor(workers=4) as executor:
        run = executor.submit_map(task, sizes, memory=memory)
        run.wait()
        attempts = [run.status().node(f"task[{n}]").attempts for n in range(len(sizes))]
        print(json.dumps([attempts, [str(each.exception) for each in run.failures()]]))
"""
MIXED = [150] * 4 + [1] * 6 + [150, 1, 1, 150] + [2] * 60


def run_job(cgroup, sizes, memory="None"):
    out, err = run_script(JOB, cgroup, json.dumps(sizes), memory)
    return *json.loads(out), err


@linux_only("only Linux has cgroups")
def test_mixed_items_survive_the_kernels_kills_with_no_option(cgroup):
    attempts, failures, err = run_job(cgroup, MIXED)
    assert attempts == [1] * len(MIXED) and not failures
    assert 6 < notes("starts").count("150") <= 12
    assert notes("all")
    assert err.count("memory holds workers back") == 1


@linux_only("only Linux has cgroups")
def test_declared_items_are_not_killed(cgroup):
    attempts, failures, _ = run_job(cgroup, MIXED[2:], "lambda size: size << 20")
    assert set(attempts) == {1} and not failures and len(notes("starts")) == len(attempts)


@linux_only("only Linux has cgroups")
def test_an_item_that_never_fits_fails_after_three_kills_alone(cgroup):
    attempts, (failure,), _ = run_job(cgroup, [1, 400, 1, 1])
    assert attempts == [1, 3, 1, 1] and "lack of memory" in failure
    assert notes("starts").count("400") == 4
