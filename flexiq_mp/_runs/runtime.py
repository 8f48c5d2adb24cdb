"""A pool with its coordinator, and what becomes of them at exit and after a fork."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

from flexiq_mp import _platform
from flexiq_mp._coordinator import commands
from flexiq_mp._coordinator.loop import Coordinator
from flexiq_mp._coordinator.session import STOP_SECONDS, RunSession
from flexiq_mp._display import output
from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp._ipc.messages import Limits
from flexiq_mp._model.options import DEFAULT_QUEUE, Throttle
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import SimpleQueue, WeakBag
from flexiq_mp._pool.local import LocalPool
from flexiq_mp._pool.protocol import Pool
from flexiq_mp.errors import ExecutorClosedError, OptionError

if TYPE_CHECKING:
    from flexiq_mp._model.status import Stats

NO_THROTTLE = {DEFAULT_QUEUE: Throttle()}

FILES_THREAD = "flexiq-mp-files"

_coordinators: WeakBag[Coordinator] = WeakBag()
_consumed: WeakBag[RunSession] = WeakBag()


class Runtime:
    """What runs the tasks: a pool and its coordinator. It closes when nothing refers to it.

    With no pool, tasks run *inline*, on the calling thread. Each such run has a coordinator of its
    own, because its batches wait for that thread, which may be busy with another run.
    """

    def __init__(
        self,
        pool: Pool | None,
        throttles: Mapping[str, Throttle] = NO_THROTTLE,
        limits: Limits = Limits(),  # noqa: B008
        idle_seconds: float | None = None,
    ) -> None:
        self.is_closed = False
        self._is_new = True
        self.is_remote = not isinstance(pool, LocalPool | None)
        self._throttles = throttles
        self.coordinator = _coordinator(pool, throttles, limits, idle_seconds) if pool else None
        if self.coordinator:
            weakref.finalize(self, self.coordinator.close, interrupt=False).atexit = False

    @property
    def is_inline(self) -> bool:
        return self.coordinator is None

    @property
    def slots(self) -> int:
        return max(1, self.coordinator.slot_count if self.coordinator else 1)

    def check(self, *, has_timeout: bool = False) -> None:
        """Raise unless it can take a run."""
        if self.is_closed:
            raise ExecutorClosedError("cannot schedule new work after shutdown")
        if self.coordinator:
            self.coordinator.check_usable()
        elif has_timeout:
            raise OptionError(
                "task_timeout needs worker processes, and with workers=0 or inside a task"
                " the items run on the calling thread"
            )

    def has_bounded_queue(self, queue: str) -> bool:
        """Whether that queue's parents can run out of room."""
        throttle = self._throttles.get(queue, self._throttles[DEFAULT_QUEUE])
        return throttle.max_buffered_tasks is not None and not self.is_inline

    def stats(self) -> Stats:
        from flexiq_mp._model.status import Stats

        return self.coordinator.stats() if self.coordinator else Stats(0, 0, 0, ())

    def send(self, command: commands.Command) -> None:
        if self.coordinator:
            self.coordinator.send(command)

    def start_first_workers(self, items: int) -> None:
        """Before the first run, start its workers while the caller is still preparing it."""
        if self._is_new:
            self._is_new = False
            self.send(commands.StartWorkers(items))

    def coordinate(self, session: RunSession) -> Coordinator:
        """Give a session its coordinator. From now on it can be stopped, and is waited for."""
        coordinator = self.coordinator
        if coordinator is None:
            from flexiq_mp._pool.inline import InlinePool

            session.events = getattr(session, "events", None) or SimpleQueue()
            coordinator = _coordinator(InlinePool(), NO_THROTTLE, Limits(), None)
            try:
                coordinator.accept(session)
            finally:
                coordinator.close(interrupt=False)  # It stays for this one session.
        elif not session.coordinator:
            coordinator.accept(session)
        return coordinator

    def close(self, *, interrupt: bool, wait: bool) -> None:
        self.is_closed = True
        if self.coordinator is None:
            return
        for session in abandoned_sessions() if wait else ():
            if session.coordinator is self.coordinator:  # We would be waiting for ourselves.
                session.send(commands.Stop(RunState.INTERRUPTED))
        self.coordinator.close(interrupt=interrupt)
        if wait:
            self.coordinator.join()
            for session in _consumed.members():
                if session.coordinator is self.coordinator:
                    wait_for_files(session)
            output.flush()


def note_consumer(session: RunSession) -> None:
    """Record that this thread reads the run, so that a shutdown does not wait for itself."""
    session.consumer = threading.current_thread()
    _consumed.add(session)


def wait_for_files(session: RunSession) -> None:
    """Wait until a submitted file job that was stopped has let go of its files."""
    if _is_submitted_file_job(session) and session.consumer is not threading.current_thread():
        session.consumer.join(STOP_SECONDS)


def _is_submitted_file_job(session: RunSession) -> bool:
    return hasattr(session, "consumer") and session.consumer.name == FILES_THREAD


def abandoned_sessions() -> list[RunSession]:
    """Unfinished calls, such as a suspended `imap`, whose consumer is this thread or has gone."""
    thread = threading.current_thread()
    unfinished = [each for each in _consumed.members() if not each.has_ended]
    return [each for each in unfinished if each.consumer is thread or not each.consumer.is_alive()]


def _coordinator(
    pool: Pool, throttles: Mapping[str, Throttle], limits: Limits, idle_seconds: float | None
) -> Coordinator:
    coordinator = Coordinator(pool, throttles, limits, output.RunOutput(), idle_seconds)
    _coordinators.add(coordinator)
    return coordinator


def _stop_everything() -> None:
    coordinators = _coordinators.members()
    sessions = [session for each in coordinators for session in each.sessions()]
    if count := sum(
        not hasattr(each, "events") or _is_submitted_file_job(each) for each in sessions
    ):
        runs = pluralize(count, "run")
        print_notice(f"exiting interrupts {runs}; use `with` on the executor to wait")
    for coordinator in coordinators:
        coordinator.close(interrupt=True)
    for coordinator in coordinators:
        coordinator.join(STOP_SECONDS)
    output.flush(STOP_SECONDS)


def _reset_after_fork() -> None:
    """End the parent's sessions. This releases claims, so it follows the hook of `run_locks`."""
    for coordinator in _coordinators.take_all():
        coordinator.reset_after_fork()


_platform.at_exit(_platform.ExitStage.STOP_COORDINATORS, _stop_everything)
_platform.at_fork(after_in_child=_reset_after_fork)
