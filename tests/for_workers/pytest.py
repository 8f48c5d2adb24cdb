"""What a worker gets for `import pytest`, when it imports the test module of its task.

Importing pytest takes twice as long as starting a worker. A worker runs no test, so marks and
fixtures need do nothing there. Any other name comes from the real pytest.
"""

import functools
import os
import sys
from importlib.machinery import PathFinder


class _Decorator:
    """Takes any attribute and any arguments, and leaves a decorated function as it is."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **options):
        return args[0] if len(args) == 1 and callable(args[0]) else self


mark = fixture = param = _Decorator()


@functools.cache
def _real_pytest():
    from importlib.util import module_from_spec

    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("pytest", others)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_real_pytest(), name)
