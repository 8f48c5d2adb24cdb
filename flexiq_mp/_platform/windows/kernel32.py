"""The calls of the Windows API that `_winapi` lacks. Each raises `OSError` if it fails."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

assert sys.platform == "win32"

# Not `ctypes.windll`, whose functions and their argument types are shared with the user's code.
_library = ctypes.WinDLL("kernel32", use_last_error=True)
HANDLE, DWORD, POINTER = c_void_p, c_uint32, c_void_p
_INVALID_HANDLE = HANDLE(-1).value


def function(name: str, result: Any, *arguments: Any, is_checked: bool = True) -> Any:
    """Declare a function of kernel32. A checked one raises if it returns no value."""
    declared = _library[name]
    declared.restype, declared.argtypes = result, arguments
    if is_checked:
        declared.errcheck = _check
    return declared


def _check(result: Any, *_: object) -> Any:
    if not result or result == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Overlapped(ctypes.Structure):
    """The `OVERLAPPED` structure, which here only gives an offset in a file."""

    _fields_ = (("status", c_size_t * 2), ("offset", c_uint64), ("event", HANDLE))


class BasicInfo(ctypes.Structure):
    """The `FILE_BASIC_INFO` structure. Its times count 100 ns since 1601."""

    _fields_ = (
        *((name, c_int64) for name in ("created", "read", "written", "changed")),
        ("attributes", DWORD),
    )


class MemoryStatus(ctypes.Structure):
    """The `MEMORYSTATUSEX` structure."""

    _fields_ = (
        ("size", DWORD),
        ("load", DWORD),
        *((name, c_uint64) for name in ("physical", "free_physical", "commit", "free_commit")),
        ("virtual", c_uint64 * 3),
    )


def at(offset: int) -> Any:
    return ctypes.byref(Overlapped(offset=offset))


CreateFile = function("CreateFileW", HANDLE, c_wchar_p, DWORD, DWORD, POINTER, DWORD, DWORD, HANDLE)
ReadFile = function("ReadFile", c_int, HANDLE, POINTER, DWORD, POINTER, POINTER)
WriteFile = function("WriteFile", c_int, HANDLE, POINTER, DWORD, POINTER, POINTER)
GetFileInformation = function("GetFileInformationByHandleEx", c_int, HANDLE, c_int, POINTER, DWORD)
GetFinalPathName = function("GetFinalPathNameByHandleW", DWORD, HANDLE, POINTER, DWORD, DWORD)
GlobalMemoryStatus = function("GlobalMemoryStatusEx", c_int, POINTER)
GetDriveType = function("GetDriveTypeW", DWORD, c_wchar_p, is_checked=False)
CreateFileMapping = function(
    "CreateFileMappingW", HANDLE, HANDLE, POINTER, DWORD, DWORD, DWORD, c_wchar_p
)
MapViewOfFile = function("MapViewOfFile", POINTER, HANDLE, DWORD, DWORD, DWORD, c_size_t)
UnmapViewOfFile = function("UnmapViewOfFile", c_int, POINTER)
