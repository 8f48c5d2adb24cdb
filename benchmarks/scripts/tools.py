"""Each contender as a warm `run(fn, items) -> list`.

A library is imported only by the tool that uses it, so that a process holds one contender.
"""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import WORKERS, Figures, digest, timed

Task = Callable[..., Any]
Run = Callable[[Task, Iterable[Any]], list[Any]]

TOOLS: dict[str, Callable[..., AbstractContextManager[Run]]] = {}
HEAVY_MODULES = (
    "numpy",
    "pandas",
    "polars",
    "pyarrow.parquet",
    "sklearn.model_selection",
    "sklearn.svm",
)
WARM_UP_SECONDS = 60


def race(
    tool: str,
    fn: Task,
    make_items: Callable[[], Iterable[Any]],
    summarise: Callable[[list[Any]], object] = list,
    **settings: Any,
) -> Figures:
    """Times one call. Items are made once the pool is up, so that no forked worker has them."""
    with TOOLS[tool](**settings) as run:
        items = make_items()
        seconds, results = timed(lambda: run(fn, items))
        if settings.get("call") == "imap_unordered":
            results.sort()
        return {"seconds": seconds, "answer": digest(summarise(results))}


def check_in(modules: list[str], *_: object) -> int:
    for module in modules:
        import_module(module)
    time.sleep(0.02)
    return os.getpid()


def warm(run: Run, workers: int = WORKERS) -> Run:
    """Calls `run` until every worker has started and has the script's heavy imports."""
    task = partial(check_in, [module for module in HEAVY_MODULES if module in sys.modules])
    deadline = time.monotonic() + WARM_UP_SECONDS
    seen: set[int] = set()
    while len(seen) < workers:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(seen)} of {workers} workers took a task")
        seen.update(run(task, [(index,) for index in range(3 * workers)]))
    return run


def tool(name: str) -> Callable[[Callable[..., Iterator[Run]]], Any]:
    return lambda opener: TOOLS.setdefault(name, contextmanager(opener))


@tool("plain loop")  # As a peer, where no pool applies.
def plain_loop() -> Iterator[Run]:
    yield lambda fn, items: list(map(fn, items))


@tool("serial")
def serial(call: str = "map") -> Iterator[Run]:
    mapper = itertools.starmap if call == "starmap" else map
    yield lambda fn, items: list(mapper(fn, items))


@tool("flexiq-mp")
def flexiq(
    call: str = "map", store: bool = False, workers: int = WORKERS, **options: Any
) -> Iterator[Run]:
    import flexiq_mp as fq

    mapper = partial(fq.imap, ordered=False) if call == "imap_unordered" else getattr(fq, call)
    # Every call creates a store file of its own, so the timed one pays for that.
    stores = (f"{index}.db" if store else None for index in itertools.count())

    def run(fn: Task, items: Iterable[Any]) -> list[Any]:
        results = mapper(fn, items, workers=workers, store=next(stores), **options)
        return results if isinstance(results, list) else list(results)

    yield warm(run, workers)


def through(executor: Any, call: str, **options: Any) -> Run:
    """One of the ways to map over a `concurrent.futures.Executor`."""

    def submit(fn: Task, items: Iterable[Any]) -> list[Any]:
        futures = [executor.submit(fn, item) for item in items]
        return [future.result() for future in futures]

    return {
        "submit": submit,
        "map": lambda fn, items: list(executor.map(fn, items, **options)),
        "submit_map": lambda fn, items: executor.submit_map(fn, items).result(),
    }[call]


@tool("fq.Executor")
def flexiq_executor(call: str, throttle: list[int] | None = None) -> Iterator[Run]:
    import flexiq_mp as fq

    with fq.Executor(workers=WORKERS, throttle=throttle and fq.Throttle(*throttle)) as executor:
        yield warm(through(executor, call))


@tool("fq.Client")
def flexiq_client() -> Iterator[Run]:
    import flexiq_mp as fq

    client = fq.Client("client.db")
    command = [sys.executable, "-m", "flexiq_mp", "worker", "--store", "client.db"]
    with subprocess.Popen([*command, "--concurrency-per-parent", str(WORKERS)]) as worker:

        def run(fn: Task, items: Iterable[Any]) -> list[Any]:
            return client.submit_map(fn, items).result()

        try:
            # A worker command that cannot start would leave `result()` waiting for ever.
            client.submit_map(abs, [0]).wait(timeout=20)
            yield warm(run)
        finally:
            worker.terminate()


@tool("Pool")
def pool(call: str = "map", chunk: int | None = None) -> Iterator[Run]:
    import multiprocessing

    # Fork is Pool's fastest start method. Its default chunks, four a worker, suit even work.
    with multiprocessing.get_context("fork").Pool(WORKERS) as workers:
        warm(workers.map)
        mapper = partial(getattr(workers, call), chunksize=chunk)
        lazy = call.startswith("imap")
        yield (lambda fn, items: list(mapper(fn, items))) if lazy else mapper


@tool("streaming Pool")
def streaming_pool() -> Iterator[Any]:
    """Its results come lazily, so that reading and writing a file overlap the work."""
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(WORKERS) as workers:
        warm(workers.map)
        yield partial(workers.imap, chunksize=1000)


@tool("ProcessPoolExecutor")
def process_pool_executor(call: str, chunk: int = 1) -> Iterator[Run]:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(WORKERS, get_context("fork")) as executor:
        warm(executor.map)
        yield through(executor, call, chunksize=chunk)


@tool("loky")
def loky(call: str) -> Iterator[Run]:
    from loky import get_reusable_executor

    with get_reusable_executor(WORKERS, timeout=300) as executor:
        yield warm(through(executor, call))


def joblib_backend(backend: str) -> AbstractContextManager[object]:
    from joblib import parallel_config

    if backend == "flexiq_mp":
        import_module("flexiq_mp.joblib")
    return parallel_config(backend=backend)


@tool("joblib")
def joblib(
    chunk: int | None = None, backend: str = "loky", wraps_each: bool = False, **options: Any
) -> Iterator[Run]:
    from joblib import Parallel, delayed

    def using(parallel: Any) -> Run:
        def run(fn: Task, items: Iterable[Any]) -> list[Any]:
            if wraps_each:  # as joblib's manual writes it
                return parallel(delayed(fn)(item) for item in items)
            return parallel(map(delayed(fn), items))

        return run

    # One `delayed` wrapper for all items, and one managed `Parallel` for all calls.
    with joblib_backend(backend):
        warm(using(Parallel(WORKERS)))
        with Parallel(WORKERS, batch_size=chunk or "auto", **options) as parallel:
            yield using(parallel)


@tool("mpire")
def mpire(chunk: int | None = None) -> Iterator[Run]:
    from mpire import WorkerPool

    # Its workers stay alive between calls, and it does not join array results into one array.
    with WorkerPool(WORKERS, keep_alive=True) as workers:
        warm(workers.map)
        yield partial(workers.map, chunk_size=chunk, concatenate_numpy_output=False)


@contextmanager
def dask_client() -> Iterator[Any]:
    from distributed import Client

    command = [sys.executable, Path(__file__).with_name("local_cluster.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        with Client(host.stdout.readline().decode().strip()) as client:
            yield client
        host.stdin.close()


@tool("client.map")
def client_map() -> Iterator[Run]:
    # `pure=False` spares Dask the hashing of each item.
    with dask_client() as client:
        yield warm(lambda fn, items: client.gather(client.map(fn, items, pure=False)))


@tool("dask.bag")
def dask_bag(partitions: int) -> Iterator[Run]:
    from dask.bag import from_sequence

    with dask_client():
        yield warm(lambda fn, items: from_sequence(items, npartitions=partitions).map(fn).compute())


@contextmanager
def executor_on(pool: str, **options: Any) -> Iterator[Any]:
    """An executor with the "local" pool or the "dask" one."""
    import flexiq_mp as fq

    with dask_client() if pool == "dask" else nullcontext() as client:
        if client is None:
            options["workers"] = WORKERS
        else:
            options["pool"] = import_module("flexiq_mp.dask").DaskPool(client)
        with fq.Executor("job.db", **options) as executor:
            yield executor


@tool("executor with store")
def executor_with_store(pool: str, throttle: list[int] | None = None) -> Iterator[Run]:
    import flexiq_mp as fq

    with executor_on(pool, throttle=throttle and fq.Throttle(*throttle)) as executor:
        yield warm(partial(fq.map, executor=executor))
