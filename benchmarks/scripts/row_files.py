"""Jobs from one file of rows to another. Each format has two sets of inputs, "a" and "b"."""

import csv
import functools
import hashlib
import json
import math
import multiprocessing
import os
import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from csv_files import digest_of_cells, open_text
from harness import WORKERS, Figures, cores_fed, expect, main, shared_file
from tools import TOOLS, dask_client, warm
from usage import peaks

PIECES = 32
WORDS = "red green blue small large fresh dried local imported plain".split()  # noqa: SIM905


def orders(size: int) -> Iterator[dict[str, Any]]:
    """A sixth of the notes each need quotes for a comma, a quote and a line break."""
    notes = ["none", "gift, wrapped", "ring twice", 'a 5" box', "by noon", "at the door\nthanks"]
    for n in range(size):
        date = f"2024-{n % 12 + 1:02}-{n % 28 + 1:02}"
        yield {"id": n, "name": f"Name {n}", "city": f"City {n % 500}", "qty": n % 9 + 1} | {
            "price": n % 9973 / 100,
            "date": date,
            "note": notes[n % 6],
        }


def visits(size: int) -> Iterator[dict[str, Any]]:
    """These have accents and missing values, and their quoted cells come first."""
    chance = random.Random(size)
    places = ["Zürich", "Lyon", "Oslo", "Graz, Styria", 'The "Loop"', "North\nEnd"]
    for n in range(size):
        yield {
            "place": chance.choice(places),
            "user": f"user{chance.randrange(10**6)}@example.org",
            "page": "/" + "/".join(chance.sample(WORDS, 2)),
            "seconds": round(chance.expovariate(0.1), 2),
            "status": chance.choice([200, 200, 200, 404]),
            "referrer": chance.choice([None, "search", "mail"]),
            "visit": n,
        }


def add_total(row):
    return {**row, "total": int(row["qty"]) * float(row["price"])}


def mark_visit(row):
    row["user"] = row["user"].partition("@")[0]
    row["slow"] = float(row["seconds"]) > 10
    return row


def score_order(row):
    value = row["qty"] * row["price"]
    score = sum(math.log1p(value / n) for n in range(1, 32)) * len(row["note"].split())
    return {**row, "score": round(score, 3)}


def describe_visit(row):
    steps = [word.title() for word in row["page"].split("/") if word]
    checksum = sum(ord(letter) * at for at, letter in enumerate(row["user"] + row["page"])) % 997
    return {"visit": row["visit"], "from": row["referrer"], "steps": steps, "checksum": checksum}


ROWS = {"a": orders, "b": visits}
FUNCTIONS = {
    "csv": {"a": add_total, "b": mark_visit},
    "jsonl": {"a": score_order, "b": describe_visit},
}


def write_csv(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    with open_text(path, "w") as file:
        writer = csv.DictWriter(file, first := next(rows))
        writer.writeheader()
        writer.writerow(first)
        writer.writerows(rows)


def write_jsonl(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    with open_text(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def digest_of_objects(path: Path) -> str:
    """Spaces and escapes may differ between right answers, so only the values count."""
    values = hashlib.sha256()
    with open(path, "rb") as file:
        for line in file:
            values.update(repr(json.loads(line)).encode())
    return values.hexdigest()


WRITERS = {"csv": write_csv, "jsonl": write_jsonl}
DIGESTS = {"csv": digest_of_cells, "jsonl": digest_of_objects}


def source_file(kind: str, inputs: str, size: int) -> Path:
    name = f"rows-{inputs}-{size}.{kind}"
    return shared_file(name, lambda path: WRITERS[kind](path, ROWS[inputs](size)))


def loop(fn: Callable[[Any], Any], source: Path, target: Path) -> None:
    with open_text(source, "r") as file:
        is_csv = source.suffix == ".csv"
        rows = csv.DictReader(file) if is_csv else map(json.loads, file)
        WRITERS[source.suffix[1:]](target, map(fn, rows))


def convert_piece(fn: Callable[[Any], Any], source: Path, piece: int) -> str:
    """Convert the lines that start in one of the file's equal ranges, into a file of their own."""
    size = -(-os.path.getsize(source) // PIECES)
    with open(source, "rb") as file, open(part := f"part-{piece}", "w") as output:
        if piece:
            file.seek(piece * size - 1)
            file.readline()
        data = file.read(max(0, (piece + 1) * size - file.tell()))
        data += file.readline() if data and not data.endswith(b"\n") else b""
        rows = map(json.loads, data.decode().splitlines())
        output.writelines([json.dumps(fn(row)) + "\n" for row in rows])
    return part


def join_parts(parts: Any, target: Path) -> None:
    with open(target, "wb") as output:
        for part in parts:
            with open(part, "rb") as file:
                shutil.copyfileobj(file, output)


@contextmanager
def converter(tool: str, fn: Callable[[Any], Any], source: Path, target: Path):
    if tool == "serial":
        yield lambda: loop(fn, source, target)
    elif tool == "tuned Pool":
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            warm(pool.map)
            convert = functools.partial(convert_piece, fn, source)
            yield lambda: join_parts(pool.imap(convert, range(PIECES)), target)
    elif tool == "dask.bag":
        from dask.bag import read_text

        def with_dask() -> None:
            lines = read_text(source, blocksize=-(-os.path.getsize(source) // PIECES))
            bag = lines.map(lambda line: json.dumps(fn(json.loads(line))))
            join_parts(bag.to_textfiles("part-*", last_endline=True), target)

        with dask_client():
            yield with_dask
    else:
        import flexiq_mp as fq

        with TOOLS[tool](store=True):
            yield lambda: fq.map_rows(fn, source, target, workers=WORKERS, store="job.db")


def convert(tool: str, size: int, kind: str, inputs: str) -> Figures:
    source, target = source_file(kind, inputs, size), Path(f"out.{kind}")
    with converter(tool, FUNCTIONS[kind][inputs], source, target) as run:
        figures, _ = cores_fed(run)
    return {**figures, "answer": DIGESTS[kind](target)}


def memory(tool: str, size: int, kind: str) -> Figures:
    import flexiq_mp as fq

    source, options = source_file(kind, "a", size), {"workers": WORKERS, "store": "job.db"}
    with TOOLS[tool](store=True), peaks() as figures:
        report = fq.map_rows(FUNCTIONS[kind]["a"], source, f"out.{kind}", **options)
    expect(report.rows_written == size, f"{size} rows written")
    return figures


if __name__ == "__main__":
    main(globals())
