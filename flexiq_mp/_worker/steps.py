"""Gives steps the results that they refer to, and splits a producer's into a fan-out's items."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import TYPE_CHECKING, Any

from flexiq_mp._ipc.messages import TaskSpec
from flexiq_mp._model.payloads import Block, NodeResults
from flexiq_mp._model.references import replace_references
from flexiq_mp._pickling.packed import PackedIterable
from flexiq_mp._pickling.results import gather_values
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._worker.call_shapes import awaited, finished
from flexiq_mp.errors import WorkflowError

if TYPE_CHECKING:
    from flexiq_mp._worker.file_tracker import FileTracker

_MAX_PARTS_IN_MEMORY = 8 << 20


def call_step(
    serializer: Serializer,
    task: TaskSpec,
    inputs: Sequence[NodeResults],
    after_load: Callable[[], object],
    files: FileTracker | None,
) -> tuple[Any, list[Block] | str | None]:
    """Call a step on its inputs. Return its result, and its parts if a fan-out follows."""
    if task.kind == "reduce":
        from flexiq_mp._worker.folding import Fold

        value = Fold.of(serializer.load(task.function)).result(serializer, inputs[0].results)
    else:
        value = _call(serializer, task, inputs, after_load, files)
    if task.part_limit is None:
        return finished(value), None
    value = awaited(value, task.part_limit + 1)
    serializer.streams.start_sending_items()
    try:
        return _split_into_parts(serializer, value, task.part_limit)
    finally:
        serializer.streams.stop_sending_items()


def _call(
    serializer: Serializer,
    task: TaskSpec,
    inputs: Sequence[NodeResults],
    after_load: Callable[[], object],
    files: FileTracker | None,
) -> Any:
    results = {}
    for node in inputs:
        values, _ = gather_values(serializer, node)
        results[node.step] = values if node.has_children or task.kind == "fan_in" else values[0]
    # Loaded for each attempt, so that a retry sees its arguments as they were given.
    fn, args, kwargs = serializer.load(task.function)
    after_load()
    args, kwargs = replace_references((args, kwargs), lambda each: results[each.name])
    if files:
        given = {id(each): each for each in (*args, *kwargs.values(), *results.values())}
        files.name_paths_in(given.values())
    return fn(*args, **kwargs)


def with_results(
    serializer: Serializer, task: TaskSpec, kwargs: dict[str, Any], files: FileTracker | None
) -> dict[str, Any]:
    """Return a fan-out's `kwargs` with each `result_of` replaced. Their paths become shared."""
    results = {}
    for node in task.inputs:
        values, failures = gather_values(serializer, node)
        if failures:  # It cannot be unpickled.
            raise failures[0].exception
        results[node.step] = values if node.has_children else values[0]
    serializer.streams.adopt(results.values())
    kwargs = dict(replace_references(kwargs, lambda each: results[each.name]))
    if files:
        files.share_paths_in([*kwargs.values(), *results.values()])
    return kwargs


def _split_into_parts(
    serializer: Serializer, value: Any, limit: int
) -> tuple[Any, list[Block] | str]:
    """Return the result to store, and either its items as blocks or why it has none.

    An iterator is used up by this, so the list of its items is stored in its place.
    """
    if not is_list_like(value):
        return value, f"it is of type {type(value).__name__}, and a list is needed"
    too_many = f"it has more than max_children={limit} items"
    if isinstance(value, PackedIterable):
        packed = _packed_parts(serializer, value, limit)
        return value, too_many if packed is None else packed
    if isinstance(value, list | tuple | range):
        if value[limit : limit + 1]:
            return value, too_many
        return value, list(serializer.blocks(value, 0, snapshots=False))
    items = [serializer.snapshot(item) for item in islice(value, min(limit + 1, sys.maxsize))]
    is_used_up = isinstance(value, Iterator)
    if len(items) > limit:
        return (WorkflowError(too_many) if is_used_up else value), too_many
    parts = list(serializer.blocks(items, 0, snapshots=True))
    if is_used_up:
        value = [item for block in parts for item in serializer.unpack(block)[0]]
    return value, parts


def _packed_parts(serializer: Serializer, value: PackedIterable, limit: int) -> list[Block] | None:
    """Return the blocks, of which only the first are in memory, or None beyond `limit` items."""
    parts: list[Block] = []
    count = size = 0
    for values in value.packed():
        parts.append(serializer.packed_block(values, count, on_disk=size > _MAX_PARTS_IN_MEMORY))
        count, size = parts[-1].stop, size + parts[-1].payload.size
        if count > limit:
            return None
    return parts


def is_list_like(value: Any) -> bool:
    # Iterating a data frame would give its column names.
    if isinstance(value, str | bytes | bytearray | Mapping | Set) or hasattr(value, "columns"):
        return False
    return hasattr(value, "__iter__") and getattr(value, "ndim", 1) != 0
