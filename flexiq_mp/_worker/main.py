"""The worker process: its start, its message loop and its exit.

The main thread reads messages and runs tasks. A side thread reports finished results when the pool
asks, which it does while a long item runs.
"""

from __future__ import annotations

import _thread
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import invalidate_caches
from typing import TYPE_CHECKING, Any

from flexiq_mp import _platform, _worker
from flexiq_mp._ipc import messages, progress_page
from flexiq_mp._ipc.connection import Connection
from flexiq_mp._ipc.messages import BatchReport, JobSpec, Limits, Message, RunBatch, TaskSpec
from flexiq_mp._ipc.received_cache import ReceivedCache
from flexiq_mp._model.payloads import ErrorRecord, Payload
from flexiq_mp._pickling import memmaps
from flexiq_mp._pickling.serializer import Serializer, run_initializer
from flexiq_mp._platform import blobs, channel, children
from flexiq_mp._worker import capture, global_streams
from flexiq_mp._worker.call_shapes import as_initializer
from flexiq_mp._worker.environment import WorkerEnvironment
from flexiq_mp._worker.item_loop import ItemLoop
from flexiq_mp._worker.loops import loop_class
from flexiq_mp._worker.recycling import RecyclePolicy
from flexiq_mp._worker.task import LoadedTask, file_tracker_for
from flexiq_mp._world import parts

if TYPE_CHECKING:
    from flexiq_mp._worker.file_tracker import FileTracker


class _WorkerRun:
    """All that this worker holds for one run."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.definitions: dict[str, Payload] = {}
        self.serializer: Serializer | None = None
        self.tasks: dict[int, LoadedTask] = {}
        self.world: parts.Part | None = None  # None until it is merged, and when more arrives


class MessageHandler:
    """Acts on the pool's messages, on the main thread.

    Only `report_so_far` is called from the side thread. Once `retiring` is set, the worker exits.
    """

    def __init__(
        self,
        limits: Limits,
        page: progress_page.ProgressPage,
        send: Callable[[BatchReport], object],
    ) -> None:
        self.retiring = False
        self._page = page
        self._send = send
        self._environment = WorkerEnvironment(limits)
        self._should_recycle = (
            RecyclePolicy(limits).after_item if limits.max_tasks or limits.max_memory else None
        )
        self._received = ReceivedCache(_WorkerRun)
        self._current_run: _WorkerRun | None = None
        self._loop: ItemLoop | None = None
        self._initialized: dict[str, Mapping[str, object]] = {}
        self._has_run_untracked = self._is_initializer_untracked = False
        self._own_main = sys.modules["__main__"]

    def handle(self, message: Message) -> None:
        match message:
            case RunBatch():
                self._run_batch(message)
            case messages.CallerEnvironment() | messages.Open() | TaskSpec():
                self._received.remember(message)
            case messages.AddDefinitions():
                run = self._received.runs[message.run]
                run.definitions.update(message.by_name)
                if any(name.startswith(parts.PREFIX) for name in message.by_name):
                    run.world = None
            case messages.Forget():
                self._forget(self._received.forget(message.run))
                self._page.words[progress_page.FORGOTTEN] = message.run

    def report_so_far(self) -> None:
        """Send the results that the running batch has finished, if a batch is running."""
        if loop := self._loop:
            loop.report(final=False)

    def _forget(self, run: _WorkerRun) -> None:
        run.tasks.clear()
        if run is self._current_run:
            self._current_run = None
            self._environment.leave()
            sys.modules["__main__"] = sys.modules["__mp_main__"] = self._own_main
        if run.serializer:
            run.serializer.close()

    def _run_batch(self, batch: RunBatch) -> None:
        run, spec, blocks = self._received.resolve(batch)
        batch = batch._replace(blocks=blocks)
        self._environment.modules.note_imports()
        if not self._environment.resume_directory():
            self._current_run = None
        if loaded := self._prepare(run, spec, batch):
            self._loop = loop = loop_class(batch)(
                loaded, batch, self._page, self._send, self._should_recycle
            )
            loop.run()
            self._environment.warn_of_other_results()
            capture.flush()
            self._before_idle()
            loop.report(final=True)
            self._loop, self.retiring = None, loop.retiring
        self._page.words[progress_page.PHASE] = progress_page.IDLE
        self._environment.modules.note_imports()

    def _before_idle(self) -> None:
        """Keep the caller able to delete its files and folders, where open ones cannot be."""
        if _platform.PINS_OPEN_FILES:
            self._environment.release_directory()
            holds_files = blobs.holds_files() or memmaps.holds_files()
            self._page.words[progress_page.HOLDS_FILES] = holds_files

    def _prepare(self, run: _WorkerRun, spec: TaskSpec, batch: RunBatch) -> LoadedTask | None:
        """Return the task, ready to run. Or send a report that says why not, and return None."""
        fatal = None
        if not self._page.is_revoked(batch.seq):
            self._page.words[progress_page.PHASE] = progress_page.LOADING
            try:
                if spec.kind == "scan":  # To enter its run would undo what tasks have set up.
                    if spec.key not in run.tasks:
                        run.tasks[spec.key] = LoadedTask(
                            spec, Serializer.worker(run.definitions.get)
                        )
                    return run.tasks[spec.key]
                files = None if spec.key in run.tasks else file_tracker_for(spec)
                with files.tracking() if files else nullcontext():
                    if run.spec.initializer and not self._initialized:
                        self._is_initializer_untracked = spec.files is None
                    serializer = self._enter(run)
                    if serializer and (not files or self._can_track(run, serializer, files)):
                        self._has_run_untracked |= spec.files is None
                        if spec.key not in run.tasks:
                            run.tasks[spec.key] = self._load(spec, serializer, files)
                        return run.tasks[spec.key]
                self.retiring = True
            except BaseException as error:
                fatal = _cannot_load(spec.step, error)
        capture.flush()
        self._before_idle()
        self._send(BatchReport(batch.start, final=True, fatal=fatal, retiring=self.retiring))
        return None

    def _can_track(self, run: _WorkerRun, serializer: Serializer, files: FileTracker) -> bool:
        """Tell whether every file that earlier runs left in this worker's caches is known."""
        from flexiq_mp._worker.file_caches import INITIALIZER, has_unseen_results

        assert run.world
        if self._has_run_untracked and (
            self._is_initializer_untracked
            or has_unseen_results(run.world.sources)
            or self._environment.has_filled_variables(serializer)
        ):
            return False
        reached = {place[:2] for each in run.world.variables for place in each.places}
        return files.caches.adopt({INITIALIZER, *reached, *((n, "") for n in run.world.sources)})

    def _load(
        self, spec: TaskSpec, serializer: Serializer, files: FileTracker | None
    ) -> LoadedTask:
        with self._environment.loading():
            try:
                return LoadedTask(spec, serializer, files=files)
            except Exception:
                invalidate_caches()  # The module may be newer than our listing of its folder.
                return LoadedTask(spec, serializer, files=files)

    def _enter(self, run: _WorkerRun) -> Serializer | None:
        """Make the process ready for the run. Return None if only a new process could be."""
        if run is not self._current_run or run.world is None:
            self._current_run = None
            run.world = run.world or parts.merge(parts.parts_in(run.definitions).values())
            # What an initializer did cannot be undone.
            fits = not self._initialized or run.spec.initializer_id in self._initialized
            if not (fits and self._environment.enter(run.spec.context, run.world)):
                return None
            capture.configure(run.spec.context.logs)
            run.serializer = run.serializer or Serializer.worker(
                run.definitions.get, self._initialize(run)
            )
            sys.modules["__main__"] = sys.modules["__mp_main__"] = run.serializer.module
            self._environment.install(run.serializer)
            if self._environment.has_stale_memos():
                return None
            self._environment.check_variables()
            self._current_run = run
        return run.serializer

    def _initialize(self, run: _WorkerRun) -> Mapping[str, object]:
        """Call the run's initializer, unless this worker has, and return the globals it set."""
        initializer, identity = run.spec.initializer, run.spec.initializer_id
        if initializer is not None and identity not in self._initialized:
            serializer = Serializer.worker(run.definitions.get)
            self._environment.install(serializer, is_for_initializer=True)
            if self._environment.has_stale_memos():
                return {}
            with self._environment.loading():
                calls = list(serializer.load(initializer))
                calls[::2] = map(as_initializer, calls[::2])
            with self._environment.initializing():
                self._initialized = {identity: run_initializer(serializer, *calls)}
            global_streams.note_initializer()
        return self._initialized.get(identity, {})


def _cannot_load(step: str, error: BaseException) -> ErrorRecord:
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    summary = ErrorRecord(type(error).__name__, ascii(str(error))[1:-1])
    message = f"a worker could not load {step!r} or run the initializer: {summary}"
    return ErrorRecord("WorkerStartError", message, text)


def main(inherited: list[int], lifeline: int, caller: int, limits: tuple[Any, ...]) -> None:
    """Serve the pool in the process `caller` until it closes the channel. See `spawn.Worker`."""
    _worker.is_this_process, pid = True, os.getpid()
    page_descriptor, flush_requests, *ends = map(children.adopt, inherited)
    page = progress_page.ProgressPage(page_descriptor)
    os.lseek(page_descriptor, progress_page.DUMP_OFFSET, os.SEEK_SET)
    faulthandler.enable(page_descriptor, all_threads=False)
    capture.install()
    children.watch(lifeline)
    end = channel.Channel(*ends)
    end.set_peer(caller)
    connection = Connection(end)
    # The pool learns of our death from the channel, so a task's child must not keep it open.
    _platform.at_fork(after_in_child=connection.close)
    handler = MessageHandler(Limits(*limits), page, connection.send)
    # Not a `threading.Thread`, or a task that waits for all other threads would wait for ever.
    _thread.start_new_thread(_answer_flush_requests, (flush_requests, handler))
    page.words[progress_page.PHASE] = progress_page.IDLE
    try:
        _serve(connection, handler)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        if os.getpid() != pid:
            raise  # A task's forked child ends as it would have without us.
        _die()
    end.detach()


def _serve(connection: Connection, handler: MessageHandler) -> None:
    while True:
        for received in connection.receive():
            while received:
                handler.handle(received.pop(0))  # Popped, so that an idle worker holds no items.
                if handler.retiring:
                    return


def _answer_flush_requests(flush_requests: int, handler: MessageHandler) -> None:
    """Report results whenever the pool writes to this pipe, and die when it closes."""
    try:
        while os.read(flush_requests, 64):
            handler.report_so_far()
    except BaseException:
        _die()
    children.kill_own_group()  # The caller has gone.


def _die() -> None:
    """Print the exception that is being handled, and exit without cleaning up."""
    sys.excepthook(*sys.exc_info())
    capture.flush()
    os._exit(70)
