"""Options, each checked where it is given."""

import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Final, Literal, TypedDict

from flexiq_mp._model.memory import check_bytes, is_number
from flexiq_mp.errors import OptionError
from flexiq_mp.stored import public, stored_name

OnError = Literal["raise", "collect", "skip"]
OnChange = Literal["update", "error", "restart", "keep"]
StrPath = str | os.PathLike[str]
DEFAULT_QUEUE = "default"
SCAN_QUEUE = "flexiq-mp:scans"  # No throttle applies to it, and no statistics count it.
_FORMAT_1_OPTIONS = 6
PER_ITEM: Final = "per item"  # stands for a `memory` function in the options that are stored


def check_integer(name: str, value: Any, least: int | None = None) -> int:
    is_integer = hasattr(type(value), "__index__") and not isinstance(value, bool)
    if not is_integer or (least is not None and value < least):
        bound = "" if least is None else f" of {least} or more"
        raise OptionError(f"{name} must be an integer{bound}, not {value!r}")
    return operator.index(value)


def check_optional_integer(name: str, value: Any, least: int | None = None) -> int | None:
    return None if value is None else check_integer(name, value, least)


def check_seconds(name: str, value: Any, *, zero: bool) -> float:
    if not is_number(value) or not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        bound = "0 or more" if zero else "more than 0"
        raise OptionError(f"{name} must be a number of seconds, {bound}, not {value!r}")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_on_error(value: object) -> None:
    check_choice("on_error", value, ("raise", "collect", "skip"))


def check_on_change(value: object) -> None:
    check_choice("on_change", value, ("update", "error", "restart", "keep"))


def check_name(name: str, value: object) -> None:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise OptionError(f"{name} must be a non-empty, printable string, not {value!r}")


def check_initializer(fn: Callable[..., object] | None, args: Iterable[Any]) -> tuple[Any, ...]:
    """Check an initializer and its arguments, and return those as a tuple."""
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise OptionError(f"initargs must be a tuple, not {type(args).__name__}")
    if fn is not None:
        check_callable("initializer", fn)
    return tuple(args)


def checked_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{name} must be a path, not {value!r}")
    return os.fsdecode(value)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise OptionError(f"{name} must be callable, not {type(value).__name__}")


def name_of(fn: Callable[..., Any]) -> str:
    """A function's name, as a run or a node carries it."""
    fn = getattr(fn, "func", fn) if not hasattr(fn, "__name__") else fn
    return str(getattr(fn, "__name__", type(fn).__name__)).replace("[", "(").replace("]", ")")


class StepKeywords(TypedDict, total=False):
    max_retries: int
    retry_delay: float
    task_timeout: float | None
    priority: int
    queue: str
    seed: int | None
    memory: float | Callable[[Any], float] | None


class TaskKeywords(StepKeywords, total=False):
    batch_size: int | None


@stored_name
@dataclass(frozen=True, slots=True)
class TaskOptions:
    """What applies to each child on its own."""

    max_retries: int = 0
    retry_delay: float = 0.0
    task_timeout: float | None = None
    priority: int = 0
    queue: str = DEFAULT_QUEUE
    seed: int | None = None
    batch_size: int | None = None
    memory: int | Callable[[Any], float] | Literal["per item"] | None = None

    def __getstate__(self) -> list[Any]:
        # The fingerprint of a workflow that a task captures must stay as format 1 took it.
        state = [getattr(self, field.name) for field in fields(self)]
        old = state[:_FORMAT_1_OPTIONS]
        return old if self == TaskOptions(*old) else state

    def __setstate__(self, state: list[Any]) -> None:
        TaskOptions.__init__(self, *state)

    @classmethod
    def parse(cls, given: Mapping[str, Any], others: Iterable[str] = ()) -> "TaskOptions":
        """Check the options. `others` are those that the same call also takes."""
        for name in given.keys() - TaskKeywords.__optional_keys__:
            raise OptionError(_unknown_option(name, others))
        if not given:
            return _DEFAULTS
        raw = cls(**given)
        check_name("queue", raw.queue)
        timeout, memory = raw.task_timeout, raw.memory
        return cls(
            check_integer("max_retries", raw.max_retries, 0),
            check_seconds("retry_delay", raw.retry_delay, zero=True),
            None if timeout is None else check_seconds("task_timeout", timeout, zero=False),
            check_integer("priority", raw.priority),
            raw.queue,
            check_optional_integer("seed", raw.seed),
            check_optional_integer("batch_size", raw.batch_size, 1),
            memory if memory is None or callable(memory) else check_bytes("memory", memory),
        )


_DEFAULTS = TaskOptions()

_HINTS = {
    "chunksize": "batches size themselves; batch_size gives the function many items at once",
    "timeout": "use task_timeout",
    "retries": "use max_retries",
    "n_jobs": "use workers",
    "processes": "use workers",
    "max_workers": "use workers",
}


def _unknown_option(name: str, others: Iterable[str]) -> str:
    known = sorted({*others, *TaskKeywords.__annotations__})
    hint = _HINTS.get(name, "the options are " + ", ".join(known))
    return f"unknown option {name!r}: {hint}"


@public
@dataclass(frozen=True, slots=True)
class Throttle:
    """Limits how many tasks of a queue run and wait. Give it to an `Executor`.

    Requests wait in a receiver, which offers each to the parents until one has room for it.

    Options:
        parents: How many parents share out the tasks. Default 1.
        concurrency_per_parent: The tasks that each runs at once. By default an even share of
            the workers.
        max_buffered_tasks: The further tasks that each queues. By default a parent has no queue.

    Example:
        import flexiq_mp as fq

        with fq.Executor(throttle=fq.Throttle(2, 1, 10)) as executor:  # two at a time
            runs = [executor.submit_map(abs, [-n]) for n in range(20)]
    """

    parents: int = 1
    concurrency_per_parent: int | None = None
    max_buffered_tasks: int | None = None

    def __post_init__(self) -> None:
        check_integer("parents", self.parents, 1)
        check_optional_integer("concurrency_per_parent", self.concurrency_per_parent, 1)
        check_optional_integer("max_buffered_tasks", self.max_buffered_tasks, 0)
