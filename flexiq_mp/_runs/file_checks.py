"""Compares the files that a node's results depend on with those that are there now."""

from __future__ import annotations

import functools
import os
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from flexiq_mp._formats.registry import outputs_of
from flexiq_mp._model.file_stamps import (
    EDIT,
    FOLDER,
    LISTING,
    MISSING,
    MOVED_FOLDER,
    OUTPUT,
    TREE,
    UNREAD_FOLDER,
    FileScope,
    Stamp,
    Write,
    encode_entries,
    is_within,
    parents,
    stamp_of,
)
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import NodeKind, Role, StoredSpan
from flexiq_mp._platform import FILE_CLOCK_LAG_NS
from flexiq_mp._store import blocks, file_notes, kept, queries
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction

_MAX_CACHED_NOTES = 50_000
_MAX_CACHED_FOLDERS = 1_024
_offset = itemgetter(0)


class SharedChange(NamedTuple):
    """A change to a shared file or folder."""

    path: str
    phrase: str  # such as "the file /x/config.json changed"
    is_by_run: bool  # Another step of this run wrote it.


class _Writes:
    """The files that some nodes wrote, moved or deleted."""

    def __init__(self, scope: FileScope, writes: Iterable[Write]) -> None:
        self._outputs: set[str] = set()
        self._moved: dict[str, bool] = {}  # whether a folder was put there, and not taken away
        self._edits: defaultdict[str, list[Write]] = defaultdict(list)
        # By folder: the sessions that left it unread, with their ends.
        self._unread: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for write in sorted(writes, key=attrgetter("session", "noted_at")):
            path = scope.absolute(write.path)
            if write.kind == EDIT:
                self._edits[path].append(write)
            elif write.kind == UNREAD_FOLDER:
                self._unread[path][write.session] = write.noted_at
            elif write.kind == MOVED_FOLDER:
                self._moved[path] = _after(write) != MISSING
            else:
                self._outputs.add(path)

    def may_have_made(self, folder: str, old: Stamp, now: Stamp) -> bool:
        """Tell whether a file appeared in an unread folder while the node's items were running."""
        sessions = self._unread.get(folder, {}).items()
        return all(
            any(start - FILE_CLOCK_LAG_NS <= stamp[1] <= end for start, end in sessions)
            for stamp in (old, now)
            if stamp != MISSING
        )

    def touched(self, path: str) -> bool:
        return path in self._edits or self.explain(path, MISSING)

    def explain(self, path: str, now: Stamp, old: Stamp | None = None, session: int = 0) -> bool:
        """Tell whether these writes led to the stamp `now`, from one noted in that session."""
        if path in self._outputs:
            return True
        for each in (path, *parents(path)) if self._moved else ():
            if each in self._moved and (now == MISSING or self._moved[each]):
                return True
        state = old
        for number, group in groupby(self._edits.get(path, ()), attrgetter("session")):
            if number >= session:
                edits = list(group)
                first = min(edits, key=attrgetter("time_before"))
                if number > session and state not in (None, (first.size_before, first.time_before)):
                    return False  # Somebody else had changed it before this session did.
                state = _after(edits[-1])
        return state == now


def _after(write: Write) -> Stamp:
    return write.size_after, write.time_after


class FileCheck:
    """Tells which of a node's results are stale, and which of its shared files have changed.

    Relative paths are resolved against `cwd`, by default the stored run's. One thread at a time
    may use it, outside any transaction. `gone` counts the items asked about that keep their
    results although one of their own files has gone.

    A workflow's `reduce` stores its files as shared among its fold tasks. They count as its own.
    """

    def __init__(self, store: Store, run: int, node: int, cwd: str | None = None) -> None:
        self.gone = 0
        self._store, self._run, self._node = store, run, node
        self._settings = store.read(file_notes.settings, run)
        self._scope = FileScope(cwd or self._settings["cwd"], store.path or "")
        self._has_notes = store.read(file_notes.has_notes, node)
        self._is_reduce = store.read(queries.plan_of, node).kind is NodeKind.REDUCE
        self._notes: dict[int, tuple[int, list[list[Any]]]] = {}
        self._cached_notes = 0
        self._folder_changes: dict[tuple[str, Stamp, int], list[str]] = {}

    def stale(self, spans: Sequence[StoredSpan], *, has_left: bool = False) -> list[int]:
        """Return the indices whose own files have changed, in order.

        With `has_left`, for items that return to the input, also those that wrote a file.
        """
        found = [0] if spans and self._has_stale_totals() else []
        for start, stop, origin, parcel in spans if self._has_notes else ():
            session, notes = self._notes_of(parcel)
            low = bisect_left(notes, start - origin, key=_offset)
            for note in notes[low : bisect_left(notes, stop - origin, low, key=_offset)]:
                if (has_left and note[1]) or self._is_stale(note, session):
                    found.append(origin + note[0])
        return sorted(set(found))

    def stale_results(self, stop: int = sys.maxsize) -> tuple[list[int], list[int]]:
        """Return the items before `stop` that are newly stale, and those that still are."""
        if self._has_stale_totals():  # even if the step has no result yet
            return [0], []
        first = IndexSet([(0, stop)])
        live = kept.within(self._store.read(blocks.spans, self._node, Role.RESULTS), first)
        aside = kept.within(self._store.read(blocks.spans, self._node, Role.STALE), first)
        aside = kept.without(aside, IndexSet(span[:2] for span in live)) if aside else []
        return self.stale(live), self.stale(aside)

    def changed_shared(self) -> list[SharedChange]:
        found = {}
        for _, path, old, changed in () if self._is_reduce else self._shared_changes():
            if not self._is_own(path) and (changed := [*self._not_own(changed, old)]):
                is_by_run = all(map(self._others_writes.touched, changed))
                found[path] = SharedChange(path, _describe(path, old, changed), is_by_run)
        return [found[path] for path in sorted(found)]

    def accept_shared(self) -> None:
        """Record the present stamps of the shared files that have changed."""
        old_paths, rows, folders = [], [], []
        for spelled, path, old, _ in self._shared_changes():
            stamp = stamp_of(path)
            if stamp == FOLDER:
                kind = TREE if old[0] == TREE else LISTING
                folders.append(encode_entries(self._scope.entries(path, kind)))
                stamp = kind, folders[-1][0]
            old_paths.append(spelled)
            rows.append((path if os.path.isabs(spelled) else spelled, *stamp))

        def record(tx: Transaction) -> None:
            file_notes.replace_shared(tx, self._node, self._scope.cwd, old_paths, rows)
            file_notes.save_folders(tx, self._node, folders)

        if rows:
            self._store.write(record)

    def _has_stale_totals(self) -> bool:
        changes = self._shared_changes() if self._is_reduce else ()
        return any(stamp_of(path) != MISSING for _, path, _, _ in changes)

    def _notes_of(self, parcel: int) -> tuple[int, list[list[Any]]]:
        if parcel not in self._notes:
            while self._cached_notes > _MAX_CACHED_NOTES:
                self._cached_notes -= 1 + len(self._notes.pop(next(iter(self._notes)))[1])
            self._notes[parcel] = self._store.read(file_notes.notes_of, parcel)
            self._cached_notes += 1 + len(self._notes[parcel][1])
        return self._notes[parcel]

    def _is_stale(self, note: list[Any], session: int) -> bool:
        is_gone = False
        for at in range(2, len(note), 3):
            path, old = self._scope.absolute(note[at]), (note[at + 1], note[at + 2])
            now = stamp_of(path)
            if now != old and self._changes(path, old, now, session):
                if now != MISSING:
                    return True
                is_gone = True
        self.gone += is_gone
        return False

    def _changes(self, path: str, old: Stamp, now: Stamp, session: int = 0) -> list[str]:
        """Return the path, or those in its folder, that changed other than by the node's writes."""
        if now != FOLDER or old[0] not in (TREE, LISTING):
            return [] if self._writes.explain(path, now, old, session) else [path]
        if (key := (path, old, session)) not in self._folder_changes:
            if len(self._folder_changes) >= _MAX_CACHED_FOLDERS:
                self._folder_changes.clear()
            before = self._store.read(file_notes.entries_of, self._node, old[1])
            after = self._scope.entries(path, old[0])
            changed = []
            for name in sorted({name for name, _ in before.items() ^ after.items()}):
                each = self._scope.absolute(os.path.join(path, name))
                was = before.get(name, MISSING) if old[0] == TREE else None
                present = stamp_of(each)
                # An output folder that all items name is filled after most of them have ended.
                is_output = (
                    was is not None
                    and self._writes.may_have_made(path, was, present)
                    and self._own_paths[1][path] > 1
                )
                if not (is_output or self._writes.explain(each, present, was, session)):
                    changed.append(each)
            self._folder_changes[key] = changed
        return self._folder_changes[key]

    def _shared_changes(self) -> Iterator[tuple[str, str, Stamp, list[str]]]:
        """Yield each changed shared path as stored and as absolute, its stamp, and what changed."""
        has_moved = functools.cache(lambda cwd: cwd != self._scope.cwd and not os.path.isdir(cwd))
        for spelled, old, cwd in self._store.read(file_notes.shared_of, self._node):
            path = self._scope.absolute(spelled)
            if cwd and has_moved(cwd) and is_within(spelled, cwd):
                path = self._scope.absolute(f".{spelled[len(cwd) :]}")
            if (now := stamp_of(path)) != old and (changed := self._changes(path, old, now)):
                yield spelled, path, old, changed

    def _not_own(self, paths: list[str], folder_stamp: Stamp) -> Iterable[str]:
        # A listing depends on its names, whoever's they are.
        return paths if folder_stamp[0] == LISTING else (p for p in paths if not self._is_own(p))

    def _is_own(self, path: str) -> bool:
        files, folders = self._own_paths
        return path in files or not folders.keys().isdisjoint(parents(path))

    @functools.cached_property
    def _own_paths(self) -> tuple[set[str], Counter[str]]:
        """All items' own paths, and how many items name each of the folders among them."""
        files, folders = set(), Counter[str]()
        for parcel in self._store.read(file_notes.noted_parcels, self._node):
            for note in self._notes_of(parcel)[1]:
                for spelled, size in zip(note[2::3], note[3::3], strict=True):
                    files.add(path := self._scope.absolute(spelled))
                    if size == TREE:
                        folders[path] += 1
        return files, folders

    @functools.cached_property
    def _writes(self) -> _Writes:
        writes = self._store.read(file_notes.writes_of, self._run, self._node)
        writes += [Write(path, OUTPUT) for path in outputs_of(self._settings)]
        return _Writes(self._scope, writes)

    @functools.cached_property
    def _others_writes(self) -> _Writes:
        writes = self._store.read(file_notes.writes_of, self._run, self._node, by_others=True)
        return _Writes(self._scope, writes)


def _describe(path: str, old: Stamp, changed: list[str]) -> str:
    is_folder_content, path = changed != [path], _with_case(path)
    if is_folder_content:
        return f"the folder {path} changed ({os.path.relpath(_with_case(changed[0]), path)})"
    noun = "folder" if old[0] in (TREE, LISTING) or os.path.isdir(path) else "file"
    verb = "has appeared" if old == MISSING else "changed" if os.path.exists(path) else "has gone"
    return f"the {noun} {path} {verb}"


def _with_case(path: str) -> str:
    """Give a path its capitals back. On Windows paths are compared in lower case."""
    real = os.path.realpath(path)
    return real if os.path.normcase(real) == path else path
