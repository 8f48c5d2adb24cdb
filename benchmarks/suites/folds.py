"""`reduce`, and workflows that flatten and fold."""

from benchmarks.cases import Case, Suite, contender, cores, ours, speed
from benchmarks.suites.growth import at_both_sizes, both

POOL, DASK = "tuned Pool", "dask.bag"
CONTENDERS = [ours(), contender(POOL), contender(DASK, repeats=1)]


def memory(key: str, title: str, workload: str, size: int) -> Case:
    checks = at_both_sizes("caller's peak RSS", "rss", " MB", limit=200)
    return Case(key, title, workload, size, both(repeats=1), checks)


CASES = [
    *(
        Case(
            f"word-count-{inputs}",
            f"`reduce`: word count of 300,000 short texts, {how}",
            "folds.word_count",
            300_000,
            CONTENDERS,
            [speed(POOL, 0.95, 1.3), speed(DASK), cores(12, 32)],
            {"inputs": inputs},
        )
        for inputs, how in {"a": "as lists", "b": "as counters"}.items()
    ),
    *(
        Case(
            f"pipeline-{inputs}",
            f"Workflow: 200 files of 2,000 {what}, scored and summed",
            "folds.pipeline",
            200,
            CONTENDERS,
            [speed(POOL, 0.8, 1), speed(DASK)],
            {"inputs": inputs},
        )
        for inputs, what in {"a": "dicts", "b": "yielded pairs"}.items()
    ),
    memory("memory-reduce", "`reduce` over 1 and 10 million lines", "folds.reduce_memory", 10**6),
    memory("memory-pipeline", "That workflow on 200 and 2,000 files", "folds.pipeline_memory", 200),
]

SUITE = Suite("folds", "Reduce and workflows", 5, CASES)
