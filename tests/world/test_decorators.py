"""Changes that the caller makes to the decorator of a module's function."""

from pathlib import Path

import pytest

DECORATORS = """
import functools, os, threading
class Policy:
    def __init__(self): self.times, self._local = 1, threading.local()
def scaled(function):
    policy, options, pid = Policy(), {"add": 0}, os.getpid()
    @functools.wraps(function)
    def wrapper(x):
        assert pid == os.getpid()
        return function(x) * policy.times * wrapper.weight + options["add"]
    wrapper.policy, wrapper.options, wrapper.weight = policy, options, 1
    return wrapper
def shifted(function):
    shift = 0
    @functools.wraps(function)
    def wrapper(x): return function(x) + shift
    def set_shift(value):
        nonlocal shift
        shift = value
    wrapper.set_shift = set_shift
    return wrapper
class Boxed:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.factor, self.pid, self.lock = 1, os.getpid(), threading.Lock()
    def __call__(self, x):
        assert self.pid == os.getpid()
        return self.__wrapped__(x) * self.factor
"""

LIB = """
    import contextlib, functools
    import decorators
    @decorators.scaled
    def first(x): return x
    @decorators.shifted
    def second(x): return x
    @decorators.Boxed
    def third(x): return x
    @functools.cache
    def fourth(x): return x
    fourth.factor = 1
    class Named:
        def __init__(self, function):
            functools.update_wrapper(self, function)
            self.factor = 1
        def __call__(self, x): return self.__wrapped__(x) * self.factor
        def __reduce__(self): return self.__qualname__
    @Named
    def fifth(x): return x
    class Mode(contextlib.ContextDecorator):
        level, now = 1, [0]
        def __enter__(self): self.now[0] = self.level
        def __exit__(self, *_): self.now[0] = 0
    mode = Mode()
    @mode
    def sixth(): return Mode.now[0]
    def task(x): return first(x), second(x), third(x), fourth(x) * fourth.factor, fifth(x), sixth()
"""


@pytest.mark.parametrize(
    "change",
    [
        "lib.first.weight = value",
        "lib.first.policy.times = value",
        "lib.first.options['add'] = value",
        "from lib import first as other; other.weight = value",
        "lib.second.set_shift(value)",
        "lib.third.factor = value",
        "lib.fourth.factor = value",
        "lib.fifth.factor = value",
        "lib.mode.level = value",
    ],
)
def test_tasks_see_a_decorators_options(project, change):
    Path("site-packages").mkdir()
    Path("site-packages/decorators.py").write_text(DECORATORS)
    project(
        f"""
        import warnings
        import lib
        warnings.simplefilter("error")
        found = [same(lib.task)]
        for value in 2, 3:
            {change}
            assert same(lib.task) not in found
        with fq.Executor(workers=1) as executor:
            for value in 4, 5:
                {change}
                assert executor.submit(lib.task, 1).result() == lib.task(1)
        """,
        lib=LIB,
        env={"PYTHONPATH": "site-packages"},
    )


def test_a_cached_functions_attribute_decides_a_rerun(project):
    project(
        """
        import lib
        def run(): return same(lib.task, run_id="r", store="runs.db")
        assert run() == run()
        lib.rate.factor = 2
        assert "lib.rate.factor changed" in refusal(run)
        """,
        lib="""
        import functools
        @functools.cache
        def rate(x): return x
        rate.factor = 1
        def task(x): return rate(x) * rate.factor
        """,
    )
