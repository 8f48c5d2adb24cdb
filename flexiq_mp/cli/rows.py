"""`flexiq-mp rows` and `flexiq-mp csv`."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import click

import flexiq_mp as fq
from flexiq_mp.cli.options import F, count_option, executor_options, open_executor, progress_option
from flexiq_mp.errors import OptionError


def _names(text: str) -> list[str]:
    from csv import reader

    return next(reader([text], skipinitialspace=True))


def _types(text: str) -> dict[str, str]:
    pairs = [each.rpartition("=") for each in _names(text)]
    if not all(name for name, _, _ in pairs):
        raise ValueError("give each as NAME=TYPE, such as id=int32")
    return {name: kind for name, _, kind in pairs}


def _output_path(path: str) -> str:
    return "-" if path == "/dev/stdout" else path


def _expand(pattern: str) -> list[str]:
    """List the files that match a pattern with * or ?, which Windows' shells leave to us."""
    import glob

    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern.replace("[", "[[]"), recursive=True)) or [pattern]


def _job_options(command: F) -> F:
    options: list[Any] = [
        click.argument("function", metavar="FILE.py:FUNC|MODULE:FUNC"),
        click.argument("inputs", metavar="INPUT...", nargs=-1, required=True),
        click.option(
            "-o",
            "--output",
            type=_output_path,
            required=True,
            metavar="PATH",
            help="A file, a folder or -.",
        ),
        click.option(
            "--delimiter", metavar="CHAR", help=r"The input's; \t is a tab. Default: detected."
        ),
        click.option(
            "--encoding", default="utf-8-sig", metavar="NAME", help="The input's. Default: UTF-8."
        ),
        count_option("--skip-rows", 0, "Lines above the header. Default: detected."),
        click.option(
            "--header", type=_names, metavar="A,B", help="Names for an input without a header."
        ),
        click.option("--no-header", is_flag=True, help="The same, with column_1, column_2, ..."),
        click.option(
            "--trim/--no-trim", default=True, help="Drop spaces around cells. Default: on."
        ),
        click.option(
            "--quoting/--no-quoting", default=True, help="Whether cells may be quoted. Default: on."
        ),
        click.option("--usecols", type=_names, metavar="A,B", help="The only columns to read."),
        click.option(
            "--target-format",
            metavar="NAME",
            help="csv, tsv, jsonl or parquet, if the suffix does not say.",
        ),
        click.option(
            "--columns", type=_names, metavar="A,B", help="The output's columns, in order."
        ),
        click.option(
            "--escape-formulas/--no-escape-formulas",
            default=True,
            help="Keep a spreadsheet from running output cells. Default: on.",
        ),
        click.option(
            "--on-error",
            type=click.Choice(["raise", "collect", "skip"]),
            default="raise",
            help="Stop at a failed row (the default), put it in the rejects, or leave it out.",
        ),
        click.option(
            "--rejects",
            type=_output_path,
            metavar="PATH",
            help="Default: out.rejects.csv for out.csv.",
        ),
        count_option("--max-retries", 0, "Further attempts for a row that fails.", default=0),
        click.option(
            "--retry-delay", default=0.0, metavar="SECONDS", help="Doubles with each retry."
        ),
        click.option("--task-timeout", type=float, metavar="SECONDS", help="For each row."),
        click.option("--seed", type=int, metavar="N", help="Seed random and NumPy for each row."),
        click.option("--priority", default=0, metavar="N", help="Higher starts first."),
        click.option("--queue", default="default", metavar="NAME", help="The throttle's lane."),
        click.option(
            "--run-id", metavar="ID", help="Record the run, so that this command resumes it."
        ),
        click.option(
            "--store", metavar="PATH", help="Record the run here, not in the default store."
        ),
        click.option(
            "--on-change",
            type=click.Choice(["update", "error", "restart", "keep"]),
            default="update",
            help="If the code or the input differs from the stored run's. Default: update.",
        ),
        progress_option,
        executor_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.option(
    "--format", metavar="NAME", help="The inputs': csv, tsv, jsonl or parquet. Default: by suffix."
)
@click.option(
    "--schema",
    type=_types,
    metavar="A=TYPE,...",
    help="Arrow types for a Parquet output's columns.",
)
@_job_options
def rows(**options: Any) -> int:
    """Call a function on each row of files in any format, and write what it returns.

    The function gets a dict, and returns a dict, a list of dicts or None. '-' is stdin or stdout.
    Several inputs go to one file, or each to its own if the output is a folder or ends in '/'.
    """
    return _run(options, is_csv=False)


@click.command()
@_job_options
def csv(**options: Any) -> int:
    """Call a function on each row of CSV files, and write what it returns.

    The function gets a dict of strings, and returns a dict, a list of dicts or None. '-' is stdin
    or stdout. Several inputs go to a folder.
    """
    return _run(options, is_csv=True)


def _run(options: dict[str, Any], *, is_csv: bool) -> int:
    from flexiq_mp.cli import file_jobs
    from flexiq_mp.cli.loading import load_function
    from flexiq_mp.cli.stdout import DataStdout

    function, inputs, output = map(options.pop, ("function", "inputs", "output"))
    store, no_header = options.pop("store"), options.pop("no_header")
    if no_header and options["header"] is not None:
        raise OptionError("give --header or --no-header, not both")
    if options["header"] is None:
        options["header"] = not no_header
    inputs = tuple(path for pattern in inputs for path in _expand(pattern))
    script = function.rpartition(":")[0]
    for path in filter(os.path.isfile, (output, options["rejects"] or output)):
        if os.path.isfile(script) and os.path.samefile(script, path):
            raise OptionError(f"the output {path} is the input {script}: give another path")
    data = DataStdout() if "-" in (output, options["rejects"]) else None
    fn = load_function(function)
    if data:
        data.install()
        if data.buffer.isatty() and options["progress"] is None:
            options["progress"] = False  # A bar would tear the rows.
    is_folder = output != "-" and (os.path.isdir(output) or output.endswith(("/", os.sep)))
    with open_executor(store, options) as executor:
        if not is_folder and not (is_csv and inputs[1:]):
            call = fq.map_csv if is_csv else fq.map_rows
            source = inputs if inputs[1:] else inputs[0]
            return file_jobs.run_one(
                partial(call, fn, source, output, executor=executor, **options)
            )
        jobs = fq.plan_outputs(
            inputs, output, options["rejects"], target_format=options["target_format"]
        )
        submit = executor.submit_csv if is_csv else executor.submit_rows
        return file_jobs.FileJobs(submit, options.pop("progress")).run(fn, jobs, options)
