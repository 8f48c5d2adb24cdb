"""Changes that the caller makes to what a cached function returned."""

from pathlib import Path

import pytest

LIB = """
        import dataclasses, functools, os, pathlib, tempfile, threading
        from support import note
        @dataclasses.dataclass
        class Database:
            host: str = "localhost"
        @dataclasses.dataclass(slots=True)
        class Settings:
            rate: float = 0.0
            folder: pathlib.Path = pathlib.Path("in")
            database: Database = dataclasses.field(default_factory=Database)
        @functools.lru_cache
        def settings():
            note("settings")
            return Settings()
        @functools.cache
        def config(name): return {"name": name, "limits": [1], "old": True}
        @functools.cache
        def stopwords(language="en"): return set("abcdefgh")
        @functools.cache
        def doubled(): return 2 * settings().rate
        def task(_): return settings(), config("main"), stopwords(), doubled()
        def rate(_): return settings().rate
"""


def test_tasks_see_the_callers_changes(project):
    project(
        """
        import joblib
        import flexiq_mp.joblib
        import lib
        from lib import config, settings, stopwords
        same(lib.task)
        settings().rate, settings().database.host = 0.5, "elsewhere"
        lib.doubled.cache_clear()
        same(lib.task)
        config("main")["limits"].append(2)
        config("main")["new"] = config("main").pop("old")
        stopwords().add("z")
        same(lib.task)
        same(lambda _: settings().rate)
        with fq.Executor(workers=1) as executor:
            for settings().rate in range(3):
                assert executor.submit(lib.rate, 0).result() == settings().rate
            settings.cache_clear()
            settings().rate = 7
            assert executor.submit(lib.rate, 0).result() == 7
            settings.cache_clear()
            assert executor.submit(lib.rate, 0).result() == 0
        settings().rate = 8
        assert joblib.Parallel(2, backend="flexiq_mp")([joblib.delayed(lib.rate)(0)]) == [8]
        for each in config, settings, stopwords, lib.doubled:
            each.cache_clear()
        same(lib.task)
        """,
        lib=LIB,
    )


def test_a_scripts_own_cached_function(project):
    project("""
        import argparse, functools
        @functools.cache
        def options(): return argparse.Namespace(scale=1)
        @functools.cache
        def table(path): return {"a": options().scale}
        PATH = "rates.json"
        for options().scale in 1, 2, 3:
            table(PATH)["b"] = options().scale
            same(lambda _: (options().scale, table(PATH)))
    """)


@pytest.mark.parametrize(
    "change",
    [
        "s = lib.settings(); s.rate = 5",
        "from lib import settings as current; current().rate += 5",
        "setattr(lib.settings(), 'rate', 5)",
        "database = lib.settings().database; database.host = 'other'",
        "lib.set_rate(5)",
        "lib.override(lib.settings(), 5)",
        "from unittest import mock; mock.patch.object(lib.settings(), 'rate', 5).start()",
        "lib.typed('a', size=1).update(size=5)",
        "lib.Holder.options().rate = 5",
        "lib.parser().prog = 'other'",
        "load = lib.settings; load().rate = 5",
        "lib.current().rate = 5",
        "lib.database().host = 'other'",
        "first, second = lib.settings(), lib.parser(); second.prog = 'other'",
        "[lib.table(n) for n in range(9)]; lib.table(7)['n'] = 0",
        "lib.service().set_speed(2)",
        "lib.service().large[3] = 0",
        "lib.service().raw.append(1)",
        "lib.service().options['n'] = 2",
        "lib.config('main')['old'] = lib.MISSING",
        "lib.queue().rotate()",
        "lib.ini().read_string('[main]')",
        "lib.config('main').get('limits').append(2)",
    ],
)
def test_each_way_to_make_a_change(project, change):
    project(
        f"""
        import warnings
        import lib
        warnings.showwarning = lambda message, *_: os._exit(print(message, flush=True) or 1)
        before = fq.map(lib.everything, [0], workers=1)
        {change}
        assert same(lib.everything, [0]) != before
        """,
        lib=LIB
        + """
        import argparse, array, collections, configparser
        def set_rate(rate): settings().rate = rate
        def override(target, rate): target.rate = rate
        @functools.lru_cache(typed=True)
        def typed(name, size): return {"size": size, "lock": threading.Lock()}
        @functools.cache
        def parser(): return argparse.ArgumentParser("own")
        class Holder:
            @classmethod
            @functools.cache
            def options(cls): return Settings()
        def current(): return settings()
        def database(): return current().database
        @functools.cache
        def table(n): return {"n": n}
        MISSING = object()
        class Service:
            def __init__(self):
                self.speed, self.large, self.raw = 1, [1] * 9_000, array.array("b")
                self.lock = threading.Lock()
                self.options = self._options = {"n": 1, "default": MISSING}
            def set_speed(self, factor): self._set(self.speed * factor)
            def _set(self, speed):
                with self.lock:
                    self.speed = speed
        @functools.cache
        def service(): return Service()
        @functools.cache
        def queue(): return collections.deque("abc")
        @functools.cache
        def ini(): return configparser.ConfigParser()
        def everything(_):
            found = current(), typed("a", size=1)["size"], Holder.options(), parser().prog
            made = service().speed, sum(service().large), service().raw, service()._options
            return found, made, table(7), queue(), ini().sections(), config("main")
        """,
    )


def test_a_result_that_the_script_only_reads_is_left_alone(project):
    project(
        """
        import warnings
        import lib
        from support import notes
        warnings.simplefilter("error")
        pids = set()
        for _ in range(3):
            lib.count(0), lib.unused()["started"]
            pids |= {*fq.map(lib.count, [0], workers=1)}
        for _ in range(2):
            lib.count(0)
            fq.map(lib.count, [0], workers=1, run_id="r", store="runs.db")
        assert (len(pids), len(notes("unused"))) == (1, 1)
        """,
        lib=LIB
        + """
        import time
        @functools.cache
        def state(): return {"started": time.time(), "calls": 0}
        @functools.cache
        def unused(): return {"started": note("unused")}
        def count(x):
            state()["calls"] += 1
            return unused() if x else os.getpid()
        """,
    )


def test_arrays_and_frames_are_changed_in_place(project):
    project(
        """
        import lib
        lib.weights()[1] = 5
        lib.frame()["b"] = 2
        assert same(lib.task, [0]) == [(5, ["a", "b"])]
        def run(): return fq.map(lib.task, [0], run_id="r", store="runs.db", workers=1)
        assert run() == run()
        lib.np.multiply(lib.weights(), 2, out=lib.weights())
        assert "weights() changed" in refusal(run)
        with fq.Executor(workers=1) as executor:
            for lib.weights()[1] in 7, 8:
                assert executor.submit(lib.task, 0).result() == lib.task(0)
        """,
        lib="""
        import functools
        import numpy as np, pandas as pd
        @functools.cache
        def weights(): return np.zeros(100_000)
        @functools.cache
        def frame(): return pd.DataFrame({"a": [1]})
        def task(_): return weights().sum(), list(frame())
        """,
    )


def test_other_entries_stay_the_workers_own(project):
    project(
        """
        import lib
        lib.scratch()["size"] = 2
        lib.shared().update(size=2)
        lib.client().connect()
        found = [fq.map(lib.own, [0], workers=1)[0] for _ in range(2)]
        [(pid, folder, size)] = {each[:3] for each in found}
        assert folder != lib.scratch()["folder"] and size == 2
        assert lib.shared()["rng"].random() not in {each[3] for each in found}
        """,
        lib=LIB
        + """
        import random, sqlite3
        @functools.cache
        def scratch(): return {"folder": tempfile.mkdtemp(dir="."), "size": 1}
        @functools.cache
        def shared(): return {"rng": random.Random(), "size": 1}
        class Client:
            is_open = False
            def connect(self): self.connection, self.is_open = sqlite3.connect(":memory:"), True
        @functools.cache
        def client(): return Client()
        def own(_):
            client().is_open or client().connect()
            client().connection.execute("SELECT 1")
            return os.getpid(), scratch()["folder"], scratch()["size"], shared()["rng"].random()
        """,
    )


WARNED = """
        import re, warnings
        import lib
        def warned(task):
            with warnings.catch_warnings(record=True) as caught:
                fq.map(task, range(50), workers=1)
            return [re.search(r"result of (\\w+)", str(each.message))[1] for each in caught]
"""


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("lib.doubled(); lib.settings().rate = 1", ["doubled"]),
        ("lib.scaled(); lib.SCALE = 2", ["scaled"]),
        ("[lib.settings()][0].rate = 1", ["settings"]),
        ("lib.config('main')['old'] = lib.threading.Lock()", ["config"]),
        ("lib.parser().add_argument('--fast')", ["parser"]),
        ("[lib.config(n) for n in range(33)]; lib.config('main')['old'] = 0", ["config"]),
        ("lib.uses_all(0); lib.lazy().total, lib.lazy().find(1)", []),
        ("lib.uses_all(0); lib.SCALE = 2; lib.scaled.cache_clear(); lib.scaled()", []),
        ("lib.unused(), [lib.config('other')][0].clear()", []),
    ],
)
def test_a_warning_names_each_result_that_differs_even_so(project, change, names):
    project(
        WARNED + f"        {change}\n        assert warned(lib.uses_all) == {names}",
        lib=LIB
        + """
        import argparse
        SCALE = 1
        @functools.cache
        def scaled(): return 3 * SCALE
        @functools.cache
        def parser(): return argparse.ArgumentParser(formatter_class=lambda prog: FORMATTER(prog))
        FORMATTER = argparse.HelpFormatter
        @functools.cache
        def unused(): return os.getpid()
        class Lazy:
            def __init__(self): self.words, self._found = dict.fromkeys(set("abcdefgh")), {}
            total = functools.cached_property(lambda self: len(self.words))
            def find(self, key): return self._found.setdefault(key, 1)
        @functools.cache
        def lazy(): return Lazy()
        def uses_all(x): return task(x), scaled(), parser().prog, lazy().words, x < 0 and unused()
        """,
    )


def test_a_worker_of_a_store_warns_that_it_lacks_a_change(project):
    assert "cached result of settings() may differ" in project(
        """
        import subprocess
        import lib
        lib.settings().rate = 1
        with fq.Client("runs.db") as client:
            run = client.submit_map(lib.rate, [0])
            command = [sys.executable, "-m", "flexiq_mp", "worker", "--store", "runs.db"]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
                try:
                    print(next(line for line in worker.stderr if "cached" in line))
                    assert run.result() == [0]
                finally:
                    worker.terminate()
        """,
        lib=LIB,
    )


def test_a_client_that_tasks_set_up_for_themselves_stays_their_own(project):
    for _ in range(2):
        project(
            """
            import lib
            from support import notes
            lib.client().load("model"), lib.client().connect(), lib.huge()
            assert fq.map(lib.task, [0], run_id="r", store="runs.db") == [((1,), "secret a")]
            assert len(notes("task")) == 1
            """,
            lib="""
            import fractions, functools, sqlite3, time
            from support import note
            class Client:
                state = None
                def load(self, path):
                    self.loaded_at, self.state = time.time(), "open"
                    self.connection = sqlite3.connect(":memory:")
                def connect(self): self.connected_at = time.time()
                def get_secret_value(self, name): return "secret " + name
            @functools.cache
            def client(): return Client()
            @functools.cache
            def huge(): return fractions.Fraction(10**5000)
            def task(_):
                note("task"), huge(), client().state or client().load("model")
                found = client().connection.execute("SELECT 1").fetchone()
                return found, client().get_secret_value("a")
            """,
        )


def test_an_initializers_change_wins(project):
    project(
        """
        import warnings
        import lib
        def prepare(): lib.settings().rate = 9
        lib.settings().rate = 1
        with fq.Executor(workers=1, initializer=prepare) as executor:
            for lib.settings().rate in 1, 1, 2:
                with warnings.catch_warnings(record=True) as caught:
                    assert fq.map(lib.rate, [0], executor=executor) == [9]
                assert not caught
        """,
        lib=LIB,
    )


def test_the_values_decide_a_rerun_and_are_not_stored(project):
    project(
        """
        import lib
        def run(): return fq.map(lib.task, [0], run_id="r", store="runs.db", workers=1)
        fq.map(lib.task, [0], run_id="unchanged", store="runs.db", workers=1)
        lib.account()["limit"], lib.account()["url"] = 2, "db://" + "hunter" * 2
        assert run() == [(2, 17)]
        lib.account()["token"] = "rotated"
        assert run() == [(2, 17)]
        lib.account()["limit"] = 3
        assert "account() changed" in refusal(run)
        again = lambda: fq.map(lib.task, [0], run_id="unchanged", store="runs.db", workers=1)
        assert "account() is new" in refusal(again)
        """,
        lib="""
        import functools
        @functools.cache
        def account(): return {"url": "", "token": "fetched" * 2, "limit": 1}
        def task(_): return account()["limit"], len(account()["url"])
        """,
    )
    stored = b"".join(path.read_bytes() for path in Path().glob("runs.db*") if path.is_file())
    assert b"account" in stored
    assert b"hunterhunter" not in stored
    assert b"fetchedfetched" not in stored


CONFIG = """
        import functools, os, pathlib
        from support import note
        @functools.cache
        def config():
            note("config")
            return pathlib.Path("config.txt").read_text()
        @functools.cache
        def shouted(): return config().upper()
        def task(_): return config(), shouted()
        def reload(): config.cache_clear()
"""


@pytest.mark.parametrize("clear", ["lib.config.cache_clear()", "lib.reload()"])
def test_workers_clear_a_cache_that_the_script_clears(project, clear):
    project(
        f"""
        import lib
        for text in "abc":
            lib.pathlib.Path("config.txt").write_text(text)
            {clear}
            assert fq.map(lib.task, [0], workers=1) == [(text, text.upper())]
        """,
        lib=CONFIG,
    )


def test_a_notebooks_cell_clears_a_cache_once_each_time_that_it_runs(project):
    pytest.importorskip("IPython")
    project(
        """
        from IPython import InteractiveShell
        from support import notes
        shell = InteractiveShell.instance()
        def run(cell): shell.run_cell(cell, store_history=True).raise_error()
        run("import lib, flexiq_mp as fq")
        for count, text in enumerate("abc", 1):
            run(f"lib.pathlib.Path('config.txt').write_text({text!r})")
            if count > 1:
                run("lib.config.cache" + "_clear()")
            for _ in range(2):
                run(f"assert fq.map(lib.task, [0], workers=1) == [({text!r}, {text.upper()!r})]")
            assert len(notes("config")) == count
        """,
        lib=CONFIG,
        env={"IPYTHONDIR": "ipython"},
    )


def test_a_secret_that_hides_its_value_is_compared_by_it(project):
    Path("site-packages").mkdir()
    Path("site-packages/pydantic.py").write_text(
        "class SecretStr:\n"
        "    def __init__(self, value): self._value = value\n"
        "    def get_secret_value(self): return self._value\n"
        "    def __repr__(self): return 'SecretStr(***)'\n"
    )
    project(
        """
        import functools
        from pydantic import SecretStr
        @functools.cache
        def settings(): return {"pin": SecretStr("one")}
        settings()["pin"] = SecretStr("two")
        same(lambda _: settings()["pin"].get_secret_value())
        """,
        env={"PYTHONPATH": "site-packages"},
    )


STRICT = """
        import warnings
        import lib
        warnings.showwarning = lambda message, *_: os._exit(print(message, flush=True) or 1)
"""


@pytest.mark.parametrize("size", [None, 2])
def test_a_call_leaves_the_callers_cache_as_it_was(project, size):
    project(
        STRICT
        + """
        lib.task(0), lib.look_up("a", lib.MISSING)
        before = lib.look_up.cache_info()
        assert fq.map(lib.task, [0], workers=1) == [[["a"], ["b"]]]
        assert lib.look_up.cache_info() == before
        lib.look_up("b", default=None).append("c")
        assert fq.map(lib.task, [0], workers=1) == [[["a"], ["b", "c"]]]
        """,
        lib=f"""
        import functools
        MISSING = object()
        @functools.lru_cache({size})
        def look_up(key, default): return [key]
        def task(_): return [look_up("a", MISSING), look_up("b", default=None)]
        """,
    )


@pytest.mark.parametrize(
    "steps",
    [
        "total = lib.fib(60); total += 1; same(lib.fib)",
        "same(lib.mode); same(lib.mode)",
        "lib.counts()['other']; same(lambda x: lib.counts()[x])",
        "lib.double.of(1); same(lambda x: lib.triple.of(x))",
    ],
)
def test_equal_results_give_no_warning(project, steps):
    project(
        STRICT + f"        {steps}",
        lib="""
        import collections, enum, functools
        @functools.cache
        def counts(): return collections.defaultdict(int, a=1)
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Mode(enum.Enum): FAST = object()
        @functools.cache
        def mode(_): return Mode.FAST
        class Scale:
            def __init__(self, factor): self._factor = factor
            @functools.cache
            def of(self, x): return self._factor * x
        double, triple = Scale(2), Scale(3)
        """,
    )


def test_a_result_for_a_modules_object_goes_with_that_object(project):
    project(
        """
        import lib
        for factor in 2, 3:
            lib.model = lib.Model(factor)
            same(lib.task)
        """,
        lib="""
        import functools
        class Model:
            def __init__(self, factor): self.factor = factor
        model = Model(1)
        @functools.cache
        def predict(chosen, x): return chosen.factor * x
        def task(x): return predict(model, x)
        """,
    )


def test_a_cache_that_has_grown_allows_a_rerun(project):
    project(
        """
        import lib
        def run(): return same(lib.task, run_id="r", store="runs.db")
        lib.row(7)
        assert run() == run()
        lib.reset(7)
        assert "changed" in refusal(run)
        """,
        lib="""
        import functools
        @functools.cache
        def row(n): return {"n": n}
        def reset(n): row(n)["n"] = 0
        def task(x): return row(x)["n"]
        """,
    )


@pytest.mark.parametrize(
    "change", ["lib.options().rate = 2", "lib.options().tags.append(2)", "lib.options()['n'] = 2"]
)
def test_a_change_through_a_property_or_a_hook(project, change):
    project(
        STRICT + f"        {change}\n        same(lib.task)",
        lib="""
        import functools, threading
        class Options:
            def __init__(self):
                self._rate, self._tags, self._items, self._lock = 1, [], {}, threading.Lock()
            tags = property(lambda self: self._tags)
            @property
            def rate(self): return self._rate
            @rate.setter
            def rate(self, rate):
                with self._lock:
                    self._rate = rate
            def __setitem__(self, key, value): self._items[key] = value
        @functools.cache
        def options(): return Options()
        def task(_): return options().rate, options().tags, options()._items
        """,
    )


EFFECTS = """
        import functools, sqlite3
        from support import note
        PLUGINS, CONFIG, RATE, CONNECTION, IS_OPEN, LOG = [], {}, None, None, False, []
        def register(name): PLUGINS.append(name)
        @functools.cache
        def load(name): register(name)
        @functools.cache
        def set_up():
            global RATE
            RATE = 1
        @functools.cache
        def config():
            CONFIG.update(size=1)
            return CONFIG
        @functools.cache
        def connect():
            global CONNECTION, IS_OPEN
            CONNECTION, IS_OPEN = sqlite3.connect(":memory:"), True
        @functools.cache
        def logged(x): LOG.append(note("logged"))
        def task(x):
            load("a"), set_up(), connect(), x < 0 and logged(x)
            return len(PLUGINS), RATE, config(), IS_OPEN, CONNECTION.execute("SELECT 1").fetchone()
"""


@pytest.mark.parametrize(
    "change",
    [
        "lib.load('a'), lib.load('b')",
        "lib.load('a'); lib.register(lambda: None)",
        "lib.set_up(); lib.RATE = 5",
        "lib.config(); lib.CONFIG['size'] = 5",
        "lib.connect()",
        "same(lib.task); lib.register('b'); lib.RATE = 5",
        "fq.map(lib.task, [0], workers=1); lib.RATE = 5",
    ],
)
def test_a_cached_function_changes_a_variable_only_once(project, change):
    project(STRICT + f"        {change}\n        same(lib.task), same(lib.task)", lib=EFFECTS)


def test_a_side_effect_that_no_task_reads_costs_no_call(project):
    project(
        """
        import lib
        from support import notes
        lib.logged(1)
        same(lib.task)
        assert len(notes("logged")) == 1
        """,
        lib=EFFECTS,
    )


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("lib.model().tune(3)", ["model"]),
        ("lib.np.copyto(lib.weights()[0], 2)", ["weights"]),
        ("lib.weights()[1][:, 1].__iadd__(1)", ["weights"]),
        ("lib.model().forget(), lib.task(0), lib.model().warm_up()", []),
    ],
)
def test_a_warning_covers_arrays_and_private_attributes(project, change, names):
    project(
        WARNED + f"        {change}\n        assert warned(lib.task) == {names}",
        lib="""
        import functools, time
        import numpy as np
        class Model:
            def __init__(self): self._factor, self._calls, self._born = 1, 0, time.time()
            def tune(self, factor): self._factor = factor
            def forget(self): self._calls = 0
            def warm_up(self): self._warmed = time.time()
            def predict(self, x):
                self._calls += 1
                return x * self._factor, self._born > 0
        @functools.cache
        def model(): return Model()
        @functools.cache
        def weights():
            return np.zeros(5), np.zeros((8192, 4)), np.array([object()]), np.empty((3, 0))
        def task(x): return model().predict(x), weights()[0].sum()
        """,
    )


def test_a_worker_of_a_store_does_not_repeat_a_side_effect(project):
    project(
        """
        import subprocess
        import lib
        lib.set_up()
        lib.RATE = 5
        with fq.Client("runs.db") as client:
            run = client.submit_map(lib.task, [0])
            command = [sys.executable, "-m", "flexiq_mp", "worker", "--store", "runs.db"]
            with subprocess.Popen(command) as worker:
                try:
                    assert run.result() == [lib.task(0)]
                finally:
                    worker.terminate()
        """,
        lib=EFFECTS,
    )


def test_a_generator_that_a_cached_function_has_set_gives_each_item_a_stream(project):
    project(
        """
        import lib
        lib.set_up()
        assert lib.random.Random(0).random() not in fq.map(lib.task, range(3), workers=1)
        """,
        lib="""
        import functools, random
        GENERATOR = None
        @functools.cache
        def set_up():
            global GENERATOR
            GENERATOR = random.Random(0)
        def task(_): return set_up() or GENERATOR.random()
        """,
    )


def test_a_worker_repeats_only_the_calls_that_its_tasks_make(project):
    project(
        """
        import lib
        from support import notes
        for n in range(5):
            lib.load(n)
        same(lib.task), same(lib.task)
        assert len(notes("load")) == 5 + 1
        """,
        lib="""
        import functools
        from support import note
        LOADED = []
        def timed(function):
            @functools.wraps(function)
            def wrapper(*args): return function(*args)
            return wrapper
        @functools.cache
        @timed
        def load(n, *, times=1): LOADED.extend([n] * times), note("load")
        def task(_): return load(0), len(LOADED)
        """,
    )


def test_a_repeated_call_pickles_only_the_entry_that_it_replaces(project):
    project(
        """
        import lib
        from support import notes
        for n in range(8):
            lib.load(n)
        same(lib.task, [0])
        assert len(notes("pickled")) <= 8 * 4
        """,
        lib="""
        import functools
        import numpy as np
        from support import note
        MODELS, TOTALS = {}, {"loads": np.zeros(1)}
        class Model:
            def __getstate__(self): note("pickled")
        @functools.cache
        def load(n):
            TOTALS["loads"][0] += 1
            MODELS[n] = Model()
            return MODELS[n]
        def task(_): return [load(n) is MODELS[n] for n in range(8)], TOTALS["loads"][0]
        """,
    )


def test_a_large_cache_is_not_copied_for_a_call(project):
    project(
        """
        import tracemalloc
        import lib
        same(lib.task)
        for n in range(200_000):
            lib.square(n)
        tracemalloc.start()
        same(lib.task)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
        """,
        lib="""
        import functools
        @functools.lru_cache(1_000_000)
        def square(n): return n * n
        def task(x): return square(x)
        """,
    )


def test_a_repeated_call_follows_the_initializer(project):
    project(
        """
        import lib
        lib.load()
        assert fq.map(lib.task, [0], workers=1, initializer=lib.start) == [("gpu", 1)]
        """,
        lib="""
        import functools
        DEVICE, LOADED = "cpu", []
        def start():
            global DEVICE
            DEVICE = "gpu"
        @functools.cache
        def load(): return LOADED.append(1) or DEVICE
        def task(_): return load(), len(LOADED)
        """,
    )


def test_a_restored_variable_keeps_its_other_names(project):
    project(
        "import lib; lib.load(); same(lib.task)",
        lib="""
        import collections, functools
        COUNTS, CONFIG = collections.Counter(), {"db": {"n": 0}}
        ALIAS, DB = COUNTS, CONFIG["db"]
        @functools.cache
        def load():
            COUNTS["loads"] += 1
            CONFIG["db"]["n"] += 1
        def task(_):
            load()
            return ALIAS is COUNTS, DB is CONFIG["db"], ALIAS["loads"], DB["n"]
        """,
    )


@pytest.mark.parametrize(
    ("size", "steps"),
    [
        (1, "use('b'), use('a')"),
        (None, "use('b'), use('a')"),
        (None, "use('b'), use.cache_clear(), use('a')"),
        (None, "deep(400)"),
    ],
)
def test_a_call_has_its_effect_only_if_the_callers_cache_would_lack_it(project, size, steps):
    project(
        "import lib; lib.use('a'), lib.deep(2); same(lib.task, [0])",
        lib=f"""
        import functools
        USED = []
        @functools.lru_cache({size})
        def use(name): USED.append(name)
        @functools.cache
        def deep(n): return USED.append(n) or (n and deep(n - 1))
        def task(_):
            {steps}
            return USED
        """,
    )


@pytest.mark.parametrize(
    "effect",
    ["NAMES.append(1)", "global COUNT; COUNT += 1", "Stats.loads += 1", "lib.LOG.append(1)"],
)
def test_a_scripts_cached_function_changes_a_variable_only_once(project, effect):
    project(
        STRICT
        + f"""
        import functools
        NAMES, COUNT = [], 0
        class Stats: loads = 0
        @functools.cache
        def load(): {effect}
        def task(_): return load(), NAMES, COUNT, Stats.loads, lib.LOG
        load()
        same(task), same(task)
        with fq.Executor(workers=1) as executor:
            assert executor.submit(task, 0).result() == task(0)
        """,
        lib="LOG = []",
    )


def test_the_last_digits_of_an_array_give_no_warning(project):
    project(
        STRICT + "        lib.ERROR.append(1); lib.basis(); lib.ERROR.clear(); same(lib.task)",
        lib="""
        import functools
        import numpy as np
        ERROR = []
        @functools.cache
        def basis():
            exact = np.append(np.linspace(1, 2, 999), [np.nan, np.inf])
            return np.nextafter(exact, np.inf) if ERROR else exact
        def task(x): return round(basis()[x], 6)
        """,
    )


def test_a_worker_keeps_the_connection_that_a_scripts_cached_function_makes(project):
    project(
        """
        import functools, sqlite3
        from lib import service
        @functools.cache
        def connect(): service.connection = sqlite3.connect(":memory:")
        def task(_): return connect() or service.connection.execute("SELECT 1").fetchone()
        connect()
        same(task)
        """,
        lib="""
        class Service:
            def __init__(self): self.connection = None
        service = Service()
        """,
    )


def test_a_decorator_under_a_cache_changes_a_variable_only_once(project):
    project(
        "import lib; lib.load(); same(lib.task)",
        lib="""
        import functools
        CALLS = []
        def counted(function):
            @functools.wraps(function)
            def wrapper(): return CALLS.append(1) or function()
            return wrapper
        @functools.cache
        @counted
        def load(): return 1
        def task(_): return load(), len(CALLS)
        """,
    )
