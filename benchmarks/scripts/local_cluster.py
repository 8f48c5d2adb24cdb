"""Prints the address of a new LocalCluster, and keeps it until stdin closes.

In a process of its own, the scheduler shares neither the measured process's GIL nor its CPU clock.
"""

import logging
import sys

from distributed import LocalCluster
from harness import WORKERS

if __name__ == "__main__":
    with LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # With None, Dask still opens an HTTP port of its choice.
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.ERROR,
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()
