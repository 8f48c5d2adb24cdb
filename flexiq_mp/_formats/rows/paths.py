"""Checks a job's source, finds the files that it names, and names the job's rejects."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Set

from flexiq_mp._formats.files.output import is_stream
from flexiq_mp._formats.files.suffixes import absolute_path, split_name
from flexiq_mp._model.options import checked_path
from flexiq_mp.errors import OptionError, RowsError


def checked_source(source: object) -> str | list[str]:
    """Return a path or a pattern, or a list of those. A set has no order, and is sorted."""
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        return checked_path("source", source)
    paths = [checked_path("each source", each) for each in source]
    if not paths:
        raise OptionError("source is an empty list: give at least one file")
    return sorted(paths) if isinstance(source, Set) else paths


def absolute(path: str) -> str:
    """Return a source's path or pattern as a process in another directory needs it."""
    if path == "-":
        return path
    if _is_pattern(path):
        return os.path.join(glob.escape(os.getcwd()), path)
    return absolute_path(path)


def files_of(source: str | list[str], error: type[RowsError]) -> list[str]:
    """Return the paths in order, with each pattern's files sorted by name."""
    paths: list[str] = []
    for each in [source] if isinstance(source, str) else source:
        if not _is_pattern(each):
            paths.append(each)
        elif found := [p for p in glob.glob(each, recursive=True) if not os.path.isdir(p)]:
            paths += sorted(set(found))
        else:
            raise error(f"No file matches {each}.")
    for path in paths[1:]:  # The first one is opened at once.
        if path != "-" and not os.path.exists(path):
            raise error(f"Cannot read {path}: there is no such file.")
    return paths


def names_several(source: str | list[str]) -> bool:
    """Tell whether a source may be several files, even if it is one today."""
    return not isinstance(source, str) or _is_pattern(source)


def default_rejects_path(target: str, stream_suffix: str = ".csv") -> str:
    """Put `.rejects` before the target's suffixes, so that no two targets share a file."""
    if is_stream(target):
        return f"stdout.rejects{stream_suffix}"
    stem, suffix, compression = split_name(target)
    return f"{stem}.rejects{suffix}{compression}"


def _is_pattern(path: str) -> bool:
    return glob.escape(path) != path and not os.path.lexists(path)
