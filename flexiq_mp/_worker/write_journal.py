"""Appends a worker's writes to a file beside the store, which `_store.file_notes` reads."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence

from flexiq_mp._model.file_stamps import Write
from flexiq_mp._platform import open_private


class WriteJournal:
    """One worker's journal for one node. Its path starts with `prefix`; with "" there is none.

    The file is made at the first entry. One thread at a time may use this object.
    """

    def __init__(self, prefix: str) -> None:
        self._path = prefix and f"{prefix}{os.urandom(6).hex()}"
        self._descriptor: int | None = None

    def append(self, entries: Sequence[Write | str]) -> None:
        """Write a line. On a full disk the journal ends, and the reports have to do.

        A path alone says that an expected write did not happen.
        """
        if self._path:
            line = f"{json.dumps(entries)}\n".encode()
            with contextlib.suppress(OSError):
                if os.write(self._open(), line) == len(line):
                    return
            self._path = ""

    def close(self) -> None:
        """Close the file until the next entry."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        if self._descriptor is None:
            folder = os.path.dirname(self._path)
            for each in (os.path.dirname(folder), folder):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(each, 0o700)
            self._descriptor = open_private(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return self._descriptor
