import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
from support import MAX_SCRIPT_SECONDS, start_python

from flexiq_mp.cli.app import execute


class Command:
    """Runs `flexiq-mp` as a real process. Users' code may import `support`."""

    def __init__(self):
        self.started = []

    def start(self, *args, stdin=subprocess.DEVNULL, **options):
        # -P leaves the working directory off the path, as the installed command does.
        process = start_python("-P", "-m", "flexiq_mp", *args, stdin=stdin, **options)
        self.started.append(process)
        return process

    def finish(self, process, code=0, input=None):
        out, err = process.communicate(input, timeout=MAX_SCRIPT_SECONDS)
        assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
        assert f"flexiq_mp{os.sep}cli" not in (err or ""), f"a traceback of ours\n{err}"
        return out, err

    def __call__(self, *args, code=0, input=None, **options):
        return self.finish(self.start(*args, stdin=subprocess.PIPE, **options), code, input)

    def json(self, *args):
        return json.loads(self(*args, "--json")[0])


class InlineCommand(Command):
    """Runs a command in this process. It is quicker, but only for those that load no tasks."""

    def __call__(self, *args, code=0):
        with (
            mock.patch.object(sys, "argv", ["flexiq-mp", *map(str, args)]),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            assert execute() == code, f"{out.getvalue()}\n{err.getvalue()}"
        return out.getvalue(), err.getvalue()


@pytest.fixture
def inline():
    return InlineCommand()


@pytest.fixture
def cli():
    command = Command()
    yield command
    for process in command.started:
        with process:
            process.kill()


@pytest.fixture
def write():
    def write(path, text):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(textwrap.dedent(text), "utf-8", newline="")
        return path

    return write
