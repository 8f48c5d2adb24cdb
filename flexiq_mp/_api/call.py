"""`Call`, which carries out `map` and its relatives, and the latest run that one has kept."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from operator import length_hint
from typing import TYPE_CHECKING, Any, NoReturn

from flexiq_mp._api.causes import LAST_RUN_ADVICE, raise_failure, report_skipped
from flexiq_mp._api.options import (
    CallOptions,
)
from flexiq_mp._api.totals import is_folded, stored_total
from flexiq_mp._coordinator.commands import StopIdleWorkers
from flexiq_mp._formats.base import OpenFiles, Source
from flexiq_mp._formats.iterables import is_listed, source_of
from flexiq_mp._formats.registry import file_job_of
from flexiq_mp._formats.several import items_of
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._model.fold_tree import FIRST_RANGE
from flexiq_mp._model.options import check_callable
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._model.records import NodeKind, RunKind
from flexiq_mp._runs.driver import MapDriver
from flexiq_mp._runs.file_jobs import error_handling, write_results
from flexiq_mp._runs.result_buffer import Results
from flexiq_mp._runs.spec import RunBuilder

if TYPE_CHECKING:
    from flexiq_mp._api.run import Run
    from flexiq_mp._model.status import Failure

_FIRST_ITEMS = 2_048  # of a list; they are stored with the run, which saves a small call one turn

_last_run: Run | None = None


def last_kept_run() -> Run | None:
    """Return the run that `last_run()` gives."""
    return _last_run


class Call:
    """One call such as `map`, from its checked arguments to its results."""

    source: Source
    _files: OpenFiles | None = None
    _adapter: Callable[[Any], Adapter] | None = None
    _unit = "item"

    def __init__(self, options: CallOptions, expected: int = 0) -> None:
        self._options = options
        self._manager, self._own_store = options.manager()
        if self._manager.runtime and options.run_id is None:
            self._manager.runtime.start_first_workers(expected)
        self._builder = RunBuilder(self._manager.mode, options.run_id, setup=options.setup)
        self._driver: MapDriver | None = None

    @classmethod
    def of_items(
        cls,
        fn: Any,
        items: Iterable[Any],
        kind: NodeKind,
        options: CallOptions,
        more: Sequence[Iterable[Any]] = (),
        fold: tuple[Any, ...] | None = None,
    ) -> Call:
        """`more` has any further iterables, whose items are further arguments."""
        check_callable("fn", fn)  # first, in case the arguments are swapped
        items, length = items_of([items, *more])
        listed = items if is_listed(items) else None
        call = cls(options, len(listed or ()))
        builder = call._builder.for_map(
            fn,
            options.task,
            kind,
            iterables=1 + len(more),
            fold=fold,
            skips=options.skips,
            listed=listed,
        )
        call._manager.check(builder)
        total = length if options.total is None else options.total
        has_batches = bool(options.task.batch_size) and kind is NodeKind.MAP
        call.source = source_of(
            builder.serializer, builder.mode.is_durable, items, total, has_batches=has_batches
        )
        return call

    @classmethod
    def of_files(
        cls, kind: RunKind, fn: Any, source: object, target: str | None, given: dict[str, Any]
    ) -> Call:
        file_job = file_job_of(kind)
        assert file_job
        job = file_job.describe(source, given, writes=target is not None)
        options = CallOptions.parse(given, "row", others=[name for name in job if name != "source"])
        if target is not None:
            job |= {"target": target, **error_handling(given.get("on_error", "raise"), job)}
        call = cls(options)
        builder = call._builder
        builder.for_map(fn, options.task, NodeKind.MAP, kind, file_job.result_affecting(job))
        call._manager.check(builder)
        is_durable = builder.mode.is_durable
        call._files = file_job.open(job, builder.serializer, is_durable, options.on_change)
        call.source = call._files.source
        # A retry follows a changed file as an update does, but never starts afresh or keeps all.
        on_change = "update" if options.on_change == "update" else "error"
        builder.settings.update({kind: file_job.with_absolute_paths(job)}, on_change=on_change)
        return call

    def collect(self) -> list[Any]:
        results: list[Any] = []
        try:
            driver = self._start(lazy=False, failures_first=self._options.raises)
            for piece in driver.results():
                if isinstance(piece, Results):
                    results += piece.values
                    driver.delivered(piece.start, len(piece.values))
                elif self._options.skips:
                    driver.skip(piece)
                else:
                    results.append(self._failure(piece))
            self._finish()
        except BaseException as error:
            results.clear()  # The traceback keeps this list, and its arrays keep temporary files.
            self._abort(error)
            raise
        return results

    def total(self) -> Any:
        """Return the total of a `reduce`. Its results are only counted here."""
        try:
            driver = self._start(lazy=False, ordered=False, failures_first=self._options.raises)
            for piece in driver.results():
                if isinstance(piece, Results):
                    driver.delivered(piece.start, len(piece.values))
                elif self._options.skips:
                    driver.skip(piece)
                else:
                    self._stop_at(piece)
            driver.finish(keep=True)
            session = driver.session
            if session.fatal or not is_folded(session.claim.store, session.claim.run):
                raise session.why_ended()
            total = stored_total(session.claim.store, session.claim.run, session.serializer)
            driver.is_kept = bool(driver.skipped)
            if not driver.is_kept:
                self._manager.discard(session.claim.run)
        except BaseException as error:
            self._abort(error)
            raise
        self._close()
        return total

    def stream(self, *, ordered: bool) -> Generator[Any, None, None]:
        is_finalizing = sys.is_finalizing  # At exit the run is stopped, and globals may be gone.
        try:
            failures_first = self._options.raises and not ordered
            driver = self._start(lazy=True, ordered=ordered, failures_first=failures_first)
            for piece in driver.results():
                if not isinstance(piece, Results):
                    if self._options.skips:
                        driver.skip(piece)
                    else:
                        yield self._failure(piece)
                    continue
                values = iter(list(piece.values))  # A list's iterator tells how far it has got.
                try:
                    yield from values
                finally:
                    if not is_finalizing():
                        driver.delivered(piece.start, len(piece.values) - length_hint(values))
            self._finish()
        except BaseException as error:
            if not is_finalizing():
                self._abort(error)
            raise

    def write(self) -> Any:
        file_job = file_job_of(self._builder.spec.kind)
        assert file_job and self._files and self._files.sink
        try:
            stop_at = self._stop_at if self._options.raises else None
            summary = write_results(
                self._start(lazy=True), self._files.sink, stop_at, skips=self._options.skips
            )
            self._finish(summary)
        except BaseException as error:
            self._abort(error)
            raise
        return file_job.report(summary)

    def _start(
        self, *, lazy: bool, ordered: bool = True, failures_first: bool = False
    ) -> MapDriver:
        manager, builder, options = self._manager, self._builder, self._options
        first_items = _FIRST_ITEMS if self.source.is_in_memory and not lazy else 0
        if first_items and builder.spec.kind is RunKind.REDUCE:
            first_items = FIRST_RANGE  # or a worker would start on part of the next
        with manager.open(builder, self.source, options.on_change, first_items) as session:
            name = builder.spec.name
            self._driver = MapDriver(manager, session, self.source, name, options.bars, lazy=lazy)
        adapter = self._files.adapter if self._files else self._adapter
        allows_trial = not (
            lazy or builder.mode.is_durable or builder.mode.is_inline or builder.mode.is_remote
        )
        config = builder.config(
            wants_results=True, awaits_consumer=True, adapter=adapter, allows_trial=allows_trial
        )
        self._driver.start(config, ordered=ordered, failures_first=failures_first)
        return self._driver

    def _failure(self, letter: DeadLetter) -> Failure:
        """The `Failure` that takes an item's place, unless the call is to raise."""
        if self._options.raises:
            self._stop_at(letter)
        assert self._driver
        failure = self._driver.failure(letter)
        self._driver.delivered(letter.at, 1, failed=True)
        return failure

    def _stop_at(self, letter: DeadLetter) -> NoReturn:
        """Raise the item's exception. It is already stored, so `abort` records no other."""
        assert self._driver
        self._driver.has_recorded_cause = True
        raise_failure(self._driver.failure(letter))

    def _finish(self, summary: dict[str, Any] | None = None) -> None:
        assert self._driver
        self._driver.finish(summary)
        self._close()

    def _abort(self, error: BaseException) -> None:
        global _last_run
        try:
            if self._driver:
                self._driver.abort(error)
                if self._driver.drop_if_disk_is_full(error):
                    _last_run, self._driver.is_kept = None, False
            else:
                self._builder.abandon()
        finally:
            self._close()

    def _close(self) -> None:
        global _last_run
        if (driver := self._driver) and driver.is_kept:
            from flexiq_mp._api.run import run_of  # Most calls keep no run.

            run = run_of(self._manager, driver.session.claim.run, self._builder.spec.id)
            _last_run = run._follow(driver.session, self.source)
            run._discard_when_dropped()
            if driver.first_skipped:
                unit, advice = "row" if self._files else self._unit, LAST_RUN_ADVICE
                report_skipped(driver.skipped, unit, driver.first_skipped.error, advice)
        if self._options.has_own_pool and self._manager.runtime:
            self._manager.runtime.send(StopIdleWorkers(always=True))  # A retry starts new ones.
        self.source.close()
        if self._files:
            self._files.close()
        if self._own_store:
            self._own_store.close()
