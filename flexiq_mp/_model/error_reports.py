"""What went wrong in a run, as text."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass

from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.status import Failure
from flexiq_mp.stored import public

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120
_short.maxdict = 12


@public
@dataclass(frozen=True, slots=True)
class ErrorReport:
    """A failed item, or a step or run that failed as a whole. `Run.errors` gives them.

    Fields:
        name: Such as "square[2]", or the step's name, or the run's id.
        step: The step's name, or None for the run as a whole.
        index: The item's index, or None for a plain step and for a whole.
        place: A row's file and line, a frame's row label or a group's key. Otherwise None.
        item: A short repr of the item, or None.
        attempts: How often the item was tried.
        error, message, traceback: The exception's type, its text, and where it was raised.

    Example:
        import flexiq_mp as fq

        fq.map(int, ["1", "x"], on_error="collect")
        for report in fq.last_run().errors():
            print(report.name, report.error)  # int[1] ValueError
    """

    name: str
    step: str | None
    index: int | None
    place: str | None
    item: str | None
    attempts: int
    error: str
    message: str
    traceback: str

    @classmethod
    def of_whole(cls, name: str, step: str | None, error: ErrorRecord) -> ErrorReport:
        return cls(name, step, None, None, None, 0, error.type_name, error.message, error.traceback)

    @classmethod
    def of_item(cls, failure: Failure, error: ErrorRecord) -> ErrorReport:
        item = (
            dict(failure.item) if failure.place and isinstance(failure.item, dict) else failure.item
        )
        return cls(
            failure.name,
            failure.step,
            failure.index,
            failure.place or None,
            None if item is None else _short.repr(item),
            failure.attempts,
            error.type_name,
            error.message,
            error.traceback,
        )

    def __str__(self) -> str:
        attempts = f" (after {self.attempts} attempts)" if self.attempts > 1 else ""
        is_row = self.place and not self.place.startswith("group ")
        details = [f"{'row' if is_row else 'item'}: {self.item}"] if self.item else []
        if "\n" in self.traceback.strip():  # One line would only repeat the error.
            details += self.traceback.splitlines()
        error = ErrorRecord(self.error, self.message)
        return "\n  ".join([f"{self.place or self.name}: {error}{attempts}", *details])
