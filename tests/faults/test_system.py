"""What the library reads from the operating system, and what it leaves there."""

import contextlib
import gc
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults import kit
from support import (
    IS_WINDOWS,
    OWN_GROUP,
    linux_only,
    note,
    posix_only,
    run_script,
    start_sleeper,
    wait_until,
)

import flexiq_mp as fq
from flexiq_mp import _platform


@linux_only("only Linux has cgroups")
@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, [2, 4]),
        ("0::/pod.slice:cri:1f", {"pod.slice:cri:1f/cpu.max": "300000 100000"}, [3]),
        ("0::/my job/x", {"my job/x/cpu.max": "50000 100000"}, [1]),
        (
            "5:memory:/b\n4:cpu,cpuacct:/a:1",
            {"cpu/a:1/cpu.cfs_quota_us": "200000", "cpu/a:1/cpu.cfs_period_us": "100000"},
            [2],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas(membership, files, quotas):
    for name, text in files.items():
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).write_text(f"{text}\n")
    Path("membership").write_text(f"{membership}\n")
    assert sorted(_platform.cgroup_quotas("root", "membership")) == quotas


@posix_only("Windows has no types of mounts")
@pytest.mark.parametrize(
    ("kinds", "is_shared"),
    [
        ("fuse fuse.gcsfuse fuse.anything macfuse gfs2 ocfs2 wekafs panfs virtiofs", True),
        ("ext4 xfs btrfs zfs apfs tmpfs overlay fuseblk fuse.fuse-overlayfs", False),
    ],
)
def test_which_file_systems_count_as_networked(monkeypatch, kinds, is_shared):
    import psutil

    mount = SimpleNamespace(mountpoint="/data")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    for mount.fstype in kinds.split():
        assert _platform.is_on_network("/data/job.db") == is_shared, mount.fstype


@pytest.mark.parametrize("end", ["timeout", "crash"])
def test_a_child_in_its_own_group_ends_with_its_worker(end):
    def task(_):
        if kit.is_first_time("once"):
            child = start_sleeper(**OWN_GROUP)
            note("child", child.pid)
            child.wait() if end == "timeout" else os._exit(1)

    fq.map(task, [0], task_timeout=0.5, on_error="collect")
    kit.wait_until_gone(kit.wait_for_numbers("child", 1))


@pytest.mark.parametrize(
    "start",
    [
        "start_sleeper(**OWN_GROUP).pid",
        pytest.param(
            "os.posix_spawnp('sleep', ['sleep', '600'], os.environ, setpgroup=0)",
            marks=posix_only("Windows has no posix_spawn"),
        ),
        pytest.param(
            "os.fork() or (os.setpgid(0, 0), note('child', os.getpid()), kit.hold_the_gil())",
            marks=posix_only("Windows has no fork"),
        ),
    ],
    ids=["subprocess", "spawn", "fork"],
)
def test_a_child_in_its_own_group_ends_with_a_killed_caller(start):
    source = f"""
        import os
        from faults import kit
        from support import OWN_GROUP, note, start_sleeper
        import flexiq_mp as fq

        def task(_):
            note("child", {start})
            kit.hold_the_gil()

        fq.map(task, [0], workers=1)
    """
    with kit.running(source):
        children = kit.wait_for_numbers("child", 1 + ("fork" in start))
    kit.wait_until_gone(children)


def test_a_task_sees_only_the_children_that_it_started():
    import psutil

    def task(_):
        os.system("exit 0")
        return psutil.Process().children()

    assert fq.map(task, [0]) == [[]] and fq.map(os.system, ["exit 1"]) == [1 if IS_WINDOWS else 256]


TEMPORARY = """
    import contextlib, os, sys
    from faults.full_disk import limit_file_size
    from support import wait_until
    import flexiq_mp as fq
    from flexiq_mp._platform import blobs

    def held():
        sizes = []
        for name in os.listdir("temp" if os.name == "nt" else "/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.name == "nt":  # There, a temporary file keeps its name.
                    sizes.append(os.path.getsize(f"temp/{name}"))
                elif (status := os.stat(int(name))).st_nlink == 0:
                    sizes.append(status.st_size)
        return sum(sizes)

    if sys.argv[1] == "rows":
        limit_file_size(8 << 20)
        items = [100_000] * 1_000
    else:
        blobs.temporary_room = lambda: 1 << 20
        items = [2 << 20] * 5 + [-1]
    try:
        fq.map(bytearray, items, workers=1)
    except Exception as error:
        kept = error
    wait_until(lambda: held() < 1 << 20, timeout=5)
    print(fq.last_run(), "TMPDIR" in kept.__notes__[-1], fq.map(abs, [-1], workers=1))
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no /proc to find deleted files in")
@pytest.mark.parametrize("filled_by", ["rows", "blobs"])
def test_a_failed_call_does_not_keep_a_full_temporary_folder(filled_by):
    os.mkdir("temp")
    folders = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], os.path.abspath("temp"))
    assert run_script(TEMPORARY, filled_by, env=folders)[0] == "None True [1]\n"


def test_a_refused_iterator_and_an_earlier_pool_leave_no_thread():
    def threads(name):
        gc.collect()
        return sum(thread.name == name for thread in threading.enumerate())

    fq.map(abs, [1, 2], store="job.db", run_id="job", workers=1)
    feeds, coordinators = threads("flexiq-mp-feed"), threads("flexiq-mp")
    with fq.Client("job.db") as client, pytest.raises(fq.RunMismatchError):
        client.submit_map(abs, iter([3, 4]), run_id="job", on_change="error")
    for workers in (5, 6, 7, 1):
        fq.map(abs, [], workers=workers)
    wait_until(lambda: threads("flexiq-mp-feed") <= feeds and threads("flexiq-mp") <= coordinators)


def test_a_failed_call_can_be_retried_after_the_pool_has_changed():
    with contextlib.suppress(ZeroDivisionError):
        fq.map(lambda x: 1 / x, [0], workers=5)
    fq.map(abs, [], workers=1), gc.collect()
    assert fq.last_run().retry(abs).result() == [0]
