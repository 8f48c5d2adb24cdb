"""The object through which every query and write reaches a store's rows and payloads."""

from __future__ import annotations

import binascii
import itertools
import json
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flexiq_mp._model.payloads import Block, ErrorRecord, Payload
from flexiq_mp._pickling.layout import checksum_of, open_payload
from flexiq_mp._store.blob_store import PACK, FileBlobStore, Place, TempBlobStore

if TYPE_CHECKING:
    import sqlite3

_FILE_DISCOUNT = 4  # Bytes in files bring on a checkpoint too, which syncs them, but more slowly.
_FAILED = -1  # replaces a checksum that did not match, so that trusting readers know it too

# For the runs and nodes of all temporary stores. A run has its key before it is written, and a
# store that takes a full one's place repeats none of its keys.
TEMPORARY_KEYS = itertools.count(1)


class Transaction:
    """A store's connection and blob store, as a function that it runs sees them.

    One object serves all transactions of a connection, under the store's lock. It notes which files
    each has written or dropped, so that the store can remove them after a rollback or a commit.
    """

    def __init__(
        self, connection: sqlite3.Connection, blob_store: FileBlobStore | TempBlobStore
    ) -> None:
        self.connection = connection
        self.blob_store = blob_store
        self.new_keys: Iterator[int | None] = (  # for runs and nodes; None lets SQLite choose
            itertools.repeat(None) if blob_store.is_durable else TEMPORARY_KEYS
        )
        self.verifies = True  # whether `get` compares checksums
        self.written = 0  # bytes of payloads, as they count towards a checkpoint
        self.file_writes: list[tuple[str, int]] = []  # not yet committed: the file and the offset
        self.dropped_blobs: list[str] = []
        connection.create_function("drop_blob", 1, self.dropped_blobs.append)
        connection.execute(
            "CREATE TEMP TRIGGER drop_blob AFTER DELETE ON main.parcels"
            " WHEN old.blob IS NOT NULL"
            " AND NOT EXISTS (SELECT 1 FROM main.parcels WHERE blob = old.blob)"
            " BEGIN SELECT drop_blob(old.blob); END"
        )

    def execute(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        if "?1" in sql:  # Python 3.12.0 to 3.12.3 take these for names, and warn about a tuple.
            return self.connection.execute(sql, dict(zip("123456789", parameters, strict=False)))
        return self.connection.execute(sql, parameters)

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a statement, and return the key of the row that it inserted, if any."""
        return self.execute(sql, *parameters).lastrowid or 0

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.execute(sql, *parameters).fetchall()

    def row(self, sql: str, *parameters: object) -> Any:
        """Return a query's first row, or None."""
        return next(iter(self.rows(sql, *parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of a query's first row, or None."""
        row = self.row(sql, *parameters)
        return row and row[0]

    def put(self, run: int, payload: Payload) -> int:
        """Store a payload of a run, and return its key."""
        name = size = None
        self.written += len(payload.data)
        if payload.blob:
            name, size = self.blob_store.put(self.folder(run), payload), payload.blob.size
            self.written += 1 if payload.is_synced else size // _FILE_DISCOUNT
            self.file_writes.append((name, 0))
        return self.run(
            "INSERT INTO parcels (blob, size, data, checksum) VALUES (?, ?, ?, ?)",
            name,
            size,
            payload.data,
            self._checksum(payload),
        )

    def put_blocks(self, run: int, payloads: Sequence[Payload]) -> list[int]:
        """Store blocks of items or results, in a pack if they are large, and return their keys.

        Code is never packed: it is often replaced, and would leave holes.
        """
        if payloads and payloads[0].values is not None:
            return [self._put_flattened(run, payload) for payload in payloads]
        contents = [payload.data for payload in payloads if not payload.blob]
        if sum(map(len, contents)) < self.blob_store.worth_packing or self._must_spill(run):
            return [self.put(run, payload) for payload in payloads]
        folder = self.folder(run)
        last = self.row(
            "SELECT blob, offset, size FROM parcels WHERE blob > ?1 AND blob < ?1 || 'z'"
            " ORDER BY blob DESC, key DESC LIMIT 1",
            f"{folder}/{PACK}",
        )
        places = self.blob_store.pack(folder, last and Place(*last), contents)
        self.file_writes += [(place.name, place.offset) for place in places]
        self.written += sum(place.size for place in places) // _FILE_DISCOUNT
        places.reverse()
        return [
            self.run(
                "INSERT INTO parcels (blob, offset, size, checksum) VALUES (?, ?, ?, ?)",
                *places.pop(),
                self._checksum(payload),
            )
            if places and not payload.blob
            else self.put(run, payload)
            for payload in payloads
        ]

    def _must_spill(self, run: int) -> bool:
        """Tell whether a run's blocks stay out of memory. A workflow keeps them all to its end."""
        is_temporary = not self.blob_store.is_durable
        return is_temporary and self.value("SELECT kind FROM runs WHERE key = ?", run) == "workflow"

    def _put_flattened(self, run: int, payload: Payload) -> int:
        """Store flattened children's offsets in a row, and each block of values as a parcel."""
        values = payload.values or ()
        keys = self.put_blocks(run, [block.payload for block in values])
        owner = self.put(run, payload._replace(values=None))
        self.run("UPDATE parcels SET is_flat = 1 WHERE key = ?", owner)
        self.connection.executemany(
            "INSERT INTO value_blocks VALUES (?, ?, ?, ?)",
            [
                (owner, block.start, block.stop, key)
                for block, key in zip(values, keys, strict=True)
            ],
        )
        return owner

    def value_blocks(self, owner: int) -> list[tuple[int, int, int]]:
        """Return the start, stop and parcel of each block of flattened children's values."""
        return self.rows(
            "SELECT start, stop, parcel FROM value_blocks WHERE owner = ? ORDER BY start", owner
        )

    def _with_values(self, key: int, payload: Payload) -> Payload:
        """Add the values to flattened children's payload, which is lost if any of them is."""
        values = [
            Block(start, stop, start, self.get(parcel))
            for start, stop, parcel in self.value_blocks(key)
        ]
        lost = (block.payload for block in values if block.payload.lost)
        return next(lost, payload._replace(values=values))

    def _checksum(self, payload: Payload) -> int | None:
        """Return the checksum to store. Only some code and small errors come without one."""
        if payload.checksum is None and self.blob_store.is_durable:
            return checksum_of(payload)
        return payload.checksum

    def get(self, key: int) -> Payload:
        """Load a payload. If it is damaged, the payload is empty and says why in `lost`."""
        data, name, offset, size, checksum, is_flat = self.row(
            "SELECT data, blob, offset, size, checksum, is_flat FROM parcels WHERE key = ?", key
        )
        if name is not None and (damage := self.damage(name, offset, size)):
            return Payload(b"", lost=damage)
        blob = None
        if data is None:
            data = self.blob_store.unpack(Place(name, offset, size))
        elif name is not None:
            blob = self.blob_store.get(name)
        payload = Payload(data, blob, checksum=checksum)
        is_compared = self.verifies and checksum is not None
        if checksum == _FAILED or (is_compared and checksum_of(payload) != checksum):
            where = f"the store's file {name}" if name else "a row of the store"
            return Payload(b"", lost=f"{where} is damaged: it fails its checksum", checksum=_FAILED)
        return self._with_values(key, payload) if is_flat else payload

    def check(self, key: int) -> bool:
        """Tell whether a payload is intact, and record it if its checksum does not match."""
        payload = self.get(key)
        if payload.checksum == _FAILED:
            self.run("UPDATE parcels SET checksum = ? WHERE key = ?", _FAILED, key)
        return not payload.lost

    def damage(self, name: str, offset: int | None, size: int | None) -> str:
        """Say what is wrong with a payload's file, or return ""."""
        damage = self.blob_store.damage(name, (offset or 0) + (size or 0))
        if size is None and not damage:  # Format 1 gave a blob no size, but its header has one.
            blob = self.blob_store.get(name)
            try:
                open_payload(Payload(b"", blob))
            except (EOFError, struct.error):
                return self.blob_store.damage(name, blob.size + 1)
        return damage

    def folder(self, run: int) -> str:
        """Return the name of the run's folder in the blob store."""
        folder: str = self.value("SELECT folder FROM runs WHERE key = ?", run)
        return folder


def error_to_json(error: ErrorRecord | None) -> str | None:
    if error is None:
        return None
    pickled = [binascii.b2a_base64(error.pickled.data, newline=False)] if error.pickled else []
    return json.dumps(
        [error.type_name, error.message, error.traceback, *map(bytes.decode, pickled)]
    )


def error_from_json(text: str | None) -> ErrorRecord | None:
    if not text:
        return None
    name, message, traceback, *pickled = json.loads(text)
    return ErrorRecord(name, message, traceback, *map(Payload, map(binascii.a2b_base64, pickled)))
