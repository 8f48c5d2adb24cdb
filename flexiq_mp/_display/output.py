"""Shows in the caller what tasks print, log and warn.

A thread of its own does the writing, because a write may block and the coordinator must not.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import warnings
from queue import Empty
from types import FunctionType
from typing import Any, TextIO

from flexiq_mp import _platform
from flexiq_mp._display.progress import in_notebook, is_terminal
from flexiq_mp._display.terminal import suspend_bars
from flexiq_mp._display.text import print_notice
from flexiq_mp._ipc.messages import NOTICE_MARK
from flexiq_mp._platform.sync import SimpleQueue

_BACKLOG_CHARACTERS = 1 << 20
_ENTRY_CHARACTERS = 128  # what an entry weighs apart from its text
_LARGE_TEXT = 1 << 15
_NOTEBOOK_CHARACTERS = 10_000_000


class _Printer:
    """The process's queue of output, and the thread that writes it.

    Any thread may call `put` and `flush`. The lock guards `backlog` and the thread's start.
    """

    def __init__(self) -> None:
        self.backlog = 0
        self._queue: SimpleQueue[tuple[RunOutput, int, str] | SimpleQueue[None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def put(self, output: RunOutput, stream: int, text: str) -> None:
        with self._lock:
            self.backlog += len(text) + _ENTRY_CHARACTERS
            self._queue.put((output, stream, text))
            if self._thread is None:
                self._thread = threading.Thread(None, self._main, "flexiq-mp-output", daemon=True)
                self._thread.start()

    def flush(self, timeout: float | None) -> None:
        if self.backlog and threading.current_thread() is not self._thread:
            reached: SimpleQueue[None] = SimpleQueue()
            self._queue.put(reached)
            with contextlib.suppress(Empty):
                reached.get(timeout=timeout)

    def _main(self) -> None:
        while True:
            entry = self._queue.get()
            if isinstance(entry, SimpleQueue):
                entry.put(None)
                continue
            output, stream, text = entry
            with contextlib.suppress(Exception):  # A closed stream must not stop the work.
                output.show(stream, text)
            with self._lock:
                self.backlog -= len(text) + _ENTRY_CHARACTERS


_printer = _Printer()
_platform.at_fork(after_in_child=_printer.__init__)  # type: ignore[misc]


def flush(timeout: float | None = None) -> None:
    """Wait until all that tasks have written so far has been shown."""
    _printer.flush(timeout)


@functools.cache
def announce_streams() -> None:
    """Say, once in a process, that a generator's draws are not the loop's."""
    print_notice(
        "the items share a random generator, so each gets its own stream from it: "
        "the draws do not repeat, but differ from a plain loop's"
    )


@functools.cache
def announce_missed_seed() -> None:
    """Say, once in a process, that the script's seed does not decide the tasks' draws."""
    print_notice(
        "the tasks draw from a global random generator, and each worker has its own, which this "
        "script's seed does not reach. For repeatable draws, use seed=, or seed in the task"
    )


class RunOutput:
    """Forwards one run's output to the caller's streams, loggers and warning filters.

    The pool's thread calls `write` and `is_backed_up`, and the printer's thread owns the rest. It
    writes in the caller's context, by which a notebook finds the right cell.
    """

    __slots__ = ("_context", "_room_in_notebook", "_warned")  # Each run that waits has one.

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._warned: dict[str, dict[Any, Any]] | None = None  # by file
        self._room_in_notebook = _NOTEBOOK_CHARACTERS

    def write(self, stream: int, text: str) -> None:
        """Queue text for standard output (1) or standard error (2), without blocking."""
        _printer.put(self, stream, text)

    def is_backed_up(self) -> bool:
        """Whether so much text is waiting that the pool should stop reading more."""
        return _printer.backlog > _BACKLOG_CHARACTERS

    def show(self, stream: int, text: str) -> None:
        if stream == 1 and not is_terminal(sys.stdout):  # A pipe that stalls must not stall a bar.
            self._context.run(self._print, sys.stdout, text)
            return
        with suspend_bars() as has_bars:
            if has_bars and not text.endswith("\n") and is_terminal(sys.stderr):
                text += "\n"  # The bar would overwrite half a line.
            self._context.run(self._show, sys.stdout if stream == 1 else sys.stderr, text)

    def _show(self, file: TextIO, text: str) -> None:
        """Print plain text, and dispatch the notices that a worker has embedded in it."""
        plain, *notices = text.split(NOTICE_MARK)
        self._print(file, plain)
        for notice in notices:
            line, _, plain = notice.partition("\n")
            try:
                self._dispatch_notice(line)
            except Exception:
                # Another writer cut into the line, or the caller's filter or handler failed.
                plain = notice
            self._print(file, plain)

    def _print(self, file: TextIO, text: str) -> None:
        if not in_notebook(file):
            _write(file, text)
        elif self._room_in_notebook > 0:  # The kernel and the browser keep all that a cell shows.
            self._room_in_notebook -= len(text)
            _write(file, text)
            if self._room_in_notebook <= 0:
                print_notice(
                    f"tasks printed {_NOTEBOOK_CHARACTERS:,} characters; the rest is not shown"
                )

    def _dispatch_notice(self, notice: str) -> None:
        """Replay a log record, warning or announcement from its line of JSON."""
        import json

        kind, content = json.loads(notice)
        if kind == "log":
            _log(content)
        elif kind == "loguru":
            from flexiq_mp._display import loguru_lines

            loguru_lines.emit(*content)
        elif kind == "streams":
            announce_streams()
        else:
            self._warn(*content)

    def _warn(
        self, message: str, lineage: list[list[str]], filename: str, line: int, module: str
    ) -> None:
        """Issue a task's warning, in the nearest of its categories that is loaded here."""
        classes = (getattr(sys.modules.get(home), name, None) for home, name in lineage)
        known: Any = next(c for c in classes if isinstance(c, type) and issubclass(c, Warning))
        category = _constructible_category(known)
        self._warned = self._warned or {}
        warned = self._warned.setdefault(filename, {})
        try:
            warnings.warn_explicit(message, category, filename, line, module, warned)
        except Warning as warning:  # The caller's filter says "error"; the task is past raising it.
            warnings.showwarning(warning, category, filename, line)


@functools.lru_cache
def _constructible_category(category: Any) -> Any:
    """Return the category, or a subclass if it cannot be made from a message alone."""
    plain = {name: getattr(Warning, name) for name in ("__init__", "__str__")}
    if not any(isinstance(getattr(category, name), FunctionType) for name in plain):
        return category
    return type(category.__name__, (category,), {**plain, "__module__": category.__module__})


def _write(file: TextIO, text: str) -> None:
    if not text:
        return
    try:
        file.write(text)
    except UnicodeEncodeError:
        file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
    # A kernel flushes five times a second, and Jupyter drops output of too many messages.
    if len(text) > _LARGE_TEXT or not in_notebook(file):
        file.flush()


def _log(fields: dict[str, Any]) -> None:
    import logging

    from flexiq_mp._worker.capture import existing_logger

    name = str(fields["name"])
    while not (logger := existing_logger(name)):
        name = name.rpartition(".")[0]
    level = fields["levelno"]
    if name != fields["name"]:  # A logger's filters and `disabled` do not apply to those below it.
        if level >= logger.getEffectiveLevel() and level > logging.root.manager.disable:
            logger.callHandlers(logging.makeLogRecord(fields))
    elif logger.isEnabledFor(level):
        logger.handle(logging.makeLogRecord(fields))
