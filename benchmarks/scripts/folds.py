"""`reduce`, and a workflow from files to a total. Each has two sets of inputs, "a" and "b"."""

import functools
import json
import math
import multiprocessing
import operator
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from harness import WORKERS, Figures, cores_fed, digest, expect, main, shared_file, timed
from tools import TOOLS, dask_client, executor_on, warm
from usage import peaks

PIECES = 32
RECORDS_PER_FILE = 2_000
WORD = re.compile(r"[a-z']+")
_inherited: Sequence[Any] = ()  # A forked pool's workers have the input without a copy.


def texts(size: int, vocabulary: int, length: int) -> list[str]:
    """Words have Zipf's frequencies, as in real text."""
    chance = random.Random(size)
    words = ["".join(chance.choices("etaoinshrdlu", k=2 + n % 7)) for n in range(vocabulary)]
    weights = list(accumulate(1 / rank for rank in range(1, vocabulary + 1)))
    drawn = chance.choices(words, cum_weights=weights, k=size * length)
    return [" ".join(drawn[at : at + length]).capitalize() for at in range(0, len(drawn), length)]


def find_words(text):
    return WORD.findall(text.lower())


def count_long_words(text):
    return Counter(word for word in text.lower().split() if len(word) > 3)


def add(counts, more):
    counts.update(more)
    return counts


COUNTS = {"a": (find_words, 5_000, 20), "b": (count_long_words, 30_000, 12)}


def count_all(fn, items):
    return functools.reduce(add, map(fn, items), Counter())


def count_piece(fn, piece):
    size = -(-len(_inherited) // PIECES)
    return count_all(fn, _inherited[piece * size : (piece + 1) * size])


@contextmanager
def counter(tool: str, fn: Callable[[str], Any], items: list[str]):
    global _inherited
    if tool == "serial":
        yield lambda: count_all(fn, items)
    elif tool == "tuned Pool":
        _inherited = items
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            warm(pool.map)
            parts = functools.partial(pool.imap, functools.partial(count_piece, fn), range(PIECES))
            yield lambda: functools.reduce(add, parts(), Counter())
    elif tool == "dask.bag":
        from dask.bag import from_sequence

        def with_dask() -> Any:
            bag = from_sequence(items, npartitions=PIECES).map(fn)
            fold = functools.partial(count_all, lambda value: value)
            return bag.reduction(fold, fold).compute()

        with dask_client():
            yield with_dask
    else:
        import flexiq_mp as fq

        with TOOLS[tool](store=True):
            options = {"merge": add, "initial": Counter(), "workers": WORKERS, "store": "job.db"}
            yield lambda: fq.reduce(fn, items, add, **options)


def word_count(tool: str, size: int, inputs: str) -> Figures:
    fn, vocabulary, length = COUNTS[inputs]

    def write(path: Path) -> None:
        path.write_text("\n".join(texts(size, vocabulary, length)))

    items = shared_file(f"texts-{inputs}-{size}.txt", write).read_text().splitlines()
    with counter(tool, fn, items) as count:
        figures, counts = cores_fed(count)
    return {**figures, "answer": digest(sorted(counts.items()))}


def record_files(size: int) -> list[Path]:
    def write(folder: Path) -> None:
        chance = random.Random(size)
        folder.mkdir()
        for number in range(min(size, 200)):
            records = [
                {"id": n, "qty": chance.randrange(1, 9), "price": round(chance.uniform(1, 99), 2)}
                | {"note": f"order {chance.randrange(10**6)} of shop {number}"}
                for n in range(RECORDS_PER_FILE)
            ]
            (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, records)))

    folder = shared_file(f"records-{min(size, 200)}", write)
    return [folder / f"{number % 200}.jsonl" for number in range(size)]


def parse_records(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def parse_notes(path):
    for record in parse_records(path):
        yield record["note"], record["qty"] * record["price"]


def score_record(record):
    value = record["qty"] * record["price"]
    return round(sum(math.log1p(value / n) for n in range(1, 20)) * len(record["note"].split()))


def score_note(pair):
    note, value = pair
    return round(value) + sum(ord(letter) % 7 for letter in note.title() if letter.isalnum())


PIPELINES = {"a": (parse_records, score_record), "b": (parse_notes, score_note)}


def score_file(inputs, path):
    parse, score = PIPELINES[inputs]
    return sum(map(score, parse(path)))


def pipeline_of(paths: list[Path], inputs: str) -> Any:
    import flexiq_mp as fq

    parse, score = PIPELINES[inputs]
    return (
        fq.Workflow("scores")
        .step("files", list, args=(paths,))
        .fan_out("records", parse, after="files", flatten=True, max_children=None)
        .fan_out("score", score, after="records", max_children=None)
        .reduce("total", operator.add, after="score", initial=0)
    )


def pipeline(tool: str, size: int, inputs: str) -> Figures:
    paths, per_file = record_files(size), functools.partial(score_file, inputs)
    if tool == "flexiq-mp":
        import flexiq_mp as fq

        with executor_on("local") as executor:
            warm(functools.partial(fq.map, executor=executor))
            workflow = pipeline_of(paths, inputs)
            figures, total = cores_fed(lambda: executor.submit_workflow(workflow).result())
    elif tool == "dask.bag":
        from dask.bag import from_sequence

        parse, score = PIPELINES[inputs]
        with dask_client():
            bag = from_sequence(paths, npartitions=PIECES).map(lambda path: list(parse(path)))
            seconds, total = timed(bag.flatten().map(score).sum().compute)
            figures = {"seconds": seconds}
    else:
        name, settings = ("Pool", {"chunk": size // PIECES}) if "Pool" in tool else (tool, {})
        with TOOLS[name](**settings) as run:
            figures, total = cores_fed(lambda: sum(run(per_file, paths)))
    return {**figures, "answer": digest(total)}


def reduce_memory(tool: str, size: int) -> Figures:
    import flexiq_mp as fq

    lines = (f"line {n % 1000} of many" for n in range(size))
    with TOOLS[tool](), peaks() as figures:
        counts = fq.reduce(str.split, lines, add, merge=add, initial=Counter(), workers=WORKERS)
    expect(counts["many"] == size, f"{size} lines counted")
    return figures


def pipeline_memory(tool: str, size: int) -> Figures:
    paths = record_files(size)
    with executor_on("local") as executor, peaks() as figures:
        total = executor.submit_workflow(pipeline_of(paths, "a")).result()
    per_file = functools.cache(functools.partial(score_file, "a"))
    expect(total == sum(map(per_file, paths)), "the loop's total")
    return figures


if __name__ == "__main__":
    main(globals())
