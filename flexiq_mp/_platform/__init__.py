"""The calls that differ between operating systems, and the registry of fork and exit hooks.

This module exports the calls for CPUs, files and mappings, and the hooks. Import the others from
their modules, so that each process loads only what it needs:

- `spawn` starts and kills workers, and `children` ends what a worker's tasks have started.
- `sockets` passes bytes and descriptors, and `locks` locks byte ranges.
- `blobs` keeps large values in files, and `sync` has two helpers for threads.
"""

import os
import sys

from flexiq_mp.errors import FlexiqError

if sys.platform == "win32":
    raise FlexiqError("flexiq-mp is made for Linux. On Windows, use it inside WSL.")

from flexiq_mp._platform.hooks import ExitStage, at_exit, at_fork
from flexiq_mp._platform.posix import (
    allow_descriptors,
    bytes_in_pipe,
    cgroup_quotas,
    is_on_network,
    link_file,
    map_scratch,
    map_shared,
    nameless_file,
    nameless_memory,
    open_private,
    read_at,
    start_write_back,
    sync_file,
    sync_path,
    temporary_room,
    usable_cpus,
)

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep

__all__ = [
    "PACKAGE_FOLDER",
    "ExitStage",
    "allow_descriptors",
    "at_exit",
    "at_fork",
    "bytes_in_pipe",
    "cgroup_quotas",
    "is_on_network",
    "link_file",
    "map_scratch",
    "map_shared",
    "nameless_file",
    "nameless_memory",
    "open_private",
    "read_at",
    "start_write_back",
    "sync_file",
    "sync_path",
    "temporary_room",
    "usable_cpus",
]
