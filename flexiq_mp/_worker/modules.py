"""Imports the user's modules from the source that the caller sent, and notices stale ones."""

from __future__ import annotations

import linecache
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from flexiq_mp._pickling.origins import user_file
from flexiq_mp._platform import change_time_ns
from flexiq_mp._world.parts import ModuleSource

_FILE_CLOCK_SLACK_NS = 20_000_000
_Stamp = tuple[int, int, int] | None
_UNKNOWN: _Stamp = 0, 0, 0  # equal to no file's


def _stamp(path: str) -> _Stamp:
    """What changes when a file does, or None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return change_time_ns(path, status), status.st_size, status.st_ino


def _holds(path: str, text: bytes) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read() == text
    except OSError:
        return False


class Modules:
    """A finder for the current run's modules. `around_import` is entered while one's code runs."""

    def __init__(
        self, around_import: Callable[[str, ModuleSource], AbstractContextManager[None]]
    ) -> None:
        self.around_import = around_import
        self.imported: dict[str, ModuleSource] = {}
        self._sources: Mapping[str, ModuleSource] = {}
        self._shares_files = True
        self._stamps: dict[str, tuple[str, _Stamp]] = {}
        self._own = frozenset(sys.modules)
        self._known = set(sys.modules)
        self._looked_at = time.time_ns()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def adopt(
        self, sources: Mapping[str, ModuleSource], *, shares_files: bool, has_moved: bool
    ) -> bool:
        """Import from these sources from now on. False if a module that is loaded differs."""
        self._sources, self._shares_files = sources, shares_files
        for name, source in sources.items():
            if source.path and name in sys.modules and name not in self._own:
                known = self.imported.get(name)
                if known[:2] != source[:2] if known else not self._is_from_file(name, source):
                    return False
        others = {name: each for name, each in self._stamps.items() if name not in sources}
        return not any(
            _stamp(path) != stamp or (has_moved and _would_import_another(name, path))
            for name, (path, stamp) in others.items()
        )

    def note_imports(self) -> None:
        """Record the state of the files that were imported since the last call."""
        if len(sys.modules) != len(self._known):
            for name in sys.modules.keys() - self._known:
                if path := user_file(sys.modules.get(name)):
                    self._stamps[name] = path, self._stamp_as_imported(name, path)
            self._known = set(sys.modules)
        self._looked_at = time.time_ns()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        origin, folders = source.path, source.search_path
        if not (self._shares_files and origin) and (own := PathFinder.find_spec(name, path)):
            if not origin:
                return own
            # Another machine's copy has the package's data files and compiled parts beside it.
            origin = own.origin or origin
            folders = folders and list(own.submodule_search_locations or folders)
        spec = ModuleSpec(name, _SentSourceLoader(name, origin, source, self) if origin else None)
        spec.submodule_search_locations = None if folders is None else list(folders)
        if origin:
            spec.origin, spec.has_location = origin, True
        return spec

    def _is_from_file(self, name: str, source: ModuleSource) -> bool:
        known = self._stamps.get(name)
        return known == (source.path, _stamp(source.path)) and _holds(source.path, source.text)

    def _stamp_as_imported(self, name: str, path: str) -> _Stamp:
        """The file's stamp, or `_UNKNOWN` if the module may have come from other text."""
        stamp = _stamp(path)
        if source := self.imported.get(name):
            return stamp if stamp is None or _holds(path, source.text) else _UNKNOWN
        # A file that changed since the last look may have been imported before that.
        if stamp and self._looked_at - _FILE_CLOCK_SLACK_NS <= stamp[0] <= time.time_ns():
            return _UNKNOWN
        return stamp


def _would_import_another(name: str, path: str) -> bool:
    return "." not in name and getattr(PathFinder.find_spec(name), "origin", None) != path


class _SentSourceLoader(SourceFileLoader):
    """Loads a module from the text that the caller sent, whatever its file holds."""

    def __init__(self, name: str, path: str, source: ModuleSource, modules: Modules) -> None:
        super().__init__(name, path)
        self._source, self._modules = source, modules

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source.text, self.path)

    def exec_module(self, module: ModuleType) -> None:
        # For tracebacks and `inspect`. Without a time, the entry is never compared with the file.
        lines = (self.get_source(self.name) or "").splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source.text), None, lines, self.path
        self._modules.imported[self.name] = self._source
        with self._modules.around_import(self.name, self._source):
            super().exec_module(module)
