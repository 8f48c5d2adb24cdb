"""Keeps a warm worker's directory, path, environment and modules in step with the caller's."""

from __future__ import annotations

import os
import sys
import time
from importlib import invalidate_caches
from importlib.machinery import PathFinder

from flexiq_mp.channel.messages import THREAD_LIMITS, Context, with_thread_limits
from flexiq_mp.payload.origins import user_file

_FILE_CLOCK_SLACK_NS = 20_000_000


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


class Surroundings:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._context = Context()
        self._stamps: dict[str, tuple[str, tuple[int, int, int] | None]] = {}
        self._known = set(sys.modules)
        self._looked_at = time.time_ns()
        self._is_used = False

    def enter(self, context: Context) -> bool:
        """Adopt a run's context. False if only a new process could."""
        before, self._context = self._context, context
        is_used, self._is_used = self._is_used, True
        limits = [os.environ.get(name) for name in THREAD_LIMITS]
        if context.environment is not None and context.environment != before.environment:
            self._set_environment(with_thread_limits(context.environment, self._threads))
        if context.cwd is not None:
            os.chdir(context.cwd)
        if context.path is not None:
            sys.path[:] = context.path
        moved = (context.cwd, context.path) != (before.cwd, before.path)
        if moved:
            invalidate_caches()
        return not is_used or not (
            limits != [os.environ.get(name) for name in THREAD_LIMITS]
            or any(_stamp(path) != stamp for path, stamp in self._stamps.values())
            or (moved and self._would_import_other_files())
        )

    def note_imports(self) -> None:
        """Record the state of the files that were imported since the last call."""
        if len(sys.modules) != len(self._known):
            for name in sys.modules.keys() - self._known:
                if path := user_file(sys.modules.get(name)):
                    self._stamps[name] = path, self._stamp_as_imported(path)
            self._known = set(sys.modules)
        self._looked_at = time.time_ns()

    def _stamp_as_imported(self, path: str) -> tuple[int, int, int] | None:
        stamp = _stamp(path)
        # A file that changed since the last look may have been imported before that.
        if stamp and self._looked_at - _FILE_CLOCK_SLACK_NS <= stamp[0] <= time.time_ns():
            return 0, 0, 0
        return stamp

    def _would_import_other_files(self) -> bool:
        for name, (path, _) in self._stamps.items():
            if "." not in name:
                spec = PathFinder.find_spec(name)
                if spec is None or spec.origin != path:
                    return True
        return False

    def _set_environment(self, wanted: dict[str, str]) -> None:
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        time.tzset()
