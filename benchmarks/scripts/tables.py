"""CSV to CSV."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from csv_files import digest_of_cells, open_text, orders
from harness import WORKERS, Figures, main, timed
from tools import TOOLS, warm

Rows = Iterable[dict[str, str]]


def add_total(row):
    return {**row, "total": f"{int(row['count']) * float(row['price']):.2f}"}


def copy_through(mapper: Callable[..., Rows], source: Path, target: Path) -> None:
    with open_text(source, "r") as reading, open_text(target, "w") as writing:
        reader = csv.DictReader(reading)
        writer = csv.DictWriter(writing, [*reader.fieldnames, "total"])
        writer.writeheader()
        writer.writerows(mapper(add_total, reader))


@contextmanager
def converter(tool: str, chunk: int) -> Iterator[Callable[[Path, Path], object]]:
    """Peers stream, as a large file needs, so that their reading and writing overlap the work."""
    if tool == "serial":
        yield partial(copy_through, map)
    elif tool == "Pool":
        from multiprocessing import get_context

        with get_context("fork").Pool(WORKERS) as pool:
            warm(pool.map)
            yield partial(copy_through, partial(pool.imap, chunksize=chunk))
    elif tool == "joblib":
        with TOOLS[tool](chunk=chunk, return_as="generator") as run:
            yield partial(copy_through, run)
    else:
        import flexiq_mp as fq

        with TOOLS[tool]():
            convert = partial(fq.map_csv, add_total, workers=WORKERS)
            convert(orders(100), "warm.csv")
            yield convert


def csv_to_csv(tool: str, size: int, chunk: int = 1000, **shape: Any) -> Figures:
    source = orders(size, **shape)
    target = Path(source.name)
    with converter(tool, chunk) as convert:
        seconds, _ = timed(lambda: convert(source, target))
    return {"seconds": seconds, "answer": digest_of_cells(target)}


if __name__ == "__main__":
    main(globals())
