"""The loop behind `flexiq-mp worker`: it takes over the runs that clients leave in a store."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable
from queue import Empty
from typing import NamedTuple

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import SimpleQueue
from flexiq_mp._runs.manager import RunManager
from flexiq_mp._runs.stored_code import stored_serializer
from flexiq_mp._store import queries, status_queries
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.database import Store
from flexiq_mp.errors import RunBusyError, UnknownRunError

OnEnd = Callable[[str, RunState, str | None], object]  # takes a run's id, state and error

_MIN_POLL_SECONDS, _POLL_SECONDS = 0.002, 0.1
_POLL_SHARE = 0.05  # of the time, however long the line of requests is
_RUNS_PER_SLOT = 4
# No run has this key. One of the store's workers claims it, to show that it is there.
_SERVED_KEY = 1 << 40


class _Submission(NamedTuple):
    """A run that waits for a worker. It sorts in the order of serving."""

    rank: int  # its highest priority, negated
    key: int
    id: str


def is_served(store: Store) -> bool:
    """Whether a worker is serving the store."""
    return store.owners.is_owned(_SERVED_KEY)


class StoreWorker:
    """Claims only enough runs to keep its pool busy, so that other workers can have the rest."""

    def __init__(self, manager: RunManager, on_end: OnEnd) -> None:
        assert manager.runtime
        self._manager = manager
        self._store = manager.store
        self._runtime = manager.runtime
        self._on_end = on_end
        self._known: dict[int, _Submission] = {}
        self._line: deque[_Submission] = deque()
        self._claimed: dict[int, tuple[_Submission, RunSession]] = {}
        self._claimed_ranks: Counter[int] = Counter()
        self._ended: SimpleQueue[RunSession] = SimpleQueue()
        self._last_end = 0.0

    def serve(self, *, drain: bool = False) -> None:
        """With `drain`, return once no submitted run is left, here or with another worker."""
        presence, is_present = Claim(self._store), False
        try:
            while True:
                self._runtime.check()
                is_present = is_present or presence.try_take(_SERVED_KEY)
                cpu_before = time.thread_time()
                self._read_line()
                if drain and not self._known and not self._claimed:
                    return
                pause = max(self._usual_pause(), (time.thread_time() - cpu_before) / _POLL_SHARE)
                self._work_until(time.monotonic() + pause)
        finally:
            presence.release()

    def _usual_pause(self) -> float:
        """Short after a run has ended, as a client that has had its answer often asks again."""
        if len(self._known) > self._runtime.slots:
            return _POLL_SECONDS
        quiet = time.monotonic() - self._last_end
        return min(max(quiet / 4, _MIN_POLL_SECONDS), _POLL_SECONDS)

    def _read_line(self) -> None:
        known, self._known = self._known, {}
        for key in self._store.read(queries.to_serve):
            if submission := known.get(key) or self._read_submission(key):
                self._known[key] = submission
        self._line = deque(sorted(self._known.values()))

    def _read_submission(self, key: int) -> _Submission | None:
        try:
            record = self._store.read(queries.load_summary, key)
        except Exception as error:
            self._give_up(key, error)
            return None
        return _Submission(
            -max(node.plan.options.priority for node in record.nodes), key, record.id
        )

    def _work_until(self, deadline: float) -> None:
        most = _RUNS_PER_SLOT * self._runtime.slots
        if len(self._claimed) >= most and self._has_idle_slot():
            # Those claimed wait for a retry or for one parent, and must not keep others out.
            self._claim_up_to(2 * len(self._claimed), deadline)
        while (left := deadline - time.monotonic()) > 0:
            self._claim_up_to(most, deadline)
            with contextlib.suppress(Empty):
                self._note_end(self._ended.get(timeout=left))
                if not self._claimed and not self._line:
                    return

    def _has_idle_slot(self) -> bool:
        return sum(parent.running for parent in self._runtime.stats().parents) < self._runtime.slots

    def _claim_up_to(self, most: int, deadline: float) -> None:
        """Claim runs until there are `most`, and beyond that any that outranks a claimed one."""
        while self._line and time.monotonic() < deadline:
            if len(self._claimed) >= most and self._line[0].rank >= max(self._claimed_ranks):
                return
            submission = self._line.popleft()
            key = submission.key
            if key not in self._claimed and not self._store.owners.is_owned(key):
                self._take_over(submission)

    def _take_over(self, submission: _Submission) -> None:
        key = submission.key
        try:
            serializer = stored_serializer(self._manager.store, key, submission.id, None)
            session = self._manager.resume(key, serializer, ended=self._ended)
        except RunBusyError:
            return
        except Exception as error:
            self._give_up(key, error)
            return
        self._claimed[key] = submission, session
        self._claimed_ranks[submission.rank] += 1

    def _note_end(self, session: RunSession) -> None:
        key = session.claim.run
        if key not in self._claimed or self._claimed[key][1] is not session:
            return  # It failed to start, which has been reported.
        submission, _ = self._claimed.pop(key)
        self._last_end = time.monotonic()
        self._claimed_ranks -= Counter([submission.rank])
        if session.error and self._give_up(key, session.error):
            return
        self._report(key)

    def _give_up(self, key: int, error: BaseException) -> bool:
        """Fail a run that is still open, or it would be taken over again and again."""
        self._runtime.check()  # The loss of the pool is not the run's fault.
        if has_failed := self._manager.fail_unserved(key, error):
            (run_id,) = self._store.read(queries.run_columns, key, "id")
            self._on_end(run_id, RunState.FAILED, f"{type(error).__name__}: {error}")
        return has_failed

    def _report(self, key: int) -> None:
        with contextlib.suppress(UnknownRunError):  # It was deleted as soon as it had ended.
            status = status_queries.status(self._store, key)
            self._on_end(status.id, status.state, status.error)
