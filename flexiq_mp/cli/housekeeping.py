"""The commands that stop and remove runs."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

import click

from flexiq_mp.cli.messages import DONE, complain, show
from flexiq_mp.cli.options import is_unused, open_client, run_argument, store_option
from flexiq_mp.display.text import counted, say
from flexiq_mp.errors import RunBusyError, UnknownRunError

if TYPE_CHECKING:
    from flexiq_mp.store.transaction import Transaction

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
    say(f"run {run_id!r} {'is' if state == 'cancelled' else 'had already'} {state}")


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
                codes.append(complain(error))
    say(f"deleted {counted(len(set(run_ids)) - len(codes), 'run')}")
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
    deleted = [] if is_unused(store) else _prune(store, time.time() - older_than)
    for run_id in deleted:
        show(run_id)
    say(f"deleted {counted(len(deleted), 'run')}")


def _prune(path: str | None, before: float) -> list[str]:
    from flexiq_mp.store import queries
    from flexiq_mp.store.claims import Claim

    deleted = []
    with open_client(path) as client:
        store = client._venues[0].store
        claim = Claim(store)
        for key, run_id, _ in store.read(queries.listing):
            try:
                # Asked first, so as never to hold up a waiting run; and again once it is ours.
                if not store.read(_ended_before, key, before) or not claim.try_take(key):
                    continue
                if store.read(_ended_before, key, before):
                    claim.delete_run()
                    deleted.append(run_id)
            except UnknownRunError:
                pass  # Someone else was quicker.
            finally:
                claim.release()
        store.give_space_back()
    return deleted


def _ended_before(tx: Transaction, run: int, moment: float) -> bool:
    """A run whose owner was killed has no time of ending, so its last batch counts."""
    from flexiq_mp.store import overview, queries

    created_at, finished_at = queries.run_columns(tx, run, "created_at, finished_at")
    if queries.to_serve(tx, run):
        return False
    if finished_at is None:
        finished_at = max([created_at, *(each.end for each in overview.stretches(tx, run))])
    return bool(finished_at < moment)
