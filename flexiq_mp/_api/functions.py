"""`last_run`, which gives the run that the latest call has kept."""

from __future__ import annotations

from flexiq_mp._api.call import last_kept_run
from flexiq_mp._api.run import Run
from flexiq_mp.stored import public


@public
def last_run() -> Run | None:
    """Return the `Run` of the latest call in this process that failed or was interrupted.

    It is None if there was none, or if that call filled the temporary folder and lost its results.

    Example:
        import flexiq_mp as fq

        try:
            fq.map(lambda n: 12 // n, [1, 0, 4])
        except ZeroDivisionError:
            results = fq.last_run().retry(lambda n: 0).result()  # Finished items do not run again.
    """
    return last_kept_run()
