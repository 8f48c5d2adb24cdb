"""A run's session: all that its caller and the coordinator share."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from flexiq_mp._coordinator.commands import Ended, Event, InlineBatch, RunCommand, Stop
from flexiq_mp._ipc.messages import Adapter, CallerEnvironment
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.records import Reuse
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import Latch, SimpleQueue
from flexiq_mp._scheduling.sizing import TARGET_SECONDS
from flexiq_mp._store import changes
from flexiq_mp._store.claims import Claim
from flexiq_mp.errors import FlexiqError, NotRunError

if TYPE_CHECKING:
    from flexiq_mp._world.capture import CallerSerializer

STOP_SECONDS = 5.0  # the longest that a caller waits for a run to stop


class RunConfig(NamedTuple):
    """How one session runs. What the run is stands in the store."""

    environment: CallerEnvironment
    requeues_failed: bool = False  # Dead letters of earlier sessions get fresh attempts.
    wants_results: bool = False  # A consumer reads them as events.
    awaits_consumer: bool = False  # The run does not end before `Finish`.
    adapter: Callable[[Any], Adapter] | None = None  # what workers put around the function
    allows_trial: bool = False  # No result is of use before all are there. See `BatchSizer`.
    batch_seconds: float = TARGET_SECONDS
    live_functions: Mapping[str, Any] = MappingProxyType({})  # by step, if there is no pool
    ended: SimpleQueue[RunSession] | None = None  # takes the session when it has ended
    outer_seed: str | None = None  # for `rng`, in a call that a seeded item made
    check_step: Callable[[RunSession, int], Reuse] | None = None  # takes a node's key; may block


class Output(Protocol):
    """Where the text goes that a run's tasks write."""

    def write(self, stream: int, text: str) -> None:
        """Pass on text for stdout (1) or stderr (2), without blocking."""

    def is_backed_up(self) -> bool: ...


class CommandTarget(Protocol):
    """The coordinator, as a session sees it."""

    @property
    def is_current_thread(self) -> bool: ...

    def send(self, command: RunCommand, session: RunSession, *, urgent: bool = True) -> None: ...

    def send_when_needed(self, command: RunCommand, session: RunSession) -> None: ...

    def ask(self, command: RunCommand, session: RunSession) -> Any: ...


class RunSession:
    """One execution of a run, from claim to release. A retry starts a new one.

    An exception that leaves its `with` block stops it. The caller's side sets `config` before it
    sends `Start`, and the coordinator's thread sets `fatal`. Thousands may wait, so it is small.
    """

    __slots__ = (
        "__weakref__",
        "_ended",
        "_registry",
        "cause",
        "claim",
        "config",
        "consumer",
        "coordinator",
        "error",
        "events",
        "fatal",
        "names",
        "output",
        "serializer",
        "stop_asked_at",
    )
    config: RunConfig
    events: SimpleQueue[Event]  # only if the results are wanted, or the batches run inline
    consumer: threading.Thread  # only if the run makes no progress unless that thread reads it
    serializer: CallerSerializer  # unless the session has kept only its `names`

    def __init__(self, claim: Claim, output: Output) -> None:
        self.claim = claim
        self.output = output
        self.coordinator: CommandTarget | None = None
        self.names: Mapping[str, Any] | None = None  # the script's classes that results may name
        self.stop_asked_at = math.inf
        self.error: BaseException | None = None  # what ended it, if not the run's own course
        self.cause: ErrorRecord | None = None  # of the error with which its caller stopped it
        self.fatal: ErrorRecord | None = None  # why workers could not load a function
        self._ended = Latch()
        self._registry: dict[int, RunSession] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.stop(RunState.INTERRUPTED)

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set

    @property
    def live_functions(self) -> Mapping[str, Any]:
        return self.config.live_functions if hasattr(self, "config") else {}

    def register_in(self, sessions: dict[int, RunSession]) -> None:
        """Stand in the dict, under the run's key, until the end."""
        if self._registry is None:
            self._registry = sessions
            sessions[self.claim.run] = self

    def send(self, command: RunCommand, *, urgent: bool = True) -> None:
        """Pass a command to the run. One that is not `urgent` waits for the next turn."""
        assert self.coordinator
        self.coordinator.send(command, self, urgent=urgent)

    def send_when_needed(self, command: RunCommand) -> None:
        """Pass items to the run, but spare a turn while no slot could take them."""
        assert self.coordinator
        self.coordinator.send_when_needed(command, self)

    def ask(self, command: RunCommand) -> Any:
        """The answer to a command, or None if the run or the coordinator has gone."""
        assert self.coordinator
        with contextlib.suppress(FlexiqError):  # The events say why.
            return self.coordinator.ask(command, self)

    def stop(self, state: RunState, error: BaseException | None = None) -> None:
        """End the run, and wait for that. The wait is bounded, as a finalizer may be the caller."""
        if self.coordinator is None:
            self.end()
        elif not self.has_ended:
            if error is not None:
                self._describe(error)
            self.send(Stop(state, error))
            if not self.coordinator.is_current_thread:
                self.wait(STOP_SECONDS)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run has ended within the time."""
        return self._ended.wait(timeout)

    def why_ended(self, otherwise: BaseException | None = None) -> BaseException:
        """The error for a consumer that was still waiting for outcomes."""
        if self.fatal:
            return self.serializer.load_error(self.fatal)
        return self.error or otherwise or NotRunError("the run was cancelled or interrupted")

    def run_on_caller(self, batch: Callable[[], None]) -> None:
        self.events.put(InlineBatch(batch))

    def run_inline_batches(self) -> None:
        """Run batches on this thread until the run ends. Its results stay, for a consumer."""
        others: list[Event] = []
        while not (others and isinstance(others[-1], Ended)):
            event = self.events.get()
            if isinstance(event, InlineBatch):
                event.run()
            else:
                others.append(event)
        for event in others:
            self.events.put(event)

    def end(self, error: BaseException | None = None) -> None:
        """Release the run, and tell all who wait."""
        if self._registry and self._registry.get(self.claim.run) is self:
            self._registry.pop(self.claim.run, None)
        self.claim.release_after_writes()
        self.error = error
        self._ended.set()
        if hasattr(self, "events"):
            self.events.put(Ended())
        if hasattr(self, "config") and self.config.ended:
            self.config.ended.put(self)

    def _describe(self, error: BaseException) -> None:
        """Pickle the error here, since its methods must not run on the coordinator's thread."""
        self.cause = self.serializer.pack_error(error)
        if definitions := self.serializer.take_definitions():
            with contextlib.suppress(FlexiqError):  # Its type and message are still recorded.
                self.claim.write(changes.save_code, "definition", definitions)
