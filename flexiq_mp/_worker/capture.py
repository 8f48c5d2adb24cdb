"""Sends a task's prints, log records and warnings down the worker's pipes."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from flexiq_mp._ipc.messages import DEFAULT_LOGS, NOTICE_MARK, LogSettings, LoguruSettings
from flexiq_mp._worker.import_hooks import after_import

if TYPE_CHECKING:
    import logging

_MAX_TEXT_LENGTH = 64_000  # The pool cuts a line of over a million characters in two.
_settings = DEFAULT_LOGS
_logging: Any = None  # the module, once a task has imported it
_handled_by_caller: set[str] = set()  # the loggers on which the caller has a handler


def handler_identity(logger: logging.Logger, handler: logging.Handler) -> tuple[str, ...]:
    """Return what identifies a handler, when one module makes it in two processes."""
    return logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")


def loguru_settings() -> LoguruSettings | None:
    """Describe this process's loguru for a worker, or return None if it is not imported."""
    core = getattr(getattr(sys.modules.get("loguru"), "logger", None), "_core", None)
    if core is None:
        return None
    return LoguruSettings(
        core.min_level,
        [(level.name, level.no, level.icon) for level in core.levels.values()],
        core.activation_list,
        [handler._name for _, handler in core.handlers.items()],
    )


def install() -> None:
    """Take over this process's output, logging and warnings. A worker calls this once."""
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    after_import("logging", _take_over_logging)
    warnings.showwarning = _show_warning


def _take_over_logging(module: ModuleType) -> None:
    global _logging
    _logging = module
    # A handler on the root would miss the loggers that do not propagate.
    module.Logger.callHandlers = _call_handlers
    module.Logger.getEffectiveLevel = _effective_level
    get_logger = module.Manager.getLogger

    def with_level(manager: Any, name: str) -> Any:
        is_new = existing_logger(name) is None
        logger = get_logger(manager, name)
        if is_new and name in _settings.levels:
            logger.setLevel(_settings.levels[name])
        return logger

    module.Manager.getLogger = with_level
    _set_levels(DEFAULT_LOGS)


def existing_logger(name: str) -> logging.Logger | None:
    """Return a logger without making it: a library, such as astropy, may have a class for it."""
    module = sys.modules["logging"]
    found = module.root if name in ("", "root") else module.root.manager.loggerDict.get(name)
    return None if isinstance(found, module.PlaceHolder) else found


def _set_levels(before: LogSettings) -> None:
    if _logging and _settings.levels != before.levels:
        for name in before.levels.keys() | _settings.levels.keys():
            if logger := existing_logger(name):
                logger.setLevel(_settings.levels.get(name, _logging.NOTSET))
        _logging.root.setLevel(_logging.root.level)  # This empties all loggers' caches.


def configure(settings: LogSettings) -> None:
    """Apply the logging settings of the run that is about to execute."""
    global _settings, _handled_by_caller
    before, _settings = _settings, settings
    _set_levels(before)
    _handled_by_caller = {name for name, kind, _ in settings.handlers if kind != "NullHandler"}
    if settings.loguru or before.loguru:
        _loguru_forwarder().configure(settings.loguru)
    with warnings.catch_warnings():
        pass  # This makes Python forget which warnings it gave in earlier runs.


@functools.cache
def _loguru_forwarder() -> Any:
    from flexiq_mp._worker.loguru_lines import Forwarder

    return Forwarder(notify, _truncate)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A task may have closed or replaced it.
            stream.flush()


def _effective_level(logger: logging.Logger) -> int:
    """Replace `Logger.getEffectiveLevel`, so that the caller's lower level wins.

    A module that sets a level on import would otherwise undo the caller's choice.
    """
    owner: logging.Logger | None = logger
    while owner:
        if owner.level:
            return min(owner.level, _settings.levels.get(owner.name, owner.level))
        name, owner = owner.name, owner.parent
        # The loggers between the two exist only in the caller.
        while owner and (name := name.rpartition(".")[0]) not in ("", owner.name):
            if name in _settings.levels:
                return _settings.levels[name]
    return 0


def _call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    """Replace `Logger.callHandlers`, to forward a record to the caller.

    If the caller has no handler for the record, the worker's own, if any, take its place.
    """
    path = list(_propagation_path(logger))
    caller_handles = any(owner.name in _handled_by_caller for owner in path)
    if caller_handles or not any(owner.handlers for owner in path):
        _forward(record)
    for owner in path:
        for handler in owner.handlers:
            if record.levelno >= handler.level and not (
                caller_handles and _would_repeat(owner, handler)
            ):
                handler.handle(record)


def _propagation_path(logger: logging.Logger) -> Iterator[logging.Logger]:
    yield logger
    if logger.propagate and logger.parent:
        yield from _propagation_path(logger.parent)


def _would_repeat(logger: logging.Logger, handler: logging.Handler) -> bool:
    """Tell whether a worker's handler would write what the caller's handlers write too."""
    is_console = getattr(handler, "stream", None) in (sys.__stdout__, sys.__stderr__)
    return is_console or handler_identity(logger, handler) in _settings.handlers


def _forward(record: logging.LogRecord) -> None:
    try:
        fields = {
            **vars(record),
            "msg": _truncate(record.getMessage()),
            "args": None,
            "exc_info": None,
        }
        if record.exc_info:
            fields["exc_text"] = _truncate(_logging.Formatter().formatException(record.exc_info))
        notify("log", fields)
    except Exception:
        _logging.Handler().handleError(record)


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    lineage = [(base.__module__, base.__qualname__) for base in category.__mro__]
    notify("warning", [_truncate(str(message)), lineage, filename, lineno, _module_of(filename)])


def _module_of(filename: str) -> str:
    """Return the module name that warning filters use for the running code of a file."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename.removesuffix(".py")


def _truncate(text: str) -> str:
    surplus = len(text) - _MAX_TEXT_LENGTH
    return f"{text[:_MAX_TEXT_LENGTH]}... ({surplus:,} more characters)" if surplus > 0 else text


def notify(kind: str, content: object) -> None:
    """Send the caller a notice, in order with what the task has printed."""
    import json

    line = json.dumps([kind, content], default=repr, skipkeys=True)
    flush()
    with open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{NOTICE_MARK}{line}\n".encode())
