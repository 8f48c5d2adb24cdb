"""Finds near-duplicate files in Python's own standard library.

A producer lists the files, a fan-out sketches each one, a fan-in compares the sketches, and a last
step words the answer.
"""

import heapq
import io
import itertools
import sysconfig
import time
import tokenize
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import flexiq_mp as fq

LIBRARY = Path(sysconfig.get_path("stdlib"))
SHINGLE = 8  # tokens
SKETCH = 128  # hashes


def list_files() -> list[Path]:
    skipped = {"site-packages", "dist-packages", "test", "tests", "encodings"}
    paths = (path.relative_to(LIBRARY) for path in LIBRARY.rglob("*.py"))
    return sorted(path for path in paths if skipped.isdisjoint(path.parts))


def sketch(path: Path) -> tuple[Path, list[int]]:
    """The least hashes of the file's runs of tokens: similar files share many of them."""
    tokens = tokenize.tokenize(io.BytesIO((LIBRARY / path).read_bytes()).readline)
    words = [t.string for t in tokens if t.type != tokenize.COMMENT and t.string.strip()]
    shingles = (" ".join(words[at : at + SHINGLE]) for at in range(len(words) - SHINGLE))
    return path, heapq.nsmallest(SKETCH, {zlib.crc32(each.encode()) for each in shingles})


def closest_pairs(sketches: list[tuple[Path, list[int]]]) -> list[tuple[float, Path, Path]]:
    holders = defaultdict(list)
    for path, hashes in sketches:
        for value in hashes if len(hashes) == SKETCH else ():
            holders[value].append(path)
    shared = Counter(
        pair for paths in holders.values() for pair in itertools.combinations(paths, 2)
    )
    return [(count / SKETCH, *pair) for pair, count in shared.most_common(8)]


def describe(pairs: list[tuple[float, Path, Path]]) -> str:
    return "\n".join(f"  {likeness:4.0%}  {one}  ~  {other}" for likeness, one, other in pairs)


workflow = (
    fq.Workflow("near-duplicates")
    .step("files", list_files)
    .fan_out("sketch", sketch, after="files", task_timeout=60)
    .fan_in("pairs", closest_pairs, after="sketch")
    .step("describe", describe, args=(fq.result_of("pairs"),))
)

started = time.perf_counter()
with fq.Executor() as executor:
    run = executor.submit_workflow(workflow)
    answer = run.result()
    files, workers = run.status().node("sketch").fan_out_count, executor.stats().workers
seconds = time.perf_counter() - started
print(f"The most alike of {files} files, found on {workers} workers in {seconds:.1f} s:")
print(answer)
