"""Opens a store, and runs functions in transactions on it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from flexiq_mp import _platform
from flexiq_mp._model.records import Change
from flexiq_mp._platform.sync import WeakBag
from flexiq_mp._store.blob_store import FileBlobStore, TempBlobStore
from flexiq_mp._store.locks import ConnectionLocks
from flexiq_mp._store.run_locks import RunLocks
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._store.unwritten import UnwrittenRun
from flexiq_mp.errors import OptionError, StoreError

if TYPE_CHECKING:
    import sqlite3  # A small call never opens its store, so what needs this is imported late.

    from flexiq_mp._store.checkpoints import Checkpointer

P = ParamSpec("P")
T = TypeVar("T")
StorePath = str | os.PathLike[str]

_BEGIN_READ, _BEGIN_WRITE = "BEGIN", "BEGIN IMMEDIATE"
_stores: WeakBag[Store] = WeakBag()


def default_path() -> str:
    return os.environ.get("FLEXIQ_MP_STORE") or os.path.join(".flexiq_mp", "store.db")


def checked_store_path(path: StorePath | None) -> str | None:
    """Check a store's path and resolve it, so that it means the same from any directory."""
    if path is not None and (not isinstance(path, str | os.PathLike) or path in ("", ":memory:")):
        raise OptionError(f"store must be the path of a file, or None, not {path!r}")
    return None if path is None else _platform.long_path(os.path.realpath(os.path.expanduser(path)))


def check_creatable(path: str) -> None:
    """Raise if a store is not there and plainly cannot be made. This creates nothing."""
    nearest = path
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if nearest == path:
        return
    if not os.path.isdir(nearest):
        raise StoreError(f"cannot create the store {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise StoreError(f"cannot create the store {path}: the folder {nearest} is read-only")


class StoreBusyError(StoreError):
    """The error for a write that gave up waiting for another connection's."""


class Store:
    """One connection to a store's database. Without a path, the store is private and temporary.

    Any thread may call `read` and `write`, and `lock` lets one in at a time. A temporary store,
    or a closed file, is opened when it is needed. `owners` has the locks that say which runs are
    claimed.
    """

    _open: Transaction | None = None
    _locks: ConnectionLocks | None = None

    def __init__(self, path: StorePath | None = None) -> None:
        self.lock = threading.RLock()
        self._checkpointer: Checkpointer | None = None
        self._refusal = ""  # why a temporary store can no longer be used
        self.is_swept = path is None  # whether leftover blob folders have been removed
        self.path = checked_store_path(path)
        self._blob_store = FileBlobStore(self.path) if self.path else TempBlobStore()
        self.owners = RunLocks()
        self.unwritten: dict[int, UnwrittenRun] = {}  # by key; the next transaction writes them
        _stores.add(self)
        if not self.path:
            return
        self.read(lambda _: None)  # Refuse the wrong file before putting anything beside it.
        try:
            self.owners = RunLocks.of(f"{self.path}-owners")
        except OSError as error:
            raise self._explain(error) from None

    @property
    def is_durable(self) -> bool:
        return self.path is not None

    @property
    def can_hold_runs(self) -> bool:
        """Whether a new run may stay `unwritten`. No other process reads a temporary store."""
        return not (self.path or self._refusal)

    @property
    def blob_folder(self) -> str:
        """Where any local process may write blobs that this store takes without a copy, or ""."""
        return self._blob_store.nearest_folder()

    def read(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(tx, ...)` in a transaction that sees the store at one moment."""
        return self._transact(_BEGIN_READ, lambda tx: work(tx, *args, **kwargs))

    def read_trusted(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Read without verifying checksums. This is for the owner of a run.

        Each payload of its run was either verified when the run was claimed, or written since.
        """

        def trusting(tx: Transaction) -> T:
            tx.verifies = False
            return work(tx, *args, **kwargs)

        return self._transact(_BEGIN_READ, trusting)

    def write(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(tx, ...)` in a transaction, and commit it.

        This waits for as long as another process is writing, and may call `work` more than once.
        """
        return self._transact(_BEGIN_WRITE, lambda tx: work(tx, *args, **kwargs))

    def write_unless(self, give_up: Callable[[], bool], work: Callable[[Transaction], T]) -> T:
        """Write, but raise `StoreBusyError` if the store is busy and `give_up()` is true."""
        return self._transact(_BEGIN_WRITE, work, give_up)

    def hold_changes(self, run: int, made: list[Change]) -> bool:
        """Add changes to an unwritten run. Return False if they need a transaction."""
        if run not in self.unwritten:
            return False
        with self.lock:
            return run in self.unwritten and self.unwritten[run].add_changes(made)

    def drop_unwritten(self, run: int) -> bool:
        """Forget an unwritten run. Return False if it needs a transaction to delete it."""
        with self.lock:
            held = self.unwritten.pop(run, None)
        return held is not None and not held.may_be_written

    def vacuum(self) -> None:
        """Give the space of deleted runs back to the file system."""
        self._transact("", self._vacuum)

    def close(self) -> None:
        """Close the file, which merges its WAL. A temporary store stays open until it is freed."""
        if self.is_durable:
            self._disconnect()
            self.owners.close_if_unused()

    def abandon(self) -> None:
        """Free all that a temporary store holds, for good."""
        with self.lock:
            self._refusal = "the temporary store was dropped, because its disk was full"
            self._blob_store = TempBlobStore()
            self.unwritten.clear()
            self._disconnect()

    # The default outlasts the module's globals at exit.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._open and is_finalizing():  # Even the builtins may have gone.
            self._open.connection.close()
        elif self._open:  # Ctrl-C may have cut `__init__` short.
            self._disconnect()

    def _disconnect(self) -> None:
        with self.lock:
            if tx := self._open:
                self._open = None
                self._close_connection(tx.connection)

    def _close_connection(self, connection: sqlite3.Connection) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer:
            checkpointer.stop()
            self._blob_store.sync()
        if self._locks:
            self._locks.close(connection.close)
        else:
            connection.close()

    def _transact(
        self,
        begin: str,
        work: Callable[[Transaction], T],
        give_up: Callable[[], bool] | None = None,
    ) -> T:
        """Run a transaction, again and again while the store is busy."""
        import sqlite3

        while True:
            with self.lock:
                try:
                    tx = self._open or self._connect()
                    tx.file_writes.clear()
                    if self._locks is None:
                        for key, held in self.unwritten.copy().items():
                            self._attempt(tx, _BEGIN_WRITE, held.write)
                            self.unwritten.pop(key, None)
                        return self._attempt(tx, begin, work)
                    self.owners.renew()
                    attempt = partial(self._attempt, tx, begin, work)
                    return self._locks.during(attempt, writes=begin != _BEGIN_READ)
                except (sqlite3.Error, OSError) as error:
                    if getattr(error, "errno", 0) is None:
                        raise  # It came from the caller's signal handler, not from the system.
                    self._undo_file_writes()
                    if not _is_busy(error) or (give_up and give_up()):
                        raise self._explain(error) from None
            time.sleep(0.002)

    def _attempt(self, tx: Transaction, begin: str, work: Callable[[Transaction], T]) -> T:
        """Run a transaction once, and then remove the files that it dropped."""
        tx.dropped_blobs.clear()
        tx.verifies = True
        checkpointer = self._get_checkpointer() if begin == _BEGIN_WRITE else None
        tx.written = committed = 0
        try:
            if checkpointer:
                checkpointer.before_write()
            # This `with` and the lock's both exit in C, so Ctrl-C leaves neither held.
            with tx.connection:
                tx.connection.execute(begin)
                try:
                    result = work(tx)
                except BaseException:  # Later, Ctrl-C would leave it open whether it committed.
                    self._undo_file_writes()
                    raise
                if checkpointer:
                    if self._locks and not self._locks.has_wal:  # Such a commit is on disk at once.
                        self._blob_store.sync()
                    self._blob_store.raise_sync_error()
            committed = tx.written
            tx.file_writes.clear()
        finally:
            if checkpointer:
                checkpointer.after_write(tx.connection, committed)
        if tx.dropped_blobs:
            self._blob_store.remove_dropped(tx.dropped_blobs)
        return result

    def _undo_file_writes(self) -> None:
        while self._open and self._open.file_writes:
            self._blob_store.rollback(*self._open.file_writes.pop())

    def _get_checkpointer(self) -> Checkpointer | None:
        if self.path and not self._checkpointer:
            from flexiq_mp._store.checkpoints import Checkpointer

            self._checkpointer = Checkpointer(self.path, self.owners, self._blob_store.sync)
        return self._checkpointer

    def _vacuum(self, tx: Transaction) -> None:
        tx.connection.executescript("PRAGMA incremental_vacuum")
        if checkpointer := self._get_checkpointer():
            checkpointer.empty_wal(tx.connection)

    def _connect(self) -> Transaction:
        from flexiq_mp._store import format

        if self._refusal:
            raise StoreError(self._refusal)
        connection = format.open_file(self.path) if self.path else format.open_temporary()
        self._locks = None
        try:
            if self.path:
                self._locks = ConnectionLocks()
                self._locks.open(self.path, connection)
            self._open = Transaction(connection, self._blob_store)
        except BaseException:
            self._close_connection(connection)
            raise
        return self._open

    def _explain(self, error: Exception) -> StoreError:
        """Turn an error of SQLite or the system into one that names the store and a remedy."""
        import sqlite3

        where = f"the store {self.path}" if self.path else "the temporary store"
        hint = {
            sqlite3.SQLITE_NOTADB: "; it was left as it is",
            sqlite3.SQLITE_FULL: "; what was committed is intact, so make room and run it again",
            sqlite3.SQLITE_IOERR: "; the disk may be full, and what was committed is intact",
            sqlite3.SQLITE_CANTOPEN: "; is it or its folder read-only?",
        }.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "")
        if _is_busy(error):
            return StoreBusyError(f"cannot use {where}: database is locked")
        return StoreError(f"cannot use {where}: {error}{hint}")


def _is_busy(error: Exception) -> bool:
    import sqlite3

    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_locked = code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
    return is_locked or isinstance(error, BlockingIOError)


def _close_all() -> None:
    """Close stores while the interpreter is whole. This runs after the coordinators have ended."""
    for store in _stores.members():
        store.close()


_forking = threading.local()


def _before_fork() -> None:
    """Lock and close every store.

    SQLite's state for an open file must not cross a fork, even if the child never uses it.
    """
    _forking.locked = []
    for store in sorted(_stores.members(), key=id):
        store.lock.acquire()
        _forking.locked.append(store)
        store.close()


def _after_fork(*, in_child: bool) -> None:
    while _forking.locked:
        store = _forking.locked.pop()
        if in_child and not store.is_durable:
            _never_closed.append(store._open)
            store._open = None
            store._refusal = "a temporary store cannot be used in a forked child"
        store.lock.release()


_never_closed: list[Transaction | None] = []  # a parent's connections, which a child must not close
_platform.at_exit(_platform.ExitStage.CLOSE_STORES, _close_all)
_platform.at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
