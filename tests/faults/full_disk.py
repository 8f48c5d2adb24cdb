"""Makes this process's writes fail as on a full disk. Scripts and their workers import this."""

import ctypes
import errno
import io
import os
import sys

_room = None


def limit_file_size(room):
    """Refuse to let a file grow beyond `room` bytes. None lifts the limit."""
    global _room
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (room or -1, -1))
    _room = room


def _imitate_limit():
    """Windows has no such limit, so give its errors in each place that writes a store's files."""
    from flexiq_mp._platform.windows import kernel32
    from flexiq_mp._store import blob_store, format

    write_file, connect = kernel32.WriteFile, format._connect

    def limited_write(file, data, size, count, place):
        if _room and place._obj.offset + size > _room:
            raise ctypes.WinError(112)  # ERROR_DISK_FULL
        return write_file(file, data, size, count, place)

    def limited_connect(path):
        connection = connect(path)
        if _room:
            connection.execute(f"PRAGMA max_page_count = {_room // 4096}")
        return connection

    class LimitedFile(io.FileIO):
        def writelines(self, lines):
            data = b"".join(lines)
            if self.write(data[: max(0, _room - self.tell()) if _room else None]) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    kernel32.WriteFile, format._connect = limited_write, limited_connect
    blob_store.open = lambda path, mode, buffering=0, opener=None: LimitedFile(
        path, mode, opener=opener
    )


if sys.platform == "win32":
    _imitate_limit()
