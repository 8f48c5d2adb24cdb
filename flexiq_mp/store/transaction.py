"""What a query or a write has to work with."""

from __future__ import annotations

import json
import sqlite3
from typing import Any

from flexiq_mp.parcels import ErrorRecord, Parcel
from flexiq_mp.store.shelf import FileShelf, LooseShelf


class Transaction:
    def __init__(self, connection: sqlite3.Connection, shelf: FileShelf | LooseShelf) -> None:
        self.connection = connection
        self.shelf = shelf
        self.written = 0  # bytes of parcels
        self.added_blobs: list[str] = []
        self.dropped_blobs: list[str] = []
        connection.create_function("drop_blob", 1, self.dropped_blobs.append)
        connection.execute(
            "CREATE TEMP TRIGGER drop_blob AFTER DELETE ON main.parcels"
            " WHEN old.blob IS NOT NULL BEGIN SELECT drop_blob(old.blob); END"
        )

    def run(self, sql: str, *parameters: object) -> int:
        """The key of the row that was inserted, if one was."""
        return self.connection.execute(sql, parameters).lastrowid or 0

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.connection.execute(sql, parameters).fetchall()

    def row(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.rows(sql, *parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.row(sql, *parameters)
        return row and row[0]

    def put(self, run: int, parcel: Parcel) -> int:
        name = None
        self.written += len(parcel.data)
        if parcel.blob:
            folder = self.value("SELECT folder FROM runs WHERE key = ?", run)
            name = self.shelf.put(folder, parcel.blob)
            self.added_blobs.append(name)
        return self.run("INSERT INTO parcels (blob, data) VALUES (?, ?)", name, parcel.data)

    def get(self, key: int) -> Parcel:
        return self.parcel(*self.row("SELECT data, blob FROM parcels WHERE key = ?", key))

    def parcel(self, data: bytes, blob: str | None) -> Parcel:
        return Parcel(data, self.shelf.get(blob) if blob else None)


def error_to_json(error: ErrorRecord | None) -> str | None:
    return json.dumps(error[:3]) if error else None


def error_from_json(text: str | None) -> ErrorRecord | None:
    return ErrorRecord(*json.loads(text)) if text else None
