"""`Run`: a handle on one run, from any process that can open its store."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

from flexiq_mp._api.causes import last_step, mention_tolerated, raise_failure, without_failures
from flexiq_mp._api.completed import CompletedReader
from flexiq_mp._api.failures import FailureReader
from flexiq_mp._api.totals import stored_total
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._display import output
from flexiq_mp._display.progress import REFRESH_SECONDS, Bars, ProgressOption
from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.base import ResultForm, Source
from flexiq_mp._formats.registry import file_job_of
from flexiq_mp._model.error_reports import ErrorReport
from flexiq_mp._model.options import (
    OnError,
    StrPath,
    check_choice,
    check_on_error,
    check_seconds,
    checked_path,
)
from flexiq_mp._model.records import NodeKind, NodeRecord, RunKind, RunRecord
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp._model.status import Failure, RunStatus, split_child_name
from flexiq_mp._pickling.results import gather, gather_values
from flexiq_mp._runs.manager import ENDS, RunManager, poll_pauses
from flexiq_mp._runs.stored_code import stored_serializer
from flexiq_mp._store import blocks, finished, queries, status_queries
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp.errors import FlexiqError, OptionError
from flexiq_mp.stored import public

if TYPE_CHECKING:
    from flexiq_mp._formats.rows.job import FileJob

_UNSERVED_SECONDS = 1.0  # after which a wait says that no worker is there
_POLL_SECONDS = 0.02  # between looks at the store, for a part of a run's results


def run_of(manager: RunManager, key: int, run_id: str) -> Run:
    """The one handle that this manager has on the run."""
    known: Run | None = manager.handles.get(key)
    return known or Run(manager, key, run_id)


@public
class Run:
    """One run of a map, a workflow or a file job: its state, its results and its failures.

    Do not make one yourself. `submit_map`, `submit_workflow`, `submit_rows`, `run`, `runs` and
    `last_run` give them. `id` is its name in the store. In a notebook it shows as a report.

    Example:
        import flexiq_mp as fq

        with fq.Executor("jobs.db") as executor:
            run = executor.submit_map(abs, [-1, -2], run_id="sizes")
            run.result()  # [1, 2]

        fq.Client("jobs.db").run("sizes").result()  # The same, later and from any process.
    """

    __slots__ = (
        "__weakref__",
        "_form",
        "_is_disposable",
        "_key",
        "_known_serializer",
        "_manager",
        "_session",
        "_source",
        "_store",
        "id",
    )

    def __init__(self, manager: RunManager, key: int, run_id: str) -> None:
        self.id = run_id
        self._store = manager.store
        self._manager = manager
        self._key = key
        self._session: RunSession | None = manager.sessions.get(key)
        self._known_serializer: CallerSerializer | None = None
        self._source: Source | None = None  # the input, if the store may not have all of it
        self._form: ResultForm | None = None  # if the input was a frame of this process
        self._is_disposable = False
        manager.handles[key] = self

    def __repr__(self) -> str:
        try:
            return "<Run" + repr(self.status()).removeprefix("<RunStatus")
        except FlexiqError:
            return f"<Run {self.id!r}, no longer readable>"

    def status(self) -> RunStatus:
        """Return a snapshot of the run's state and of its steps' counts. It does not wait."""
        return status_queries.status(self._store, self._key)

    def wait(self, timeout: float | None = None, progress: ProgressOption = None) -> RunStatus:
        """Wait for the run to end, and return its final status, whatever that is.

        Options:
            timeout: Seconds after which to raise `TimeoutError`. The run goes on.
            progress: True, False or a label. By default a terminal or a notebook gets bars.
        """
        timeout = _checked_timeout(timeout)
        bars = Bars(progress)
        try:
            for _ in self._ticks(timeout, REFRESH_SECONDS if bars.is_on else None):
                _show(bars, self.status())
            status = self.status()
            output.flush()
            _show(bars, status)
        finally:
            bars.close()
        return status

    def result(
        self, node: str | None = None, timeout: float | None = None, *, on_error: OnError = "raise"
    ) -> Any:
        """Wait for the run, and return a map's list, a workflow's last value or a `RowsReport`.

        If there is no such result, this raises the cause, such as the failed item's exception.

        Options:
            node: A step's name, or a child such as "square[2]", whose result to return instead.
                It comes as soon as that node has settled, while the rest of the run goes on.
            timeout: Seconds after which to raise `TimeoutError`. The run goes on.
            on_error: With "collect", a `Failure` takes the place of each missing result.
                With "skip", failed items are left out of the list.

        Example:
            import flexiq_mp as fq

            with fq.Executor() as executor:
                run = executor.submit_map(abs, [-1, -2])
                run.result("abs[1]", timeout=60)  # 2
        """
        check_on_error(on_error)
        if file_job := self._file_job():
            return self._report(file_job, node, timeout)
        if self._record().kind is RunKind.REDUCE:
            return self._total(node, timeout)
        status = self.wait(timeout) if node is None else self._wait_for(node, timeout)
        if node is None and on_error == "raise" and status.state is not RunState.COMPLETED:
            self._failures.raise_cause(status, status.failed_step)
        step, index = split_child_name(node or last_step(status))
        if status.node(node or step).state is not NodeState.COMPLETED and on_error == "raise":
            self._failures.raise_cause(status, step, index)
        if self._source and self._source.is_in_memory:
            self._manager.store_rest(self._key, self._source)
        outcomes = self._store.read(blocks.outcomes, self._node(step), index)
        if on_error != "raise":  # It overrides a fan-out's own.
            outcomes = outcomes._replace(on_error="raise")
        values, failures = (gather_values if index is None else gather)(self._serializer, outcomes)
        if failures and on_error == "raise":
            raise_failure(failures[0])
        form = self._form if index is None else None
        if failures and on_error == "skip":
            kept = without_failures(
                failures, values, is_list=outcomes.has_children and index is None
            )
            return form.result(values, failures, skips=True) if form else kept
        if node is None and not failures and not mention_tolerated(status):
            self._discard_when_dropped()
        if form:
            return form.result(values, failures, skips=False)
        return values if outcomes.has_children and index is None else values[0]

    def completed(self, node: str | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield `(item, result)` once for each finished item, in any order, until the run ends.

        Those that are stored come first, and then the others as they finish. Failed items are
        left out: see `failures`. A file job is refused, as it stores only its output's text.

        Options:
            node: The name of a fan-out. It is needed only if a workflow has several.

        Example:
            import flexiq_mp as fq

            with fq.Executor() as executor:
                for item, result in executor.submit_map(abs, [-1, -2]).completed():
                    print(item, result)
        """
        if self._file_job():
            raise OptionError(
                "a file job has no completed(): read its target, or map over fq.rows() instead"
            )
        if node is not None:
            self.status().node(node)
        kinds = NodeKind.MAP, NodeKind.STARMAP, NodeKind.FAN_OUT
        names = [
            each.plan.name
            for each in self._record().nodes
            if each.plan.kind in kinds and not each.plan.folds
        ]
        if node not in names and (node is not None or len(names) != 1):
            choice = f"pass one of {names} as node" if names else f"run {self.id!r} has none"
            raise OptionError(f"completed() follows one map or fan-out: {choice}")
        return self._completed(node or names[0])

    def failures(self) -> list[Failure]:
        """Return the items that are out of attempts so far, by step and index."""
        return self._failures.all()

    def errors(self, limit: int | None = None) -> list[ErrorReport]:
        """Return all that went wrong, as text that needs none of the exceptions' classes.

        First comes the error that stopped the run, if any, and then each step's.

        Options:
            limit: The most failed items to give for each step.
        """
        return self._failures.reports(limit)

    def durations(self) -> dict[str, float]:
        """Return each step's seconds, from its first recorded batch to the end of its last."""
        return self._store.read(queries.durations, self._key)

    def retry(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        node: str | None = None,
        on_change: Literal["error", "keep"] = "error",
    ) -> Self:
        """Run what failed or never ran, and then the steps below it. Returns this run, at once.

        In a run with an id, the items whose own files have changed run again too.

        Options:
            fn: A function to use from now on, in the place of the stored one.
            node: The step that `fn` is for. By default, the one that failed.
            on_change: With "keep", go on although one of your modules or a shared file was
                edited after some of the results were recorded, and keep all of them.
        """
        check_choice("on_change", on_change, ("error", "keep"))
        self._session = self._manager.resume(
            self._key,
            self._serializer,
            function=fn,
            node=node,
            accept_edits=on_change == "keep",
            rest=self._source,
            live_functions=self._session.live_functions if self._session else None,
        )
        self._source = None
        return self

    def cancel(self) -> None:
        """Stop the waiting and running items, whichever process has them. Finished results stay."""
        self._manager.cancel(self._key)

    def write_report(self, path: StrPath) -> None:
        """Write the run's graph, failures and timeline as one HTML page. "-" is standard output."""
        from flexiq_mp._display.html import markup
        from flexiq_mp._formats.files.output import Target

        page = markup.page(f"flexiq-mp run {self.id}", self._repr_html_())
        with contextlib.closing(Target(checked_path("path", path))) as target:
            target.write(page.encode(errors="backslashreplace"))
            target.commit()

    def _install_world(self) -> None:
        """Only the command line may call this, since it changes the whole process."""
        from flexiq_mp._runs.stored_world import install_world

        install_world(self._store, self._key, self._serializer)

    def _repr_html_(self) -> str:
        from flexiq_mp._display.html import views
        from flexiq_mp._store import overview

        errors = self._store.read(overview.error_groups, self._key)
        return views.run_view(
            self.status(), errors, self._store.read(overview.stretches, self._key)
        )

    def _follow(self, session: RunSession, source: Source | None = None) -> Self:
        self._session, self._known_serializer, self._source = session, None, source
        self._form = source.form if source else None
        return self

    def _discard_when_dropped(self) -> None:
        if not self._is_disposable and not self._store.is_durable:
            self._is_disposable = True
            weakref.finalize(self, self._manager.discard, self._key).atexit = False

    @property
    def _serializer(self) -> CallerSerializer:
        """The one that made the run if that is still here, as it knows the script's classes."""
        if self._known_serializer is None:
            session = self._session
            self._known_serializer = getattr(session, "serializer", None) or (
                stored_serializer(
                    self._store, self._key, self.id, session.names if session else None
                )
            )
        return self._known_serializer

    @property
    def _failures(self) -> FailureReader:
        return FailureReader(self._store, self._key, self._serializer, self._form)

    def _record(self) -> RunRecord:
        return self._store.read(queries.load_summary, self._key)

    def _node(self, step: str) -> NodeRecord:
        return next(node for node in self._record().nodes if node.plan.name == step)

    def _file_job(self) -> FileJob | None:
        return file_job_of(self._store.read(queries.run_columns, self._key, "kind")[0])

    def _report(self, file_job: FileJob, node: str | None, timeout: float | None) -> Any:
        """A file job's result. Rows that went to the rejects raise nothing."""
        if node is not None:
            raise OptionError("a file job's rows are in its target, so result() takes no node")
        status = self.wait(timeout)
        summary = self._store.read(queries.load_final_error, self._key)[1]
        if not summary:
            self._failures.raise_cause(status, status.failed_step)
        if not summary["rows_rejected"]:
            self._discard_when_dropped()
        return file_job.report(summary)

    def _total(self, node: str | None, timeout: float | None) -> Any:
        if node is not None:
            raise OptionError("a reduce keeps only totals, so result() takes no node")
        if (status := self.wait(timeout)).state is not RunState.COMPLETED:
            if self._session and self._session.fatal:
                raise self._session.why_ended()
            self._failures.raise_cause(status, status.failed_step)
        mention_tolerated(status)
        return stored_total(self._store, self._key, self._serializer)

    def _completed(self, step: str) -> Iterator[tuple[Any, Any]]:
        reader = CompletedReader(self._store, self._serializer)
        yield from reader.read_new(self._node(step))
        for _ in self._ticks(None, _POLL_SECONDS):
            yield from reader.read_new(self._node(step))
        yield from reader.read_new(self._node(step))

    def _wait_for(self, node: str, timeout: float | None) -> RunStatus:
        """Wait until a step or child has settled, or else the run has ended."""
        step, index = split_child_name(node)
        self.status().node(step)
        ticks = self._ticks(_checked_timeout(timeout), _POLL_SECONDS)
        for _ in itertools.chain([None], ticks):
            if self._store.read(finished.has_settled, self._key, step, index):
                break
        output.flush()
        return self.status()

    def _ticks(self, timeout: float | None, every: float | None) -> Iterator[None]:
        """Wait for the run's end, and yield `every` so many seconds until then."""
        began = time.monotonic()
        deadline, has_warned = began + (sys.maxsize if timeout is None else timeout), False
        for pause in poll_pauses():
            left = max(0.0, deadline - time.monotonic())
            session = self._session = self._manager.sessions.get(self._key) or self._session
            if session and not session.has_ended:
                if session.wait(min(left, every or 3600)):
                    continue
            elif session and (error := session.error):
                raise error
            elif self._has_ended():
                return
            else:
                if not has_warned and time.monotonic() > began + _UNSERVED_SECONDS:
                    has_warned = self._warn_if_unserved()
                time.sleep(min(left, pause))
            if not left:
                raise TimeoutError(f"run {self.id!r} has not finished after {timeout:g} s")
            if every:
                yield

    def _has_ended(self) -> bool:
        state, is_served = self._store.read(queries.run_columns, self._key, "state, served")
        # A worker will take a served run over from one that has gone.
        return (state in ENDS or not is_served) and not self._store.owners.is_owned(self._key)

    def _warn_if_unserved(self) -> bool:
        from flexiq_mp._runs.store_worker import is_served

        if self._store.owners.is_owned(self._key) or is_served(self._store) or self._has_ended():
            return False
        command = f"flexiq-mp worker --store {self._store.path}"
        print_notice(f"run {self.id!r} waits for a worker, and none is there: start `{command}`")
        return True


def _checked_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else check_seconds("timeout", timeout, zero=True)


def _show(bars: Bars, status: RunStatus) -> None:
    for name, step in status.steps.items():
        if step.fan_out_count:
            failed = step.failed or 0
            bars.update(name, (step.completed or 0) + failed, failed, step.fan_out_count)
