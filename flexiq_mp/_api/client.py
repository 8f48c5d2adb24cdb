"""`Client`, and what it has in common with an `Executor`: submitting runs and finding them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack

from flexiq_mp._api.options import Sources, SubmitKeywords, documented
from flexiq_mp._api.run import Run, run_of
from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.base import Source
from flexiq_mp._formats.iterables import source_of
from flexiq_mp._formats.registry import file_job_of
from flexiq_mp._formats.several import items_of
from flexiq_mp._model.options import (
    OnChange,
    StrPath,
    TaskOptions,
    check_on_change,
    check_on_error,
    check_seconds,
    checked_path,
)
from flexiq_mp._model.records import NodeKind, RunKind
from flexiq_mp._runs.call_setup import SETUP_OPTIONS, CallSetup
from flexiq_mp._runs.file_jobs import error_handling
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.runtime import Runtime
from flexiq_mp._runs.spec import Initializer, RunBuilder
from flexiq_mp._store import queries, status_queries
from flexiq_mp._store.database import Store, checked_store_path, default_path
from flexiq_mp.errors import OptionError, UnknownRunError
from flexiq_mp.stored import public

if TYPE_CHECKING:
    from flexiq_mp._model.status import RunStatus
    from flexiq_mp._model.workflow import Workflow

_SUBMIT_OPTIONS = "partition_key", "run_id", "on_change", *SETUP_OPTIONS


class Managers:
    """The run managers of a client or an executor, by store. Any thread may use it.

    A store file that is not there is made only when a run goes into it, so that to read from a
    mistyped path leaves nothing behind.
    """

    def __init__(
        self, runtime: Runtime | None, initializer: Callable[[bool], Initializer | None]
    ) -> None:
        self.runtime = runtime
        self.initializer = initializer  # takes whether the store is durable
        self._lock = threading.RLock()
        self._by_path: dict[str | None, RunManager] = {}

    def open(self, path: str | None) -> RunManager:
        with self._lock:
            if path not in self._by_path:
                initializer = self.initializer(path is not None)
                self._by_path[path] = RunManager(Store(path), self.runtime, initializer)
            return self._by_path[path]

    def existing(self, path: str | None) -> RunManager | None:
        is_there = path is None or path in self._by_path or os.path.lexists(path)
        return self.open(path) if is_there else None

    def opened(self) -> list[RunManager]:
        return list(self._by_path.values())

    def close_stores(self) -> None:
        for manager in self.opened():
            manager.store.close()


class BaseClient:
    """Submits runs to a store, and finds them there. `path` is the store's file, or None."""

    def __init__(self, path: StrPath | None, managers: Managers) -> None:
        self.path = checked_store_path(path)
        self._managers = managers
        managers.existing(self.path)  # The wrong kind of file is refused now.

    @documented
    def submit_map(
        self,
        fn: Callable[..., Any],
        items: Iterable[Any],
        *more: Iterable[Any],
        partition_key: str | int | None = None,
        buffer: bool = True,
        run_id: str | None = None,
        on_change: OnChange = "update",
        **options: Unpack[SubmitKeywords],
    ) -> Run:
        """Submit `fn(item)` for each item. Returns a `Run` once all the items are in the store.

        With `more` iterables, `fn` gets one item from each, as in `map`.

        Options:
            buffer: With False, raise `RequestRejectedError` unless a parent of the throttle has
                room for the whole request right now.
            {setup options}
            {submit options}
            {run options}
            {task options}

        Example:
            import flexiq_mp as fq

            with fq.Executor() as executor:
                run = executor.submit_map(abs, [-1, -2], priority=5)
                run.result()  # [1, 2]
        """
        setup = CallSetup.take(rest := dict(options))
        task = TaskOptions.parse(rest, others=["buffer", *_SUBMIT_OPTIONS])
        manager = self._manager_for(run_id)
        builder = RunBuilder(manager.mode, run_id, partition_key, setup)
        builder.for_map(fn, task, iterables=1 + len(more))
        if not buffer and not (manager.runtime and manager.runtime.has_bounded_queue(task.queue)):
            raise OptionError(
                "buffer=False needs an executor whose throttle sets max_buffered_tasks"
            )
        items, _ = items_of([items, *more])
        source = source_of(
            builder.serializer, manager.mode.is_durable, items, has_batches=bool(task.batch_size)
        )
        return self._submit(manager, builder, source, on_change, buffer=buffer)

    @documented
    def submit_workflow(
        self,
        workflow: Workflow,
        *,
        partition_key: str | int | None = None,
        run_id: str | None = None,
        on_change: OnChange = "update",
    ) -> Run:
        """Submit a `Workflow`. Returns a `Run` once it is in the store.

        Options:
            {submit options}
            {run options}

        Example:
            import flexiq_mp as fq

            workflow = fq.Workflow("sum").step("total", sum, args=([1, 2],))
            with fq.Executor() as executor:
                executor.submit_workflow(workflow).result()  # 3
        """
        manager = self._manager_for(run_id)
        builder = RunBuilder(manager.mode, run_id, partition_key).for_workflow(workflow)
        return self._submit(manager, builder, None, on_change)

    @documented
    def submit_rows(
        self,
        fn: Callable[..., Any],
        source: Sources,
        target: StrPath,
        *,
        partition_key: str | int | None = None,
        run_id: str | None = None,
        on_change: OnChange = "update",
        **options: Any,
    ) -> Run:
        """Submit what `map_rows` does, as one request. Returns a `Run` at once.

        The process that runs it finds and opens the files when its turn comes. Its result is a
        `RowsReport`.

        Options:
            on_error: With "collect", failed rows go to the rejects, and the job goes on. With
                "skip", they are only counted.
            {setup options}
            {format options}
            {reading options}
            {writing options}
            {submit options}
            {run options}
            {task options}

        Example:
            import pathlib
            import flexiq_mp as fq

            pathlib.Path("in.csv").write_text("name,city\\nann,oslo\\n")
            with fq.Executor() as executor:
                report = executor.submit_rows(dict, "in.csv", "out.jsonl").result()
        """
        paths = source, target
        return self._submit_files(
            RunKind.ROWS, fn, paths, partition_key, run_id, on_change, options
        )

    @documented
    def submit_csv(
        self,
        fn: Callable[[Any], Any],
        source: Sources,
        target: StrPath,
        *,
        partition_key: str | int | None = None,
        run_id: str | None = None,
        on_change: OnChange = "update",
        **options: Any,
    ) -> Run:
        """Submit what `map_csv` does, as one request. Returns a `Run` at once.

        The process that runs it opens the files when its turn comes. Its result is a `CsvReport`.

        Options:
            on_error: With "collect", failed rows go to the rejects, and the job goes on. With
                "skip", they are only counted.
            {setup options}
            {reading options}
            {writing options}
            {submit options}
            {run options}
            {task options}

        Example:
            import pathlib
            import flexiq_mp as fq

            pathlib.Path("in.csv").write_text("name,city\\nann,oslo\\n")
            with fq.Executor() as executor:
                report = executor.submit_csv(dict, "in.csv", "out.csv").result()
        """
        paths = source, target
        return self._submit_files(RunKind.CSV, fn, paths, partition_key, run_id, on_change, options)

    def _submit_files(
        self,
        kind: RunKind,
        fn: Callable[[Any], Any],
        paths: tuple[Sources, StrPath],
        partition_key: str | int | None,
        run_id: str | None,
        on_change: str,
        options: dict[str, Any],
    ) -> Run:
        file_job = file_job_of(kind)
        assert file_job
        job = file_job.describe(paths[0], options, writes=True)
        check_on_error(on_error := options.pop("on_error", "raise"))
        setup = CallSetup.take(options)
        names = [name for name in job if name != "source"]
        task = TaskOptions.parse(options, others=[*names, "on_error", *_SUBMIT_OPTIONS])
        job["target"] = checked_path("target", paths[1])
        if file_job.uses_standard_streams(job) or job["rejects"] == "-":
            raise OptionError(
                f"submit_{kind} takes paths; for standard input or output, use map_{kind}"
            )
        job = file_job.with_absolute_paths(job) | error_handling(on_error, job)
        manager = self._manager_for(run_id)
        builder = RunBuilder(manager.mode, run_id, partition_key, setup)
        builder.settings.update({kind: job}, on_change=on_change)
        builder.for_map(fn, task, NodeKind.MAP, kind, file_job.result_affecting(job))
        return self._submit(manager, builder, None, on_change)

    def run(self, run_id: str) -> Run:
        """Return the stored `Run` of this id, or raise `UnknownRunError`."""
        where = "in this executor"
        for path in self._paths_to_search():
            if (manager := self._managers.existing(path)) is None:
                where = f"at {path}, where there is no store" if self.path else where
            elif (key := manager.store.read(queries.find, run_id)) is not None:
                return run_of(manager, key, run_id)
            elif path:
                where = f"in {path}"
        raise UnknownRunError(f"there is no run {run_id!r} {where}")

    def runs(self) -> list[Run]:
        """Return every run in the store, the oldest first."""
        return [
            run_of(manager, key, run_id)
            for manager in self._managers_to_list()
            for key, run_id, _ in manager.store.read(queries.listing)
        ]

    def statuses(self) -> list[RunStatus]:
        """Return the status of each of `runs()`. This is quicker than to ask each run."""
        stores = (manager.store for manager in self._managers_to_list())
        return [status for store in stores for status in status_queries.statuses(store)]

    def delete_run(self, run_id: str) -> None:
        """Remove a run that nobody is running, and give its disk space back."""
        run = self.run(run_id)
        run._manager.delete(run._key)

    def prune(self, older_than: float) -> list[str]:
        """Remove the runs that ended more than `older_than` seconds ago, and return their ids.

        A run that is live, or that waits for a worker, always stays. The other runs lose the
        results that they kept for items which have not been in their input for that long.
        """
        before = time.time() - check_seconds("older_than", older_than, zero=True)
        manager = self._managers.existing(self.path)
        return manager.prune(before) if manager else []

    def _managers_to_list(self) -> Iterable[RunManager]:
        if self._managers.existing(self.path) is None:
            print_notice(f"there is no store at {self.path}")
        return self._managers.opened()

    def _manager_for(self, run_id: str | None) -> RunManager:
        """A run with an id is meant to last, so it goes to the default store if need be."""
        if self.path or run_id is None:
            return self._managers.open(self.path)
        return self._managers.open(self._default_path())

    def _default_path(self) -> str | None:
        """The default store. Once opened, it stays the same, wherever the process moves."""
        opened = (each.store.path for each in self._managers.opened() if each.store.path)
        return next(opened, None) or checked_store_path(default_path())

    def _paths_to_search(self) -> Iterator[str | None]:
        yield self.path
        if self.path is None:
            yield self._default_path()

    def _submit(
        self,
        manager: RunManager,
        builder: RunBuilder,
        source: Source | None,
        on_change: str,
        *,
        buffer: bool = True,
    ) -> Run:
        check_on_change(on_change)
        session = manager.submit(builder, source, on_change, buffer=buffer)
        return run_of(manager, session.claim.run, builder.spec.id)._follow(session)


@public
class Client(BaseClient):
    """Reads the runs in a store, and submits runs for `flexiq-mp worker`. It starts no process.

    Options:
        store: The SQLite file. By default $FLEXIQ_MP_STORE, else .flexiq_mp/store.db.

    Example:
        import flexiq_mp as fq

        fq.map(abs, [-1, -2], run_id="sizes")

        with fq.Client() as client:  # later, in any process
            client.run("sizes").result()  # [1, 2]
    """

    path: str

    def __init__(self, store: StrPath | None = None) -> None:
        super().__init__(
            default_path() if store is None else store, Managers(None, _no_initializer)
        )

    def close(self) -> None:
        """Close the store's file. It is opened again if it is needed."""
        self._managers.close_stores()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _no_initializer(is_durable: bool) -> None:
    return None
