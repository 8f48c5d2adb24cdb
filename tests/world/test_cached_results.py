"""Changes that the caller makes to what a cached function returned."""

from pathlib import Path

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


def test_workers_compute_only_what_they_need_and_keep_it(project):
    project(
        """
        import lib
        from support import notes
        def pids(task): return {fq.map(task, [0], workers=1)[0][0] for _ in range(3)}
        lib.settings()
        assert len(pids(lambda x: (os.getpid(), lib.rate(x)))) == 1
        assert len(notes("settings")) == 2
        lib.look_up("Paris")
        assert len(pids(lambda x: (os.getpid(), lib.look_up(x)))) == 1
        assert len(notes("look_up")) == 2
        lib.settings().rate = 1
        assert len(pids(lambda x: (os.getpid(), lib.rate(x)))) == 1
        """,
        lib=LIB
        + """
        @functools.cache
        def look_up(city): return {"city": city, "noted": note("look_up") and 0}
        """,
    )


def test_what_each_process_makes_anew_stays_its_own(project):
    project(
        """
        import warnings
        import lib
        lib.scratch()["size"], lib.client().port = 2, 0
        with warnings.catch_warnings(record=True) as caught:
            [(pid, scratch, port)] = fq.map(lib.own, [0], workers=1)
        assert scratch["folder"] != lib.scratch()["folder"]
        assert (scratch["pid"], scratch["size"], port) == (pid, 2, pid)
        [warning] = caught
        assert "cached result of scratch() differs" in str(warning.message)
        """,
        lib=LIB
        + """
        @functools.cache
        def scratch(): return {"folder": tempfile.mkdtemp(dir="."), "pid": os.getpid(), "size": 1}
        class Client:
            def __init__(self): self.lock, self.port = threading.Lock(), os.getpid()
        @functools.cache
        def client(): return Client()
        def own(_): return os.getpid(), scratch(), client().port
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
        lib.account()["limit"], lib.account()["url"] = 2, "db://" + "hunter" * 2
        assert run() == [(2, 17)]
        lib.account()["token"] = "rotated"
        assert run() == [(2, 17)]
        lib.account()["limit"] = 3
        assert "account() changed" in refusal(run)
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
