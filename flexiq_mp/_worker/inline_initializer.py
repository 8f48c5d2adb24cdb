"""Runs an initializer in the caller's process, and notes the files that it reads."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from flexiq_mp._model.file_stamps import FOLDER, TREE, FileScope, Stamp, stamp_of
from flexiq_mp._worker import file_events
from flexiq_mp._worker.call_shapes import bound
from flexiq_mp._worker.file_caches import Read


def run_noting_reads(fn: Callable[..., object], arguments: tuple[Any, ...]) -> dict[Read, Stamp]:
    """Call it, and return what it read and did not write, for `FileTracker.inherit`.

    A folder that it passed to `depends_on` is marked as a `TREE`, whose files are read later.
    """
    listener = _Reads()
    # Inside a task, the files are that task's.
    with file_events.listening(file_events.current_listener() or listener):
        bound(fn)(*arguments)
    reads = [read for read in listener.reads if read.path not in listener.written]
    stamps = {read: stamp_of(read.path) for read in reads}
    return stamps | {read: (TREE, 0) for read in listener.declared if stamps.get(read) == FOLDER}


class _Reads:
    """See `file_events.Listener`."""

    def __init__(self) -> None:
        self.reads: set[Read] = set()
        self.declared: set[Read] = set()
        self.written: set[str] = set()

    def on_read(self, path: str, is_listing: bool = False) -> None:
        if file_events.origin_of((read := _read_of(path, is_listing)).path, is_listing=is_listing):
            self.reads.add(read)

    def on_list(self, path: str) -> None:
        self.on_read(path, is_listing=True)

    def on_write(self, path: str, appends: bool = False, removes: bool = False) -> None:
        self.written.add(_read_of(path).path)

    def on_spawn(self, words: list[str]) -> None:
        """What another program reads is not seen."""

    def on_chdir(self) -> None:
        """Each read has its own directory."""

    def on_dependency(self, path: str) -> None:
        self.reads.add(read := _read_of(path))
        self.declared.add(read)


def _read_of(spelled: str, is_listing: bool = False) -> Read:
    cwd = os.getcwd()
    return Read(spelled, FileScope(cwd, "").absolute(spelled), is_listing, cwd)
