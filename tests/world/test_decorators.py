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


@pytest.mark.parametrize(
    "keeping", ["functools.update_wrapper(self, function)", "self.__qualname__ = 'scale'"]
)
def test_a_wrapper_that_pickles_by_name_may_be_the_task(project, keeping):
    project(
        """
        import lib
        def run(): return same(lib.scale, run_id="r", store="runs.db")
        assert run() == run()
        lib.scale.factor = 2
        same(lib.scale)
        assert "changed" in refusal(run)
        lib.BASE = 3
        same(lib.scale)
        """,
        lib=f"""
        import functools
        class Named:
            def __init__(self, function):
                self.function, self.factor = function, 1
                {keeping}
            def __call__(self, x): return self.function(x) * self.factor
            def __reduce__(self): return self.__qualname__
        BASE = 1
        @Named
        def scale(x): return x * BASE
        """,
    )


@pytest.mark.parametrize("function", ["noting", "timed", "remembered"])
def test_a_decorators_working_state_is_not_stored_and_allows_a_rerun(project, function):
    Path("site-packages").mkdir()
    Path("site-packages/remembering.py").write_text(
        """
import functools, time
class Remembered:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.cache, self.started = {}, time.time()
    def __call__(self): return self.cache.setdefault((), self.__wrapped__())
    def clear(self): self.cache.clear()
    def __reduce__(self): return self.__qualname__
"""
    )
    Path("token.txt").write_text("open sesame")
    for _ in range(2):
        project(
            f"""
            def task(_):
                import lib
                return len(lib.{function}())
            task(0)
            same(task, run_id="r", store="runs.db")
            """,
            lib="""
            import contextlib, functools, pathlib, time
            import remembering
            def token(): return pathlib.Path("token.txt").read_text()
            @functools.cache
            def noting():
                noting.token, noting.at = token(), time.time()
                return "ok"
            class Session(contextlib.ContextDecorator):
                def __enter__(self): self.token, self.at = token(), time.time()
                def __exit__(self, *_): pass
            @Session()
            def timed(): return "ok"
            @remembering.Remembered
            def remembered(): return token()
            def log_out():
                remembered.cache.clear()
                remembered.clear()
            """,
            env={"PYTHONPATH": "site-packages"},
        )
    assert not any(
        b"sesame" in each.read_bytes() for each in Path().glob("runs.db*") if each.is_file()
    )
