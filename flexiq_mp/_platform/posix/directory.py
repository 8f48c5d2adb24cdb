"""Watches the working directory, for a caller that asks thousands of times a second."""

import ctypes
import sys

assert sys.platform != "win32"

_MAX_PATH = 4096
# `os.getcwd` lets go of the GIL, and to win it back costs as much as a small future does.
_getcwd = ctypes.PyDLL(None).getcwd
_getcwd.restype = ctypes.c_char_p


class DirectoryWatch:
    """Tells whether the working directory is still the same. One thread at a time may use it."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_MAX_PATH)
        self._size = ctypes.c_size_t(_MAX_PATH)
        self._path = _getcwd(self._buffer, self._size)  # None if it has been deleted

    def has_changed(self) -> bool:
        return bool(_getcwd(self._buffer, self._size) != self._path)
