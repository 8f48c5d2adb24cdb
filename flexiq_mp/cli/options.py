"""Options that several commands share, and what they open."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

import flexiq_mp as fq
from flexiq_mp.errors import OptionError, PoolError, StoreError

F = TypeVar("F", bound=Callable[..., Any])

_DASK_CONNECT_SECONDS = 10


def count_option(name: str, least: int | None, help: str, **more: Any) -> Callable[[F], F]:
    kind = click.INT if least is None else click.IntRange(least)
    return click.option(name, type=kind, metavar="N", help=help, **more)


run_argument = click.argument("run_id", metavar="RUN")
store_option = click.option(
    "--store", metavar="PATH", help="Default: $FLEXIQ_MP_STORE, else .flexiq_mp/store.db."
)
progress_option = click.option(
    "--progress/--no-progress", default=None, help="Default: a bar, if stderr is a terminal."
)


def executor_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        count_option(
            "--workers", None, "Worker processes. Default: the usable CPUs; -2 is all but one."
        ),
        count_option("--parents", 1, "Parents that share out the tasks.", default=1),
        count_option("--concurrency-per-parent", 1, "Tasks that a parent runs at once."),
        count_option("--max-buffered-tasks", 0, "Further tasks that a parent queues."),
        count_option("--max-tasks-per-child", 1, "Replace a worker after so many tasks."),
        count_option("--max-worker-memory", 1, "Replace a worker that outgrows so many bytes."),
        click.option("--dask", metavar="ADDRESS", help="Run the tasks on this Dask scheduler."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextlib.contextmanager
def open_executor(store: str | None, options: dict[str, Any]) -> Iterator[fq.Executor]:
    """Takes the `executor_options` out of `options`."""

    def take(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names}

    throttle = fq.Throttle(**take("parents", "concurrency_per_parent", "max_buffered_tasks"))
    limits = take("workers", "max_tasks_per_child", "max_worker_memory")
    address = options.pop("dask")
    if address is not None and limits["workers"] is not None:
        raise OptionError("--workers cannot be given with --dask, as the cluster has its own")
    with (
        contextlib.nullcontext() if address is None else _dask_pool(address) as pool,
        fq.Executor(store, throttle=throttle, pool=pool, **limits) as executor,
    ):
        yield executor


@contextlib.contextmanager
def _dask_pool(address: str) -> Iterator[Any]:
    from flexiq_mp.dask import DaskPool  # First, as its error says what to install.

    # isort: split
    import distributed

    connect: Any = distributed.Client
    try:
        # A client that is made with a bad address takes long to collect, and is noisy about it.
        distributed.comm.get_address_host_port(address)
        client = connect(address, timeout=_DASK_CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise OptionError(f"--dask {address!r} is not a scheduler's address: {error}") from None
    except OSError as error:
        raise PoolError(f"cannot reach the Dask scheduler: {error}") from None
    with client:
        yield DaskPool(client)


def store_path(given: str | None) -> str:
    with fq.Client(given) as client:
        return (
            os.path.relpath(client.path)
            if client.path.startswith(os.getcwd() + os.sep)
            else client.path
        )


def existing_store(given: str | None) -> str:
    """The path of the store, which must be there."""
    if not os.path.exists(path := store_path(given)):
        raise StoreError(f"there is no store at {path}; name one with --store")
    return path


def is_unused(given: str | None) -> bool:
    """A default store that is missing has no runs, while a missing named one is a mistake."""
    return given is None and not os.path.exists(store_path(given))


def open_client(store: str | None) -> fq.Client:

    return fq.Client(existing_store(store))
