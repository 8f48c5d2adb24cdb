"""The sweep's rows: dates, decimals, categories, nested and missing values, in frames and files."""

import csv
import json
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from csv_files import open_text
from harness import shared_file

Row = dict[str, Any]
ROOMS = ["single", "double", "suite", "dortoir à six"]


def bookings(size: int, shape: str = "nested") -> Iterator[Row]:
    """A row is "flat" with six columns, "nested" with two more, or "wide" with a hundred more."""
    first_day, first_call = date(2021, 1, 1), datetime(2020, 6, 1)
    for ref in range(size):
        row = {
            "ref": ref,
            "room": ROOMS[ref % 4],
            "arrives": first_day + timedelta(ref % 1500),
            "booked": first_call + timedelta(0, ref * 61),
            "rate": Decimal(4000 + ref % 9973).scaleb(-2),
            "party": ref // 20,
        }
        if shape == "nested":
            row["guest"] = {"name": f"Guest {ref}", "phone": f"+41 {ref}" if ref % 3 else None}
            row["extras"] = ["cot", "parking", "late"][: 3 - ref % 4]
        elif shape == "wide":
            row |= {f"m{at}": ref / 8 + at if at % 2 else ref % 50 + at for at in range(100)}
        yield row


def frame_of(library: str, size: int, shape: str) -> Any:
    import pyarrow as pa

    table = pa.Table.from_pylist(list(bookings(size, shape)))
    table = table.set_column(1, "room", table["room"].dictionary_encode())
    if library == "polars":
        import polars as pl

        return pl.from_arrow(table)
    return table.to_pandas() if library == "pandas" else table


def source_file(suffix: str, size: int, shape: str) -> Path:
    name = f"bookings-{shape}-{size}.{suffix}"
    return shared_file(name, lambda path: write_rows(path, bookings(size, shape)))


def read_rows(path: Path) -> Iterator[Row]:
    if path.suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        for batch in ParquetFile(path).iter_batches(10_000):
            yield from batch.to_pylist()
        return
    with open_text(path, "r") as file:
        yield from csv.DictReader(file) if ".csv" in path.suffixes else map(json.loads, file)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    rows = iter(rows)
    if path.suffix == ".parquet":
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter

        table = pa.Table.from_pylist(list(islice(rows, 50_000)))
        with ParquetWriter(path, table.schema) as writer:
            while len(table):
                writer.write_table(table)
                table = pa.Table.from_pylist(list(islice(rows, 50_000)), table.schema)
        return
    with open_text(path, "w") as file:
        if ".csv" in path.suffixes:
            writer = csv.DictWriter(file, first := next(rows))
            writer.writeheader()
            writer.writerows(chain([first], rows))
        else:
            encode = json.JSONEncoder(default=as_json).encode
            file.writelines(encode(row) + "\n" for row in rows)


def as_json(value: Decimal | date) -> object:
    return float(value) if isinstance(value, Decimal) else value.isoformat()
