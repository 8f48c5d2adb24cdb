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
    ],
)
def test_each_way_to_make_a_change(project, change):
    project(
        f"""
        import lib
        before = fq.map(lib.everything, [0], workers=1)
        {change}
        assert same(lib.everything, [0]) != before
        """,
        lib=LIB
        + """
        import argparse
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
        def everything(_):
            return settings(), typed("a", size=1)["size"], Holder.options(), parser().prog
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


def test_other_entries_stay_the_workers_own(project):
    project(
        """
        import warnings
        import lib
        lib.scratch()["size"] = 2
        with warnings.catch_warnings(record=True) as caught:
            pids = set()
            for _ in range(2):
                [(pid, folder, size)] = fq.map(lib.own, [0], workers=1)
                assert folder != lib.scratch()["folder"] and size == 2
                pids.add(pid)
            assert len(pids) == 1 and not caught
            lib.scratch()["size"] = lib.threading.Lock()
            fq.map(lib.own, [0], workers=1)
        [warning] = caught
        assert "cached result of scratch() cannot be copied" in str(warning.message)
        """,
        lib=LIB
        + """
        @functools.cache
        def scratch(): return {"folder": tempfile.mkdtemp(dir="."), "size": 1}
        def own(_): return os.getpid(), scratch()["folder"], scratch()["size"]
        """,
    )


def test_an_initializers_change_wins(project):
    project(
        """
        import lib
        def prepare(): lib.settings().rate = 9
        lib.settings().rate = 1
        with fq.Executor(workers=1, initializer=prepare) as executor:
            for lib.settings().rate in 1, 1, 2:
                assert fq.map(lib.rate, [0], executor=executor) == [9]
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
