"""Supervises the worker of one slot of a local pool."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable

from flexiq_mp import _platform
from flexiq_mp._ipc import progress_page
from flexiq_mp._ipc.messages import BatchReport, Limits, RunBatch
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._platform import spawn
from flexiq_mp._platform.memory import MemoryGauge, prefer_for_oom_kill
from flexiq_mp._pool import exit_errors
from flexiq_mp._pool.hazards import Hazards
from flexiq_mp._pool.in_flight import InFlightBatch
from flexiq_mp._pool.process import SpawnedWorker, WorkerProcess
from flexiq_mp._pool.protocol import Batch, BatchResult, Listener, PoolRun
from flexiq_mp._pool.reactor import Reactor, Timer
from flexiq_mp._pool.sent_cache import SentCache

_TICKS_PER_TIMEOUT = 10
_MIN_TICK_SECONDS, _MAX_TICK_SECONDS = 0.02, 0.25


class Stopwatch:
    """Times one item, leaving out the time for which the whole program was paused.

    No clock stands still for SIGSTOP or a frozen cgroup. But the supervisor checks once a tick, so
    a longer gap shows a pause, and counts as only two ticks.
    """

    def __init__(self) -> None:
        self.elapsed = 0.0
        self._started = self._checked_at = 0.0

    def time_left(self, started: float, now: float, timeout: float) -> float:
        """Return the seconds left to the work that began at `started`."""
        if started != self._started:
            self._started, self._checked_at, self.elapsed = started, started, 0.0
        self.elapsed += min(now - self._checked_at, 2 * tick_for(timeout))
        self._checked_at = now
        return timeout - self.elapsed


def tick_for(timeout: float) -> float:
    """Return the seconds between two checks of an item with this timeout."""
    return min(max(timeout / _TICKS_PER_TIMEOUT, _MIN_TICK_SECONDS), _MAX_TICK_SECONDS)


_STOP_GRACE_SECONDS = 0.05  # for a quick item to end by itself, which keeps the worker warm
_EXIT_GRACE_SECONDS = 2.0
_RECHECK_SECONDS = 0.02
# Deaths outside any item end in an error. A SIGKILL comes from outside, so it counts for less.
_MAX_STARTUP_FAILURES, _FAILURES_PER_CRASH = 10, 5
_TIMED_PHASES = progress_page.DECODING, progress_page.RUNNING
_BATCH_WORK = {
    progress_page.DECODING: "unpickled the item's block",
    progress_page.REPORTING: "pickled the result",
}


class Supervisor:
    """Sends batches to one worker, and accounts for every item whatever the worker does.

    It takes back the items that wait behind a slow one, kills a worker whose item is overdue,
    decides which item a death counts against, and starts the next worker. The reactor's thread owns
    it.

    Workers write their start times by `time.perf_counter`, so `clock` must have the same origin.
    """

    def __init__(
        self,
        reactor: Reactor,
        listener: Listener,
        limits: Limits,
        hazards: Hazards,
        gauge: MemoryGauge,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.process: WorkerProcess | None = None
        self.leaving: set[WorkerProcess] = set()  # asked to exit, and not yet gone
        self._reactor = reactor
        self._listener = listener
        self._limits = limits
        self._hazards = hazards
        self._gauge = gauge
        self._clock = clock
        self._stopwatch = Stopwatch()
        self._sent_cache = SentCache()
        self._in_flight: deque[InFlightBatch] = deque()
        self._last_run: PoolRun | None = None
        self._next_seq = 1
        self._timer: Timer | None = None
        self._startup_failures = 0
        self._extended_at = 0.0
        self._overdue_seq: int | None = None
        self._overdue_decoding: int | None = None  # when it began, by the worker's page
        self._killed_on_purpose = False
        self._is_paused = False

    def adopt(self, spawned: SpawnedWorker) -> WorkerProcess:
        """Make a new process this slot's worker."""
        self.process = WorkerProcess(self._reactor, self, spawned)
        prefer_for_oom_kill(self.process.pid)
        self.process.pause_output(self._is_paused)
        self._sent_cache = SentCache()
        self._overdue_seq = self._overdue_decoding = None
        self._killed_on_purpose = False
        return self.process

    def start_early(self) -> None:
        """Start the worker ahead of its first batch, which will report it if that fails."""
        if self.process is None:
            with contextlib.suppress(OSError):
                self._start()

    def send(self, batch: Batch) -> None:
        sent = InFlightBatch(batch, self._next_seq)
        try:
            process = self.process or self._start()
        except OSError as error:
            fatal = ErrorRecord("WorkerStartError", f"a worker could not be started: {error}")
            self._reactor.post(lambda: self._emit(sent, sent.abandon(fatal)))
            return
        self._next_seq += batch.stop - batch.start
        sent.began = self._clock()
        self._in_flight.append(sent)
        messages = self._sent_cache.messages_for(batch, sent.seq)
        if skipped := self._hazards.steps_to_skip(batch):
            assert isinstance(messages[-1], RunBatch)
            messages[-1] = messages[-1]._replace(skipped=skipped)
        process.send(messages)
        self._set_timer()

    def stop(self, batch: Batch) -> None:
        """Take back the batch's waiting items, and kill the worker unless the rest ends soon."""
        for sent in self._in_flight:
            if sent.batch is batch and sent.kill_at is None:
                sent.kill_at = self._clock() + _STOP_GRACE_SECONDS
        self._set_timer()

    def forget(self, run: PoolRun) -> progress_page.ProgressPage | None:
        """Drop a run. If the worker is idle and may pin the run's files, return its page."""
        is_known = self._sent_cache.forget(run.spec.key)
        if run is self._last_run:
            self._last_run = None
        page = self.process.page if is_known and self.process and not self._in_flight else None
        return page if page and page.words[progress_page.HOLDS_FILES] else None

    def send_unsent(self) -> None:
        if self.process and (messages := self._sent_cache.take_unsent()):
            self.process.send(messages)

    def pause_output(self, paused: bool) -> None:
        self._is_paused = paused
        if self.process:
            self.process.pause_output(paused)

    def stop_idle_workers(self) -> None:
        if self.process and not self._in_flight:
            self._retire(self.process)

    def close(self) -> None:
        """Start to end the worker. It is gone once `leaving` is empty."""
        is_busy = bool(self._in_flight)
        self._in_flight.clear()
        if process := self.process:
            self._retire(process)
            if is_busy:
                process.kill()

    def on_output(self, stream: int, text: str) -> None:
        run = self._in_flight[0].batch.job if self._in_flight else self._last_run
        self._listener.on_output(run, stream, text)

    def on_report(self, process: WorkerProcess, report: BatchReport) -> None:
        if process is not self.process:
            return
        self._startup_failures = 0
        sent = self._in_flight[0]
        # What a task printed goes before its result; but the next item may be in mid-line.
        run_continues = len(self._in_flight) > 1 and self._in_flight[1].batch.job is sent.batch.job
        process.drain_output(partial_lines=report.final and not run_continues)
        if report.final:
            self._in_flight.popleft()
            self._last_run = sent.batch.job
            if self._in_flight:
                self._in_flight[0].began = self._clock()
        if report.faults:
            report = report._replace(faults=self._hazards.record_failure(sent.batch, report.faults))
        self._emit(sent, sent.absorb(report))
        if report.retiring:
            self._retire(process)
            while self._in_flight:
                sent = self._in_flight.popleft()
                self._emit(sent, sent.abandon())
        self._set_timer()

    def on_exit(self, process: WorkerProcess, code: int) -> None:
        self.leaving.discard(process)
        if process is not self.process:
            return
        self.process = None
        for position, sent in enumerate(self._in_flight):
            is_first = position == 0
            self._emit(
                sent, self._classify_exit(sent, process, code) if is_first else sent.abandon()
            )
        self._in_flight.clear()
        self._set_timer()

    def _start(self) -> WorkerProcess:
        return self.adopt(SpawnedWorker(self._limits))

    def _retire(self, process: WorkerProcess) -> None:
        """Ask a worker to exit, and kill it if it takes too long."""
        self.process = None
        self.leaving.add(process)
        process.pause_output(False)
        process.request_exit()
        self._reactor.call_later(_EXIT_GRACE_SECONDS, process.kill)

    def _emit(self, sent: InFlightBatch, result: BatchResult) -> None:
        if not sent.is_closed:
            sent.is_closed = result.final
            self._listener.on_outcome(sent.batch, result)

    def _classify_exit(self, sent: InFlightBatch, process: WorkerProcess, code: int) -> BatchResult:
        """Decide what the worker's death means for the batch that it was working on."""
        words = process.page.words
        seq, phase = process.page.seq, words[progress_page.PHASE]
        seconds, timeout = self._clock() - sent.began, sent.batch.task.timeout
        if timeout and (overdue := self._overdue_seq) and sent.holds(overdue):
            return sent.blame(overdue, exit_errors.timed_out(timeout), seconds, crashed=False)
        is_decoding = phase == progress_page.DECODING
        if timeout and is_decoding and words[progress_page.STARTED_NS] == self._overdue_decoding:
            error = exit_errors.timed_out(timeout, "unpickling the item took")
            is_new = self._note_hazard(sent, words, error)
            return sent.abandon() if is_new else sent.blame_all(error, crashed=False)
        if self._killed_on_purpose or sent.kill_at is not None:
            return sent.abandon()
        if not (spawn.was_killed(code) and self._gauge.take_kill()) or sent.start == sent.stop:
            return self._classify_crash(sent, process, code)
        at = (
            sent.index_of(seq) if phase == progress_page.RUNNING and sent.holds(seq) else sent.start
        )
        result = (
            self._classify_crash(sent, process, code) if sent.batch.is_alone else sent.abandon()
        )
        return result._replace(out_of_memory_at=at)

    def _classify_crash(
        self, sent: InFlightBatch, process: WorkerProcess, code: int
    ) -> BatchResult:
        """Decide which item, if any, a death that the pool did not cause counts against."""
        words, dump = process.page.words, process.page.crash_dump()
        seq, phase = process.page.seq, words[progress_page.PHASE]
        if phase == progress_page.DECODING and self._note_hazard(
            sent, words, exit_errors.crashed(code, "unpickled this item", dump)
        ):
            self._startup_failures = 0
            return sent.abandon()
        if phase == progress_page.RUNNING and sent.holds(seq):
            self._startup_failures = 0
            error = exit_errors.crashed(code, "ran this item", dump)
            return sent.blame(seq, error, self._clock() - sent.began, crashed=True)
        # On Windows 1 is also the code of a kill, but a killed process gives no reason.
        has_failed = code == 1 and phase == progress_page.STARTING and process.stderr_tail
        is_kill = spawn.was_killed(code) and not has_failed
        self._startup_failures += 1 if is_kill else _FAILURES_PER_CRASH
        if self._startup_failures < _MAX_STARTUP_FAILURES:
            return sent.abandon()
        if phase in _BATCH_WORK:
            return sent.blame_all(exit_errors.crashed(code, _BATCH_WORK[phase], dump))
        self._startup_failures = 0
        return sent.abandon(exit_errors.cannot_start(code, dump or process.stderr_tail))

    def _note_hazard(self, sent: InFlightBatch, words: memoryview, error: ErrorRecord) -> bool:
        index = sent.index_of(words[progress_page.DECODING_SEQ])
        return self._hazards.add(sent.batch, index, words[progress_page.STEP], error)

    def _set_timer(self, at_least: float = 0.0) -> None:
        """Set the one timer for the next hand-back, kill or check of a timeout."""
        if self._timer:
            self._timer.cancel()
        times = [self._hand_back_time(), self._kill_time(), self._timeout_time(self._clock())]
        if due := min(filter(None, times), default=None):
            seconds = max(due - self._clock(), at_least)
            self._timer = self._reactor.call_later(seconds, self._on_timer)

    def _hand_back_time(self) -> float | None:
        """Return when to take back the items that have not started, if there are any."""
        unrevoked = [sent for sent in self._in_flight if not sent.is_revoked]
        if not unrevoked:
            return None
        if any(sent.kill_at for sent in unrevoked):
            return self._clock()
        head = self._in_flight[0]
        if unrevoked == [head] and head.stop - head.start == 1:
            return None
        return head.began + head.batch.steal_after

    def _kill_time(self) -> float | None:
        return self._in_flight[0].kill_at if self._in_flight else None

    def _timeout_time(self, now: float) -> float | None:
        """Return when to check the stopwatch again, which is `now` or earlier if time is up."""
        if not (
            self.process and self._in_flight and (timeout := self._in_flight[0].batch.task.timeout)
        ):
            return None
        words, left = self.process.page.words, timeout
        if words[progress_page.PHASE] in _TIMED_PHASES and (
            started := words[progress_page.STARTED_NS]
        ):
            left = self._stopwatch.time_left(started / 1e9, now, timeout)
        return now + min(left, tick_for(timeout))

    def _was_blocked_on_output(self, process: WorkerProcess, now: float) -> bool:
        """Tell whether the item waited for us to read its output, and if so extend its time.

        Each item gets one such extension.
        """
        started = process.page.words[progress_page.STARTED_NS] / 1e9
        process.drain_output()
        if was_blocked := self._extended_at < started < process.output_blocked_at:
            self._extended_at = process.output_blocked_at
            self._stopwatch.elapsed = min(self._stopwatch.elapsed, now - process.output_blocked_at)
        return was_blocked

    def _on_timer(self) -> None:
        """Do what is due: end an overdue item, take items back, or kill a stopped batch."""
        process = self.process
        if process is None:
            return
        words, now = process.page.words, self._clock()
        started = words[progress_page.STARTED_NS]
        is_decoding = words[progress_page.PHASE] == progress_page.DECODING
        seq = words[progress_page.DECODING_SEQ] if is_decoding else process.page.seq
        if _platform.HAS_WEAK_MEMORY_ORDER:
            progress_page.fence()  # The start time that is read next must be no older than `seq`.
        is_overdue = (due := self._timeout_time(now)) and due <= now
        if is_overdue and is_decoding and self._in_flight[0].was_given(seq):
            self._overdue_decoding, self._killed_on_purpose = started, True
            process.kill()
        elif (
            is_overdue
            and self._in_flight[0].holds(seq)
            and not self._was_blocked_on_output(process, now)
        ):
            self._overdue_seq, self._killed_on_purpose = seq, True
            process.kill()
        elif (due := self._hand_back_time()) and due <= self._clock() and self._may_revoke(words):
            self._revoke(process)
        elif (due := self._kill_time()) and due <= now:
            self._killed_on_purpose = True
            process.kill()
        else:
            self._set_timer(at_least=_RECHECK_SECONDS)

    def _may_revoke(self, words: memoryview) -> bool:
        # Taking a batch from a worker that is still unpickling it could go on for ever.
        return words[progress_page.PHASE] == progress_page.RUNNING or any(
            sent.kill_at or sent.batch.is_trial for sent in self._in_flight
        )

    def _revoke(self, process: WorkerProcess) -> None:
        """Take back every item that the worker has not started."""
        process.page.revoke(self._next_seq)
        process.request_flush()
        seq = process.page.seq
        for position, sent in enumerate(self._in_flight):
            if not sent.is_revoked:
                sent.kill_at = sent.kill_at and self._clock() + _STOP_GRACE_SECONDS
                self._emit(sent, sent.revoke(seq, may_close=position > 0))
        self._set_timer()
