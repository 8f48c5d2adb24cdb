"""One turn of the coordinator: from trackers to assignments, one commit, batches and events.

A store that is locked or slow is written on another thread. Until that commit is done its runs
are *parked*: they get no slots and their callers hear nothing, while all other runs go on.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from flexiq_mp._coordinator import commands, outcomes
from flexiq_mp._coordinator.active_run import ActiveRun
from flexiq_mp._coordinator.commands import ResultEvent
from flexiq_mp._coordinator.commit import Commit
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.memory import MemoryReading
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.ranges import Span, count_in
from flexiq_mp._model.records import BatchTiming, Reuse
from flexiq_mp._model.states import RunState
from flexiq_mp._pool.protocol import Batch, BatchResult, Pool
from flexiq_mp._scheduling.dispatcher import Assignment, Dispatcher
from flexiq_mp._scheduling.nodes import FoldNode, Node
from flexiq_mp._scheduling.sizing import round_seconds
from flexiq_mp._scheduling.throttle import Request
from flexiq_mp._scheduling.tracker import ReadyRange
from flexiq_mp._store.database import Store, StoreBusyError
from flexiq_mp.errors import StoreError

_STOP_PATIENCE_SECONDS = 0.4
_SLOW_COMMIT_SECONDS = 0.1
_MIN_SLOTS_TO_PAUSE, _MAX_PAUSE_SECONDS = 8, 0.01

# Does the first on another thread, and then the second on the coordinator's.
InBackground = Callable[[Callable[[], object], Callable[[], object]], object]


class Engine:
    """Joins the trackers, the dispatcher, the stores and the pool.

    It knows no thread and no selector, so that a test can drive it event by event.
    """

    def __init__(
        self,
        pool: Pool,
        dispatcher: Dispatcher,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
        *,
        in_background: InBackground,
        read_memory: Callable[[], MemoryReading] | None = None,
    ) -> None:
        self.runs: dict[RunSession, ActiveRun] = {}
        self.ended_runs = 0
        self.pause = 0.0  # how long the next turn can wait, at no cost to the workers
        self._pool = pool
        self._dispatcher = dispatcher
        self._clock = clock  # for the dispatcher, whose delays no step of the wall clock may alter
        self._wall_clock = wall_clock  # for the store, whose times outlast this process
        self._in_background = in_background
        self._read_memory = read_memory  # if the pool's workers are on this machine
        self._dirty: dict[ActiveRun, None] = {}  # the runs that the next turn must look at
        self._assignments: dict[Batch, Assignment] = {}
        self._seconds_recorded: dict[Batch, float] = {}
        self._committing: set[Store] = set()
        self._slow: set[Store] = set()
        self._fold_ages = itertools.count(-sys.maxsize)

    @property
    def has_work(self) -> bool:
        """Whether another turn is due without any new event."""
        return bool(self._dirty)

    @property
    def is_saturated(self) -> bool:
        """Whether each slot has a batch behind its running one. Any thread may ask."""
        return len(self._assignments) >= 2 * self._dispatcher.slot_count > 0

    @property
    def next_reading(self) -> float | None:
        """When a turn is due to read the pool's memory."""
        return self._dispatcher.memory.next_reading if self._read_memory else None

    def is_committing(self, store: Store) -> bool:
        return store in self._committing

    def may_load(self, session: RunSession, places: int) -> bool:
        """Whether a run may leave its backlog. A slow store's runs join the line only later."""
        store = session.claim.store
        if store in self._slow:
            held = sum(run.store is store and run.age is not None for run in self.runs.values())
            return held < places and store not in self._committing
        return store not in self._committing

    def load(self, session: RunSession, age: int | None = None) -> None:
        """Build a run's tracker from its store. `age` is the place that it has had in line."""
        run = self.runs[session] = ActiveRun(session, allows_gaps=self._pool.allows_gaps)
        run.age = age
        self._mark_dirty(run)

    def execute(self, command: object, session: RunSession) -> Any:
        """Carry out a command for a run that has been loaded, and give its answer."""
        run = self.runs.get(session)
        if run is None or run.has_store_failed:
            return None
        self._mark_dirty(run)
        match command:
            case commands.AddItems(chunk):
                run.add_items(chunk)
                if chunk.reuse and chunk.reuse.results and session.config.wants_results:
                    reused = [span[:2] for span in chunk.reuse.results]
                    run.events.append(ResultEvent((), (), 0, 0.0, reused=reused))
            case commands.DropItems(spans, with_outcomes):
                run.release(spans, with_outcomes=with_outcomes)
            case commands.Invalidate(attempt):
                run.tracker.invalidate_result(run.only_node, attempt)
            case commands.Withdraw(start, stop):
                return self._withdraw(run, start, stop)
            case commands.ReportWithdrawn(start, stop):
                run.report_withdrawn(run.only_node.released.within(start, stop))
            case commands.HasStarted(index):
                sent = (span for batch in run.batches for span in batch.spans())
                is_sent = any(start <= index < stop for start, stop in sent)
                return is_sent or index in run.only_node.settled
            case commands.Finish(summary, is_kept):
                run.tracker.consumer_finished(summary)
                if not is_kept:
                    run.tracker.take_changes()
        return None

    def stop(self, run: ActiveRun, state: RunState, error: BaseException | None = None) -> None:
        if not run.tracker.is_over:
            run.error = error
        # A user's exception comes with its record, because its methods must not run here.
        cause = None
        if error is not None:
            cause = run.session.cause or ErrorRecord(type(error).__name__, str(error))
        run.tracker.stop(state, cause)
        self._dirty[run] = None

    def on_outcome(self, batch: Batch, outcome: BatchResult) -> None:
        assignment = self._assignments[batch]
        run: ActiveRun
        run, node = assignment.request.owner
        if (items := assignment.scattered) is not None:  # A pool may blame a whole range.
            outcome = outcome._replace(faults=[each for each in outcome.faults if each.at in items])
        completed = count_in(outcome.results)
        ran = completed + len(outcome.faults)
        outcomes.measure(assignment, batch, outcome, ran)
        if outcome.needs:
            assignment.request.demand.asked.update([outcome.needs])
        if outcome.out_of_memory_at is not None and self._read_memory:
            killed = batch.group_of(outcome.out_of_memory_at)
            self._dispatcher.memory.note_kill(assignment.reservation, killed)
        if fatal := outcome.fatal:
            run.tracker.fail_node(node.node if isinstance(node, FoldNode) else node, fatal)
        if ran:
            timing, now = self._timing(assignment, batch, outcome), self._wall_clock()
            if isinstance(node, FoldNode):
                fatal = outcomes.record_fold(run, node, outcome, timing, now)
            else:
                outcomes.record(run, node, outcome, timing, now, self._dispatcher.round_trip)
        if outcome.halved_at is not None:
            assignment.request.cut_groups_at(outcome.halved_at)
        for fault in outcome.faults:  # It is tried again alone, whenever its neighbours are.
            assignment.request.cut_groups_at(fault.at, fault.at + 1)
        self._dispatcher.account(assignment, ran, completed, outcome.returned)
        if run.withdraws_all and outcome.returned:
            run.report_withdrawn(self._withdraw(run, 0, sys.maxsize))
        if outcome.final:
            del self._assignments[batch]
            self._seconds_recorded.pop(batch, None)
            self._finish(run, assignment)
        if fatal:
            run.session.fatal = fatal
            self._close_node(run, node)
        self._dirty[run] = None

    def abandon_batches(self) -> None:
        """Take back all batches, as the pool will not answer for them."""
        for batch, assignment in list(self._assignments.items()):
            self.on_outcome(
                batch, BatchResult(True, returned=[(assignment.start, assignment.stop)])
            )

    def turn(self, *, dispatch: bool = True) -> None:
        for run in list(self._dirty):
            self._mark_dirty(run)
            self._keep_pace_with_folds(run)
        for run in self.runs.values() if self._committing else ():
            if run.store in self._committing:
                self._park(run)  # Items may have come back from a worker, or be due for a retry.
        assignments = self._plan() if dispatch else []
        self.pause = self._pause_after(assignments)
        dirty, self._dirty = self._dirty, {}
        late = self._commit(dirty)
        cut_short: set[Request] = set()
        for assignment in assignments:
            request, store = assignment.request, assignment.request.owner[0].store
            # What was cut off a batch must not be overtaken by one that is only sent ahead.
            is_ahead = self._dispatcher.busy[assignment.slot][0] is not assignment
            is_unwritten = store in self._committing or (store in late and store not in self._slow)
            if not self._send(
                assignment, hold_back=is_unwritten or (is_ahead and request in cut_short)
            ):
                cut_short.add(request)
        for store, commit in late.items():
            self._committing.add(store)
            work = partial(commit.write, partial(self._is_given_up, store))
            self._in_background(work, partial(self._after_late_commit, commit))
        for run in dirty:
            if run.store not in self._committing:
                self._tell(run)

    def _mark_dirty(self, run: ActiveRun) -> None:
        """Have the next turn look at a run, and give the dispatcher its items that are ready."""
        self._dirty[run] = None
        # A slow store's batches go before its commit, so its items must wait for theirs.
        if run.store not in self._committing and run.store not in self._slow:
            self._offer(run, run.tracker.take_offers())
        if run.tracker.is_over:
            for node in run.requests:
                self._close_node(run, node)

    def _offer(self, run: ActiveRun, ready: list[ReadyRange]) -> None:
        age = run.age
        run.age = None if ready else age
        for node, span, retry_at in ready:
            if not (request := run.request_for(node)).closed:
                due = retry_at and self._clock() + node.wait_left(span[0], self._wall_clock())
                # Values take room until they are folded, so that goes before all older items.
                is_fold = isinstance(node, FoldNode)
                self._dispatcher.add(request, span, due, next(self._fold_ages) if is_fold else age)

    def _withdraw(self, run: ActiveRun, start: int, stop: int) -> list[Span]:
        run.withdraws_all |= stop == sys.maxsize
        spans = self._dispatcher.withdraw(run.request_for(run.only_node), start, stop)
        for span in spans:
            run.tracker.release(run.only_node, span)
        return spans

    def _park(self, run: ActiveRun) -> None:
        for node in run.requests:
            run.parked += self._take_out_of_line(run, node)

    def _keep_pace_with_folds(self, run: ActiveRun) -> None:
        """Hold a `reduce`'s items back while `combine` is behind, or results fill the disk."""
        if run.is_folding_behind(self._dispatcher.slot_count):
            run.behind_folds += self._take_out_of_line(run, run.only_node)
        elif run.behind_folds:
            ready, run.behind_folds = run.behind_folds, []
            self._offer(run, ready)

    def _take_out_of_line(self, run: ActiveRun, node: Node) -> list[ReadyRange]:
        spans = self._dispatcher.withdraw(run.requests[node], 0, sys.maxsize)
        return [ReadyRange(node, span) for span in spans]

    def _timing(self, assignment: Assignment, batch: Batch, outcome: BatchResult) -> BatchTiming:
        """Return the time that a batch has taken since its last outcome."""
        seconds = max(0.0, outcome.seconds - self._seconds_recorded.get(batch, 0.0))
        self._seconds_recorded[batch] = outcome.seconds
        return BatchTiming(assignment.slot, self._wall_clock() - seconds, seconds)

    def _finish(self, run: ActiveRun, assignment: Assignment) -> None:
        del run.batches[assignment]
        if not run.batches:
            run.open_blocks.clear()
        self._dispatcher.finish(assignment)
        for follower in self._dispatcher.busy.get(assignment.slot, ()):
            self._dirty[follower.request.owner[0]] = None  # It shows as running now.

    def _close_node(self, run: ActiveRun, node: Node) -> None:
        request = run.request_for(node)
        if not request.closed:
            self._dispatcher.close(request)
            for assignment, batch in run.batches.items():
                if batch and assignment.request is request:
                    self._pool.stop(assignment.slot, batch)

    def _plan(self) -> list[Assignment]:
        own_round = round_seconds(self._dispatcher.slot_count)
        self._dispatcher.round_trip = max(self._pool.round_trip, own_round)
        memory, slots, now = self._dispatcher.memory, self._pool.slots(), self._clock()
        if self._read_memory and (due := memory.next_reading) is not None and due <= now:
            memory.observe(self._read_memory(), now)
        assignments = self._dispatcher.plan(slots, now)
        held, running = self._dispatcher.held, len(self._dispatcher.busy)
        if held and running < len(slots) and memory.is_surely_holding:
            held.owner[0].tell_of_memory(running, len(slots), memory.free)
        for assignment in assignments:
            run: ActiveRun = assignment.request.owner[0]
            run.batches[assignment] = None
            self._dirty[run] = None
        return assignments

    def _pause_after(self, assignments: list[Assignment]) -> float:
        """Return how long reports may gather. A turn costs more with many slots, all busy."""
        busy = self._dispatcher.busy
        if len(busy) < _MIN_SLOTS_TO_PAUSE or any(busy[a.slot][0] is a for a in assignments):
            return 0.0
        pauses = (each.request.sizer.pause_seconds(count_in(each.spans())) for each in assignments)
        return min(min(pauses, default=0.0), _MAX_PAUSE_SECONDS)

    def _note_running(self, run: ActiveRun) -> None:
        running: defaultdict[Node, list[Span]] = defaultdict(list)
        for assignment in run.batches:
            is_on_trial = assignment.is_trial and not assignment.overran  # too brief to record
            if self._dispatcher.busy[assignment.slot][0] is assignment and not is_on_trial:
                node = assignment.request.owner[1]
                if not isinstance(node, FoldNode):
                    running[node] += assignment.spans()
                elif node.node.plan.source:
                    running[node.node] = [(0, 1)]
        for node in run.busy_nodes.union(running):
            run.tracker.set_running(node, running.get(node, []))
        run.busy_nodes = set(running)

    def _commit(self, dirty: dict[ActiveRun, None]) -> dict[Store, Commit]:
        """Write the runs' changes. Gives the commits that are left for another thread."""
        commits: dict[Store, Commit] = {}
        for run in dirty:
            if run.store not in self._committing:
                self._note_running(run)
                made = run.tracker.take_changes()
                if made and not (run.has_store_failed or run.store.hold_changes(run.key, made)):
                    if run.store not in commits:
                        commits[run.store] = Commit(run.store)
                    commits[run.store].changes[run] = made
        late = {}
        for store, commit in commits.items():
            if store not in self._slow:
                commit.write(_at_once)
            if store in self._slow or isinstance(commit.error, StoreBusyError):
                commit.error, late[store] = None, commit
            else:
                self._after_commit(commit)
        for run in dirty:
            if run.store in late:
                late[run.store].events[run], run.events = run.events, []
                late[run.store].ready[run] = run.tracker.take_offers()
            elif run.store in self._slow - self._committing and (
                ready := run.tracker.take_offers()  # They needed no commit.
            ):
                self._offer(run, ready)
                self._dirty[run] = None
        return late

    def _after_commit(self, commit: Commit) -> None:
        if commit.error:
            for run in commit.changes:
                self._store_failed(run, commit.error)
        # Alone, a slow store is quicker written here.
        is_slow = commit.store.is_durable and commit.seconds > _SLOW_COMMIT_SECONDS
        if is_slow and any(run.store is not commit.store for run in self.runs.values()):
            self._slow.add(commit.store)
        else:
            self._slow.discard(commit.store)

    def _after_late_commit(self, commit: Commit) -> None:
        self._committing.discard(commit.store)
        self._after_commit(commit)
        for run in [each for each in self.runs.values() if each.store is commit.store]:
            ready, run.parked = run.parked + commit.ready.get(run, []), []
            self._offer(run, ready)
            self._publish(run, commit.events.get(run, []))
            self._dirty[run] = None

    def _is_given_up(self, store: Store) -> bool:
        """Whether all the store's runs were stopped. Ctrl-C does not wait for another's lock."""
        asked = [each.stop_asked_at for each in self.runs.copy() if each.claim.store is store]
        return time.monotonic() > max(asked) + _STOP_PATIENCE_SECONDS

    def _store_failed(self, run: ActiveRun, error: Exception) -> None:
        """End a run whose tracker is ahead of its store. Nobody may hear from it again."""
        self.stop(run, RunState.INTERRUPTED)
        run.error, run.has_store_failed = error, True

    def _send(self, assignment: Assignment, *, hold_back: bool) -> bool:
        """Send an assignment's batch. False if some of the items went back to wait."""
        run: ActiveRun = assignment.request.owner[0]
        batch = None
        try:
            if not (hold_back or run.has_store_failed):
                is_only_slot = self._dispatcher.slot_count == 1
                batch = run.build(assignment, is_only_slot)
        except StoreError as error:
            self._store_failed(run, error)
        stop = batch.stop if batch else assignment.start
        is_whole = stop == assignment.stop
        if not is_whole:
            self._dispatcher.account(assignment, 0, 0, [(stop, assignment.stop)])
            self._dirty[run] = None
        if batch is None:
            self._finish(run, assignment)
        else:
            run.batches[assignment] = batch
            self._assignments[batch] = assignment
            self._pool.send(assignment.slot, batch)
            if assignment.reservation.stops_idle_workers:
                self._pool.stop_idle_workers()
        return is_whole

    def _publish(self, run: ActiveRun, events: list[ResultEvent]) -> None:
        for event in () if run.has_store_failed else events:
            run.session.events.put(event)

    def _tell(self, run: ActiveRun) -> None:
        """Give a run's consumer what has been committed, and end the session if all is over."""
        events, run.events = run.events, []
        self._publish(run, events)
        if run not in self._dirty:  # or the store may not yet have what the check must read
            for node in run.tracker.take_checks():
                self._check_step(run, node)
        if run.tracker.is_over and not run.batches and run not in self._dirty:
            del self.runs[run.session]
            self.ended_runs += 1
            self._pool.forget(run.job)
            self._dispatcher.forget(run.session)
            self._slow.discard(run.store)
            run.requests.clear()  # They point back at the run, which would wait for the collector.
            run.session.end(run.error)

    def _check_step(self, run: ActiveRun, node: Node) -> None:
        """Learn on another thread which of a step's old results hold, as that unpickles values."""
        check, answers = run.session.config.check_step, list[Reuse | Exception]()

        def work() -> None:
            assert check
            try:
                answers.append(check(run.session, node.key))
            except Exception as error:
                answers.append(error)

        def then() -> None:
            if run.session in self.runs:
                if isinstance(answers[0], Exception):
                    self.stop(run, RunState.INTERRUPTED, answers[0])
                else:
                    run.tracker.checked(node, answers[0])
                self._dirty[run] = None

        if not run.tracker.is_over:
            self._in_background(work, then)


def _at_once() -> bool:
    return True
