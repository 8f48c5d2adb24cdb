"""The commands that run what is already in a store."""

from __future__ import annotations

from typing import Any

import click

from flexiq_mp.cli.messages import DONE, FAILED, headline, row_counts
from flexiq_mp.cli.options import (
    executor_options,
    existing_store,
    open_executor,
    progress_option,
    run_argument,
    store_option,
    store_path,
)
from flexiq_mp.display.text import say
from flexiq_mp.errors import OptionError


@click.command()
@run_argument
@store_option
@progress_option
@executor_options
@click.option(
    "--on-change",
    type=click.Choice(["error", "keep"]),
    default="error",
    help="With keep, go on although a module of yours was edited.",
)
def resume(
    run_id: str, on_change: str, store: str | None, progress: bool | None, **options: Any
) -> int:
    """Run what failed or never ran in a stored run, and wait for the end."""
    from flexiq_mp.cli.letters import explain, letters_of

    with open_executor(existing_store(store), options) as executor:
        run = executor.run(run_id)._carry_on(
            None, None, revive=True, accept_edits=on_change == "keep"
        )
        status = run.wait(progress=progress)
        if status.kind == "csv":
            try:
                say(row_counts(vars(run.result())))
            except BaseException as error:
                return explain(error, run)
        elif status.state != "completed":
            for letter in letters_of(run, 1):
                say(str(letter))
    say(headline(run_id, status.state, status.error))
    return DONE if status.state == "completed" else FAILED


@click.command()
@store_option
@click.option("--drain", is_flag=True, help="Exit once no submitted run is left.")
@executor_options
def worker(store: str | None, drain: bool, **options: Any) -> int:
    """Run what clients submit to a store, and take over from a worker that died."""
    from flexiq_mp.api.serving import Server

    if options["workers"] == 0:
        raise OptionError("a worker needs --workers 1 or more: it runs no task in its own process")
    code = DONE

    def note_end(run_id: str, state: str, error: str | None) -> None:
        nonlocal code
        say(headline(run_id, state, error))
        if state == "failed":
            code = FAILED

    with open_executor(path := store_path(store), options) as executor:
        say(f"serving {path}")
        Server(executor, note_end).serve(drain=drain)
    return code
