"""Shows what tasks print, log and warn, on a thread that, unlike the coordinator, may block."""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import os
import sys
import threading
import warnings
from queue import Empty, SimpleQueue
from typing import Any

from flexiq_mp.channel.messages import NOTICE_MARK

_BACKLOG_CHARACTERS = 4 << 20


class _Printer:
    def __init__(self) -> None:
        self.backlog = 0
        self._queue: SimpleQueue[tuple[Sink, int, str] | SimpleQueue[None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def put(self, sink: Sink, stream: int, text: str) -> None:
        with self._lock:
            self.backlog += len(text)
            self._queue.put((sink, stream, text))
            if self._thread is None:
                self._thread = threading.Thread(None, self._main, "flexiq-mp-output", daemon=True)
                self._thread.start()

    def catch_up(self, timeout: float | None) -> None:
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
            with contextlib.suppress(Exception):  # A closed stream must not stop the work.
                entry[0].show(*entry[1:])
            with self._lock:
                self.backlog -= len(entry[2])


_printer = _Printer()
os.register_at_fork(after_in_child=_printer.__init__)  # type: ignore[misc]


def catch_up(timeout: float | None = None) -> None:
    """Wait until all that tasks have written so far has been shown."""
    _printer.catch_up(timeout)


class Sink:
    """One run's way to its caller. A notebook tells cells apart by the caller's context."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._warned: dict[Any, Any] = {}

    def write(self, stream: int, text: str) -> None:
        _printer.put(self, stream, text)

    def is_backed_up(self) -> bool:
        return _printer.backlog > _BACKLOG_CHARACTERS

    def show(self, stream: int, text: str) -> None:
        bars = sys.modules.get("tqdm.std")
        with bars.tqdm.external_write_mode() if bars else contextlib.nullcontext():
            self._context.run(self._show, stream, text)

    def _show(self, stream: int, text: str) -> None:
        plain, *notices = text.split(NOTICE_MARK)
        _write(stream, plain)
        for notice in notices:
            line, _, plain = notice.partition("\n")
            try:
                kind, content = json.loads(line)
            except ValueError:  # Another writer cut into it.
                plain = notice
            else:
                _log(content) if kind == "log" else self._warn(*content)
            _write(stream, plain)

    def _warn(self, message: str, lineage: list[list[str]], filename: str, line: int) -> None:
        classes = (getattr(sys.modules.get(module), name, None) for module, name in lineage)
        category = next(c for c in classes if isinstance(c, type) and issubclass(c, Warning))
        warning = category.__new__(category)  # Its constructor may want other arguments.
        warning.args = (message,)
        try:
            warnings.warn_explicit(warning, category, filename, line, "__main__", self._warned)
        except Warning:  # The caller's filter says "error", and the task is past raising it.
            warnings.showwarning(warning, category, filename, line)


def _write(stream: int, text: str) -> None:
    if text:
        file = sys.stdout if stream == 1 else sys.stderr
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
        file.flush()


def _log(fields: dict[str, Any]) -> None:
    logger = logging.getLogger(fields["name"])
    if logger.isEnabledFor(fields["levelno"]):
        logger.handle(logging.makeLogRecord(fields))
