"""Tasks for Dask's tests, in a module that a worker can import without importing Dask."""

import os


def surroundings(_):
    return set(os.environ), os.getcwd()


def looking_up(table):
    return lambda x: (int(table[x]), os.getpid())
