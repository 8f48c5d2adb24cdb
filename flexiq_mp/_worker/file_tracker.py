"""Notes the files that a node's items use, in the form that `_store.file_notes` reads."""

from __future__ import annotations

import contextlib
import hashlib  # noqa: F401  Imported later, under the lock, it could deadlock with a task's import.
import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from flexiq_mp._ipc.messages import FileTracking, TaskSpec
from flexiq_mp._model.file_stamps import (
    EDIT,
    FOLDER,
    LISTING,
    MISSING,
    MOVED_FOLDER,
    OUTPUT,
    TREE,
    UNREAD_FOLDER,
    Entries,
    FileScope,
    Stamp,
    Write,
    encode_entries,
    is_within,
    parents,
    stamp_of,
)
from flexiq_mp._model.payloads import Block
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._worker import file_events
from flexiq_mp._worker.call_shapes import finished
from flexiq_mp._worker.file_caches import CacheWatch, Read
from flexiq_mp._worker.named_paths import (
    Named,
    arguments_of,
    may_name_paths,
    paths_in,
    shared_paths,
)
from flexiq_mp._worker.write_journal import WriteJournal

_LOADING = -1  # the index while no item runs
_MAX_REMEMBERED = 100_000
_MAX_ENTRIES_TO_COMPARE = 2_000  # around each subprocess


class _Uses:
    """What one item has done with files so far. The keys are absolute paths."""

    __slots__ = ("folders", "index", "named", "opened", "reads", "writes", "wrote")

    def __init__(self, index: int) -> None:
        self.index = index
        self.named: dict[
            str, tuple[str, bool]
        ] = {}  # its spelling, and whether it is surely a path
        # By path and whether it was listed: its spelling, and the function that read it.
        self.reads: dict[tuple[str, bool], tuple[str, CodeType | None]] = {}
        # Its spelling, the kind of write, the stamp from before, and whether it surely happened.
        self.writes: dict[str, tuple[str, int, Stamp, bool]] = {}
        self.folders: dict[str, Entries] | None = None  # as they were before its first subprocess
        self.opened: set[str] = set()  # also those that are no `reads`, being named or known
        self.wrote = False


class FileTracker:
    """Tracks the files of one node in one worker. See `file_events.Listener`.

    An item that names no path runs unwrapped: its notes are completed at the next item's first
    event, or when its result is packed. Any thread may call the methods.
    """

    def __init__(self, spec: TaskSpec, tracking: FileTracking) -> None:
        self.position: Callable[[], int] = lambda: _LOADING
        self.mapped: Mapping[str, int] = {}  # see `DefinitionRegistry.mapped`
        self.caches = CacheWatch(spec.job)
        self._is_step = spec.kind in ("step", "fan_in", "reduce")
        self._is_fold = spec.kind == "fold"  # Its totals are replaced, so no file is their own.
        self._is_starmap = spec.kind == "starmap"
        self._probes_items = not (self._is_step or spec.wrapper)
        self._journal = WriteJournal(tracking.journal)
        self._scope = FileScope(tracking.cwd or os.getcwd(), tracking.store)
        self._session = tracking.session
        self._is_local = bool(tracking.cwd)
        self._may_have_moved = False
        self._lock = threading.RLock()
        self._is_busy = False  # Our own work raises events too.
        self._uses: _Uses | None = None
        self._notes: list[list[Any]] = []  # [index, wrote, path, *stamp, path, *stamp, ...]
        self._known_reads: set[tuple[str, bool]] = set()
        self._known_outputs: set[str] = set()
        self._known_folders: dict[tuple[str, int], tuple[Stamp, int]] = {}  # with their sizes
        self._from_caches: list[Any] = []  # for each attempt of a step: paths and stamps
        # For the next payload.
        self._shared: list[list[Any]] = []
        self._writes: list[Write] = []
        self._folders: list[tuple[int, str]] = []
        self._share_named(tracking.shared)

    @contextlib.contextmanager
    def tracking(self, position: Callable[[], int] = lambda: _LOADING) -> Iterator[None]:
        """Listen during the block. `position` gives the index of the item that is running."""
        self.position, self._may_have_moved = position, True
        self._notes.clear()  # Any that are left are of attempts that failed.
        try:
            with file_events.listening(self):
                with contextlib.suppress(OSError):
                    self._may_have_moved = os.getcwd() != self._scope.cwd
                yield
        finally:
            with self._lock:
                self._end_item()
                self.position = lambda: _LOADING
                self._journal.close()

    def wrap(self, call: Callable[[Any], Any], items: Sequence[Any]) -> Callable[[Any], Any]:
        """Return the function to call on these items, which is `call` if none can name a path."""
        is_starmap = self._is_starmap
        if not (self._probes_items and self._may_name_paths(items)):
            return call

        def tracked(item: Any) -> Any:
            self.name_paths_in(arguments_of(item) if is_starmap else (item,))
            value = finished(call(item))
            with self._lock:
                self._end_item()
            return value

        return tracked

    @contextlib.contextmanager
    def group(self, pieces: Sequence[Sequence[Any]]) -> Iterator[None]:
        """Track one call on many items. Each owns what it names, and all own the rest."""
        named = [
            paths_in(arguments_of(item) if self._is_starmap else (item,)) if may_name else {}
            for items in pieces
            for may_name in [items.may_name_files if is_packed(items) else self._probes_items]
            for item in (items if may_name else range(len(items)))
        ]
        for each in filter(None, named):
            self._name(each)
        yield
        with self._lock:
            self._end_item()
            if not self._notes or self._notes[-1][0] != (first := self.position()):
                return
            _, wrote, *fields = self._notes.pop()
            starts = range(0, len(fields), 3)
            stamps = {self._scope.absolute(fields[at]): fields[at : at + 3] for at in starts}
            owned = [{self._resolve(spelled)[1] for spelled in each} for each in named]
            common = stamps.keys() - set().union(*owned)
            for index, own in enumerate(owned, first):
                note = [field for path in own | common for field in stamps.get(path, ())]
                if note or wrote:
                    self._notes.append([index, wrote, *note])

    def name_paths_in(self, arguments: Iterable[Any]) -> None:
        """Make the paths among these arguments the running item's own."""
        self._name(paths_in(arguments))

    def share_paths_in(self, arguments: Iterable[Any]) -> None:
        """Make the paths among these arguments, which all items get, shared files."""
        self._share_named(shared_paths(arguments))

    def share_paths_in_values(self, values: Sequence[Any]) -> None:
        """Make shared files of the paths among some of the values that a `reduce` folds."""
        if self._may_name_paths(values):
            self.share_paths_in(values)

    def inherit(self, reads: Mapping[Read, Stamp]) -> None:
        """Make the node depend on files that were read before it began."""
        self.caches.inherit(
            {read: at for read, at in reads.items() if self._scope.counts(read.path)}
        )

    def _may_name_paths(self, items: Sequence[Any]) -> bool:
        with self._lock:
            self._is_busy = True
            try:
                return may_name_paths(items, are_arguments=self._is_starmap)
            finally:
                self._is_busy = False

    def _name(self, named: Named) -> None:
        with self._lock:
            own = self._current().named
            for spelled, is_sure in named.items():
                spelled, path = self._resolve(spelled)
                if is_sure or path not in own:
                    own[path] = spelled, is_sure

    def on_failure(self, error: BaseException) -> None:
        """Forget the reads that the error passed through, so that repairing a file is no change.

        What a function read and returned stays, since a cache may give it to later items.
        """
        failed = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        with self._lock:
            if (uses := self._uses) and uses.index == self.position():
                uses.named.clear()
                uses.reads = {
                    key: (spelled, code)
                    for key, (spelled, code) in uses.reads.items()
                    if code and (code not in failed or file_events.assigns_globals(code))
                }
                self._end_item()

    def annotate(self, block: Block) -> Block:
        """Add its items' notes to a new block of results, with all that is new about the node."""
        with self._lock:
            if self._uses and self._uses.index < block.stop:
                self._end_item()
            self._note_mapped()
            if not self._is_step:
                self._shared += self._inherited_reads()
            notes = [note for note in self._notes if block.start <= note[0] < block.stop]
            self._notes = [note for note in self._notes if note[0] >= block.stop]
            news = self._shared, self._writes, self._folders
            if not (notes or any(news)):
                return block
            self._shared, self._writes, self._folders = [], [], []
        for note in notes:
            note[0] -= block.origin
        cwd = self._scope.cwd if self._is_local else ""
        parts = notes and (self._session, notes), any(news) and (cwd, *news)
        text = "\n".join(json.dumps(each, separators=(",", ":")) if each else "" for each in parts)
        return block._replace(payload=block.payload._replace(files=text.encode()))

    def on_read(self, path: str, is_listing: bool = False) -> None:
        with self._lock:
            if self._is_busy or not path:
                return
            uses, (spelled, path) = self._current(), self._resolve(path)
            key = path, is_listing
            uses.opened.add(path)
            if path in uses.named:
                uses.named[path] = uses.named[path][0], True
            elif (
                key not in self._known_reads
                and key not in uses.reads
                and self._scope.counts(path)
                and not _is_below(path, uses.named)
                and (origin := file_events.origin_of(path, is_listing=is_listing))
            ):
                uses.reads[key] = spelled, origin.frames[0].f_code if origin.frames else None
                read = Read(spelled, path, is_listing, self._scope.cwd)
                self.caches.on_read(read, origin.frames, is_initializer=origin.is_initializer)

    def on_list(self, path: str) -> None:
        self.on_read(path, is_listing=True)

    def on_write(self, path: str, appends: bool = False, removes: bool = False) -> None:
        with self._lock:
            if self._is_busy or not path:
                return
            uses, (spelled, path) = self._current(), self._resolve(path)
            if not self._scope.counts(path):
                return
            if path in self._known_outputs and not removes:
                uses.wrote = True
            elif not file_events.origin_of(path):
                # A library's cache is no work of the item, but must not change a listing.
                if not os.path.isdir(path) and path not in map(self._scope.absolute, self.mapped):
                    self._record([Write(spelled, OUTPUT, noted_at=time.time_ns())])
            else:
                is_log = appends and (
                    self._is_step or any(map(os.path.exists, uses.named.keys() - {path}))
                )
                kind = MOVED_FOLDER if removes else OUTPUT if is_log else EDIT
                self._expect_write(uses, spelled, path, kind, is_sure=True)

    def on_spawn(self, words: list[str]) -> None:
        with self._lock:
            if self._is_busy:
                return
            uses = self._current()
            named = [(spelled, path) for path, (spelled, _) in uses.named.items()]
            if uses.folders is None:
                uses.folders = {
                    path: self._read_folder(path, TREE)
                    for _, path in named
                    if os.path.isdir(path)
                    and self._known_folders.get((path, TREE), (0, 0))[1] < _MAX_ENTRIES_TO_COMPARE
                }
            for spelled, path in [*named, *map(self._resolve, words)]:
                if self._scope.counts(path) and not os.path.isdir(path):
                    self._expect_write(uses, spelled, path, EDIT, is_sure=False)

    def on_chdir(self) -> None:
        self._may_have_moved = True

    def on_dependency(self, path: str) -> None:
        if self._is_fold or self.position() == _LOADING:
            self._share_named([path])
        else:
            with self._lock:
                self._name({path: True})
                # A declared folder is an input, so no file that appears in it passes for an output.
                self._current().opened.add(self._resolve(path)[1])

    def _current(self) -> _Uses:
        index, uses = self.position(), self._uses
        if uses is None or uses.index != index:
            self._end_item()
            self._uses = uses = _Uses(index)
        return uses

    def _resolve(self, spelled: str) -> tuple[str, str]:
        """Return a path as it is to be stored, and as an absolute one."""
        if self._may_have_moved and (cwd := os.getcwd()) != self._scope.cwd:
            spelled = os.path.join(cwd, spelled)
        return spelled, self._scope.absolute(spelled)

    def _expect_write(
        self, uses: _Uses, spelled: str, path: str, kind: int, *, is_sure: bool
    ) -> None:
        """Note a write ahead of time, so that it is known even if this process is killed."""
        if path in uses.writes:
            spelled, kind, before, was_sure = uses.writes[path]
            uses.writes[path] = spelled, kind, before, is_sure or was_sure
            return
        before = stamp_of(path)
        is_input = (
            path in uses.named
            or _is_below(path, uses.named)
            or (self._is_step and (path, False) in uses.reads)
        )
        if kind == MOVED_FOLDER and before != FOLDER:
            kind = EDIT
        if kind == EDIT and (before == MISSING or not is_input):
            kind = OUTPUT
        uses.writes[path] = spelled, kind, before, is_sure
        self._journal.append([self._write(spelled, kind, before)])

    def _end_item(self) -> None:
        """Take the stamps of the item that ran last, if it used any file."""
        uses, self._uses = self._uses, None
        if uses is None:
            return
        if uses.reads:
            self.caches.after_item()
        if uses.writes or uses.folders:
            self._confirm_writes(uses)
        note: list[Any] = [uses.index, int(uses.wrote)]
        for path, (spelled, is_sure) in uses.named.items():
            stamp = stamp_of(path)
            if (is_sure or stamp != MISSING) and self._scope.counts(path):
                if stamp == FOLDER:
                    stamp = self._folder_stamp(path, TREE)
                    if not any(is_within(each, path) for each in uses.opened):
                        now = time.time_ns()
                        self._record([Write(spelled, UNREAD_FOLDER, self._session, noted_at=now)])
                note += spelled, *stamp
        for key, (spelled, _) in uses.reads.items():
            path, is_listing = key
            if path in uses.named:
                continue
            stamp = stamp_of(path)
            if is_listing and stamp == FOLDER:
                stamp = self._folder_stamp(path, LISTING)
            if self._is_step and uses.index != _LOADING:
                note += spelled, *stamp
            else:
                _bounded(self._known_reads).add(key)
                self._shared.append([spelled, *stamp])
        if self._is_step and uses.index != _LOADING:
            self._from_caches += [field for read in self._inherited_reads() for field in read]
            note += self._from_caches
        if uses.index != _LOADING and (uses.wrote or len(note) > 2):
            self._notes.append(note)

    def _inherited_reads(self) -> Iterator[list[Any]]:
        """Yield the path and stamp of each file that the node has got from a cache."""
        for (spelled, path, is_listing, cwd), stamp in self.caches.take_inherited().items():
            if stamp[0] == FOLDER[0]:
                stamp = self._folder_stamp(path, LISTING) if is_listing else FOLDER
            elif stamp[0] == TREE:
                stamp = self._folder_stamp(path, TREE)
            yield [spelled if cwd == self._scope.cwd else path, *stamp]

    def _confirm_writes(self, uses: _Uses) -> None:
        for folder, old in (uses.folders or {}).items():
            new = self._read_folder(folder, TREE)
            for name in {name for name, _ in old.items() ^ new.items()}:
                path = self._scope.absolute(os.path.join(folder, name))
                before = old.get(name, MISSING)
                kind = OUTPUT if before == MISSING else EDIT
                uses.writes.setdefault(path, (path, kind, before, False))
        done: list[Write | str] = []
        for path, (spelled, kind, before, is_sure) in uses.writes.items():
            now, stamp = time.time_ns(), stamp_of(path)
            if stamp == before and not is_sure:
                done.append(spelled)
                continue
            done.append(self._write(spelled, kind, before, stamp, now))
            if path in uses.named:
                uses.named[path] = uses.named[path][0], True
            if (before, stamp) not in ((MISSING, MISSING), (FOLDER, FOLDER)):  # or it was temporary
                uses.wrote = True
                if kind == OUTPUT:
                    _bounded(self._known_outputs).add(path)
        self._record(done)

    def _write(
        self, spelled: str, kind: int, before: Stamp, after: Stamp = MISSING, noted_at: int = 0
    ) -> Write:
        return Write(spelled, kind, self._session if kind == EDIT else 0, *before, *after, noted_at)

    def _record(self, writes: list[Write | str]) -> None:
        self._journal.append(writes)
        self._writes += [write for write in writes if isinstance(write, Write)]

    def _note_mapped(self) -> None:
        """A writable memmap is a shared file, until a new time shows that tasks write to it."""
        for spelled, modified_ns in list(self.mapped.items()):
            path = self._scope.absolute(spelled)
            if path in self._known_outputs or not self._scope.counts(path):
                continue
            if (stamp := stamp_of(path))[1] != modified_ns:
                self._known_outputs.add(path)
                self._record([Write(path, OUTPUT, noted_at=time.time_ns())])
            elif (path, False) not in self._known_reads:
                self._known_reads.add((path, False))
                self._shared.append([path, *stamp])

    def _share_named(self, paths: Iterable[str]) -> None:
        for spelled in paths:
            path = self._scope.absolute(spelled)
            if self._scope.counts(path):
                stamp = stamp_of(path)
                stamp = self._folder_stamp(path, TREE) if stamp == FOLDER else stamp
                self._shared.append([spelled, *stamp])

    def _folder_stamp(self, path: str, kind: int) -> Stamp:
        """Return a folder's stamp. It is read only once, however many items name it."""
        if (path, kind) not in self._known_folders:
            entries = self._read_folder(path, kind)
            digest, text = encode_entries(entries)
            self._folders.append((digest, text))
            _bounded(self._known_folders)[path, kind] = (kind, digest), len(entries)
        return self._known_folders[path, kind][0]

    def _read_folder(self, path: str, kind: int) -> Entries:
        self._is_busy = True
        try:
            return self._scope.entries(path, kind)
        finally:
            self._is_busy = False


def _is_below(path: str, folders: Any) -> bool:
    return bool(folders) and not folders.keys().isdisjoint(parents(path))


def _bounded(known: Any) -> Any:
    """Empty a collection that has grown too large. What it held is merely noted again."""
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    return known
