"""The calls that differ between operating systems, and the registry of fork and exit hooks.

The packages `posix` and `windows` offer the same names, and this one exports those of the running
system. The calls for CPUs, files and mappings are always loaded. These modules load when they are
first imported from here, so that each process has only what it needs:

- `spawn` starts and kills workers, and `children` ends what a worker's tasks have started.
- `channel` passes bytes and open files, and `selector` waits for them.
- `locks` locks byte ranges, `directory` watches the working directory, and `console` serves the
  command line.

`blobs` keeps large values in files, `sync` has the waits, and `memory` reads what is free and what
workers hold. Each of these serves every system.
"""

import os
import sys
from typing import TYPE_CHECKING

from flexiq_mp._platform.hooks import ExitStage as ExitStage
from flexiq_mp._platform.hooks import at_exit as at_exit
from flexiq_mp._platform.hooks import at_fork as at_fork

if sys.platform == "win32":
    from flexiq_mp._platform.windows import *  # noqa: F403
else:
    from flexiq_mp._platform.posix import *  # noqa: F403

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        system = "windows" if sys.platform == "win32" else "posix"
        return __import__(f"{__name__}.{system}.{name}", fromlist=["*"])

elif sys.platform == "win32":
    from flexiq_mp._platform.windows import channel as channel
    from flexiq_mp._platform.windows import children as children
    from flexiq_mp._platform.windows import console as console
    from flexiq_mp._platform.windows import directory as directory
    from flexiq_mp._platform.windows import locks as locks
    from flexiq_mp._platform.windows import selector as selector
    from flexiq_mp._platform.windows import spawn as spawn
else:
    from flexiq_mp._platform.posix import channel as channel
    from flexiq_mp._platform.posix import children as children
    from flexiq_mp._platform.posix import console as console
    from flexiq_mp._platform.posix import directory as directory
    from flexiq_mp._platform.posix import locks as locks
    from flexiq_mp._platform.posix import selector as selector
    from flexiq_mp._platform.posix import spawn as spawn

_MODULES = "channel", "children", "console", "directory", "locks", "selector", "spawn"
