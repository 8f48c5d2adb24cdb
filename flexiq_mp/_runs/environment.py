"""Reads the caller's directory, path, environment variables and logging, for its workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from flexiq_mp._ipc.messages import DEFAULT_LOGS, CallerEnvironment, LogSettings
from flexiq_mp._world import settings as world_settings
from flexiq_mp._world.settings import CACHED_RESULTS, CACHED_RESULTS_FACT, LOCAL_TABLE, changes_in
from flexiq_mp.errors import FlexiqError

_latest = CallerEnvironment()


def current_settings() -> dict[str, Any]:
    """What a run records, so that another process can carry it on."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise FlexiqError("the working directory has been deleted; change to another") from None
    return {"cwd": cwd, "path": [entry for entry in sys.path if isinstance(entry, str)]}


def current_environment(
    settings: Mapping[str, Any], *, is_own_call: bool = True
) -> CallerEnvironment:
    """A run's directory and path, with this process's environment, logging and other facts.

    While nothing changes this is one object, which is then not sent to a worker again.
    """
    global _latest
    facts = changes_in(LOCAL_TABLE)
    if CACHED_RESULTS:
        facts[CACHED_RESULTS_FACT] = dict(CACHED_RESULTS)
    if world_settings.LIBRARY_VALUES:
        earlier = {} if is_own_call else world_settings.EARLIER_LIBRARY_VALUES
        facts[world_settings.LIBRARY_VALUES_FACT] = earlier | world_settings.LIBRARY_VALUES
    if not is_own_call:  # The run's modules are not to read this command line.
        facts["process"] = {k: v for k, v in facts["process"].items() if k != "argv"}
    environment, logs = world_settings.current_environment(), _log_settings()
    context = CallerEnvironment(
        settings["cwd"], settings["path"], environment, logs, facts, is_own_call
    )
    _latest = context = _latest if context == _latest else context
    return context


def _log_settings() -> LogSettings:
    if "logging" not in sys.modules:  # It is slow to import, and loguru imports it too.
        return DEFAULT_LOGS
    import logging

    from flexiq_mp._worker.capture import handler_identity, loguru_settings

    known = list(logging.root.manager.loggerDict.values())
    loggers = [logging.root, *[each for each in known if isinstance(each, logging.Logger)]]
    return LogSettings(
        {logger.name: logger.level for logger in loggers if logger.level},
        frozenset([handler_identity(each, one) for each in loggers for one in each.handlers]),
        loguru_settings(),
    )
