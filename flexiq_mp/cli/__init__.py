"""The `flexiq-mp` command. Its modules import the library only once a command needs it."""

import contextlib
import os
import sys

INTERRUPTED = 130
_GRACE_SECONDS = 0.8


def main() -> None:
    try:
        from flexiq_mp._platform import console

        # Unwind, but not for long: a stalled pipe or a locked store could hold that up for ever.
        console.interrupt_on_signals(_GRACE_SECONDS, _leave)
        console.prepare_stdout()
        from flexiq_mp.cli.app import execute

        sys.exit(execute())
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            os.write(2, b"flexiq-mp: interrupted\n")
        _leave()


def _leave() -> None:
    """Safe at any moment: finished results are in the store, and workers die with this process."""
    os._exit(INTERRUPTED)
