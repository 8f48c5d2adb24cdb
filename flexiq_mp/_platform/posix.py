"""The POSIX calls for CPUs, files and memory mappings."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smbfs", "smb3", "afpfs", "webdav", "davfs", "ncpfs", "coda"),
    *("afs", "auristorfs", "lustre", "gpfs", "mmfs", "beegfs", "fhgfs", "ceph", "glusterfs"),
    *("gfs", "gfs2", "ocfs2", "cxfs", "cvfs", "vxfs", "acfs", "panfs", "pvfs2", "orangefs"),
    *("wekafs", "dvs", "daos", "quobyte", "moosefs", "lizardfs"),
    *("9p", "virtiofs", "vboxsf", "vmhgfs", "prl_fs", "drvfs", "fakeowner"),  # shared with a host
}
# Any other FUSE file system may have a server behind it.
_LOCAL_FUSE_FILE_SYSTEMS = {"fuseblk", "fuse.fuse-overlayfs", "fuse.ntfs-3g", "fuse.exfat"}


def usable_cpus() -> int:
    """Count the CPUs that this process may use, given its affinity and its cgroups' quotas."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def cgroup_quotas(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> list[int]:
    """List the CPU quotas of this process's cgroup and of those above it, in whole CPUs."""
    groups = {"/"}
    for line in _read_text(membership).split("\n"):
        group = line.split(":", 2)[-1]  # The path itself may hold colons and spaces.
        while group.startswith("/") and group not in groups:
            groups.add(group)
            group = os.path.dirname(group)
    limits = [_read_words(f"{root}{group}/cpu.max") for group in groups]
    limits += [
        _read_words(f"{root}/cpu{group}/cpu.cfs_quota_us")
        + _read_words(f"{root}/cpu{group}/cpu.cfs_period_us")
        for group in groups
    ]
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdecimal()
    ]


def _read_words(path: str) -> list[str]:
    return _read_text(path).split()


def _read_text(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def nameless_file(folder: str | None = None, mode: int = 0o600) -> int:
    """Open a new file without a name, which no kill can leave behind.

    It lies in `folder`, or by default with the other temporary files.
    """
    # Not `tempfile` first: it tries the folder out with a named file.
    if (descriptor := linkable_file(folder or _temporary_folder(), mode)) is not None:
        return descriptor
    import tempfile

    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def linkable_file(folder: str, mode: int = 0o600) -> int | None:
    """Open a new file in `folder` that has no name until `link_file` gives it one.

    Return None if the system or the file system cannot do that.
    """
    if sys.platform == "linux":
        flag = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY)  # conda's builds lack it
        with contextlib.suppress(OSError):
            return os.open(folder, flag | os.O_RDWR, mode)
    return None


def link_file(descriptor: int, path: str) -> bool:
    """Try to give an open file a new name, an absolute path, and return whether that worked."""
    try:
        # Naming a folder, which an absolute path ignores, makes Python follow the /proc link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    except OSError:
        return False
    return True


def temporary_room() -> int:
    """Return the free bytes in the folder of temporary files."""
    import shutil

    try:
        return shutil.disk_usage(_temporary_folder()).free
    except OSError:
        return sys.maxsize


def _temporary_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def nameless_memory(size: int) -> int:
    """Return a descriptor of `size` zero bytes that another process can map."""
    descriptor = os.memfd_create("flexiq-mp") if hasattr(os, "memfd_create") else nameless_file()
    os.write(descriptor, bytes(size))  # Touching a hole on a full disk would be a SIGBUS.
    return descriptor


def map_shared(descriptor: int, size: int) -> memoryview:
    """Map a file so that every process that maps it sees the others' writes."""
    return memoryview(mmap.mmap(descriptor, size))


def map_scratch(size: int) -> memoryview:
    """Make a buffer whose pages take no memory until they are written."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def map_private(descriptor: int, offset: int, size: int) -> tuple[Any, Callable[[], object]]:
    """Map part of a file copy-on-write, and return the buffer and the function that unmaps it.

    This calls libc, because before Python 3.13 each `mmap` object keeps a descriptor open.
    """
    import ctypes

    libc, protection = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, size, protection, mmap.MAP_PRIVATE, descriptor, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    return buffer, functools.partial(libc.munmap, address, size)


@functools.cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_int64, c_size_t, c_ssize_t, c_void_p

    libc = CDLL(None, use_errno=True)
    libc.mmap.restype = c_ssize_t
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    libc.munmap.argtypes = (c_void_p, c_size_t)
    return libc


def descriptor_limit() -> int:
    """Return how many files this process may have open."""
    return os.sysconf("SC_OPEN_MAX")


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files to `count`, as far as the hard one allows."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def open_private(path: str, flags: int) -> int:
    """Open a file without following a symbolic link. If it is new, only its owner can read it."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read from a file without moving its position, which other processes may share."""
    return os.pread(descriptor, size, offset)


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    """Write all of `data` without moving the file's position, and return where it ends."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        offset += written
        rest = rest[written:]
    return offset


def bytes_in_pipe(descriptor: int) -> int:
    """Count the bytes that can be read from a pipe without waiting."""
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def sync_file(descriptor: int) -> None:
    """Wait until what was written to the file is on disk."""
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Have the system start to write these bytes of a file to disk, without waiting for that."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def is_on_network(path: str) -> bool:
    """Tell whether a resolved path lies on a file system that several machines share."""
    import psutil

    above = [
        (len(mount.mountpoint), order, mount.fstype)
        for order, mount in enumerate(psutil.disk_partitions(all=True))
        if path.startswith(mount.mountpoint.rstrip("/") + "/")
    ]
    kind: str = max(above)[2] if above else ""
    return kind in _NETWORK_FILE_SYSTEMS or (
        "fuse" in kind and kind not in _LOCAL_FUSE_FILE_SYSTEMS
    )
