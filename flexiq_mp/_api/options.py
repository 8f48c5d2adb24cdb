"""The options of a call such as `map`, checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypedDict, TypeVar

from flexiq_mp._display.progress import Bars, ProgressOption
from flexiq_mp._model.options import (
    OnChange,
    OnError,
    StepKeywords,
    StrPath,
    TaskKeywords,
    TaskOptions,
    check_name,
    check_on_change,
    check_on_error,
    check_optional_integer,
)
from flexiq_mp._runs.call_setup import CallSetup
from flexiq_mp._runs.default import default_manager, private_manager, start_first_pool
from flexiq_mp.errors import OptionError

if TYPE_CHECKING:
    from flexiq_mp._runs.manager import RunManager
    from flexiq_mp._store.database import Store

F = TypeVar("F", bound=Callable[..., Any])
Sources = StrPath | Iterable[StrPath]  # files and patterns

# What `help` shows, for `documented`.
_DOCS = {
    "task options": """\
max_retries: Further attempts after an exception or a timeout. Default 0. An item whose
    worker dies gets two more, apart from these.
retry_delay: Seconds before the first retry, doubling after that. Default 0.
task_timeout: Seconds that one item may run. Its worker is then killed and replaced.
priority: Higher starts first. Default 0.
queue: The name of the queue whose throttle applies.
seed: Gives each item its own repeatable stream of `random`, NumPy's and PyTorch's global
    generators.
batch_size: The function gets a list of up to so many items (a slice, of an array or a
    frame), and returns as many results. A call that fails or overruns `task_timeout` is
    halved until the bad items stand alone.
memory: The bytes that one item needs while it runs, or a function of the item that gives
    them. Items wait until that much is free. By default it is learned as they run.""",
    "run options": """\
run_id: A name under which the run is stored. The same call then runs only the items that
    are new, that have no result yet, or whose files have changed.
on_change: What to do if the call differs from the stored run. "update" (the default) follows
    changes of the items and their files, and raises `RunMismatchError` if the code, a shared
    file or `seed` has changed. "keep" keeps the results of unchanged items in spite of that.
    "error" raises on any change, and "restart" starts afresh after one.""",
    "call options": """\
workers: How many processes. By default one for each usable CPU; 0 runs the items on this
    thread. -1 is all usable CPUs, -2 all but one, and so on.
on_error: "raise" (the default) stops at the first item that is out of attempts. "collect"
    goes on, and gives a `Failure` in that item's place. "skip" leaves failed items out, and
    says how many there were; `last_run().failures()` has them.
progress: True, False or a label. By default a bar shows in a terminal or a notebook, after
    half a second.
total: The length of a lazy input, for the bar.
store: The SQLite file that records the run. With only a `run_id`, it is the executor's, else
    $FLEXIQ_MP_STORE, else .flexiq_mp/store.db. With neither, nothing is left on disk.
executor: An `Executor` whose pool, throttle and store to use.""",
    "setup options": """\
kwargs: Keyword arguments for every call of `fn`, which are sent to each worker once.
initializer: Called with `initargs` once in each worker, before its first item. Tasks see
    what it sets, and other calls do not.""",
    "reading options": """\
delimiter: One character. By default it is detected.
encoding: The source's encoding. Default "utf-8-sig".
skip_rows: Lines to skip from the top. By default titles and comments are detected.
header: False if the file has none, or a list that names its columns.
trim: Whether to drop spaces around unquoted cells. Default True.
quoting: False if the file has no quoted cells, so that every quote is text.
usecols: The only columns, or keys, that a row is to have.""",
    "format options": """\
format: "csv", "tsv", "jsonl" or "parquet". By default each file's suffix decides. `delimiter`,
    `skip_rows`, `header`, `trim` and `quoting` are for CSV and TSV.""",
    "writing options": """\
columns: The output's columns, in order. By default the keys of the first result.
rejects: Where failed rows go with on_error="collect". By default beside the target.
escape_formulas: Whether to keep a spreadsheet from running output cells. Default True.
target_format: The output's format, if its suffix names none. By default the source's.
schema: For a Parquet target, a `pyarrow.Schema` of all its columns, or a dict of the types
    of some. By default a source's column keeps its type, and all rows settle a new one's.""",
    "submit options": """\
partition_key: Ties the request to one parent of the throttle.""",
}


_DOCS["call options"] = f"{_DOCS['setup options']}\n{_DOCS['call options']}"


def documented(function: F) -> F:
    """Replace each line such as `{task options}` in the docstring with those options."""
    lines = []
    for line in (function.__doc__ or "").splitlines():
        indent, text = line[: -len(line.lstrip())], _DOCS.get(line.strip().strip("{}"))
        lines += [indent + each for each in text.splitlines()] if text else [line]
    function.__doc__ = "\n".join(lines)
    return function


class HasManagers(Protocol):
    """An `Executor`, as a call sees it."""

    def _manager_for(self, run_id: str | None) -> "RunManager": ...


class InitializerKeywords(TypedDict, total=False):
    initializer: Callable[..., object] | None
    initargs: Iterable[Any]


class SubmitKeywords(TaskKeywords, InitializerKeywords, total=False):
    kwargs: Mapping[str, Any] | None


class BaseKeywords(StepKeywords, InitializerKeywords, total=False):
    """A call's options but `kwargs`, `batch_size` and `on_error`, by which overloads differ."""

    workers: int | None
    progress: ProgressOption
    total: int | None
    run_id: str | None
    store: StrPath | None
    on_change: OnChange
    executor: HasManagers | None


class WithKwargsKeywords(BaseKeywords):
    kwargs: Mapping[str, Any]


class CommonKeywords(BaseKeywords, total=False):
    kwargs: Mapping[str, Any] | None


class CallKeywords(CommonKeywords, total=False):
    batch_size: int | None
    on_error: OnError


class FileKeywords(TypedDict, total=False):
    delimiter: str | None
    encoding: str
    skip_rows: int | None
    header: bool | Sequence[str]
    trim: bool
    quoting: bool
    usecols: Sequence[str] | None


class RowsKeywords(FileKeywords, total=False):
    format: str | None


class ReadingKeywords(CallKeywords, FileKeywords):
    pass


class WritingKeywords(ReadingKeywords, total=False):
    columns: Sequence[str] | None
    rejects: StrPath | None
    escape_formulas: bool
    target_format: str | None
    schema: Any


class MapRowsKeywords(WritingKeywords, RowsKeywords):
    pass


_CALL_OPTIONS = CallKeywords.__optional_keys__ - TaskKeywords.__optional_keys__


class CallOptions(NamedTuple):
    """What one call was given, apart from its function and its items."""

    task: TaskOptions
    raises: bool
    bars: Bars
    total: int | None
    run_id: str | None
    on_change: str
    store: StrPath | None
    workers: int | None
    executor: Any
    setup: CallSetup
    skips: bool

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], unit: str = "item", others: Iterable[str] = ()
    ) -> Self:
        """`others` are the call's further options, which have been taken out of `given`."""
        get = given.get
        task = {name: value for name, value in given.items() if name not in _CALL_OPTIONS}
        options = cls(
            TaskOptions.parse(task, others=[*others, *_CALL_OPTIONS]),
            get("on_error", "raise") == "raise",
            Bars(get("progress"), unit),
            check_optional_integer("total", get("total"), 0),
            get("run_id"),
            get("on_change", "update"),
            get("store"),
            get("workers"),
            get("executor"),
            CallSetup.take(dict(given)),
            get("on_error") == "skip",
        )
        check_on_error(get("on_error", "raise"))
        check_on_change(options.on_change)
        if options.run_id is not None:
            check_name("run_id", options.run_id)
        return options

    @property
    def has_own_pool(self) -> bool:
        """Whether the call gets new workers. What an initializer does to one cannot be undone."""
        return self.executor is None and self.setup.initializer is not None

    def start_workers(self, items: object) -> None:
        """If this is the process's first call, start workers for its items at once."""
        if self.executor is None and self.run_id is None and not self.has_own_pool:
            start_first_pool(self.workers, items)

    def manager(self) -> "tuple[RunManager, Store | None]":
        """The manager for this call, and its store if that was opened just for the call."""
        if self.has_own_pool:
            manager = private_manager(self.workers)
        elif self.executor is None:
            manager = default_manager(self.workers)
        elif not hasattr(self.executor, "_manager_for") or not hasattr(self.executor, "submit"):
            raise OptionError(f"executor must be a flexiq_mp.Executor, not {self.executor!r}")
        elif self.workers is not None:
            raise OptionError("workers cannot be given with executor, which has its own")
        else:
            manager = self.executor._manager_for(None if self.store else self.run_id)
        if self.store is None and (self.run_id is None or manager.store.is_durable):
            return manager, None
        from flexiq_mp._runs.manager import RunManager
        from flexiq_mp._store.database import Store, default_path

        store = Store(default_path() if self.store is None else self.store)
        return RunManager(store, manager.runtime, manager.mode.initializer), store
