"""The messages between a pool and a worker.

A pool sends `CallerEnvironment`, `Open`, `AddDefinitions` and `TaskSpec` when a worker first needs
them, then a `RunBatch` for each batch, and `Forget` when the run ends. A worker sends only
`BatchReport`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flexiq_mp._model.memory import Allowance
from flexiq_mp._model.payloads import Block, ErrorRecord, FailedAttempt, NodeResults, Payload
from flexiq_mp._model.ranges import Groups, Span
from flexiq_mp._pickling.packed import Packed

# Starts a line on the worker's stderr that holds a log record or a warning, as JSON.
NOTICE_MARK = "\x1eflexiq-mp\x1f"
SALT = "flexiq_mp:salt"  # a definition, in a run that has an initializer

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    "VIPS_CONCURRENCY",
    "MAGICK_THREAD_LIMIT",
    "LOKY_MAX_CPU_COUNT",
)
HASH_SEED = "PYTHONHASHSEED"
DEFAULT_HASH_SEED = "0"
FIXED_AT_START = (*THREAD_LIMITS, HASH_SEED)  # A process reads these once.


class Limits(NamedTuple):
    """The settings that hold for the whole life of a worker."""

    threads: int = 1
    max_tasks: int | None = None
    max_memory: int | None = None
    hash_seed: str | None = None  # for a pool whose workers lack the caller's environment


class LoguruSettings(NamedTuple):
    """The caller's loguru configuration, as far as a worker needs it."""

    min_level: float
    levels: Sequence[tuple[str, int, str]]  # name, number and icon
    activations: Sequence[tuple[str, bool]]  # from `enable` and `disable`, longest name first
    sinks: Sequence[str]  # by name


class LogSettings(NamedTuple):
    """The caller's logging levels and handlers, which decide what a worker forwards."""

    levels: Mapping[str, int] = {}
    handlers: frozenset[tuple[str, ...]] = frozenset()
    loguru: LoguruSettings | None = None  # if the caller has imported it


DEFAULT_LOGS = LogSettings({"root": 30})  # as `logging` starts, at the level WARNING


class CallerEnvironment(NamedTuple):
    """The state of the caller's process that a worker takes on. None keeps the worker's own."""

    cwd: str | None = None
    path: Sequence[str] | None = None
    environment: Mapping[str, str] | None = None
    logs: LogSettings = LogSettings()
    facts: Mapping[str, Mapping[str, Any]] = {}  # see `_world.settings.LOCAL_TABLE`
    is_own_call: bool = False  # False where another process, or a later call, carries a run on


class JobSpec(NamedTuple):
    """The description of a run that a worker needs."""

    key: int
    context: CallerEnvironment
    initializer: Payload | None = None
    initializer_id: str = ""  # A worker runs an initializer once, however many runs name it.


class Open(NamedTuple):
    """A message that starts a run, in the `CallerEnvironment` that was sent last."""

    run: int
    initializer: Payload | None
    initializer_id: str


class AddDefinitions(NamedTuple):
    """A message with more of a run's definitions: named pickles that other pickles refer to."""

    run: int
    by_name: Mapping[str, Payload]


class Adapter:
    """A wrapper of ours around a node's function, such as the one that formats a CSV row."""

    # The usual type of its results. With one, it takes their snapshots itself.
    safe_type: type | None = None
    # Whether `prepare` gives a quicker call once there have been some results to learn from.
    learns = False

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        """Return an argument for each of a block's items, and the function to call on each.

        The calls come in order. An item that could not be unpickled is None, and gets no call.
        """
        return items, self.fn

    def skips_some(self, items: Sequence[Any]) -> bool:
        """Tell whether some of these items may get their result without a call of the function."""
        return False

    def pack(self, snapshots: list[Any]) -> Packed | None:
        """Return consecutive results in a packed form, or None to have them pickled as they are.

        A failed item's is None. Another thread may call this while an item runs. Unless the
        function takes groups, the results are all of the items that were prepared last.
        """
        return None


class FileTracking(NamedTuple):
    """What a worker needs to note the files that a node's items use."""

    store: str  # its path, since its files never count
    shared: Sequence[str]  # the paths among the initializer's arguments
    session: int  # when this process took the run up
    cwd: str = ""  # This and the next are empty for a worker on another machine.
    journal: str = ""  # what the path of the worker's journal of writes starts with


class TaskSpec(NamedTuple):
    """A node's function and options. `part_limit` is set if a fan-out follows this step."""

    key: int
    job: int  # the key of its run
    step: str
    kind: str
    function: Payload
    seed: int | None = None
    timeout: float | None = None
    part_limit: int | None = None
    wrapper: Callable[[Any], Adapter] | None = None  # ours, and importable
    files: FileTracking | None = None  # in a run that was given a `run_id`
    fold: Payload | None = None  # a `reduce`'s functions, for the map whose results it folds
    takes_groups: bool = False  # It has a `batch_size`.
    is_durable: bool = False  # whether the run's store is
    blob_folder: str = ""  # the store's, for a worker on this machine
    outer_seed: str | None = None  # for `rng`, in a call that a seeded item made
    flatten: bool = False
    inputs: Sequence[NodeResults] = ()  # what a fan-out's `kwargs` refer to
    asks_memory: bool = False  # It has a `memory` function, and its pool admits by memory.


class Forget(NamedTuple):
    """A message that ends a run, so that the worker frees all that it holds of it."""

    run: int


# For each block to unpickle step by step, by its start: the steps that fail at once, and why.
SkippedSteps = Mapping[int, Mapping[int, ErrorRecord]]


class RunBatch(NamedTuple):
    """A message that has the worker run the items `start` to `stop` of a task.

    A block of None stands for the last block that was sent for this task.
    """

    task: int
    seq: int  # the sequence number of item `start`; see `progress_page`
    start: int
    stop: int
    blocks: Sequence[Block | None]
    inputs: Sequence[NodeResults]
    skipped: SkippedSteps | None = None
    groups: Groups | None = None
    is_folded: bool = False  # The worker reports one total in place of the results.
    allowance: Allowance | None = None  # if the task's `memory` function is to be asked
    spans: Sequence[Span] = ()  # If given, the items between these are passed over.


class BatchReport(NamedTuple):
    """A worker's results and failures, from the end of the batch's last report to `reached`."""

    reached: int
    final: bool
    results: Sequence[Block] = ()
    faults: Sequence[FailedAttempt] = ()
    parts: Sequence[Block] | str | None = None
    seconds: float = 0.0
    fatal: ErrorRecord | None = None  # no item of this task can run
    retiring: bool = False  # the worker exits after this report
    is_indexed: bool = False  # some item's random stream depended on its index
    needs: int | None = None  # the bytes for item `reached`, if they exceed the allowance


Message = CallerEnvironment | Open | AddDefinitions | TaskSpec | Forget | RunBatch


def worker_environment(environment: Mapping[str, str], limits: Limits) -> dict[str, str]:
    """Return a worker's variables: these, plus a hash seed and thread limits where unset."""
    # The others fall back on OpenMP's variable, so ours must not override the user's choice there.
    share = environment.get("OMP_NUM_THREADS", "").partition(",")[0] or str(limits.threads)
    seed = limits.hash_seed or environment.get(HASH_SEED) or DEFAULT_HASH_SEED
    return {**dict.fromkeys(THREAD_LIMITS, share), **environment, HASH_SEED: seed}
