"""Sends a task's prints, log records and warnings down the worker's pipes."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from typing import Any

from flexiq_mp.channel.messages import NOTICE_MARK, LogSettings

_PLAIN = (str, int, float, bool, type(None))
_settings = LogSettings()


def handler_identity(logger: logging.Logger, handler: logging.Handler) -> tuple[str, ...]:
    """What a handler has in common with its twin, made by the same module in another process."""
    return logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")


def install() -> None:
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    # A handler on the root would miss the loggers that do not propagate.
    logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign, assignment]
    warnings.showwarning = _show_warning


def configure(settings: LogSettings) -> None:
    global _settings
    if settings.levels != _settings.levels:
        for name in _settings.levels.keys() | settings.levels.keys():
            logging.getLogger(name).setLevel(settings.levels.get(name, logging.NOTSET))
    _settings = settings


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A task may have closed or replaced it.
            stream.flush()


def _call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    fields = {k: v if isinstance(v, _PLAIN) else repr(v) for k, v in vars(record).items()}
    try:
        message = record.getMessage()
    except Exception:
        logging.Handler().handleError(record)
        return
    fields.update(msg=message, args=None, exc_info=None)
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    _notify("log", fields)
    owner: logging.Logger | None = logger
    while owner:
        for handler in owner.handlers:
            if record.levelno >= handler.level and _is_workers_own(owner, handler):
                handler.handle(record)
        owner = owner.parent if owner.propagate else None


def _is_workers_own(logger: logging.Logger, handler: logging.Handler) -> bool:
    """False for a handler that would show the record a second time."""
    is_console = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
    if is_console and (logger is logging.root or _settings.handlers):
        return False
    return handler_identity(logger, handler) not in _settings.handlers


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    lineage = [(base.__module__, base.__qualname__) for base in category.__mro__]
    _notify("warning", [str(message), lineage, filename, lineno])


def _notify(kind: str, content: object) -> None:
    import json

    flush()
    with open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{NOTICE_MARK}{json.dumps([kind, content])}\n".encode())
