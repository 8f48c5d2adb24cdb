"""Asks a new interpreter what a library's variables hold when nobody has changed them.

A variable is in a fingerprint if the source mentions a change, be that made or not. So one that
only a stored run or only its rerun has may be no difference at all.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping

from flexiq_mp._fingerprint.digests import joined_digest

_MAX_SECONDS = 60  # for the imports


def unchanged_among(digests: Mapping[str, str]) -> set[str]:
    """Those of the dotted names whose digests are of what an import gives, as far as is known."""
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        output = subprocess.run(
            [sys.executable, "-m", __name__, *digests],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MAX_SECONDS,
        ).stdout
        found = json.loads(output.rpartition(b"\0")[2])  # An import may print.
        return {name for name, digest in digests.items() if found.get(name) == digest}
    return set()


def _print_digests(names: list[str]) -> None:
    found = {}
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            found[name] = joined_digest(pkgutil.resolve_name(name))
    print(f"\0{json.dumps(found)}")


if __name__ == "__main__":
    _print_digests(sys.argv[1:])
