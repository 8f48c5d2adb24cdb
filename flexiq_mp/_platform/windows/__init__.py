"""The Windows calls for CPUs, files and memory mappings. `posix` describes each name in full."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import errno
import functools
import mmap
import msvcrt
import os
import stat
import time
from collections.abc import Callable
from typing import Any, TypeVar

from flexiq_mp._platform.windows import kernel32

_T = TypeVar("_T")

USES_LINUX_CALLS = False
PINS_OPEN_FILES = True
HAS_WEAK_MEMORY_ORDER = "ARM" in sys.version
FILE_CLOCK_LAG_NS = 20_000_000  # Files get their times from a clock that ticks every 15.6 ms.
PATH_FILLERS = "./\\ "  # Windows drops the spaces at the end of a name.
_WINDOWS_FOLDER = os.environ.get("SYSTEMROOT", r"C:\Windows")
SYSTEM_FOLDERS = (
    "\\\\.\\",  # devices and pipes
    *(os.path.join(_WINDOWS_FOLDER, name, "") for name in ("System32", "Fonts", "Globalization")),
)
LIBRARY_FOLDERS = (
    os.path.join(os.path.dirname(os.__file__), ""),
    *(os.path.join(sys.base_prefix, name, "") for name in ("DLLs", "Library", "tcl")),
)

_LONG, _LONG_SHARE = "\\\\?\\", "\\\\?\\UNC\\"  # the prefixes that lift the limit on a path
_MAX_SHORT_PATH = 160  # of 248 for a folder, which leaves room for the names that we add
_EPOCH = 116_444_736_000_000_000  # 1970 as a time of `BasicInfo`
_FILE_READ_ATTRIBUTES, _SHARE_ALL = 0x80, 7
_DACL_SECURITY_INFORMATION = 4
_DRIVE_REMOTE = 4
_ERROR_HANDLE_EOF = 38
_DISK_FULL = 39, 112, 1295  # The last is for a quota.
_ERROR_USER_MAPPED_FILE = 1224
_IN_USE_SECONDS = 2.0
_WRITE_STEP = 1 << 20


def usable_cpus() -> int:
    """Count the CPUs that this process may use, given its affinity."""
    count = os.cpu_count() or 1
    if count > 64:  # An affinity mask covers only one group of 64.
        return count
    import psutil

    return len(psutil.Process().cpu_affinity() or ()) or count


def free_memory() -> int:
    """Return the bytes that the machine can give. An allocation fails beyond the commit limit."""
    status = kernel32.MemoryStatus(size=ctypes.sizeof(kernel32.MemoryStatus))
    kernel32.GlobalMemoryStatus(ctypes.byref(status))
    return int(min(status.free_physical, status.free_commit))


def reload_time_zone() -> None:
    """Do nothing, as Python cannot change the time zone here."""


def nameless_file(folder: str | None = None, mode: int = 0o600) -> int:
    """Open a new file, which Windows deletes with its last handle, even after a kill.

    It has a name until then, and the permissions of its folder.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY
    if folder is None:  # Keep it in the cache. A file with a folder may become an output.
        flags |= os.O_SHORT_LIVED
    name = f".flexiq-mp-{os.urandom(8).hex()}"
    return os.open(os.path.join(long_path(folder or temporary_folder()), name), flags)


def linkable_file(folder: str, mode: int = 0o600) -> int | None:
    """Return None, as no other process could open a link while the temporary name is open."""
    return None


def link_file(descriptor: int, path: str) -> bool:
    """Return False, as there is no `linkable_file`."""
    return False


def name_file(descriptor: int, path: str) -> bool:
    """Try to link a file from `nameless_file` to a new path. FAT and some shares cannot."""
    try:
        os.link(_path_of(descriptor), path)
    except OSError:
        return False
    return True


def _path_of(descriptor: int) -> str:
    buffer = ctypes.create_unicode_buffer(32_768)
    kernel32.GetFinalPathName(msvcrt.get_osfhandle(descriptor), buffer, len(buffer), 0)
    return buffer.value


def copy_access(descriptor: int, model: str) -> None:
    """Give an open file the access list of the file at `model`, if there is one."""
    security = ctypes.WinDLL("advapi32")
    buffer, size = ctypes.create_string_buffer(1 << 17), kernel32.DWORD()
    kind = _DACL_SECURITY_INFORMATION
    if security.GetFileSecurityW(model, kind, buffer, len(buffer), ctypes.byref(size)):
        with contextlib.suppress(OSError):  # Not every file system has access lists.
            security.SetFileSecurityW(_path_of(descriptor), kind, buffer)


def is_in_use(error: OSError) -> bool:
    """Tell whether a file may have been refused because some program has it open."""
    return isinstance(error, PermissionError) or error.winerror == _ERROR_USER_MAPPED_FILE


def retry_while_in_use(call: Callable[..., _T], *arguments: object) -> _T:
    """Call a function of files, again for a while if a scanner or an indexer holds one of them."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            return call(*arguments)
        except OSError as error:
            if not is_in_use(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def temporary_folder() -> str:
    """Return the folder of temporary files."""
    folders = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    if folder := next(filter(os.path.isdir, folders), None):
        return os.path.abspath(folder)
    import tempfile

    return tempfile.gettempdir()


def nameless_memory(size: int) -> int:
    """Return a descriptor of `size` zero bytes that another process can map."""
    descriptor = nameless_file()
    os.write(descriptor, bytes(size))
    return descriptor


def map_shared(descriptor: int, size: int) -> memoryview:
    """Map a file so that every process that maps it sees the others' writes. This rewinds it."""
    return memoryview(mmap.mmap(descriptor, size))


def map_private(descriptor: int, offset: int, size: int) -> tuple[Any, Callable[[], object]]:
    """Map part of a file copy-on-write, and return the buffer and the function that unmaps it."""
    file = msvcrt.get_osfhandle(descriptor)
    section = kernel32.CreateFileMapping(file, None, _winapi.PAGE_WRITECOPY, 0, 0, None)
    try:
        high, low = divmod(offset, 1 << 32)
        address = kernel32.MapViewOfFile(section, _winapi.FILE_MAP_COPY, high, low, size)
    finally:
        _winapi.CloseHandle(section)
    buffer = (ctypes.c_ubyte * size).from_address(address)
    return buffer, functools.partial(kernel32.UnmapViewOfFile, address)


def mapped_path(address: int, opened_as: str) -> str:
    """Return the path of a mapped file, which Windows lets nobody move or replace."""
    return opened_as


def descriptor_limit() -> int:
    """Return how many files the C runtime lets this process have open."""
    return 8192


def allow_descriptors(count: int) -> None:
    """Do nothing, as a pool holds handles, which have no such limit."""


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file for bytes. If it is new, it has the permissions of its folder."""
    return retry_while_in_use(os.open, path, flags | os.O_BINARY)


def open_shared(path: str, flags: int) -> int:
    """Open an existing file, even a temporary one, which `os.open` is refused."""
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
    try:
        file = kernel32.CreateFile(path, access, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None)
    except OSError as error:
        error.filename = path
        raise
    return msvcrt.open_osfhandle(file, os.O_NOINHERIT)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read from an offset in a file, whatever its position, which other processes may share."""
    buffer, count = ctypes.create_string_buffer(size), kernel32.DWORD()
    file = msvcrt.get_osfhandle(descriptor)
    try:
        kernel32.ReadFile(file, buffer, size, ctypes.byref(count), kernel32.at(offset))
    except OSError as error:
        if error.winerror != _ERROR_HANDLE_EOF:
            raise
    return bytes(memoryview(buffer)[: count.value])


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    """Write all of `data` at an offset, whatever the file's position, and return where it ends."""
    rest, count = memoryview(data), kernel32.DWORD()
    file = msvcrt.get_osfhandle(descriptor)
    while rest:
        piece = bytes(rest[:_WRITE_STEP])  # ctypes cannot point into a read-only buffer.
        try:
            kernel32.WriteFile(file, piece, len(piece), ctypes.byref(count), kernel32.at(offset))
        except OSError as error:
            if error.winerror in _DISK_FULL:  # Callers know it by C's text, which is not localized.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            raise
        offset += count.value
        rest = rest[count.value :]
    return offset


def bytes_in_pipe(descriptor: int) -> int:
    """Count the bytes that can be read from a pipe without waiting."""
    return _peek(descriptor) or 0


def is_readable(descriptor: int, within: float) -> bool:
    """Tell whether a pipe or a console has data, or has ended, within so many seconds."""
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return not _winapi.WaitForSingleObject(msvcrt.get_osfhandle(descriptor), int(within * 1e3))
    deadline = time.perf_counter() + within
    while _peek(descriptor) == 0:  # Nothing can wait for a pipe that another program made.
        if time.perf_counter() >= deadline:
            return False
        time.sleep(0.001)
    return True


def _peek(descriptor: int) -> int | None:
    """Count the bytes in a pipe, or return None at its end."""
    try:
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    except OSError:
        return None


def is_broken_pipe(error: BaseException) -> bool:
    """Tell whether a write failed because the pipe's reader has gone."""
    if type(error) is OSError and error.errno == errno.EINVAL:  # as the C runtime reports it
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def sync_file(descriptor: int) -> None:
    """Wait until what was written to the file is on disk."""
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Wait until a file's content is on disk. NTFS journals a folder's names by itself."""
    if not os.path.isdir(path):
        with open(path, "r+b", buffering=0, opener=open_private) as file:  # Only a writer may sync.
            sync_file(file.fileno())


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Do nothing, as Windows starts to write within a second anyway."""


def change_time_ns(path: str, status: os.stat_result) -> int:
    """Return when a file last changed. Here `st_ctime` is when it was created."""
    info = kernel32.BasicInfo()
    with contextlib.suppress(OSError):
        file = kernel32.CreateFile(
            path, _FILE_READ_ATTRIBUTES, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None
        )
        try:
            kernel32.GetFileInformation(file, 0, ctypes.byref(info), ctypes.sizeof(info))
        finally:
            _winapi.CloseHandle(file)
    # FAT keeps no such time.
    return int(info.changed - _EPOCH) * 100 if info.changed else status.st_mtime_ns


def absolute_path(prefix: str, path: str) -> str:
    """Return the one spelling of a path: absolute, in lower case, and with backslashes."""
    return os.path.normcase(os.path.abspath(_short_path(os.path.join(prefix, path))))


def long_path(path: str) -> str:
    """Spell an absolute path so that it, and names below it, may pass 260 characters."""
    if len(path) <= _MAX_SHORT_PATH or path.startswith(_LONG):
        return path
    path = os.path.normpath(path)
    return _LONG_SHARE + path[2:] if path.startswith("\\\\") else _LONG + path


def _short_path(path: str) -> str:
    if path.upper().startswith(_LONG_SHARE):
        return "\\\\" + path[len(_LONG_SHARE) :]
    return path.removeprefix(_LONG)


def split_command(line: str) -> list[str]:
    """Split a command line into words. A backslash is no escape here."""
    import re

    return [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"|\S)+', line)]


def is_on_network(path: str) -> bool:
    """Tell whether a resolved path lies on a share, by its UNC name or a mapped drive."""
    drive = os.path.splitdrive(_short_path(path))[0]
    return drive.startswith("\\\\") or kernel32.GetDriveType(drive + os.sep) == _DRIVE_REMOTE
