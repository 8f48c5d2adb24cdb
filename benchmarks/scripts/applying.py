"""`fq.apply` and `engine=fq` on pandas frames. Each workload has two sets of inputs and functions.

Every contender starts from a pandas frame, and ends with one value for each row or group.
"""

import gc
import itertools
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import MB, WORKERS, Figures, cores_fed, digest, expect, main
from tools import TOOLS, dask_client, warm

PIECES = 32
WORD = re.compile(r"[a-z]+")


def orders(size: int) -> pd.DataFrame:
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "id": np.arange(size),
            "customer": rng.permutation(size) // 100,
            "qty": rng.integers(1, 20, size),
            "price": rng.random(size).round(2) * 90 + 1,
            "sku": [f"SKU-{n:06}" for n in rng.integers(0, 10**6, size)],
            "region": pd.Categorical(rng.choice(["north", "south", "east", "west"], size)),
            "placed": pd.to_datetime(rng.integers(1.6e9, 1.7e9, size), unit="s"),
            "is_gift": rng.random(size) < 0.1,
        }
    )


def instalment(row):
    rate = 0.002 + zlib.crc32(row["sku"].encode()) % 7 / 1000
    balance = row["qty"] * row["price"]
    payment = balance / 40
    for _ in range(100):
        balance = balance * (1 + rate) - payment
    return round(balance, 2)


def trips(size: int) -> pd.DataFrame:
    rng = np.random.default_rng(2)
    places = np.array(["Zürich", "São Paulo", "Oslo", "Kraków", "Lima", "Accra"])
    trips = pd.DataFrame(
        {
            "lat": rng.uniform(-60, 60, size),
            "lon": rng.uniform(-180, 180, size),
            "place": rng.choice(places, size),
            "driver": [f"driver {n}" for n in rng.permutation(size) // 100],
            "stops": pd.array(rng.integers(0, 6, size), "Int64"),
            "fare": rng.gamma(2, 9, size).astype("float32"),
            "began": pd.to_datetime(rng.integers(1.6e9, 1.7e9, size), unit="s", utc=True),
            "note": rng.choice(np.array(["late", "shared ride", None]), size),
        }
    )
    return trips.set_axis(rng.permutation(size))


DEPOTS = [(n * 0.17 - 1, n * 0.5 - 3) for n in range(12)]


def nearest_depot(row):
    lat, lon = math.radians(row["lat"]), math.radians(row["lon"])
    best, closest = 0, -1.0
    for at, (y, x) in enumerate(DEPOTS):
        cosine = math.sin(lat) * math.sin(y) + math.cos(lat) * math.cos(y) * math.cos(lon - x)
        if cosine > closest:
            best, closest = at, cosine
    return f"{row['place'].upper()}/{best}"


def texts(size: int, words: str, length: int) -> pd.DataFrame:
    picks = np.random.default_rng(3).choice(words.split(), (size, length)).tolist()
    return pd.DataFrame({"text": list(map(" ".join, picks))})


def reviews(size: int, length: int = 22) -> pd.DataFrame:
    words = "The parcel came late, but GOOD value and a sturdy box; would buy again"
    return texts(size, words, length)


def addresses(size: int) -> pd.DataFrame:
    return texts(size, "12 407 Rue Straße de la Königs Église Ave. Øster North Plaza Flat 3b", 8)


def readability(text):
    words = WORD.findall(text.lower())
    return sum(len(word) ** 2 for word in set(words)) / (len(words) + 1)


def postal_key(text):
    letters = [each for each in text.casefold() if each.isalnum()]
    code = 0
    for letter in letters:
        code = (code * 31 + ord(letter)) % 1_000_003
    return f"{''.join(sorted(letters)[:6])}-{code}"


def trend(group):
    spent = (group["qty"] * group["price"]).to_numpy()
    slope = np.polyfit(np.arange(len(spent)), spent, 1)[0]
    return round(float(slope + np.median(spent) + group["price"].std()), 6)


def busiest_place(group):
    dear = group["place"][group["fare"] > group["fare"].median()]
    return f"{dear.max()} {group['stops'].sum()}"


class Work(NamedTuple):
    make: Callable[[int], pd.DataFrame]
    fn: Callable[[Any], Any]
    columns: list[str]  # that `fn` reads
    result: type
    key: str | None = None  # to group by

    @property
    def takes_values(self) -> bool:
        return len(self.columns) == 1


WORK = {
    "orders": Work(orders, instalment, ["qty", "price", "sku"], float),
    "trips": Work(trips, nearest_depot, ["lat", "lon", "place"], str),
    "reviews": Work(reviews, readability, ["text"], float),
    "essays": Work(lambda size: reviews(size, 44), readability, ["text"], float),
    "addresses": Work(addresses, postal_key, ["text"], str),
    "customers": Work(orders, trend, ["qty", "price"], float, "customer"),
    "drivers": Work(trips, busiest_place, ["place", "fare", "stops"], str, "driver"),
}
Apply = Callable[[], Any]
CONTENDERS: dict[str, Any] = {}
inherited: dict[str, Any] = {}  # by the forked Pool


def contender(name: str) -> Callable[[Callable[..., Iterator[Apply]]], Any]:
    return lambda opener: CONTENDERS.setdefault(name, contextmanager(opener))


def on_piece(frame: pd.DataFrame, work: Work) -> list[Any]:
    """The quickest plain loop over some rows or values."""
    columns, fn = [frame[name].tolist() for name in work.columns], work.fn
    if work.takes_values:
        return list(map(fn, columns[0]))
    a, b, c = work.columns
    return [fn({a: x, b: y, c: z}) for x, y, z in zip(*columns, strict=True)]


@contender("serial")
def plain_loop(frame: pd.DataFrame, work: Work) -> Iterator[Apply]:
    if work.key:
        yield lambda: [work.fn(group) for _, group in frame.groupby(work.key)]
    else:
        yield lambda: on_piece(frame, work)


@contender("pandas")
def pandas_apply(frame: pd.DataFrame, work: Work, method: str = "apply") -> Iterator[Apply]:
    if work.key:
        yield lambda: getattr(frame.groupby(work.key)[work.columns], method)(work.fn)
    elif work.takes_values:
        yield lambda: getattr(frame["text"], method)(work.fn)
    else:
        yield lambda: getattr(frame, method)(work.fn, axis=1)


@contender("flexiq-mp")
def flexiq(frame: pd.DataFrame, work: Work, way: str = "usecols") -> Iterator[Apply]:
    import flexiq_mp as fq

    stores = (f"{index}.db" for index in itertools.count())

    def apply(data: pd.DataFrame = frame) -> Any:
        if way == "engine":  # It takes no options, so it has no store file.
            return data.apply(work.fn, axis=1, engine=fq)
        options = {"workers": WORKERS, "store": next(stores)}
        if work.takes_values:
            return fq.apply(work.fn, data["text"], **options)
        usecols = work.columns if way == "usecols" else None
        data = data.groupby(work.key) if work.key else data
        return fq.apply(work.fn, data, usecols=usecols, **options)

    if way == "engine":
        expect(len(os.sched_getaffinity(0)) == WORKERS, f"{WORKERS} usable CPUs, as by taskset")
    with TOOLS["flexiq-mp"](workers=WORKERS):
        apply(work.make(2_000))
        yield apply


def pool_piece(span: tuple[int, int]) -> Any:
    frame, work = inherited["frame"], inherited["work"]
    if not work.key:
        results = on_piece(frame.iloc[slice(*span)], work)
        return np.array(results) if work.result is float else results
    bounds = inherited["bounds"][span[0] : span[1] + 1]
    return [work.fn(frame.iloc[start:stop]) for start, stop in itertools.pairwise(bounds)]


@contender("Pool")
def tuned_pool(frame: pd.DataFrame, work: Work) -> Iterator[Apply]:
    def gather(pool: Any, index: pd.Index) -> pd.Series:
        spans = itertools.pairwise(len(index) * at // PIECES for at in range(PIECES + 1))
        parts = pool.map(pool_piece, list(spans), chunksize=1)
        joined = np.concatenate(parts) if work.result is float else list(itertools.chain(*parts))
        return pd.Series(joined, index)

    def by_group() -> pd.Series:  # It forks once the rows are sorted, so as to inherit them.
        codes, keys = pd.factorize(frame[work.key], sort=True)
        order = codes.astype(np.min_scalar_type(len(keys))).argsort(kind="stable")
        inherited["frame"] = frame[work.columns].take(order)
        inherited["bounds"] = [0, *np.bincount(codes).cumsum().tolist()]
        with get_context("fork").Pool(WORKERS) as pool:
            return gather(pool, keys)

    inherited.update(frame=frame, work=work)
    if work.key:
        yield by_group
        return
    with get_context("fork").Pool(WORKERS) as pool:
        warm(pool.map)
        yield lambda: gather(pool, frame.index)


@contender("Dask")
def dask_frame(frame: pd.DataFrame, work: Work) -> Iterator[Apply]:
    import dask.dataframe as dd

    def apply(data: pd.DataFrame = frame) -> Any:
        meta = ("result", work.result)
        if work.key:  # Dask does not keep a group's rows in order, so each key is one partition's.
            ordered = data.set_index(work.key)[work.columns].sort_index(kind="stable")
            parts = dd.from_pandas(ordered, npartitions=8)
            return parts.map_partitions(lambda x: x.groupby(level=0).apply(work.fn), meta=meta)
        parts = dd.from_pandas(data[work.columns], npartitions=8, sort=False)
        return parts.map_partitions(lambda x: pd.Series(on_piece(x, work), x.index), meta=meta)

    with dask_client() as client:
        warm(lambda fn, items: client.gather(client.map(fn, items, pure=False)))
        apply(work.make(2_000)).compute()
        yield lambda: apply().compute()


@contender("Daft")
def daft_frame(frame: pd.DataFrame, work: Work) -> Iterator[Apply]:
    os.environ.update(DO_NOT_TRACK="1", DAFT_PROGRESS_BAR="0")
    import daft

    dtype = daft.DataType.float64() if work.result is float else daft.DataType.string()

    @daft.cls(use_process=True, max_concurrency=WORKERS)
    class Task:
        @daft.method.batch(return_dtype=dtype, batch_size=len(frame) // PIECES + 1)
        def run(self, *columns):
            named = zip(work.columns, columns, strict=True)
            return on_piece(
                pd.DataFrame({name: x.to_arrow().to_pandas() for name, x in named}), work
            )

    def apply(data: pd.DataFrame = frame) -> Any:
        result = Task().run(*map(daft.col, work.columns)).alias("result")
        return daft.from_pandas(data[work.columns]).select(result).to_pandas()["result"]

    apply(work.make(2_000))
    yield apply


@contender("pandarallel")
def pandarallel_apply(frame: pd.DataFrame, work: Work) -> Iterator[Apply]:
    from pandarallel import pandarallel

    pandarallel.initialize(nb_workers=WORKERS, verbose=0, use_memory_fs=False)
    used = frame if work.key else frame[work.columns]
    with pandas_apply(used, work, "parallel_apply") as apply:
        yield apply


def race(tool: str, size: int, name: str, **settings: Any) -> Figures:
    work = WORK[name]
    with CONTENDERS[tool](work.make(size), work, **settings) as apply:
        figures, results = cores_fed(apply)
    return {**figures, "answer": digest(results if tool == "serial" else results.tolist())}


def small_calls(tool: str, size: int) -> Figures:
    """`size` calls on a frame of ten rows, without a store file."""
    import flexiq_mp as fq

    frame = orders(10)[WORK["orders"].columns]
    with TOOLS["flexiq-mp"]():
        call = {
            "flexiq-mp": lambda: fq.apply(instalment, frame, workers=WORKERS),
            "map": lambda: pd.Series(fq.map(instalment, frame.to_dict("records"), workers=WORKERS)),
            "serial": lambda: frame.apply(instalment, axis=1),
        }[tool]
        call()
        start = time.perf_counter()
        results = [call().tolist() for _ in range(size)]
        return {"seconds": time.perf_counter() - start, "answer": digest(results)}


def memory(tool: str, size: int, name: str) -> Figures:
    """How far `apply` raises the caller's peak, in copies of the columns that it uses."""

    def status(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    work = WORK[name]
    # Repeated from a small frame, so that no freed memory lies ready for the call to use.
    part = work.make(size // 100)
    frame = pd.concat([part] * 100, ignore_index=True)
    if work.key:
        frame[work.key] = np.arange(len(frame)) % (len(frame) // 100)
    used = frame[[*work.columns, *filter(None, [work.key])]].memory_usage(index=False).sum()
    with CONTENDERS[tool](frame, work) as apply:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        before = status("VmRSS")
        figures, result = cores_fed(apply)
        added = status("VmHWM") - before - result.memory_usage(index=False)
    return {**figures, "added": added / MB, "copies": added / used}


if __name__ == "__main__":
    main(globals())
