"""Defines the frozen values that report on runs, nodes, failures and executors."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flexiq_mp._model.html import ShownAsHtml
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp.errors import UnknownRunError
from flexiq_mp.stored import public


@public
@dataclass(frozen=True, repr=False)
class Failure(ShownAsHtml):
    """A failure stands in place of a result that an item or step does not have, and says why.

    Calls with `on_error="collect"` and `Run.failures()` give them.

    Attributes:
        index: The item's position in the input, or None for a plain step.
        item: The item, or None for a plain step.
        exception: The last attempt's exception, or a `NotRunError` if it never ran.
        traceback: That exception's traceback, as text.
        attempts: The number of attempts that were made.
        step: The name of the step. For a map, it is the function's name.
        place: For a row of a file, its file and line. For `apply`, the row's label or the
            group's key. Otherwise it is empty.

    Example:
        one, failure = fq.map(int, ["1", "x"], on_error="collect")
        assert (failure.index, failure.item, failure.attempts) == (1, "x", 1)
        assert isinstance(failure.exception, ValueError)
    """

    index: int | None
    item: Any
    exception: BaseException
    traceback: str
    attempts: int
    step: str = ""
    place: str = ""

    @property
    def name(self) -> str:
        """The name of the node that failed, such as `load` or `square[2]`."""
        return self.step if self.index is None else f"{self.step}[{self.index}]"

    def __repr__(self) -> str:
        short = reprlib.Repr()
        short.maxother = 120
        item = "" if self.index is None else f" item={reprlib.repr(self.item)}"
        return f"<Failure {self.place or self.name}{item}: {short.repr(self.exception)}>"


@public
@dataclass(frozen=True, slots=True)
class NodeStatus:
    """The status of one node of a run: a step, a map or fan-out, or one child of those.

    Attributes:
        name: The node's name, such as "square" or "square[2]".
        state: Its `NodeState`.
        attempts: The number of attempts that were made.
        error: The type and message of its error, or None.
        fan_out_count: For a map or fan-out, the number of children. Otherwise None.
        completed: For a map or fan-out, the number that have a result. Otherwise None.
        failed: For a map or fan-out, the number that failed. Otherwise None.
        kind: What the node is, such as "step", "fan_out", "fan_in" or "child".
        after: The names of the steps that it waits for.
        condition: "on_success", "on_failure" or "always".

    Example:
        with fq.Executor() as executor:
            node = executor.submit_map(int, ["1", "x"]).wait().node("int")
        assert (node.fan_out_count, node.completed, node.failed) == (2, 1, 1)
    """

    name: str
    state: NodeState
    attempts: int = 0
    error: str | None = None
    fan_out_count: int | None = None
    completed: int | None = None
    failed: int | None = None
    kind: str = "child"
    after: tuple[str, ...] = ()
    condition: str = "on_success"


def split_child_name(name: str) -> tuple[str, int | None]:
    """Split `square[2]` into ("square", 2). Any other name gives (name, None)."""
    step, bracket, rest = str(name).partition("[")
    if bracket and rest.endswith("]") and rest[:-1].isdecimal():
        return step, int(rest[:-1])
    return name, None


@public
@dataclass(frozen=True, repr=False)
class RunStatus(ShownAsHtml):
    """The status of a run at one moment, as `Run.status()` and `Run.wait()` return it.

    Attributes:
        id: The run's id.
        name: The name of its workflow or function.
        kind: What was submitted, such as "map", "workflow" or "csv".
        state: Its `RunState`.
        failed_step: The name of the step that failed the run, or None.
        error: The type and message of the run's error, or None.
        created_at: When it was created, in seconds since the epoch.
        finished_at: When it ended, in seconds since the epoch, or None.
        steps: A `NodeStatus` for each step, by name. A map has one, named after its function.

    Example:
        with fq.Executor() as executor:
            status = executor.submit_map(int, ["1", "x"]).wait()
        assert (status.state, status.failed_step) == ("failed", "int")
    """

    id: str
    name: str
    kind: str
    state: RunState
    failed_step: str | None
    error: str | None
    created_at: float
    finished_at: float | None
    steps: Mapping[str, NodeStatus]
    _child: Callable[[str, int], NodeStatus] = field(compare=False)

    def node(self, name: str) -> NodeStatus:
        """Return the `NodeStatus` of a step, or of a child such as `square[2]`.

        Args:
            name: The node's name. One that the run does not have raises `UnknownRunError`.

        Example:
            with fq.Executor() as executor:
                status = executor.submit_map(int, ["1", "x"]).wait()
                assert status.node("int[1]").state == "failed"
        """
        step, index = split_child_name(name)
        if step not in self.steps:
            known = reprlib.repr(list(self.steps))
            raise UnknownRunError(f"run {self.id!r} has no node {name!r}; it has {known}")
        if index is None:
            return self.steps[step]
        count = self.steps[step].fan_out_count or 0
        if index >= count:
            raise UnknownRunError(f"there is no {name!r}: {step!r} has {count} children")
        return self._child(step, index)

    def __repr__(self) -> str:
        fans = [step for step in self.steps.values() if step.fan_out_count is not None]
        done = sum(step.completed or 0 for step in fans)
        total = sum(step.fan_out_count or 0 for step in fans)
        counts = f", {done:,} of {total:,} items done" if fans else ""
        where = f" at {self.failed_step!r}" if self.failed_step else ""
        return f"<RunStatus {self.id!r} {self.state}{where}{counts}>"


@public
@dataclass(frozen=True, slots=True)
class ParentStats:
    """The load of one parent, which is a share of an executor's workers; see `Throttle`.

    Attributes:
        queue: The name of the queue that the parent serves.
        running: The number of its tasks that are running.
        queued: The number of tasks that it has accepted and not yet started.
        completed: The number of tasks that it has finished.

    Example:
        with fq.Executor(throttle=fq.Throttle(parents=2)) as executor:
            executor.submit_map(abs, range(10)).wait()
            assert sum(parent.completed for parent in executor.stats().parents) == 10
    """

    queue: str
    running: int
    queued: int
    completed: int


@public
@dataclass(frozen=True, slots=True)
class Stats:
    """The load of an executor at one moment, as `Executor.stats()` returns it.

    Attributes:
        buffered_requests: The number of requests that wait for a parent to accept them.
        rejections: How often a parent has turned a request down for lack of room.
        workers: The number of workers.
        parents: A `ParentStats` for each parent; see `Throttle`.

    Example:
        with fq.Executor(workers=2) as executor:
            executor.submit_map(abs, range(10)).wait()
            stats = executor.stats()
        assert stats.buffered_requests == 0 and len(stats.parents) == 1
    """

    buffered_requests: int
    rejections: int
    workers: int
    parents: tuple[ParentStats, ...]
