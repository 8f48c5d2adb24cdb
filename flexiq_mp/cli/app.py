"""The group of all commands, and what becomes of their errors."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from flexiq_mp import __version__
from flexiq_mp._platform import is_broken_pipe
from flexiq_mp.cli import inspect, manage, rows
from flexiq_mp.cli.messages import DONE, report_error
from flexiq_mp.errors import FlexiqError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (FlexiqError, OSError) as error:
            if not is_broken_pipe(error):
                return report_error(error)
            # The reader has all that it wants, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return DONE


@click.group(
    cls=_Commands,
    commands=[
        *(rows.rows, rows.csv),
        *(inspect.runs, inspect.status, inspect.failures, inspect.report),
        *(manage.cancel, manage.delete, manage.prune),
        *(manage.resume, manage.worker),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 something failed or was rejected,"
    " 2 bad usage or unreadable input, 130 interrupted.",
)
@click.version_option(__version__, message="flexiq-mp %(version)s")
def commands() -> None:
    """Run a Python function over rows of files in parallel, and inspect, resume and serve runs."""


def execute() -> int:
    """Run the command that the arguments name, and give its exit code."""
    try:
        # click would expand patterns in every argument on Windows, even in a run's id.
        code = commands.main(
            prog_name="flexiq-mp", standalone_mode=False, windows_expand_args=False
        )
        return code or DONE
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
