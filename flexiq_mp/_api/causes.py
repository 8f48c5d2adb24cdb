"""Finds the step that answers for a run's result, and raises or reports failed items."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING, Any, NoReturn

from flexiq_mp._display.text import pluralize, print_notice, shortened
from flexiq_mp._model.states import NodeState
from flexiq_mp._pickling.reading import safe_text

if TYPE_CHECKING:
    from flexiq_mp._model.status import Failure, RunStatus

LAST_RUN_ADVICE = "fq.last_run().failures() has each"


def raise_failure(failure: Failure) -> NoReturn:
    if failure.index is None:
        where = f"in step {failure.step!r}"
    else:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 80
        where = f"in {failure.place or failure.name}, on the item {short.repr(failure.item)}"
    attempts = f", after {failure.attempts} attempts" if failure.attempts > 1 else ""
    from flexiq_mp._world.registrations import advice_for

    if advice := advice_for(safe_text(failure.exception)):
        failure.exception.add_note(advice)
    failure.exception.add_note(f"flexiq-mp: raised {where}{attempts}")
    raise failure.exception


def report_skipped(count: int, unit: str, first_error: object, advice: str) -> None:
    """Print the line that `on_error="skip"` owes."""
    print_notice(f"skipped {_counted(count, unit, first_error)}; {advice}")


def report_failed(count: int, unit: str, first_error: object) -> None:
    """Print the line that `on_error="collect"` owes where a missing value hides each failure."""
    print_notice(f"no result for {_counted(count, unit, first_error)}; {LAST_RUN_ADVICE}")


def _counted(count: int, unit: str, first_error: object) -> str:
    cause = shortened(str(first_error).partition("\n")[0], 120)
    which = "" if count == 1 else "the first: "
    return f"{pluralize(count, f'failed {unit}')} ({which}{cause})"


def last_step(status: RunStatus) -> str:
    """The last step of the main line: no handler, and nothing that follows only a handler."""
    handlers: set[str] = set()
    for name, step in status.steps.items():
        if step.condition == "on_failure" or not handlers.isdisjoint(step.after):
            handlers.add(name)
    main = [n for n, s in status.steps.items() if s.condition == "on_success" and n not in handlers]
    return (main or list(status.steps))[-1]


def failed_at_or_above(status: RunStatus, step: str) -> str | None:
    wanted = {step}
    for name in reversed(list(status.steps)):
        if name in wanted:
            if status.steps[name].state is NodeState.FAILED:
                return name
            wanted.update(status.steps[name].after)
    return None


def without_failures(failures: list[Failure], values: list[Any], *, is_list: bool) -> list[Any]:
    """Leave failed items out. One that never ran, or a single result, cannot be skipped."""
    for failure in failures:
        if not (is_list and failure.attempts):
            raise_failure(failure)
    first = failures[0].exception
    cause = f"{type(first).__name__}: {safe_text(first)}"
    report_skipped(len(failures), "item", cause, "the run's failures() has each")
    skipped = set(map(id, failures))
    return [value for value in values if id(value) not in skipped]


def mention_tolerated(status: RunStatus) -> bool:
    """Say which nodes completed in spite of dead letters, and return whether any did."""
    steps = [s for s in status.steps.values() if s.failed and s.state is NodeState.COMPLETED]
    for step in steps:
        unit = "children" if step.after else "items"
        print_notice(
            f"{step.failed:,} of the {step.fan_out_count:,} {unit} of {step.name!r} failed:"
            " see the run's failures()"
        )
    return bool(steps)
