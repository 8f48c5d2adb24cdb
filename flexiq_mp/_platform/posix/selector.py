"""Waits for channels and pipes with the system's best selector."""

from __future__ import annotations

import contextlib
import os
import selectors
import sys

assert sys.platform != "win32"


class Selector(selectors.DefaultSelector):
    """A selector whose wait another thread can end. Each key's `data` is a callback."""

    def __init__(self) -> None:
        super().__init__()
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        # File objects, so that a late `wake` cannot write to a number that has been reused.
        self._reader = reader = os.fdopen(read_end, "rb", buffering=0)
        self._writer = os.fdopen(write_end, "wb", buffering=0)
        self.register(read_end, selectors.EVENT_READ, lambda _: reader.read(4096))

    def wake(self) -> None:
        """End the present or next `select`. Any thread may call this, even after `close`."""
        with contextlib.suppress(ValueError, OSError):
            self._writer.write(b"!")

    def close(self) -> None:
        super().close()
        self._writer.close()  # first, or a late `wake` could raise SIGPIPE
        self._reader.close()
