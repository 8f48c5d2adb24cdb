"""The process-wide settings that reach tasks, and the plug-ins that workers import.

No library is imported here. A table entry is read only where its module is loaded already.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from flexiq_mp._world.settings import libraries, standard
from flexiq_mp._world.settings.libraries import ALL_PLUGINS, PLUGINS
from flexiq_mp._world.settings.options import Options, Settings, is_equal
from flexiq_mp._world.settings.standard import IMPORTED_TO_SET, LOCAL_TABLE

__all__ = [
    "ALL_PLUGINS",
    "CACHED_RESULTS",
    "CACHED_RESULTS_FACT",
    "EARLIER_LIBRARY_VALUES",
    "IMPORTED_TO_SET",
    "LIBRARY_VALUES",
    "LIBRARY_VALUES_FACT",
    "LOCAL_TABLE",
    "PLUGINS",
    "READS_ENVIRONMENT",
    "TABLE",
    "Options",
    "changes_in",
    "current_environment",
    "is_equal",
]

TABLE = standard.TABLE | libraries.TABLE
# By token, the values of `cached_results`. Like `LOCAL_TABLE`, they go to local workers only.
CACHED_RESULTS: dict[str, Any] = {}
CACHED_RESULTS_FACT = "cached results"  # their name in `CallerEnvironment.facts`
LIBRARY_VALUES: dict[str, bytes] = {}  # likewise, the pickles of `library_values` that hold text
EARLIER_LIBRARY_VALUES: dict[str, bytes] = {}  # some that those replaced, for retries
LIBRARY_VALUES_FACT = "library values"
# The names by which code reads the environment, or passes it to a program.
READS_ENVIRONMENT = frozenset({"environ", "getenv", "subprocess", "system", "expandvars"})


def changes_in(table: Mapping[str, Settings]) -> dict[str, Options]:
    """The options of each loaded library that are not at their defaults."""
    loaded = sys.modules
    return {
        name: changes
        for name, settings in table.items()
        if settings.module in loaded and (changes := settings.changes())
    }


_environment: tuple[object, dict[str, str]] = None, {}


def current_environment() -> dict[str, str]:
    """A copy of the environment. While nothing changes, this is the same object."""
    global _environment
    # To decode it takes a tenth as long as a small call, so its bytes are compared.
    encoded, (known, decoded) = dict(getattr(os.environ, "_data", os.environ)), _environment
    if encoded != known:
        _environment = encoded, (decoded := dict(os.environ))
    return decoded
