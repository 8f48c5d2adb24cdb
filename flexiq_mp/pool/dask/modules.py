"""Gets the user's own modules to a machine that does not have them.

A package travels whole, as its source files by relative path. A lone module is a package of one.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType

from flexiq_mp.parcels import Parcel
from flexiq_mp.payload.origins import is_user_file, user_modules
from flexiq_mp.pool.protocol import Job

Package = Mapping[str, bytes]

# A short string in a pickle or in marshalled code: a type code, a length, and then the text.
_SHORT_STRING = re.compile(rb"[\x8c\xda\xfazZ](?=(.)([\w.\x80-\xff]{1,255}))", re.DOTALL)
_SCANNED_BYTES = 256 << 10


class Luggage:
    """The packages that one job may import, found without running or unpickling anything."""

    def __init__(self, job: Job) -> None:
        context = job.spec.context
        self._path = [os.path.join(context.cwd or "", entry) for entry in context.path or ()]
        self.home = hash(tuple(self._path))
        self.packages: dict[str, Package] = {}  # by the file that it was found at
        self._job = job
        self._listings = [_listing(entry) for entry in self._path]
        self._seen = {"__main__"}  # A script's definitions travel by value.
        self._tasks: set[int] = set()
        self._definitions = 0
        self._imported: list[ModuleType] | None = None
        self._add_named_in([job.spec.initializer] if job.spec.initializer else [])

    def cover(self, task: int, function: Parcel) -> None:
        """A process that carries on another's run has imported nothing of it."""
        if (imported := user_modules()) is not self._imported:  # Futures' runs last.
            self._imported = imported
            self._add(module.__name__ for module in imported)
        if task not in self._tasks:
            self._tasks.add(task)
            self._add_named_in([function])
        definitions = self._job.definitions
        if self._definitions < len(definitions):
            self._add_named_in(parcel for _, parcel in definitions[self._definitions :])
            self._definitions = len(definitions)

    def _add_named_in(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            data = parcel.blob.map() if parcel.blob else parcel.data
            self._add(
                text[: length[0]].decode(errors="replace")
                for length, text in _SHORT_STRING.findall(data[:_SCANNED_BYTES])
                if length[0] <= len(text)
            )

    def _add(self, names: Iterable[str]) -> None:
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            # A function may capture many strings, and asking the import system for each is slow.
            top = name.partition(".")[0]
            if name not in self._seen and any(top in listing for listing in self._listings):
                self._seen.add(name)
                for source in self._pack(name).values():
                    waiting += _imports(source)

    def _pack(self, name: str) -> Package:
        """Add the package that holds this module, if it is new and the user's own."""
        folders, words = self._path, name.split(".")
        for depth, word in enumerate(words):
            spec = PathFinder.find_spec(word, folders) if word.isidentifier() else None
            if spec is None:
                break
            folders = list(spec.submodule_search_locations or ())
            if origin := spec.origin:  # Otherwise it is a namespace, which may be any folder.
                if origin in self.packages or not is_user_file(origin):
                    break
                self.packages[origin] = _read(Path(folders[0] if folders else origin), depth)
                return self.packages[origin]
        return {}


def _listing(folder: str) -> frozenset[str]:
    try:
        return _stems(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(maxsize=64)
def _stems(folder: str, modified: int) -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in os.listdir(folder))


def _read(top: Path, depth: int) -> Package:
    """Nothing of a package with compiled parts: its source would hide an installed copy."""
    paths = list(_files_in(top)) if top.is_dir() else [top]
    if any(path.name.endswith(tuple(EXTENSION_SUFFIXES)) for path in paths):
        return {}
    sources = [path for path in paths if path.suffix == ".py" and os.access(path, os.R_OK)]
    return {str(path.relative_to(top.parents[depth])): path.read_bytes() for path in sources}


def _files_in(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (Path(folder, name) for name in names)


@functools.lru_cache(maxsize=4096)
def _imports(source: bytes) -> Sequence[str]:
    """The absolute imports, also those inside functions."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ()  # The worker that imports it will say so.
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


class Mirror:
    """The copies on a Dask worker, in its scratch folder, which Dask clears after a crash."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._homes: dict[int, str] = {}

    def update(self, home: int, packages: Iterable[Package]) -> str:
        """The folder to import from. A warm worker notices a changed file there as anywhere."""
        if home not in self._homes:
            self._homes[home] = tempfile.mkdtemp(prefix="flexiq-mp-", dir=self._scratch)
        folder = self._homes[home]
        for package in packages:
            if sum(_write(Path(folder, name), source) for name, source in package.items()):
                _link_data_files(folder, package)
        return folder

    def remove(self) -> None:
        for folder in self._homes.values():
            shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, source: bytes) -> bool:
    """False if the file is so already."""
    if path.is_file() and path.read_bytes() == source:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")  # Another run's worker may be importing it.
    draft.write_bytes(source)
    draft.replace(path)
    # Cached bytecode counts as fresh if the size and the second of the edit are the same.
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    return True


def _link_data_files(folder: str, package: Package) -> None:
    """Our copy hides the one that this machine may have, and must not hide its data too."""
    top = os.path.commonpath([os.path.dirname(name) for name in package])
    for entry in map(os.path.abspath, sys.path if top else ()):
        for path in _files_in(Path(entry, top)):
            link = Path(folder, path.relative_to(entry))
            if path.suffix not in all_suffixes() and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
