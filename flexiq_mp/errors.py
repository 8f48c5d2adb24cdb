"""Defines the errors that flexiq-mp raises itself. A task's own exception is raised as it is."""


class FlexiqError(Exception):
    """The base of all errors that flexiq-mp raises itself.

    An exception that a task raises reaches the caller as it is, and is not one of these.

    Example:
        try:
            fq.map(abs, [1], workers="many")
        except fq.FlexiqError as error:
            print(error)
    """


class OptionError(FlexiqError, ValueError, TypeError):
    """An argument has a type or value that cannot work.

    It is also a `ValueError` and a `TypeError`.

    Example:
        try:
            fq.map(abs, [1], max_retries=-1)
        except fq.OptionError as error:
            print(error)
    """


class WorkflowError(FlexiqError, ValueError):
    """A workflow is malformed, or a step's result cannot be fanned out. It is a `ValueError`.

    Example:
        try:
            fq.Workflow("w").step("b", print, after="a")
        except fq.WorkflowError as error:
            print(error)
    """


class SerializationError(FlexiqError):
    """A function, item, result or exception could not be pickled or unpickled.

    The message names the part at fault. Create such an object in the task or an `initializer`.

    Example:
        import threading

        lock = threading.Lock()
        try:
            fq.map(lambda _: lock.locked(), [1])
        except fq.SerializationError as error:
            print(error)
    """


class WorkerCrashedError(FlexiqError):
    """The item's worker process died three times, or its task called `sys.exit`.

    Example:
        import sys

        try:
            fq.map(sys.exit, [1])
        except fq.WorkerCrashedError as error:
            print(error)
    """


class TaskTimeoutError(FlexiqError, TimeoutError):
    """The item ran for longer than `task_timeout`, so its worker was killed.

    It is also a `TimeoutError`. A timeout counts as an attempt.

    Example:
        import time

        try:
            fq.map(time.sleep, [60], task_timeout=0.1)
        except fq.TaskTimeoutError as error:
            print(error)
    """


class WorkerStartError(FlexiqError):
    """Workers cannot start, load the function or run the initializer.

    Example:
        try:
            with fq.Executor(workers=1, initializer=int, initargs=("x",)) as executor:
                executor.submit_map(abs, [1]).result()
        except fq.WorkerStartError as error:
            print(error)
    """


class PoolError(FlexiqError):
    """The pool as a whole is unusable, as when a Dask cluster is lost or does not match.

    Finished results stay in the store, so a run with a `run_id` can go on elsewhere.

    Example:
        def compute(cluster_executor):
            try:
                return fq.map(abs, range(100), executor=cluster_executor, run_id="job")
            except fq.PoolError:
                return fq.map(abs, range(100), run_id="job")
    """


class NotRunError(FlexiqError):
    """A step or item has no result, because it was skipped, cancelled or interrupted.

    Example:
        import time

        try:
            with fq.Executor() as executor:
                run = executor.submit_map(time.sleep, [60])
                run.cancel()
                run.result()
        except fq.NotRunError as error:
            print(error)
    """


class RequestRejectedError(FlexiqError):
    """With `buffer=False`, no parent had room for the whole request. Nothing was stored.

    Example:
        throttle = fq.Throttle(concurrency_per_parent=1, max_buffered_tasks=2)
        try:
            with fq.Executor(throttle=throttle) as executor:
                executor.submit_map(abs, range(100), buffer=False)
        except fq.RequestRejectedError as error:
            print(error)
    """


class ExecutorClosedError(FlexiqError, RuntimeError):
    """The executor was shut down, or this is a forked child. It is a `RuntimeError`.

    Example:
        executor = fq.Executor()
        executor.shutdown()
        try:
            executor.submit(abs, -1)
        except fq.ExecutorClosedError as error:
            print(error)
    """


class StoreError(FlexiqError):
    """The store cannot be opened, read or written.

    Example:
        with open("notes.txt", "w") as file:
            file.write("This is no store.")
        try:
            fq.map(abs, [1], store="notes.txt")
        except fq.StoreError as error:
            print(error)
    """


class UnknownRunError(FlexiqError, LookupError):
    """The store has no such run, or the run has no such node. It is a `LookupError`.

    Example:
        try:
            with fq.Executor() as executor:
                executor.run("no-such-run")
        except fq.UnknownRunError as error:
            print(error)
    """


class RunBusyError(FlexiqError):
    """A live process is already running the run.

    Attributes:
        pid: That process's id, or None if it is not known.

    Example:
        import time

        try:
            with fq.Executor("busy.db") as executor:
                executor.submit_map(time.sleep, [60], run_id="job")
                executor.delete_run("job")
        except fq.RunBusyError as error:
            print("the run belongs to process", error.pid)
    """

    def __init__(self, message: str, pid: int | None = None) -> None:
        super().__init__(message)
        self.pid = pid


class RunMismatchError(FlexiqError):
    """The stored run with this `run_id` was made with other code, options or shared files.

    The message says what changed. Pass `on_change="restart"` to start afresh, or
    `on_change="keep"` to keep the results of unchanged items.

    Example:
        fq.map(abs, [1, 2], run_id="changed")
        try:
            fq.map(str, [1, 2], run_id="changed")
        except fq.RunMismatchError as error:
            print(error)
    """


class MissingExtraError(FlexiqError, ImportError):
    """A file format, Dask, joblib or `rng` lacks its package. It is an `ImportError`.

    Example:
        try:
            import flexiq_mp.joblib
        except fq.MissingExtraError as error:
            print(error)
    """


class RowsError(FlexiqError, ValueError):
    """A file of rows, or one row, cannot be read or written. It is a `ValueError`.

    Example:
        try:
            fq.map_rows(dict, "missing.jsonl", "out.jsonl")
        except fq.RowsError as error:
            print(error)
    """


class CsvError(RowsError):
    """The `RowsError` of CSV and TSV.

    Example:
        try:
            fq.map_csv(dict, "missing.csv", "out.csv")
        except fq.CsvError as error:
            print(error)
    """
