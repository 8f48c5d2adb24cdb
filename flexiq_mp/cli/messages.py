"""What commands tell a person, and the exit codes that go with it."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence

import click

import flexiq_mp as fq
from flexiq_mp import errors
from flexiq_mp._display.text import escape_controls, pluralize, print_notice, shortened

DONE, FAILED, BAD_USAGE = 0, 1, 2

_MISTAKES = (
    errors.RowsError,
    errors.OptionError,
    errors.RunMismatchError,
    errors.SerializationError,
    errors.StoreError,
    errors.UnknownRunError,
    ImportError,
    OSError,
)


def show(text: str) -> None:
    click.echo(escape_controls(text))


def report_error(error: BaseException, about: str = "") -> int:
    """Say what went wrong, and give the exit code for it."""
    message = re.sub(r"on_change='(\w+)'", r"--on-change \1", str(error))
    if not isinstance(error, errors.FlexiqError):
        message = f"{type(error).__name__}: {message}"
    prefix = f"{about}: " if about and about not in message else ""
    print_notice(prefix + "\n".join([message, *getattr(error, "__notes__", ())]).rstrip())
    return BAD_USAGE if isinstance(error, _MISTAKES) else FAILED


def errors_of(run: fq.Run, limit: int | None = None) -> list[fq.ErrorReport]:
    with contextlib.redirect_stdout(sys.stderr):  # Loading an item may import a module that prints.
        return run.errors(limit)


def explain(error: BaseException, run: fq.Run | None, about: str = "") -> int:
    """Say why a job stopped, with the user's frames and none of ours, and give the exit code."""
    reports = errors_of(run, 1) if run else []
    # An error of the job itself, such as an unreadable file, comes first and has no index.
    first = reports[0] if reports and reports[0].index is not None else None
    if first and (isinstance(error, Exception) or first.error == type(error).__name__):
        print_notice(str(first))
        return FAILED
    if not isinstance(error, Exception):
        raise error
    return report_error(error, about)


def headline(run_id: str, state: str, error: str | None) -> str:
    return f"run {run_id!r} {state}" + (f": {shortened(error, 400)}" if error else "")


def row_counts(reports: Sequence[fq.RowsReport], rejects: str | None = None) -> str:
    """The sum of the reports, in words."""

    def total(kind: str) -> int:
        return sum(getattr(report, f"rows_{kind}") for report in reports)

    parts = [f"{pluralize(total('read'), 'row')} read", f"{total('written'):,} written"]
    parts += [f"{total(word):,} {word}" for word in ("blank", "padded") if total(word)]
    if rejected := total("rejected"):
        parts.append(f"{rejected:,} rejected" + (f" (see {rejects})" if rejects else ""))
    return ", ".join(parts)
