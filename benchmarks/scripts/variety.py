"""The sweep's calls on frames, files, totals and kinds of functions.

Each workload gives a call of flexiq-mp, and what a user would write instead around some `map`. The
runner passes a peer's `map` for that, and the plain one for the answer.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from decimal import Decimal
from functools import cache, partial, reduce
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from bookings import bookings, frame_of, read_rows, source_file, write_rows
from harness import WORKERS, Figures, cores_fed, digest, main
from tools import TOOLS, Task, warm


def quote(row):
    return f"{row['room']}: {row['rate'] * 3} from {row['arrives']}"


def with_quote(row):
    return {**row, "quote": quote(row)}


def invoice(row):
    return {"due": row["arrives"] + timedelta(30), "total": row["rate"] * 3, "room": row["room"]}


def week_later(day):
    return day + timedelta(7)


def weeks_later(days):
    return [day + timedelta(7) for day in days]


def later(day, days):
    return day + timedelta(days)


def nights(day):
    yield day
    yield day + timedelta(1)


async def awaited(day):
    return day + timedelta(7)


def listed(fn, item):
    return list(fn(item))


@cache
def event_loop():
    return import_module("asyncio").new_event_loop()


def on_loop(fn, item):
    return event_loop().run_until_complete(fn(item))


def rate_of(row):
    return Decimal(str(row["rate"]))


def room_of(row):
    return row["room"]


def tally(counts, room):
    counts[room] += 1
    return counts


def dearest(group):
    return group["rate"].max()


def stay(party, length):
    return [date(2021, 1, 1) + timedelta(party % 1500 + night) for night in range(length)]


def weekday(day, first):
    return (day.toordinal() - first) % 7


def picky(fn, row):
    if int(row["ref"]) % 100 == 1:
        raise ValueError(f"booking {row['ref']} has no card")
    return fn(row)


def or_none(fn, item):
    try:
        return fn(item)
    except ValueError:
        return None


def days(size: int) -> list[date]:
    return [date(2021, 1, 1) + timedelta(at % 1500) for at in range(size)]


def contest(
    tool: str,
    fn: Task,
    make: Callable[[], Any],
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    summarise: Callable[[Any], object] = lambda answer: answer,
    *,
    keep: str = "",
    failing: bool = False,
    **settings: Any,
) -> Figures:
    """Times `ours(fq, fn, data, **options)`, or `theirs(map, fn, data)`, on a warm pool.

    `keep` is "store", "run_id", or "rerun" for a second call with that id. If it is "edited",
    every tenth row differs from the first call's. With `failing`, one row in a hundred is skipped.
    """
    options: dict[str, Any] = {"workers": WORKERS}
    if keep:
        options |= {"store": "job.db", "run_id": None if keep == "store" else "job"}
    if failing:
        fn, options["on_error"] = partial(picky, fn), "skip"
    with TOOLS[tool](**settings) as run:

        def skipping(fn: Task, items: Iterable[Any]) -> Iterable[Any]:
            return (each for each in run(partial(or_none, fn), items) if each is not None)

        if tool == "flexiq-mp":
            call = partial(ours, import_module("flexiq_mp"), fn, make(), **options)
        else:
            call = partial(theirs, skipping if failing else run, fn, make())
        if keep == "rerun":
            call()
        elif keep == "edited":
            earlier = [row if at % 10 else row | {"party": -1} for at, row in enumerate(make())]
            ours(import_module("flexiq_mp"), fn, earlier, **options)
        figures, answer = cores_fed(call)
    return {**figures, "answer": digest(summarise(answer))}


def calling(name: str, *more: Any, **fixed: Any) -> Callable[..., Any]:
    return lambda fq, fn, data, **options: getattr(fq, name)(fn, data, *more, **fixed, **options)


def mapped(run: Any, fn: Task, items: Iterable[Any]) -> list[Any]:
    return list(run(fn, items))


def records(tool: str, size: int, shape: str = "nested", **settings: Any) -> Figures:
    def make() -> list[Any]:
        return list(bookings(size, shape))

    return contest(tool, with_quote, make, calling("map"), mapped, **settings)


def dates(tool: str, size: int, way: str, **settings: Any) -> Figures:
    def in_batches(run: Any, fn: Task, items: list[date]) -> list[date]:
        return list(chain(*run(fn, [items[at : at + 500] for at in range(0, size, 500)])))

    def in_pairs(run: Any, fn: Task, items: list[date]) -> list[date]:
        return run(fn, zip(items, counts, strict=True))

    def wrapping(wrap: Callable[[Task], Task]) -> Callable[..., Any]:
        return lambda run, fn, items: run(wrap(fn), items)

    if way == "iterables" and tool != "flexiq-mp":
        settings["call"] = "starmap"
    counts = [at % 30 for at in range(size)]
    fn, ours, theirs = {
        "plain": (week_later, calling("map"), mapped),
        "memory": (week_later, calling("map", memory=1_000_000), mapped),
        "memory-function": (week_later, calling("map", memory=date.toordinal), mapped),
        "batch_size": (weeks_later, calling("map", batch_size=500), in_batches),
        "kwargs": (later, calling("map", kwargs={"days": 7}), wrapping(partial(partial, days=7))),
        "iterables": (later, calling("map", counts), in_pairs),
        "yield": (nights, calling("map"), wrapping(partial(partial, listed))),
        "async": (awaited, calling("map"), wrapping(partial(partial, on_loop))),
    }[way]
    return contest(tool, fn, partial(days, size), ours, theirs, **settings)


def totals(tool: str, size: int, way: str = "sum", **settings: Any) -> Figures:
    def make() -> list[Any]:
        return list(bookings(size, "flat"))

    fn, combine, start, fixed = {
        "sum": (rate_of, operator.add, Decimal, {}),
        "count": (room_of, tally, Counter, {"merge": operator.add}),
    }[way]

    def theirs(run: Any, fn: Task, rows: list[Any]) -> Any:
        return reduce(combine, run(fn, rows), start())

    ours = calling("reduce", combine, initial=start(), **fixed)
    return contest(tool, fn, make, ours, theirs, **settings)


def workflow(tool: str, size: int, length: int) -> Figures:
    """Each party gives `length` nights, whose weekdays are summed."""
    parties = max(1, size // length)
    if tool != "flexiq-mp":
        with TOOLS[tool]() as run:
            stays = partial(run, partial(stay, length=length), range(parties))
            figures, total = cores_fed(lambda: sum(run(partial(weekday, first=1), chain(*stays()))))
        return {**figures, "answer": digest(total)}

    import flexiq_mp as fq

    options = {"max_children": None}
    steps = (
        fq.Workflow("stays")
        .step("parties", range, args=(parties,))
        .fan_out("stay", stay, after="parties", kwargs={"length": length}, flatten=True, **options)
        .fan_out("weekday", weekday, after="stay", kwargs={"first": 1}, **options)
        .reduce("sum", operator.add, after="weekday")
    )
    with fq.Executor(workers=WORKERS) as executor:
        warm(partial(fq.map, executor=executor))
        figures, total = cores_fed(lambda: executor.submit_workflow(steps).result())
    return {**figures, "answer": digest(total)}


def plain_rows(data: Any) -> list[Any]:
    """The rows of a frame, or the values of a series, of any library."""
    if hasattr(data, "to_pylist"):
        return data.to_pylist()
    if not hasattr(data, "columns"):
        return data.to_list()
    return data.to_dicts() if hasattr(data, "to_dicts") else data.to_dict("records")


def frames(
    tool: str, size: int, library: str, way: str, shape: str = "nested", **settings: Any
) -> Figures:
    module = import_module(library)
    if library == "pyarrow":
        series, table = module.array, module.Table.from_pylist
    else:
        series, table = module.Series, module.DataFrame

    def make() -> Any:
        return series(days(size)) if way.endswith("values") else frame_of(library, size, shape)

    def each_row(run: Any, fn: Task, data: Any) -> Any:
        return (table if way == "dicts" else series)(list(run(fn, plain_rows(data))))

    def groups(frame: Any) -> Any:
        if library == "pandas":
            return frame.groupby("party")
        return frame.group_by("party", maintain_order=True)

    def by_group(fq: Any, fn: Task, frame: Any, **options: Any) -> Any:
        result = fq.apply(fn, groups(frame), **options)
        return result if library == "pandas" else result["result"]

    def each_group(run: Any, fn: Task, frame: Any) -> Any:
        return series(run(fn, [group for _, group in groups(frame)]))

    fn, ours, theirs = {
        "rows": (quote, calling("apply"), each_row),
        "dicts": (invoice, calling("apply"), each_row),
        "values": (week_later, calling("apply"), each_row),
        "groups": (dearest, by_group, each_group),
        "engine": (
            quote,
            lambda fq, fn, frame, **_: frame.apply(fn, axis=1, engine=fq),
            lambda _, fn, frame: frame.apply(fn, axis=1),
        ),
        "engine-values": (
            week_later,
            lambda fq, fn, values, **_: values.map(fn, engine=fq),
            lambda _, fn, values: values.map(fn),
        ),
    }[way]
    return contest(tool, fn, make, ours, theirs, plain_rows, **settings)


def files(
    tool: str, size: int, source: str, target: str = "", shape: str = "nested", **settings: Any
) -> Figures:
    """`map_rows`, or without a target `map` over `fq.rows`."""
    if "parquet" in (source, target):
        import_module("pyarrow.parquet")
    make, output = partial(source_file, source, size, shape), Path(f"out.{target}")
    if not target:
        return contest(
            tool,
            quote,
            make,
            lambda fq, fn, path, **options: fq.map(fn, fq.rows(path), **options),
            lambda run, fn, path: list(run(fn, read_rows(path))),
            **settings,
        )

    def theirs(run: Any, fn: Task, path: Path) -> None:
        write_rows(output, run(fn, read_rows(path)))

    def written(_: object) -> list[Any]:
        return list(read_rows(output))

    return contest(tool, with_quote, make, calling("map_rows", output), theirs, written, **settings)


if __name__ == "__main__":
    main(globals())
