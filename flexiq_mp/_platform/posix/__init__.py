"""The calls of Linux and macOS for CPUs, files and memory mappings.

With `FLEXIQ_MP_NO_LINUX_CALLS=1` in its environment, Linux takes the path that macOS takes.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import mmap
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

assert sys.platform != "win32"

USES_LINUX_CALLS = sys.platform == "linux" and not os.environ.get("FLEXIQ_MP_NO_LINUX_CALLS")
PINS_OPEN_FILES = False  # whether an open file, or a working directory, cannot be deleted
# Whether another CPU may see two writes in the other order.
HAS_WEAK_MEMORY_ORDER = not USES_LINUX_CALLS or os.uname().machine != "x86_64"
FILE_CLOCK_LAG_NS = 10_000_000  # how far a file's time may be behind `time.time_ns`
PATH_FILLERS = "./"  # A string of only these names no file of its own.
SYSTEM_FOLDERS = (
    *("/proc/", "/sys/", "/dev/"),
    *("/usr/share/zoneinfo/", "/usr/share/fonts/", "/etc/mime.types/", "/System/Library/"),
)
LIBRARY_FOLDERS = (os.path.join(os.path.dirname(os.__file__), ""),)  # Python's own

_MAX_WRITE_SIZE = 1 << 30  # macOS refuses 2 GiB, where Linux shortens the write.
# How shares, and a virtual machine's shared folders, say that they cannot sync a folder.
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.EBADF
_AT_FDCWD = -2  # macOS's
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
    if sys.platform != "linux" or not USES_LINUX_CALLS:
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


def free_memory() -> int:
    """Return the bytes that the machine can give to processes. `memory` adds Linux's limits."""
    import psutil

    return psutil.virtual_memory().available


def reload_time_zone() -> None:
    """Take up the time zone of `os.environ`."""
    time.tzset()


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
    if (descriptor := linkable_file(folder or temporary_folder(), mode)) is not None:
        return descriptor
    if folder is None:
        import tempfile

        # Without `dir` it sets `tempfile.tempdir`, which would look like a change by the caller.
        usual = temporary_folder()
        with tempfile.TemporaryFile(dir=usual if os.access(usual, os.W_OK) else None) as file:
            return os.dup(file.fileno())
    path = os.path.join(folder, f".flexiq-mp-{os.urandom(8).hex()}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)  # which a clone keeps
    os.unlink(path)
    return descriptor


def linkable_file(folder: str, mode: int = 0o600) -> int | None:
    """Open a new file in `folder` that has no name until `link_file` gives it one.

    Return None if the system or the file system cannot do that.
    """
    if USES_LINUX_CALLS:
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


def name_file(descriptor: int, path: str) -> bool:
    """Try to put a finished file from `nameless_file` at a new path, without copying its bytes."""
    if sys.platform == "darwin":  # It cannot link an open file, but APFS can clone one.
        return not _libc().fclonefileat(descriptor, _AT_FDCWD, os.fsencode(path), 0)
    return link_file(descriptor, path)


def copy_access(descriptor: int, model: str) -> None:
    """Give an open file the owner and permissions of the file at `model`, if there is one."""
    with contextlib.suppress(FileNotFoundError):
        old = os.stat(model)
        for owner in (-1, old.st_uid):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.fchown(descriptor, owner, old.st_gid)
        # A share that gives all its files one mode may refuse even to set that one.
        if (mode := stat.S_IMODE(old.st_mode)) != stat.S_IMODE(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, mode)


def is_in_use(error: OSError) -> bool:
    """Return False, as no program can keep a file from being replaced or removed."""
    return False


def retry_while_in_use(change: Callable[..., object], *paths: str) -> None:
    """Call `change(*paths)`, which needs no second try here."""
    change(*paths)


def temporary_folder() -> str:
    """Return the folder of temporary files."""
    return os.environ.get("TMPDIR") or "/tmp"


def nameless_memory(size: int) -> int:
    """Return a descriptor of `size` zero bytes that another process can map."""
    create = getattr(os, "memfd_create", None)
    descriptor: int = create("flexiq-mp") if create and USES_LINUX_CALLS else nameless_file()
    os.write(descriptor, bytes(size))  # Touching a hole on a full disk would be a SIGBUS.
    return descriptor


def map_shared(descriptor: int, size: int) -> memoryview:
    """Map a file so that every process that maps it sees the others' writes."""
    return memoryview(mmap.mmap(descriptor, size))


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


def mapped_path(address: int, opened_as: str) -> str:
    """Return the present path of the file that an `mmap` object maps there, or "" if it has none.

    Linux knows it even after a rename.
    """
    if USES_LINUX_CALLS:
        with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as mappings:
            for line in mappings:
                low, high = line.partition(b" ")[0].split(b"-")
                if int(low, 16) <= address < int(high, 16):
                    return os.fsdecode(line.rstrip(b"\n").split(maxsplit=5)[-1])
    # An `mmap` object keeps its file open, so a file that we do not have open is another one.
    status = os.stat(opened_as)
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(name)), status):
                return opened_as
    return ""


def descriptor_limit() -> int:
    """Return how many files this process may have open."""
    return os.sysconf("SC_OPEN_MAX")


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files to `count`, as far as the hard one allows."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file without following a symbolic link. If it is new, only its owner can read it."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def open_shared(path: str, flags: int) -> int:
    """Open an existing file that its owner may delete meanwhile. This is an opener for `open`."""
    return os.open(path, flags)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read from a file without moving its position, which other processes may share."""
    return os.pread(descriptor, size, offset)


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    """Write all of `data` without moving the file's position, and return where it ends."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest[:_MAX_WRITE_SIZE], offset)
        offset += written
        rest = rest[written:]
    return offset


def bytes_in_pipe(descriptor: int) -> int:
    """Count the bytes that can be read from a pipe without waiting."""
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def is_readable(descriptor: int, within: float) -> bool:
    """Tell whether a pipe or a terminal has data, or has ended, within so many seconds."""
    import select

    if not USES_LINUX_CALLS and os.isatty(descriptor):  # macOS cannot poll a terminal.
        return bool(select.select([descriptor], [], [], within)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(within * 1000))


def is_broken_pipe(error: BaseException) -> bool:
    """Tell whether a write failed because the pipe's reader has gone."""
    return isinstance(error, BrokenPipeError)


def sync_file(descriptor: int) -> None:
    """Wait until what was written to the file is on disk."""
    if sys.platform == "darwin":  # Its `fsync` leaves the data in the drive's cache.
        import fcntl

        with contextlib.suppress(OSError):  # Not every file system can.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Have the system start to write these bytes of a file to disk, without waiting for that."""
    if sys.platform == "linux" and USES_LINUX_CALLS:
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def change_time_ns(path: str, status: os.stat_result) -> int:
    """Return when a file last changed, which unlike its `st_mtime` no program can set."""
    return status.st_ctime_ns


def absolute_path(prefix: str, path: str) -> str:
    """Return the one spelling of a path, which may be relative to the folder `prefix`."""
    if not path.startswith("/"):
        path = prefix + path
    if "/." in path or "//" in path or path[-1] == "/":
        # After a link, ".." is not the folder that the text suggests.
        head, up, tail = path.rpartition("/../")
        return os.path.normpath(f"{os.path.realpath(head + up)}/{tail}" if up else path)
    return path


def long_path(path: str) -> str:
    """Return the path, which needs no other spelling however long it is."""
    return path


def split_command(line: str) -> list[str]:
    """Split a command line into words as a shell would, or raise `ValueError`."""
    import shlex

    return shlex.split(line)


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
