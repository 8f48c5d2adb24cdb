"""Reads the free memory of the machine and of cgroups, and the private memory of processes.

On Linux this reads the kernel's files itself, since psutil takes longer to import than a small call
takes to run.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import NamedTuple

from flexiq_mp._platform import USES_LINUX_CALLS, free_memory

_ROOT = "" if USES_LINUX_CALLS else os.devnull  # Other systems have none of these files.
_NO_LIMIT = 1 << 60  # Version 1 writes a number above this for a group without a limit.
_OOM_SCORE_RAISE, _MAX_OOM_SCORE = 500, 1000


class _CgroupFiles(NamedTuple):
    """The names that one version of cgroups uses."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # fields of memory.stat
    events: str


_V1 = _CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "memory.oom_control",
)
_V2 = _CgroupFiles(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file", "slab_reclaimable"),
    "memory.events",
)


class MemoryGauge:
    """Reads what this process and its children may still take, and counts the kernel's kills."""

    def __init__(
        self, cgroups: str = f"{_ROOT}/sys/fs/cgroup", proc: str = f"{_ROOT}/proc"
    ) -> None:
        self._proc = proc
        groups = _memory_cgroups(cgroups, _read(f"{proc}/self/cgroup"))
        self._limited = [group for group in groups if _limit(*group) < _NO_LIMIT]
        counters = [f"{folder}/{files.events}" for folder, files in groups] + [f"{proc}/vmstat"]
        self._counter = next((path for path in counters if "oom_kill" in _fields(path)), None)
        self._kills = self._count_kills()

    def free(self) -> int:
        """Return the bytes left under the tightest limit. The page cache counts as free."""
        kilobytes = _fields(f"{self._proc}/meminfo").get("MemAvailable:")
        free = free_memory() if kilobytes is None else kilobytes * 1024
        for folder, files in self._limited:
            unused = _limit(folder, files) - _number(f"{folder}/{files.usage}", 0)
            if unused < free:  # Only then is the costly memory.stat worth reading.
                stat = _fields(f"{folder}/memory.stat")
                free = min(free, unused + sum(stat.get(name, 0) for name in files.reclaimable))
        return max(0, free)

    def take_kill(self) -> bool:
        """Tell whether the kernel has killed for lack of memory. Each kill is told once."""
        is_new = self._count_kills() > self._kills
        self._kills += is_new
        return is_new

    def _count_kills(self) -> int:
        return _fields(self._counter).get("oom_kill", 0) if self._counter else 0


def private_memory(pid: int) -> int:
    """Return a process's resident bytes, less mapped files except on macOS. 0 if it is gone."""
    if USES_LINUX_CALLS:
        pages = _read(f"/proc/{pid}/statm").split()
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0
    import psutil

    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return info.vms if os.name == "nt" else info.rss  # There, `vms` is the committed private bytes.


def prefer_for_oom_kill(pid: int) -> None:
    """Have Linux kill this process rather than its parent when memory runs out."""
    if USES_LINUX_CALLS:
        path = f"/proc/{pid}/oom_score_adj"
        with contextlib.suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
            file.write(b"%d" % min(int(file.read()) + _OOM_SCORE_RAISE, _MAX_OOM_SCORE))


def _memory_cgroups(root: str, membership: str) -> list[tuple[str, _CgroupFiles]]:
    """List the folders of this process's cgroup and of those above it, the innermost first.

    In a container only the top folder may exist, which is then the container's own group.
    """
    groups = []
    for line in membership.split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, files = (f"{root}/memory", _V1) if controllers else (root, _V2)
            names = path.removesuffix("/").split("/")
            groups += [(mount + "/".join(names[:n]), files) for n in range(len(names), 0, -1)]
    return groups


def _limit(folder: str, files: _CgroupFiles) -> int:
    return min(_number(f"{folder}/{name}", _NO_LIMIT) for name in files.limits)


def _number(path: str, default: int) -> int:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else default


def _fields(path: str) -> dict[str, int]:
    """Read a file in which each line has a name and a number."""
    lines = map(str.split, _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
