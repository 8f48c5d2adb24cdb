"""Keeps standard output for the data, while whatever else is printed goes to standard error."""

from __future__ import annotations

import os
import sys
from typing import Any, BinaryIO

from flexiq_mp._platform import console


class DataStdout:
    """Stands in for `sys.stdout`. Only its `buffer` and descriptor lead to the real one."""

    def __init__(self) -> None:
        """From here on descriptor 1 is standard error, for native code and subprocesses too."""
        sys.stdout.flush()
        self.buffer: BinaryIO = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)
        console.prepare_stdout()

    def install(self) -> None:
        """Only after the user's module has loaded, which may keep or wrap what it finds."""
        sys.stdout.flush()
        sys.stdout = self

    def fileno(self) -> int:
        return self.buffer.fileno()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
