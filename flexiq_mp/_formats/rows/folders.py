"""Names the outputs of several inputs in one folder."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.files.suffixes import numbered, other_format_of, split_name
from flexiq_mp._formats.rows.formats import FORMATS, WRITING, format_of_suffix
from flexiq_mp._formats.rows.paths import default_rejects_path
from flexiq_mp._model.options import StrPath, checked_path
from flexiq_mp.errors import OptionError
from flexiq_mp.stored import public


@public
class OutputPaths(NamedTuple):
    """The files of one job: its `source`, its `target` and its `rejects`. See `plan_outputs`.

    Example:
        import flexiq_mp as fq

        (job,) = fq.plan_outputs(["march/sales.csv"], "clean")
        job.target  # "clean/sales.csv"
    """

    source: str
    target: str
    rejects: str


@public
def plan_outputs(
    sources: Iterable[StrPath],
    folder: StrPath,
    rejects_folder: StrPath | None = None,
    *,
    target_format: str | None = None,
) -> list[OutputPaths]:
    """Name an output and a file of rejects in `folder` for each file, and create the folder.

    An output has its input's name, with a number if another input has that too. If one would
    replace an input, this raises `OptionError`.

    Options:
        rejects_folder: Another folder for the rejects.
        target_format: The format whose suffix the outputs get. By default each input's own.

    Example:
        import glob
        import flexiq_mp as fq

        with fq.Executor() as executor:
            for job in fq.plan_outputs(glob.glob("exports/*.csv"), "clean"):
                executor.submit_csv(dict, job.source, job.target, rejects=job.rejects)
    """
    return _plan(
        [checked_path("a source", each) for each in sources],
        checked_path("folder", folder),
        None if rejects_folder is None else checked_path("rejects_folder", rejects_folder),
        target_format and WRITING["target_format"].check("target_format", target_format),
    )


def _plan(
    sources: Sequence[str], folder: str, rejects_folder: str | None, target_format: str | None
) -> list[OutputPaths]:
    if "-" in (*sources, folder, rejects_folder):
        raise OptionError("'-' works with one input and one output, not with a folder of outputs")
    rejects_folder = rejects_folder or folder
    taken: set[str] = set()
    names = _distinct([_output_name(source, target_format) for source in sources], taken)
    # Joined to the folder first, so that a file named "-" is not taken for standard output.
    defaults = [default_rejects_path(os.path.join(folder, name)) for name in names]
    rejects_names = _distinct([*map(_name_of, defaults)], taken)
    jobs = [
        OutputPaths(source, os.path.join(folder, name), os.path.join(rejects_folder, rejects))
        for source, name, rejects in zip(sources, names, rejects_names, strict=True)
    ]
    _refuse_overwriting(sources, [path for job in jobs for path in (job.target, job.rejects)])
    for each in (folder, rejects_folder):
        _make_folder(each)
    for job in jobs:
        if _name_of(job.target) != _output_name(job.source, target_format):
            print_notice(f"{job.source} goes to {job.target}, as another input has its name")
    return jobs


def _name_of(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _output_name(source: str, target_format: str | None) -> str:
    """The input's name, but with .csv for a foreign suffix, as text exports often have."""
    stem, suffix, compression = split_name(name := _name_of(source))
    if not (target_format or other_format_of(name)):
        return name
    wanted = FORMATS[target_format or format_of_suffix(name) or "csv"].suffixes
    return name if suffix.lower() in wanted else f"{stem}{wanted[0]}{compression}"


def _distinct(names: Sequence[str], taken: set[str]) -> list[str]:
    """The first to want a name gets it. Letter case does not count, as on some file systems."""
    clashing = []
    for position, name in enumerate(names):
        if name.casefold() in taken:
            clashing.append(position)
        taken.add(name.casefold())
    result = list(names)
    for position in clashing:
        choices = (numbered(names[position], number) for number in itertools.count(2))
        result[position] = next(name for name in choices if name.casefold() not in taken)
        taken.add(result[position].casefold())
    return result


def _identity(path: str) -> object:
    with contextlib.suppress(OSError):
        if (status := os.stat(path)).st_ino:  # Some network drives number no files.
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def _refuse_overwriting(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    sources = {_identity(path): path for path in inputs}
    for path in outputs:
        if source := sources.get(_identity(path)):
            raise OptionError(f"the output {path} is the input {source}: give another path")


def _make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:
        raise OptionError(f"{path} is a file, and several inputs go to a folder") from None
    except OSError as error:
        raise OptionError(f"cannot create the folder {path}: {error.strerror}") from None
