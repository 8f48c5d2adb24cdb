"""Recognises an error that comes from a registration which the caller has and a worker lacks."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys
from collections.abc import Callable

_ADVICE = (
    "flexiq-mp: this process has {name!r}, and a worker lacks it. Make the call that registers it"
    " in an initializer, as in Executor(initializer=...), or in the task"
)


def _has_method(class_name: str, name: str) -> bool:
    libraries = map(sys.modules.get, ("pandas", "polars", "xarray"))
    return any(name in vars(getattr(library, class_name, object)) for library in libraries)


def _has_constructor(tag: str) -> bool:
    yaml = sys.modules["yaml"]
    return any(tag in each.yaml_constructors for each in (yaml.SafeLoader, yaml.FullLoader))


# An error's message, and whether this process has what it misses. The last group is the name.
_CHECKS: dict[str, Callable[..., object]] = {
    r"unknown encoding: (\S+)": codecs.lookup,
    r"unknown error handler name '(.+)'": codecs.lookup_error,
    r"module '(.+)' has no attribute '(\w+)'": lambda home, name: name in vars(sys.modules[home]),
    r"'(\w+)' object has no attribute '(\w+)'": _has_method,
    r"'(.+?)' is not a (?:valid value for|known colormap)": (
        lambda name: name in sys.modules["matplotlib"].colormaps
    ),
    r"could not determine a constructor for the tag '(.+?)'": _has_constructor,
}


def advice_for(message: str) -> str | None:
    """A note for a task's error, if this process surely would not have raised it."""
    for pattern, has_it in _CHECKS.items():
        if found := re.search(pattern, message):
            with contextlib.suppress(LookupError):
                if has_it(*found.groups()):
                    return _ADVICE.format(name=found.groups()[-1])
    return None
