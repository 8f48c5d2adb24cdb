"""The pool's handle on one worker process: its start, its pipes and its exit."""

from __future__ import annotations

import codecs
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from flexiq_mp import _platform
from flexiq_mp._ipc import progress_page
from flexiq_mp._ipc.connection import Connection
from flexiq_mp._ipc.messages import BatchReport, Limits, Message, worker_environment
from flexiq_mp._platform import channel, spawn
from flexiq_mp._pool.reactor import Reactor

_READ_SIZE = 1 << 16
_MAX_LINE_LENGTH = 1 << 20
_MIN_PIPE_CAPACITY = 16_000
_TAIL_LENGTH = 4_000
DESCRIPTORS_PER_WORKER = 6
_POLL_SECONDS = 0.5
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(_platform.PACKAGE_FOLDER))
_DEATH_SECONDS = 0.005
# Our modules make no garbage, so the collector skips them: now, during tasks, and at exit.
_BOOT = (
    "import gc; gc.disable(); from flexiq_mp._worker.main import main; gc.freeze(); gc.enable();"
    " main(inherited, lifeline, {pid}, {limits})"
)


class OutputPipe:
    """The reader of a worker's stdout or stderr, which passes text on in whole lines.

    `tail` is the latest text, and `full_at` is when the pipe may last have been full.
    """

    def __init__(self, reactor: Reactor, pipe: channel.Pipe, emit: Callable[[str], None]) -> None:
        self.tail = ""
        self.full_at = 0.0
        self._reactor = reactor
        self._pipe = pipe
        self._emit = emit
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial = ""
        self._is_watched = self._is_at_end = False

    def pause(self, paused: bool) -> None:
        watched = not paused and not self._is_at_end
        if watched and not self._is_watched:
            self._reactor.watch(self._pipe, lambda _: self.read())
        elif self._is_watched and not watched:
            self._reactor.unwatch(self._pipe)
        self._is_watched = watched

    def emit_partial_line(self) -> None:
        self._emit_first(len(self._partial))

    def read(self) -> None:
        try:
            data = self._pipe.read(_READ_SIZE)
        except BlockingIOError:
            return
        if len(data) >= _MIN_PIPE_CAPACITY:
            self.full_at = time.perf_counter()
        if not data:
            self._is_at_end = True
            self.pause(True)
        self._partial += self._decode(data)
        size = len(self._partial)
        self._emit_first(size if size > _MAX_LINE_LENGTH else self._partial.rfind("\n") + 1)

    def _emit_first(self, size: int) -> None:
        if size:
            text, self._partial = self._partial[:size], self._partial[size:]
            text = text.replace(os.linesep, "\n")  # The caller's stream translates it again.
            self.tail = (self.tail + text)[-_TAIL_LENGTH:]
            self._emit(text)


_living: set[SpawnedWorker] = set()
_fork_guard = threading.RLock()  # No fork may copy descriptors that are not in `_living` yet.


def _reset_after_fork() -> None:
    """Close the workers' descriptors in a child, which would keep their lifelines open."""
    _fork_guard.release()
    while _living:
        _living.pop().reset_after_fork()


_platform.at_fork(
    before=_fork_guard.acquire,
    after_in_parent=_fork_guard.release,
    after_in_child=_reset_after_fork,
)


class ProcessListener(Protocol):
    """The receiver of one worker's reports, output and exit."""

    def on_report(self, process: WorkerProcess, report: BatchReport) -> None: ...

    def on_exit(self, process: WorkerProcess, code: int) -> None:
        """Learn that the worker has exited. Its page can still be read during this call."""

    def on_output(self, stream: int, text: str) -> None: ...


class SpawnedWorker:
    """A new worker process, and our ends of its channel and pipes. Nothing reads them yet."""

    def __init__(self, limits: Limits) -> None:
        with _fork_guard, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._start(limits, ours, theirs)
            self._close_descriptors: Callable[[], None] = ours.pop_all().close
            _living.add(self)

    def close(self) -> None:
        with _fork_guard:
            _living.discard(self)
            self._close_descriptors()

    def discard(self) -> None:
        """Kill a worker that no pool has taken."""
        self.worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_POLL_SECONDS)
        self.close()

    def reset_after_fork(self) -> None:
        self.popen.returncode = 0  # It is not ours to wait for.
        self._close_descriptors()

    def _start(
        self, limits: Limits, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
    ) -> None:
        """Spawn the worker. `ours` and `theirs` are to close each side's descriptors."""

        def pipe(*, we_read: bool) -> tuple[channel.Pipe, int]:
            our_end, their_end = channel.open_pipe(we_read=we_read)
            ours.callback(our_end.close)
            theirs.callback(os.close, their_end)
            return our_end, their_end

        # A daemon has closed 0 to 2, and there the worker's streams would replace what it inherits.
        while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
            theirs.callback(os.close, placeholder)
        os.close(placeholder)
        self.channel, their_channel = channel.open_channel()
        for descriptor in their_channel:
            theirs.callback(os.close, descriptor)
        self.connection = Connection(self.channel)
        ours.callback(self.connection.close)
        page = _platform.nameless_memory(progress_page.SIZE)
        theirs.callback(os.close, page)
        self.page = progress_page.ProgressPage(page)
        ours.callback(self.page.close)
        self.flush_requests, flush_requests = pipe(we_read=False)
        self.stdout, their_stdout = pipe(we_read=True)
        self.stderr, their_stderr = pipe(we_read=True)
        self.worker = spawn.Worker(
            _interpreter_flags(),
            [*(entry for entry in sys.path if isinstance(entry, str)), _PACKAGE_PARENT],
            _BOOT.format(pid=os.getpid(), limits=tuple(limits)),
            worker_environment(os.environ, limits),
            stdout=their_stdout,
            stderr=their_stderr,
            inherited=[page, flush_requests, *their_channel],
        )
        ours.callback(self.worker.close)
        self.popen = self.worker.process
        self.channel.set_peer(self.popen.pid)


class WorkerProcess:
    """A running worker, with its connection and its progress page.

    The reactor's thread owns it.
    """

    def __init__(self, reactor: Reactor, listener: ProcessListener, spawned: SpawnedWorker) -> None:
        self._reactor = reactor
        self._listener = listener
        self._is_writing = self._is_polling = self._is_dying = False
        self.is_gone = False
        self.page = spawned.page
        self._spawned, self._popen = spawned, spawned.popen
        self._channel, self._connection = spawned.channel, spawned.connection
        self._stderr = OutputPipe(reactor, spawned.stderr, partial(listener.on_output, 2))
        stdout = OutputPipe(reactor, spawned.stdout, partial(listener.on_output, 1))
        self._pipes = [stdout, self._stderr]
        reactor.watch(self._channel, self._on_ready)
        self.pause_output(False)

    def send(self, messages: list[Message]) -> None:
        if self._is_dying:
            return  # `on_exit` will hand the batch back.
        self._write(lambda: self._connection.send(messages))
        if not self._is_polling:
            self._is_polling = True
            self._reactor.call_later(_POLL_SECONDS, self._poll_for_exit)

    def request_flush(self) -> None:
        """Ask for the results that are finished but not yet reported."""
        with contextlib.suppress(OSError):
            self._spawned.flush_requests.write(b"!")

    def pause_output(self, paused: bool) -> None:
        for pipe in self._pipes:
            pipe.pause(paused)

    def drain_output(self, *, partial_lines: bool = False) -> None:
        """Read the output that is waiting, even while reading is paused."""
        for pipe in self._pipes:
            pipe.read()
            if partial_lines:
                pipe.emit_partial_line()

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def stderr_tail(self) -> str:
        return self._stderr.tail

    @property
    def output_blocked_at(self) -> float:
        """The last time at which the worker may have waited for us to read its output."""
        return max(pipe.full_at for pipe in self._pipes)

    def request_exit(self) -> None:
        """Let an idle worker exit in the ordinary way, flushing its files."""
        with contextlib.suppress(OSError):
            self._channel.end_writing()

    def kill(self) -> None:
        """Kill the worker and all it started. Its last reports, then `on_exit`, come once it died.

        That is usually at once. But to free much memory takes seconds, and others must not wait.
        """
        if not (self.is_gone or self._is_dying):
            self._is_dying = True
            self._spawned.worker.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_DEATH_SECONDS)
            self._reactor.unwatch(self._channel)  # At its end it would be ready in every turn.
            self._end_once_dead()

    def _end_once_dead(self) -> None:
        if (code := self._popen.poll()) is None:
            self._reactor.call_later(_DEATH_SECONDS, self._end_once_dead)
            return
        with contextlib.suppress(EOFError, BlockingIOError):
            while True:
                self._receive()
        self.drain_output(partial_lines=True)
        self.is_gone = True
        self.pause_output(True)
        try:
            self._listener.on_exit(self, code)
        finally:
            self._spawned.close()

    def _poll_for_exit(self) -> None:
        """Check on a busy worker, again and again.

        The channel tells of a death at once, unless a process that native code forked holds it.
        """
        if self.is_gone or self._popen.poll() is not None:
            self.kill()
        elif self.page.words[progress_page.PHASE] == progress_page.IDLE:
            self._is_polling = False
        else:
            self._reactor.call_later(_POLL_SECONDS, self._poll_for_exit)

    def _write(self, write: Callable[[], bool]) -> None:
        """Call `write`, and watch for room in the channel if it left something unsent."""
        try:
            is_writing = not write()
        except ConnectionError:
            is_writing = False  # It has died, which reading will tell.
        if is_writing != self._is_writing:
            self._is_writing = is_writing
            self._reactor.watch_writing(self._channel, is_writing)

    def _on_ready(self, _: int) -> None:
        if self._is_writing:
            self._write(self._connection.flush)
        try:
            self._receive()
        except BlockingIOError:
            pass
        except EOFError:
            self.kill()

    def _receive(self) -> None:
        for report in self._connection.receive():
            self._listener.on_report(self, report)


def _interpreter_flags() -> list[str]:
    """Return the flags that make a worker's interpreter behave like this one."""
    flags = ["-u"]  # for C's stdio, whose buffer would be lost with a killed worker
    flags += ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
    flags += ["-b"] * sys.flags.bytes_warning + ["-s"] * sys.flags.no_user_site
    options = {"utf8": sys.flags.utf8_mode, **sys._xoptions}
    for name in options.keys() - {"importtime", "presite", "showrefcount"}:
        flags += ["-X", name if options[name] is True else f"{name}={options[name]}"]
    return flags
