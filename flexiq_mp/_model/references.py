"""Defines `result_of`, by which a step's arguments refer to earlier results.

It is apart from `workflow`, which would take workers 7 ms to import.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flexiq_mp.stored import stored_name

# While a step is pickled: the references that the pickler has met, by id. One that is in order,
# such as a captured workflow's own, has None.
met: ContextVar[dict[int, ResultOf | None] | None] = ContextVar("met", default=None)


class ResultOf:
    """The placeholder that `result_of` returns."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"result_of({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if (found := met.get()) is not None:
            found.setdefault(id(self), self)
        return result_of, (self.name,)


@stored_name
def result_of(name: str) -> Any:
    """Refer to the result of the earlier step `name`, in a step's `args` or `kwargs`.

    A fan-out's `kwargs` may have it too, and it may be inside a list, tuple or dict. The step then
    runs after `name`, without `after`. Anywhere else, such as in a `partial` or a closure, it would
    not be replaced, and `submit_workflow` raises `WorkflowError`.

    Example:
        workflow = fq.Workflow("sums").step("numbers", list, args=(range(4),))
        workflow.step("total", sum, args=(fq.result_of("numbers"),))
        with fq.Executor() as executor:
            assert executor.submit_workflow(workflow).result() == 6
    """
    return ResultOf(name)


def references_in(value: Any) -> list[ResultOf]:
    """List the references that `replace_references` would replace."""
    found: list[ResultOf] = []
    replace_references(value, found.append)
    return found


def allow_references_in(value: Any) -> None:
    """Note that the references in a value that is being pickled are where they belong."""
    if (found := met.get()) is not None:
        found.update(dict.fromkeys(map(id, references_in(value))))


def replace_references(value: Any, lookup: Callable[[ResultOf], Any]) -> Any:
    """Return `value` with each `result_of` looked up, also inside lists, tuples and dicts."""
    kind = type(value)
    if kind is ResultOf:
        return lookup(value)
    if kind not in {list, tuple, dict}:
        return value
    members = list(value.values()) if kind is dict else value
    if {ResultOf, list, tuple, dict}.isdisjoint(map(type, members)):
        return value
    replaced = [replace_references(member, lookup) for member in members]
    if all(new is old for new, old in zip(replaced, members, strict=True)):
        return value
    return dict(zip(value, replaced, strict=True)) if kind is dict else kind(replaced)
