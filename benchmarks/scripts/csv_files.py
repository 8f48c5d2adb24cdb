"""The CSV inputs, and a digest of an output."""

import csv
import gzip
import hashlib
from pathlib import Path
from typing import TextIO

from harness import MB, shared_file

COLUMNS = ["id", "name", "city", "count", "price", "date", "note"]

csv.field_size_limit(2 * MB)


def open_text(path: Path, mode: str) -> TextIO:
    if path.suffix == ".gz":
        # The level that flexiq-mp writes at. Python's default of 9 would slow the peers down.
        return gzip.open(path, f"{mode}t", compresslevel=2, encoding="utf-8", newline="")
    return open(path, mode, encoding="utf-8", newline="")


def orders(rows: int, columns: int = 7, note_bytes: int = 0, suffix: str = ".csv") -> Path:
    """A table with a quoted comma in each row, and a quoted line break in each tenth."""
    extra = range(len(COLUMNS), columns)
    filler = "some words, more words\n" * (note_bytes // 23)

    def row(x: int) -> list[object]:
        note = "leave at the door\nring twice" if x % 10 == 0 else "none"
        date = f"2024-{x % 12 + 1:02}-{x % 28 + 1:02}"
        cells = [x, f"Name{x}, First", f"City {x % 500}", x % 9 + 1, x % 9973 / 100, date]
        return [*cells, filler + note, *(x * column % 1000 for column in extra)]

    def write(path: Path) -> None:
        with open_text(path, "w") as file:
            writer = csv.writer(file)
            writer.writerow([*COLUMNS, *(f"extra_{column}" for column in extra)])
            writer.writerows(map(row, range(rows)))

    return shared_file(f"orders-{rows}-{columns}-{note_bytes}{suffix}", write)


def digest_of_cells(path: Path) -> str:
    """Line ends and quoting may differ between right answers, so only the cells count."""
    cells = hashlib.sha256()
    with open_text(path, "r") as file:
        for row in csv.reader(file):
            cells.update(("\0".join(row) + "\1").encode())
    return cells.hexdigest()
