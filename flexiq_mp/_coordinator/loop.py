"""The coordinator: one thread that owns the trackers, the throttle and the pool.

    commands from callers --+                                 +--> batches to the pool
    results from the pool --+--> reactor --> Engine.turn() ---+
    timers -----------------+                (one commit)     +--> events to callers

Other threads may call only the methods above the line "On the coordinator's thread".
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from flexiq_mp._coordinator import commands, slot_demand
from flexiq_mp._coordinator.commands import Command, Reply, RunCommand
from flexiq_mp._coordinator.engine import Engine
from flexiq_mp._coordinator.session import Output, RunSession
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._model.options import Throttle
from flexiq_mp._model.states import RunState
from flexiq_mp._platform import gil
from flexiq_mp._platform.sync import Latch, SimpleQueue
from flexiq_mp._pool.local import LocalPool
from flexiq_mp._pool.protocol import Batch, BatchResult, ElasticPool, Pool, PoolRun
from flexiq_mp._pool.reactor import Reactor, Timer
from flexiq_mp._scheduling.dispatcher import Dispatcher
from flexiq_mp._store import queries
from flexiq_mp._store.claims import DiscardedRuns
from flexiq_mp._store.database import Store
from flexiq_mp.errors import ExecutorClosedError, FlexiqError, StoreError

if TYPE_CHECKING:
    from flexiq_mp._model.status import Stats

_CANCEL_POLL_SECONDS = 0.1
_SOON_SECONDS = 0.03
_OUTPUT_RECHECK_SECONDS = 0.005


class Coordinator:
    """Runs the engine on a thread of its own, and passes it the commands of other threads."""

    def __init__(
        self,
        pool: Pool,
        throttles: Mapping[str, Throttle],
        limits: Limits,
        stray_output: Output,
        idle_seconds: float | None = None,
    ) -> None:
        self._reactor = Reactor()
        self._dispatcher = Dispatcher(throttles, random.Random())
        self._engine = Engine(
            pool,
            self._dispatcher,
            in_background=self._in_background,
            read_memory=pool.read_memory if isinstance(pool, LocalPool) else None,
        )
        self._pool = pool
        self._elastic: ElasticPool | None = None
        self._stray_output = stray_output
        self._idle_seconds = idle_seconds
        self._pid = os.getpid()
        self._refusal: BaseException | None = None  # why no further run is accepted
        self._is_closing = self._has_exited = self._is_paused = False
        self._unstarted: dict[RunSession, None] = {}  # Other threads add to this and the next.
        self._unanswered: set[Reply] = set()
        self._answers: list[tuple[Reply, tuple[Any, BaseException | None]]] = []
        self._postponed: dict[RunSession, list[tuple[RunCommand | Command, Reply | None]]] = {}
        self._is_done = Latch()
        self._timers: dict[str, Timer] = {}
        self._polled: set[Store] = set()  # for cancellations from other processes
        self._discarded: set[DiscardedRuns] = set()
        self._ended_runs = 0
        pool.open(self._reactor, self, limits)
        if isinstance(pool, ElasticPool):
            self._elastic = pool
        self._dispatcher.resize(len(pool.slots()))
        self._thread = threading.Thread(target=self._main, name="flexiq-mp", daemon=True)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return self._refusal is None and self._pid == os.getpid()

    @property
    def is_running(self) -> bool:
        return not self._has_exited and self._pid == os.getpid()

    @property
    def is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def slot_count(self) -> int:
        return self._dispatcher.slot_count

    def sessions(self) -> list[RunSession]:
        """List the sessions that have not ended, started or not."""
        return [*self._engine.runs.copy(), *self._unstarted.copy()]

    def check_usable(self) -> None:
        if self._pid != os.getpid():
            raise ExecutorClosedError(
                "an executor cannot be used in a forked child; make a new one"
            )
        if self._refusal:
            raise self._refusal.with_traceback(None)

    def accept(self, session: RunSession) -> None:
        """Take a session that will be sent `Start` or `Stop`. Until then, the coordinator stays."""
        session.coordinator = self
        self._unstarted[session] = None
        self.check_usable()

    def send(
        self,
        command: RunCommand | Command,
        session: RunSession | None = None,
        *,
        urgent: bool = True,
    ) -> None:
        """Pass on a command. One that is not `urgent` waits for the next turn."""
        if isinstance(command, commands.Stop | commands.Close):
            self._note_stop(command, session)
        self._reactor.post(partial(self._execute, command, session, None), urgent=urgent)
        if not urgent and self._is_closing:  # There may be no next turn, and the exit waits for it.
            self._reactor.post(_wake)
        is_stop = isinstance(command, commands.Stop)
        if is_stop and session and not self.is_running and not session.has_ended:
            session.end(self._refusal)

    def send_when_needed(self, command: RunCommand, session: RunSession) -> None:
        """Pass on items. While no slot could take them, they wait for the next batch to end."""
        self.send(command, session, urgent=False)
        if not self._engine.is_saturated:
            self._reactor.post(_wake)

    def send_soon(self, command: Command) -> None:
        """Pass on a command that can wait a moment, which often spares a wake-up."""
        self.send(command, urgent=False)
        if not self._reactor.turns_within(_SOON_SECONDS):
            self._reactor.post(_wake)

    def ask(self, command: RunCommand | Command, session: RunSession | None = None) -> Any:
        """Pass on a command, and give its answer after that turn's commit."""
        reply: Reply = SimpleQueue()
        self._unanswered.add(reply)
        self._reactor.post(partial(self._execute, command, session, reply))
        if not self.is_running:
            self.check_usable()
        answer, error = reply.get()
        if error:
            raise error
        return answer

    def stats(self) -> Stats:
        return self.ask(commands.GetStats()) if self.is_running else self._dispatcher.stats()

    def close(self, *, interrupt: bool) -> None:
        """Exit once the runs have ended, by their own course or interrupted."""
        if self._pid == os.getpid():
            self.send(commands.Close(interrupt))

    def reset_after_fork(self) -> None:
        """End all sessions in a forked child, where the thread is gone."""
        for session in self.sessions():
            session.end(ExecutorClosedError("a forked child cannot follow its parent's runs"))

    def join(self, timeout: float | None = None) -> None:
        if not self.is_current_thread and self._pid == os.getpid():
            self._is_done.wait(timeout)

    def _note_stop(
        self, command: commands.Stop | commands.Close, session: RunSession | None
    ) -> None:
        """Note when a stop was asked for, so that a commit stops waiting for a locked store."""
        if _is_cancel(command):
            return  # It has to be recorded, so it waits for the lock in any case.
        is_for_all = isinstance(command, commands.Close) and command.interrupt
        for each in self.sessions() if is_for_all else filter(None, [session]):
            each.stop_asked_at = time.monotonic()

    # On the coordinator's thread.

    def on_outcome(self, batch: Batch, outcome: BatchResult) -> None:
        self._engine.on_outcome(batch, outcome)

    def on_output(self, run: PoolRun | None, stream: int, text: str) -> None:
        (run.owner.output if run else self._stray_output).write(stream, text)

    def on_lost(self, error: Exception) -> None:
        self._refusal = error
        self._engine.abandon_batches()
        self._interrupt_all(error)

    def _execute(
        self, command: RunCommand | Command, session: RunSession | None, reply: Reply | None
    ) -> None:
        """Carry out a command. One that fails ends its own run, and never the coordinator."""
        if session and self._must_postpone(command, session):
            self._postponed.setdefault(session, []).append((command, reply))
            return
        answer, failure = None, None
        try:
            answer = self._for_run(command, session) if session else self._for_all(command)
        except Exception as error:
            failure = error
            if session:
                self._stop(session, RunState.INTERRUPTED, error)
        if reply:
            self._answers.append((reply, (answer, failure)))

    def _must_postpone(self, command: RunCommand | Command, session: RunSession) -> bool:
        """Tell whether a command must wait for a late commit. To load its run would stall all."""
        is_immediate = isinstance(command, commands.Enqueue | commands.Stop) and not _is_cancel(
            command
        )
        if is_immediate or session.has_ended or session in self._engine.runs:
            return False
        return session in self._postponed or self._engine.is_committing(session.claim.store)

    def _execute_postponed(self) -> None:
        postponed, self._postponed = self._postponed, {}
        for session, waiting in postponed.items():
            for command, reply in waiting:
                self._execute(command, session, reply)

    def _for_run(self, command: RunCommand | Command, session: RunSession) -> Any:
        match command:
            case commands.Stop(state, error):
                self._stop(session, state, error)
            case _ if session.has_ended:
                self._unstarted.pop(session, None)
            case commands.Start(request):
                if request and not self._has_room_for(request):
                    return False
                self._start(session)
                return True
            case commands.Enqueue(request, open_files):
                self._watch_store(session)
                self._dispatcher.defer(session, open_files, request.options, request.partition_key)
            case _:
                return self._engine.execute(command, session)
        return None

    def _for_all(self, command: RunCommand | Command) -> Any:
        match command:
            case commands.GetStats():
                return self._dispatcher.stats()
            case commands.StartWorkers(number) if isinstance(self._pool, LocalPool):
                self._pool.start_workers(number)
            case commands.StopIdleWorkers(always):
                if always:
                    self._idle_seconds = 0.0
                if not self.sessions():
                    self._pool.stop_idle_workers()
            case commands.DeleteDiscarded(runs):
                if runs.delete_ended():
                    self._discarded.add(runs)
            case commands.Close(interrupt):
                self._refusal = self._refusal or ExecutorClosedError(
                    "the executor has been shut down"
                )
                self._is_closing = True
                if interrupt:
                    self._interrupt_all(None)
        return None

    def _has_room_for(self, request: commands.PlaceInLine) -> bool:
        self._start_deferred()
        receiver = self._dispatcher.receiver_of(request.options.queue)
        return receiver.admits(request.tasks, request.options.priority, request.partition_key)

    def _start(self, session: RunSession, age: int | None = None) -> None:
        if idle := self._timers.pop("idle", None):
            idle.cancel()
        self._watch_store(session)
        self._engine.load(session, age)
        self._unstarted.pop(session, None)

    def _start_deferred(self) -> None:
        """Start the waiting runs whose turn is near."""
        while due := self._dispatcher.take_due(self._engine.may_load):
            age, session, open_files = due
            try:
                if open_files:
                    open_files(session)
                else:
                    self._start(session, age)
            except Exception as error:
                self._stop(session, RunState.INTERRUPTED, error)

    def _stop(self, session: RunSession, state: RunState, error: BaseException | None) -> None:
        if state is RunState.CANCELLED and self._dispatcher.is_deferred(session):
            self._dispatcher.forget(session)
            with contextlib.suppress(FlexiqError):
                self._start(session)  # so that the state is committed before anyone hears of it
        self._unstarted.pop(session, None)
        if run := self._engine.runs.get(session):
            self._engine.stop(run, state, error)
        else:
            self._dispatcher.forget(session)
            if not session.has_ended:
                session.end(error)

    def _interrupt_all(self, error: BaseException | None) -> None:
        for session in self.sessions():
            self._stop(session, RunState.INTERRUPTED, error)

    def _in_background(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        def main() -> None:
            try:
                work()
            finally:
                self._reactor.post(then)
                self._reactor.post(self._poll_for_cancels)  # A slow store is seldom free for it.

        try:
            threading.Thread(target=main, name="flexiq-mp-background", daemon=True).start()
        except RuntimeError:  # There is no thread to be had. To stall is better than to fail.
            main()

    def _main(self) -> None:
        try:
            while self._engine.runs or self._unstarted or not self._is_closing:
                self._turn()
        except BaseException as error:
            self._refusal = FlexiqError(f"the coordinator failed: {error!r}")
            self._refusal.__cause__ = error
            gil.end_urgent()
        try:
            self._pool.close()
        finally:
            self._exit()

    def _turn(self) -> None:
        self._reactor.turn(lambda: gil.begin_urgent(Latch()))
        if self._postponed:
            self._execute_postponed()
        if self._is_paused != (is_backed_up := self._stray_output.is_backed_up()):
            self._is_paused = is_backed_up
            self._pool.pause_output(is_backed_up)
        if self._elastic:
            self._dispatcher.capacity = self._elastic.capacity
        self._start_deferred()
        self._engine.turn(dispatch=not self._is_paused)
        if self._elastic:
            self._elastic.reserve(partial(slot_demand.measure, self._dispatcher))
        self._start_deferred()
        while self._answers:
            reply, answer = self._answers.pop()
            self._unanswered.discard(reply)
            reply.put(answer)
        if self._discarded and self._ended_runs != self._engine.ended_runs:
            self._discarded = {runs for runs in self._discarded if runs.delete_ended()}
        self._ended_runs = self._engine.ended_runs
        self._set_timers()
        gil.end_urgent()
        if self._engine.pause and not self._engine.has_work:
            time.sleep(self._engine.pause)

    def _set_timers(self) -> None:
        if self._engine.has_work:
            self._reactor.post(_wake)
        if self._is_paused:
            self._keep_timer("output", _OUTPUT_RECHECK_SECONDS, _wake)
        elif (due := self._dispatcher.next_due()) is not None:
            self._keep_timer("retry", due - time.monotonic(), _wake)
        if not self._is_paused and (due := self._engine.next_reading) is not None:
            self._keep_timer("memory", due - time.monotonic(), _wake)
        if not self._engine.runs and not self._unstarted:
            self._polled.clear()
            if self._idle_seconds is not None and "idle" not in self._timers:
                self._keep_timer("idle", self._idle_seconds, self._pool.stop_idle_workers)
        elif self._polled:
            self._keep_timer("cancel", _CANCEL_POLL_SECONDS, self._poll_for_cancels)

    def _keep_timer(self, name: str, seconds: float, callback: Callable[[], object]) -> None:
        """Have the timer of this name go off in `seconds` at the latest."""
        timer = self._timers.get(name)
        if timer and timer.callback:
            if timer.due <= time.monotonic() + seconds + 0.001:
                return
            timer.cancel()
        self._timers[name] = self._reactor.call_later(seconds, callback)

    def _watch_store(self, session: RunSession) -> None:
        if session.claim.store.is_durable:
            self._polled.add(session.claim.store)

    def _poll_for_cancels(self) -> None:
        loaded = {session.claim.store for session in self._engine.runs}
        if not self._unstarted:
            self._polled &= loaded  # To read a store that its caller has closed would reopen it.
        for store in list(self._polled):
            if self._engine.is_committing(store):
                continue
            if store not in loaded and not self._has_unstarted_in(store):
                self._polled.discard(store)
                continue
            try:
                asked = store.read(queries.to_cancel)
            except StoreError:
                continue  # The next commit will report it.
            for session in self.sessions() if asked else ():
                if session.claim.store is store and session.claim.run in asked:
                    self._stop(session, RunState.CANCELLED, None)

    def _has_unstarted_in(self, store: Store) -> bool:
        return any(session.claim.store is store for session in self._unstarted.copy())

    def _exit(self) -> None:
        self._has_exited = True  # Set first: whoever comes later will see it.
        for session in self.sessions():
            session.end(self._refusal)
        for reply in list(self._unanswered):
            reply.put((None, self._refusal))
        self._engine.runs.clear()
        self._reactor.close()
        self._is_done.set()


def _is_cancel(command: RunCommand | Command) -> bool:
    return isinstance(command, commands.Stop) and command.state is RunState.CANCELLED


def _wake() -> None:
    """Nothing to do but to take a turn."""
