"""Opens a database, and creates, migrates or refuses it."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator

from flexiq_mp import _platform
from flexiq_mp.errors import StoreError

APPLICATION_ID = int.from_bytes(b"FxMP")
_TABLES_OF_FORMAT_2 = (
    "generations",
    "indexed_nodes",
    "file_notes",
    "shared_files",
    "written_files",
    "folder_entries",
    "value_blocks",
    "total_parcels",
)


def _to_format_2(connection: sqlite3.Connection) -> None:
    """Add format 2's columns and tables. Old payloads get no checksum."""
    connection.execute("ALTER TABLE parcels ADD COLUMN checksum INTEGER")
    connection.execute("ALTER TABLE parcels ADD COLUMN is_flat INTEGER")
    connection.execute("DROP TRIGGER drop_span_parcel")
    for statement in _schema():
        is_new = any(f" {table} (" in statement for table in _TABLES_OF_FORMAT_2)
        if is_new or ("CREATE TRIGGER" in statement and "value_blocks" in statement):
            connection.execute(statement)


# MIGRATIONS[n] turns format n + 1 into format n + 2, inside a transaction.
MIGRATIONS: list[Callable[[sqlite3.Connection], object]] = [_to_format_2]

_BUSY_SECONDS = 0.05  # SQLite's wait ignores Ctrl-C, so it is short and `Store` tries again.
_MIN_DATABASE_SIZE = 512
_creating = threading.Lock()


def current_format() -> int:
    return len(MIGRATIONS) + 1


def open_temporary() -> sqlite3.Connection:
    """Open a database that SQLite keeps in memory, and spills to a nameless file."""
    connection = _connect("")
    connection.executescript(
        "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL;"
        " PRAGMA journal_mode = MEMORY; PRAGMA cache_size = -16384;"
    )
    for statement in _schema():
        connection.execute(statement)
    return connection


def open_file(path: str) -> sqlite3.Connection:
    """Open a store's file, creating or migrating it if need be. Refuse any other file."""
    _create_privately(path)
    connection = _connect(path)
    try:
        found = _format_of(connection, path)
        if not found:
            _make_private(path)
            # An empty file has nothing to lose, and each sync costs milliseconds.
            connection.executescript(
                "PRAGMA synchronous = OFF; PRAGMA page_size = 4096; PRAGMA auto_vacuum = 2;"
            )
        _choose_journal(connection, path)
        if found < current_format():
            _upgrade(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
    connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = OFF;")
    if path:  # On macOS a plain sync leaves the data in the drive's cache.
        connection.execute("PRAGMA fullfsync = ON")
    return connection


def _create_privately(path: str) -> None:
    """Create the file, if it is missing, so that only its owner can read it."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    # Closing a descriptor drops this process's locks on the file, so nobody may have one yet.
    with _creating, contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not os.path.isfile(path):
        raise StoreError(f"{path} cannot be a store: it is not a file")
    if 0 < os.path.getsize(path) < _MIN_DATABASE_SIZE:  # SQLite takes a one-byte file for empty.
        raise StoreError(f"{path} is not a database, and was left as it is")


def _make_private(path: str) -> None:
    try:
        os.chmod(path, 0o600)
    except PermissionError:
        if not _platform.is_on_network(path):  # A share's mount may set the mode of all its files.
            raise


def _format_of(connection: sqlite3.Connection, path: str) -> int:
    """Return the store's format, or 0 for an empty database. Refuse one that we cannot read."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(f"{path} is another program's database, and was left as it is")
    if version > current_format():
        raise StoreError(
            f"{path} has format {version}, and this flexiq-mp reads up to {current_format()}:"
            " upgrade flexiq-mp"
        )
    return int(version)


def _choose_journal(connection: sqlite3.Connection, path: str) -> None:
    connection.execute("PRAGMA cache_size = -512")  # The system caches the file as well.
    if _platform.is_on_network(path):  # WAL needs memory that all its users share.
        connection.executescript("PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL;")
    else:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        # `checkpoints` takes over from SQLite.
        connection.executescript(
            "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 33554432"
        )


def _upgrade(connection: sqlite3.Connection, path: str) -> None:
    """Bring an empty or older database to the current format, in one transaction."""
    connection.execute("PRAGMA foreign_keys = OFF")  # Or rebuilding a table would empty others.
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if found := _format_of(connection, path):  # Another process may have been quicker.
            for migrate in MIGRATIONS[found - 1 :]:
                migrate(connection)
        else:
            for statement in _schema():
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {current_format()}")
    connection.execute("PRAGMA foreign_keys = ON")


def _schema() -> Iterator[str]:
    """Yield the schema's statements one at a time, because `executescript` would commit."""
    with open(os.path.join(os.path.dirname(__file__), "schema.sql"), encoding="utf-8") as file:
        statement = ""
        for line in file:
            statement += line
            if sqlite3.complete_statement(statement):
                yield statement
                statement = ""
