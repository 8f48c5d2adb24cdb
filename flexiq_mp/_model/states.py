"""Defines the states of runs and nodes."""

from enum import StrEnum

from flexiq_mp.stored import public


@public
class RunState(StrEnum):
    """The state of a run. Each member is a string, and equals its name in lower case.

    Attributes:
        PENDING: The run is stored, and has not started.
        RUNNING: A live process is running it.
        COMPLETED: It ended without a failure.
        FAILED: A step or item failed and has no attempts left.
        CANCELLED: It was cancelled. Finished results stay.
        INTERRUPTED: The process that ran it stopped first. It can be resumed.

    Example:
        with fq.Executor() as executor:
            state = executor.submit_map(abs, [-1]).wait().state
        assert state is fq.RunState.COMPLETED and state == "completed" and state.is_final
    """

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"

    @property
    def is_final(self) -> bool:
        """Whether the run has stopped, so that waiting for it would return at once."""
        return self not in (RunState.PENDING, RunState.RUNNING)


@public
class NodeState(StrEnum):
    """The state of a step or child. Each member is a string, and equals its name in lower case.

    Attributes:
        PENDING: The node waits for earlier steps or for a worker.
        RUNNING: A worker is on it, or on the batch that holds it.
        COMPLETED: It has a result.
        FAILED: It, or one of its children, failed and has no attempts left.
        CANCELLED: It was stopped before it had a result.
        SKIPPED: Its condition was not met, as when an earlier step failed.

    Example:
        workflow = fq.Workflow("two").step("a", int, args=("x",)).step("b", int, after="a")
        with fq.Executor() as executor:
            status = executor.submit_workflow(workflow).wait()
        assert status.node("b").state is fq.NodeState.SKIPPED
    """

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    @property
    def is_final(self) -> bool:
        """Whether the node is neither pending nor running."""
        return self not in (NodeState.PENDING, NodeState.RUNNING)
