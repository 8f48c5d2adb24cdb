"""`fq.apply` and `engine=fq`, against a tuned Pool and the frame libraries.

Of each pair of cases, the library was tuned on the first alone. Daft and pandarallel are raced if
they are installed; pandarallel needs a pandas before 3.
"""

from importlib.metadata import version
from importlib.util import find_spec

from benchmarks.cases import (
    OURS,
    SERIAL,
    Case,
    Check,
    Contender,
    Suite,
    amount,
    contender,
    cores,
    ours,
    speed,
)

ROWS = 500_000
POOL, PANDAS = "tuned Pool", "pandas"


def peers(*, has_groups: bool = False) -> list[Contender]:
    names = [PANDAS, "Dask"]
    if find_spec("daft") and not has_groups:
        names.append("Daft")
    if find_spec("pandarallel") and int(version("pandas").partition(".")[0]) < 3:
        names.append("pandarallel")
    return [contender(POOL, "Pool"), *(contender(name, repeats=2) for name in names)]


def race(key: str, title: str, name: str, contenders: list[Contender], checks: list[Check]) -> Case:
    options = {"name": name}
    return Case(f"{key}-{name}", title, "applying.race", ROWS, contenders, checks, options, 2_000)


def against_all(key: str, title: str, name: str, must: float, *checks: Check) -> Case:
    others = peers(has_groups=key == "groups")
    speeds = [speed(POOL, must, 1), *(speed(each.name) for each in others[1:])]
    return race(key, f"{title}, with a store file", name, [ours(), *others], [*speeds, *checks])


def rows(name: str) -> list[Case]:
    title, pandas = f"{ROWS:,} {name} of 8 columns, a light function of 3", contender(PANDAS)
    return [
        against_all("rows", f"{title} (`usecols`)", name, 0.9, cores(12, 32)),
        race(
            "whole-rows",
            f"{title}, without `usecols`, with a store file",
            name,
            [ours(way="whole"), pandas],
            [speed(PANDAS, 2.5, 3)],
        ),
        race(
            "engine",
            f"{title}, with `engine=fq`",
            name,
            [ours(way="engine"), pandas],
            [speed(PANDAS, 1.8, 2.2)],
        ),
    ]


def memory(name: str, what: str) -> Case:
    checks = [
        amount("added to the caller's peak, beyond the result", OURS, "added", " MB"),
        amount("the same, in copies of the columns used", OURS, "copies", "", 1),
    ]
    title = f"Memory for {10 * ROWS:,} rows, {what}"
    contenders, options = [ours(repeats=1)], {"name": name}
    return Case(
        f"memory-{name}", title, "applying.memory", 10 * ROWS, contenders, checks, options, 10_000
    )


CASES = [
    *rows("orders"),
    *rows("trips"),
    *(
        against_all("values", f"{ROWS:,} {name}, a {cost} µs function", name, 0.93)
        for name, cost in {"reviews": 5, "addresses": 6, "essays": 9}.items()
    ),
    *(
        against_all("groups", f"{ROWS // 100:,} {name} with 100 rows each", name, 0.85)
        for name in ("customers", "drivers")
    ),
    Case(
        "small-frames",
        "200 calls on a frame of ten rows",
        "applying.small_calls",
        200,
        [ours(), contender("fq.map over records", "map"), contender(PANDAS, SERIAL)],
        [speed("fq.map over records"), speed(PANDAS)],
    ),
    memory("orders", "row by row"),
    memory("customers", "in groups of 100"),
]

SUITE = Suite("frames", "Frames", 5, CASES)
