"""`RunManager`: the only code that claims, creates, starts, resumes or deletes a run."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from flexiq_mp._coordinator import commands
from flexiq_mp._coordinator.session import RunConfig, RunSession
from flexiq_mp._display.output import RunOutput
from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.base import Source
from flexiq_mp._formats.files.contracts import Scan, Scanned, scan_here
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.ranges import count_in
from flexiq_mp._model.records import CODE, Fingerprint, ItemChunk, RunKind, RunRecord
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import SimpleQueue
from flexiq_mp._runs.environment import current_environment
from flexiq_mp._runs.file_jobs import check_resumable, run_stored_job
from flexiq_mp._runs.runtime import (
    FILES_THREAD,
    Runtime,
    abandoned_sessions,
    note_consumer,
    wait_for_files,
)
from flexiq_mp._runs.spec import ExecutionMode, Initializer, RunBuilder
from flexiq_mp._runs.stored_code import check_stored_step
from flexiq_mp._scheduling.tracker import Tracker
from flexiq_mp._store import changes, queries, runs
from flexiq_mp._store.claims import Claim, DiscardedRuns
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp.errors import ExecutorClosedError, NotRunError, RequestRejectedError, StoreError

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.002, 0.05
ENDS = RunState.COMPLETED, RunState.FAILED, RunState.CANCELLED

_mentioned: set[str] = set()


class RunManager:
    """Creates, resumes and starts the runs of one store. Any thread may use it.

    Without a runtime, runs are left in the store for `flexiq-mp worker`.
    """

    def __init__(
        self, store: Store, runtime: Runtime | None, initializer: Initializer | None = None
    ) -> None:
        self.store = store
        self.runtime = runtime
        is_inline, is_remote = (runtime.is_inline, runtime.is_remote) if runtime else (False, False)
        self.mode = ExecutionMode(store.is_durable, is_inline, initializer, is_remote)
        self.sessions: dict[int, RunSession] = {}  # those that are running, by the run's key
        self.handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._discarded = DiscardedRuns(store, self.handles)
        self._plain_config: RunConfig | None = None

    @property
    def slots(self) -> int:
        return self.runtime.slots if self.runtime else 1

    def check(self, builder: RunBuilder) -> None:
        """Raise if the runtime cannot take this run."""
        if self.runtime:
            self.runtime.check(has_timeout=builder.has_timeout)

    def open(
        self, builder: RunBuilder, source: Source | None, on_change: str, first_items: int | None
    ) -> RunSession:
        """Create the run that a call describes, or claim the stored one and reconcile the two.

        A new run is stored with so many `first_items`; None stores all, also for a stored run.
        Use the session in a `with` block, and pass it to `start` there.
        """
        self.check(builder)
        builder.initialize_inline()
        if source:
            source.scanner = self.scan
            builder.settings.update(source.settings)
        with self._new_session(builder.serializer) as session:
            builder.session = session
            chunks: list[ItemChunk] = []
            builder.is_stored = self._reconcile(session, builder, source, on_change)
            if source and first_items is None:
                source.drain(chunks.append)
            elif source and first_items and not builder.is_stored:
                source.read(first_items, chunks.append)
            if not builder.is_stored:
                if self.mode.is_inline:  # No coordinator stays to do it.
                    self._discarded.delete_ended()
                self._mention_unfinished(builder)
                is_brief = bool(first_items) and not builder.given_id
                is_served = self.runtime is None
                session.claim.create(builder.spec, chunks, served=is_served, is_brief=is_brief)
            elif chunks:
                session.claim.write(runs.add_items, chunks)
        return session

    def start(
        self,
        session: RunSession,
        config: RunConfig,
        request: commands.PlaceInLine | None = None,
        *,
        needs_room: bool = False,
    ) -> None:
        """Set a claimed run going. Inline, one without a consumer runs to its end here.

        With a `request`, it waits in the receiver unloaded, or with `needs_room` must not wait.
        """
        if self.runtime is None:
            self._track_offline(session.claim, requeue_failed=config.requeues_failed, serve=True)
            session.end()
            return
        session.config = config
        if config.wants_results:
            session.events = SimpleQueue()
        if session.has_ended:  # A file job was stopped while it opened its files.
            raise session.why_ended()
        session.register_in(self.sessions)
        coordinator = self.runtime.coordinate(session)
        if needs_room:
            if not coordinator.ask(commands.Start(request), session):
                raise _no_room(request)
        elif request and not self.mode.is_inline:
            session.send(commands.Enqueue(request))
        else:
            session.send(commands.Start())
        if self.mode.is_inline and not config.awaits_consumer:
            session.run_inline_batches()

    def submit(
        self, builder: RunBuilder, source: Source | None, on_change: str, *, buffer: bool = True
    ) -> RunSession:
        """Store a whole run, and start it with no consumer."""
        request, has_files = builder.request(), builder.spec.kind.has_files
        with (
            contextlib.closing(source) if source else contextlib.nullcontext(),
            _abandoning(builder),
            self.open(builder, source, on_change, None) as session,
        ):
            key = session.claim.run
            config = self._shared(builder.config(check_step=check_stored_step))
            if has_files:
                self._submit_files(session, config, request)
            elif source and not buffer:
                done = self.store.read(queries.map_progress, key)[1]
                tasks = source.position - count_in(done)
                try:
                    self.start(session, config, request._replace(tasks=tasks), needs_room=True)
                except RequestRejectedError:
                    if not builder.is_stored:
                        session.claim.delete_run()
                    raise
            else:
                # A run that may have nothing to do, or may start in several queues, cannot wait.
                roots = [plan for plan in builder.spec.nodes if not plan.after]
                may_wait = not (builder.is_stored or roots[1:] or (source and not source.position))
                self.start(session, config, request if may_wait else None)
            captured = builder.serializer.registry.captured  # A retry's function may hold them too.
            if not (has_files or self.mode.is_inline or (captured and captured.numbers)):
                session.names = session.serializer.registry.named or None
                del session.serializer  # It is most of what a waiting run would cost.
        return session

    def resume(
        self,
        key: int,
        serializer: CallerSerializer,
        *,
        function: Callable[..., Any] | None = None,
        node: str | None = None,
        accept_edits: bool = False,
        rest: Source | None = None,
        live_functions: Mapping[str, Any] | None = None,
        ended: SimpleQueue[RunSession] | None = None,
    ) -> RunSession:
        """Run what failed or never ran in a stored run, with `function` in the place of `node`'s.

        `rest` is the input, if the store may not have all of it. With `ended`, this is a worker
        that takes the run over: failed items stay failed, and the queue is told of the end.
        """
        from flexiq_mp._runs import replace

        with self._new_session(serializer) as session:
            session.claim.take(key)
            if ended and not self.store.read(queries.to_serve, key):
                raise NotRunError("the run no longer waits for a worker")
            record = self.store.read(queries.load_summary, key)
            if self.runtime:
                self.runtime.check(
                    has_timeout=any(n.plan.options.task_timeout for n in record.nodes)
                )
            live, has_files = dict(live_functions or {}), record.kind.has_files
            may_be_stale = not (ended or has_files) and (
                record.kind is RunKind.WORKFLOW or "files" in record.settings
            )
            if may_be_stale:
                from flexiq_mp._runs import retry_checks

                retry_checks.check_shared_files(session.claim, record, accept=accept_edits)
            if function is None:
                replace.check_modules(session.claim, record, accept=accept_edits, keep=bool(ended))
            if has_files:
                check_resumable(session.claim, record)
            else:
                self._store_rest(session.claim, record, rest)
            rejected: dict[str, list[int]] = {}
            if function is not None:
                from flexiq_mp._runs import rejected_values

                chosen = replace.chosen_node(record, node)
                live |= replace.replace_function(session, self.mode, record, function, chosen, live)
                indices = rejected_values.find(session, record, chosen, live.get(FOLD))
                if record.kind is RunKind.WORKFLOW:
                    rejected[chosen.plan.name] = indices
                elif indices:
                    session.claim.write(rejected_values.forget, chosen.key, indices)
            elif not ended:
                replace.check_unreplaced(session, record, node)
            session.claim.write(runs.note_owner)
            if may_be_stale:
                retry_checks.reopen(session.claim, record, rejected, accept=accept_edits)
            environment = current_environment(record.settings, is_own_call=False)
            config = RunConfig(
                environment,
                not ended,
                live_functions=live,
                ended=ended,
                check_step=check_stored_step,
            )
            if has_files:
                options, partition_key = record.nodes[0].plan.options, record.partition_key
                self._submit_files(session, config, commands.PlaceInLine(options, partition_key))
            else:
                self.start(session, config)
        return session

    def scan(self, scans: Iterable[Scan]) -> Iterator[Scanned]:
        """Yield the scans' results, from the pool if it is local and so shares our files."""
        runtime = self.runtime
        if runtime is None or runtime.is_inline or runtime.is_remote:
            yield from scan_here(scans)
            return
        from flexiq_mp._runs import scanning

        with contextlib.closing(Store(None)) as store:
            hidden = RunManager(store, runtime)
            builder = scanning.describe_run(RunBuilder(hidden.mode, None), self.store.blob_folder)
            session = hidden._new_session(builder.serializer)
            try:
                session.claim.create(builder.spec, [], served=False)
                note_consumer(session)
                try:
                    hidden.start(session, builder.config(wants_results=True, awaits_consumer=True))
                except ExecutorClosedError:  # It only waits for the runs that it has.
                    session.stop(RunState.INTERRUPTED)
                    yield from scan_here(scans)
                else:
                    yield from scanning.PoolScans(session, self.slots).results(scans)
            finally:
                session.stop(RunState.INTERRUPTED)

    def store_rest(self, key: int, source: Source) -> None:
        """Store the items that a call did not get to, unless the run is running."""
        with self._try_claim(key) as claim:
            if claim:
                self._store_rest(claim, self.store.read(queries.load_summary, key), source)

    def cancel(self, key: int) -> None:
        """Stop a run, whichever process has it, and wait for that."""
        for pause in poll_pauses():
            if session := self.sessions.get(key):
                session.stop(RunState.CANCELLED)
                wait_for_files(session)
            with self._try_claim(key) as claim:
                if claim:
                    if self.store.read(queries.load_summary, key).state not in ENDS:
                        self._track_offline(claim, stop=RunState.CANCELLED)
                    return
            self.store.write(runs.request_cancel, key)
            time.sleep(pause)

    def fail(self, claim: Claim, error: BaseException) -> None:
        """Record that a claimed run, which no coordinator has loaded, cannot go on."""
        cause = ErrorRecord(type(error).__name__, str(error))
        self._track_offline(claim, stop=RunState.FAILED, error=cause)

    def fail_unserved(self, key: int, error: BaseException) -> bool:
        """Fail a run that still waits for a worker. False if it does not, or has an owner."""
        with self._try_claim(key) as claim:
            is_waiting = bool(claim and self.store.read(queries.to_serve, key))
            if claim and is_waiting:
                self.fail(claim, error)
        return is_waiting

    def delete(self, key: int) -> None:
        """Remove a run that nobody is running, and give its disk space back."""
        claim = Claim(self.store)
        try:
            claim.take(key)
            claim.delete_run()
        finally:
            claim.release()
        self.store.vacuum()

    def prune(self, before: float) -> list[str]:
        """Remove the runs that ended before that time, and give their ids.

        The other runs lose the kept results that were last used before then.
        """
        from flexiq_mp._runs import pruning

        return pruning.prune(self.store, before, self._try_claim)

    def discard(self, key: int) -> None:
        """Have a temporary run deleted once it has ended. This is safe in a finalizer."""
        if not self.store.is_durable:
            self._discarded.add(key)
            if self.runtime and self.runtime.coordinator:
                self.runtime.coordinator.send_soon(commands.DeleteDiscarded(self._discarded))

    def drop_now(self, claim: Claim) -> None:
        """Delete an ended run of a temporary store whose disk is full."""
        store = claim.store
        try:
            store.write(runs.delete, claim.run)
            store.vacuum()
        except StoreError:  # SQLite may need room even to roll back, and then stays stuck.
            if self.store is store:
                self.store = Store()
                self._discarded = DiscardedRuns(self.store, self.handles)
            if not any(handle._store is store for handle in list(self.handles.values())):
                store.abandon()

    def _new_session(self, serializer: CallerSerializer) -> RunSession:
        session = RunSession(Claim(self.store), RunOutput())
        session.serializer = serializer
        serializer.registry.blob_folder = self.store.blob_folder
        return session

    def _shared(self, config: RunConfig) -> RunConfig:
        """The last configuration if it is equal, so that waiting runs share one."""
        known = self._plain_config
        if config.live_functions or known is None or known != config:
            self._plain_config = None if config.live_functions else config
            return config
        return known

    @contextlib.contextmanager
    def _try_claim(self, key: int) -> Iterator[Claim | None]:
        claim = Claim(self.store)
        try:
            yield claim if claim.try_take(key) else None
        finally:
            claim.release()

    def _reconcile(
        self, session: RunSession, builder: RunBuilder, source: Source | None, on_change: str
    ) -> bool:
        """Claim the stored run of the call's id, and apply `on_change`. False if there is none."""
        key = self.store.read(queries.find, builder.spec.id) if builder.given_id else None
        if key is None:
            return False
        from flexiq_mp._runs.resume import Resumer

        # A notebook's last traceback can keep an interrupted `imap` alive, and so its claim.
        for earlier in abandoned_sessions():
            if (earlier.claim.store.path, earlier.claim.run) == (self.store.path, key):
                earlier.stop(RunState.INTERRUPTED)
        session.claim.take(key)
        resumer = Resumer(session.claim, builder.serializer, builder.spec, on_change)
        if not resumer.is_same_kind():
            session.claim.delete_run()
            return False
        resumer.reconcile(source)
        return True

    def _store_rest(self, claim: Claim, record: RunRecord, source: Source | None) -> None:
        first = record.nodes[0]
        if first.progress.sealed or not first.plan.kind.has_children:
            return
        if source is None:
            raise NotRunError(
                f"run {record.id!r} cannot go on from here, because its input was never read to"
                f" the end: run the script again, with run_id={record.id!r}"
            )
        source.continue_at(first.progress.total)
        source.drain(lambda chunk: claim.write(runs.add_items, [chunk]))

    def _submit_files(
        self, session: RunSession, config: RunConfig, request: commands.PlaceInLine
    ) -> None:
        """Let a file job wait for its turn. A thread of its own then reads and writes the files."""
        if self.runtime is None:
            self.start(session, config)
            return
        session.register_in(self.sessions)
        session.config = config._replace(awaits_consumer=True)
        if self.mode.is_inline:
            run_stored_job(self, session)
        else:
            self.runtime.coordinate(session)
            session.send(commands.Enqueue(request, self._open_files))

    def _open_files(self, session: RunSession) -> None:
        work = functools.partial(run_stored_job, self, session)
        threading.Thread(target=work, name=FILES_THREAD, daemon=True).start()

    def _track_offline(
        self,
        claim: Claim,
        *,
        requeue_failed: bool = False,
        stop: RunState | None = None,
        error: ErrorRecord | None = None,
        serve: bool = False,
    ) -> None:
        """Let a tracker decide about a run that no coordinator is following."""

        def track(tx: Transaction, run: int) -> None:
            record = queries.record(tx, run, with_settings=False)
            # A file job is not finished before its output is written, by whoever serves it.
            has_files = record.kind.has_files
            tracker = Tracker(record, requeue_failed=requeue_failed, awaits_consumer=has_files)
            if stop:
                tracker.stop(stop, error)
            changes.apply(tx, run, tracker.take_changes())
            if serve:
                runs.hand_to_workers(tx, run)

        claim.write(track)

    def _mention_unfinished(self, builder: RunBuilder) -> None:
        """Point to an interrupted run of the same code, as a call without an id starts anew."""
        if not self.store.is_durable or builder.given_id or not self.runtime:
            return

        def code(fingerprint: Fingerprint) -> object:
            return {k: v for k, v in fingerprint.items() if k.startswith(CODE)}

        for key, run_id in self.store.read(queries.unfinished_named, builder.spec.name):
            if run_id in _mentioned or self.store.owners.is_owned(key):
                continue
            if code(self.store.read(queries.fingerprint, key)) == code(builder.spec.fingerprint):
                _mentioned.add(run_id)
                print_notice(
                    f"an unfinished run of this is in the store: resume it with run_id={run_id!r}"
                )
                return


@contextlib.contextmanager
def _abandoning(builder: RunBuilder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        builder.abandon()
        raise


def poll_pauses() -> Iterator[float]:
    """Growing pauses, for waiting on another process."""
    pause = _FIRST_POLL_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, _LAST_POLL_SECONDS)


def _no_room(request: commands.PlaceInLine | None) -> RequestRejectedError:
    assert request
    queue, tasks = request.options.queue, request.tasks
    return RequestRejectedError(
        f"no parent of queue {queue!r} has room for {tasks:,} tasks right now"
    )
