"""Every error of the library's own."""


class FlexiqError(Exception):
    """The base of all errors that flexiq-mp raises itself."""


class OptionError(FlexiqError, ValueError, TypeError):
    """An argument has a type or value that cannot work."""


class WorkflowError(FlexiqError, ValueError):
    """A workflow is malformed, or a producer's result cannot be fanned out."""


class SerializationError(FlexiqError):
    """A function, item, result or exception could not be pickled or unpickled."""


class WorkerCrashedError(FlexiqError):
    """The worker process died while it ran the item."""


class TaskTimeoutError(FlexiqError, TimeoutError):
    """The item ran for longer than `task_timeout`."""


class WorkerStartError(FlexiqError):
    """Workers cannot start, or cannot load the function or run the initializer."""


class PoolError(FlexiqError):
    """The pool as a whole is lost or unusable."""


class NotRunError(FlexiqError):
    """The step or item has no result, because it was skipped, cancelled or interrupted."""


class RequestRejectedError(FlexiqError):
    """With `buffer=False`, no parent had room for the whole request."""


class ExecutorClosedError(FlexiqError, RuntimeError):
    """The executor was shut down, or belongs to another process."""


class StoreError(FlexiqError):
    """The store cannot be opened, read or written."""


class UnknownRunError(FlexiqError, LookupError):
    """The store has no such run, or the run no such node."""


class RunBusyError(FlexiqError):
    """A live process owns the run."""

    def __init__(self, message: str, pid: int | None = None) -> None:
        super().__init__(message)
        self.pid = pid


class RunMismatchError(FlexiqError):
    """The stored run was made with other code, items or options."""


class MissingExtraError(FlexiqError, ImportError):
    """A package that only some uses need is not installed."""


class CsvError(FlexiqError, ValueError):
    """A CSV file or row cannot be read or written."""
