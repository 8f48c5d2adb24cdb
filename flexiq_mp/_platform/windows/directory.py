"""Watches the working directory, for a caller that asks thousands of times a second."""

import sys

assert sys.platform == "win32"

import ctypes

_MAX_PATH = 32_768
# `os.getcwd` lets go of the GIL, and to win it back costs as much as a small future does.
_getcwd = ctypes.PyDLL("kernel32").GetCurrentDirectoryW


class DirectoryWatch:
    """Tells whether the working directory is still the same. One thread at a time may use it."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_unicode_buffer(_MAX_PATH)
        self._path = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._path

    def _read(self) -> str:
        _getcwd(_MAX_PATH, self._buffer)
        return self._buffer.value
