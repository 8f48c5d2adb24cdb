"""The commands that change what is in a store: cancel, delete, prune, resume and worker."""

from __future__ import annotations

import re
from typing import Any, Literal

import click

from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp.cli.messages import (
    DONE,
    FAILED,
    errors_of,
    explain,
    headline,
    report_error,
    row_counts,
    show,
)
from flexiq_mp.cli.options import (
    executor_options,
    existing_store,
    is_unused,
    open_client,
    open_executor,
    progress_option,
    run_argument,
    store_option,
    store_path,
)
from flexiq_mp.errors import OptionError, RunBusyError, UnknownRunError

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def _seconds(age: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", age)):
        raise ValueError(f"{age!r} is not an age such as 90s, 30m, 12h, 7d or 2w")
    return float(found[1]) * _SECONDS[found[2]]


@click.command()
@run_argument
@store_option
def cancel(run_id: str, store: str | None) -> None:
    """Stop a run, whichever process has it. Finished results stay."""
    with open_client(store) as client:
        run = client.run(run_id)
        run.cancel()
        state = run.status().state
    print_notice(f"run {run_id!r} {'is' if state == 'cancelled' else 'had already'} {state}")


@click.command()
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
@store_option
def delete(run_ids: tuple[str, ...], store: str | None) -> int:
    """Remove runs that nobody is running, and give their disk space back."""
    codes = []
    with open_client(store) as client:
        for run_id in dict.fromkeys(run_ids):
            try:
                client.delete_run(run_id)
            except (RunBusyError, UnknownRunError) as error:
                codes.append(report_error(error))
    print_notice(f"deleted {pluralize(len(set(run_ids)) - len(codes), 'run')}")
    return max(codes, default=DONE)


@click.command()
@click.option(
    "--older-than", type=_seconds, required=True, metavar="AGE", help="Such as 30m, 12h or 7d."
)
@store_option
def prune(older_than: float, store: str | None) -> None:
    """Remove the runs that ended more than AGE ago, and print their ids.

    A run that is live, or that waits for a worker, always stays.
    """
    deleted = []
    if not is_unused(store):
        with open_client(store) as client:
            deleted = client.prune(older_than)
    for run_id in deleted:
        show(run_id)
    print_notice(f"deleted {pluralize(len(deleted), 'run')}")


@click.command()
@run_argument
@store_option
@progress_option
@executor_options
@click.option(
    "--on-change",
    type=click.Choice(["error", "keep"]),
    default="error",
    help="With keep, go on although a module or a file was edited.",
)
def resume(
    run_id: str,
    on_change: Literal["error", "keep"],
    store: str | None,
    progress: bool | None,
    **options: Any,
) -> int:
    """Run what failed or never ran in a stored run, and wait for the end."""
    is_inline = options["workers"] == 0
    with open_executor(existing_store(store), options) as executor:
        run = executor.run(run_id)
        if is_inline:
            run._install_world()
        run.retry(on_change=on_change)
        status = run.wait(progress=progress)
        if run._file_job():
            try:
                print_notice(row_counts([run.result()]))
            except BaseException as error:
                return explain(error, run)
        else:  # A completed run has errors too, if a fan-out tolerated them.
            for report in errors_of(run, 1):
                print_notice(str(report))
    print_notice(headline(run_id, status.state, status.error))
    return DONE if status.state == "completed" else FAILED


@click.command()
@store_option
@click.option("--drain", is_flag=True, help="Exit once no submitted run is left.")
@executor_options
def worker(store: str | None, drain: bool, **options: Any) -> int:
    """Run what clients submit to a store, and take over from a worker that died."""

    if options["workers"] == 0:
        raise OptionError("a worker needs --workers 1 or more: it runs no task in its own process")
    code = DONE

    def note_end(run_id: str, state: str, error: str | None) -> None:
        nonlocal code
        print_notice(headline(run_id, state, error))
        if state == "failed":
            code = FAILED

    with open_executor(path := store_path(store), options) as executor:
        print_notice(f"serving {path}")
        executor.serve(drain=drain, on_end=note_end)
    return code
