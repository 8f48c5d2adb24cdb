"""The user's own modules run as the caller has them."""

import subprocess
import sys
from pathlib import Path

from support import MAX_SCRIPT_SECONDS

import flexiq_mp as fq


def command(*words, **options):
    line = [sys.executable, "-m", "flexiq_mp", *words]
    return subprocess.run(
        line, capture_output=True, text=True, timeout=MAX_SCRIPT_SECONDS, **options
    )


def test_variables_wherever_they_lie(project):
    project(
        """
        import lib, threading
        from shop import prices
        same(lib.everything)
        lib.RATE, lib.Model.weight, lib.CONFIG.depth, lib.MIXED["size"] = 2, 3, 4, 5
        lib.POOL.size, lib.LOCAL.name, prices.TABLE["tea"] = 6, "seven", 8
        lib.remember("nine"); lib.with_default.__defaults__[0].append(10); lib.tagged.tag = 11
        lib.REQUEST.set(12); del lib.MIXED["gone"]
        same(lib.everything)
        same(lambda name: getattr(lib, name), ["RATE"])
        same(lambda model: model.scale(), [lib.Model()])
        same(lambda module: module.TABLE, [prices])
        def late(_):
            from shop.prices import TABLE
            return TABLE
        prices.TABLE = {"tea": 13}
        same(late)
        import importlib
        prices.TABLE = {"tea": 14}
        same(lambda name: importlib.import_module(name).TABLE, ["shop.prices"])
        """,
        lib="""
        import contextvars, threading
        import shop.prices
        RATE = 1
        MIXED = {"size": 1, "gone": 1, "lock": threading.Lock()}
        LOCAL, REQUEST = threading.local(), contextvars.ContextVar("request", default=0)
        class Model:
            weight = 1
            def scale(self): return self.weight * RATE
        class Config: depth = 1
        class Pool:
            def __init__(self): self.lock, self.size = threading.Lock(), 1
        CONFIG, POOL = Config(), Pool()
        def memory():
            seen = []
            def remember(word): seen.append(word)
            return remember, lambda: list(seen)
        remember, recall = memory()
        def with_default(seen=[]): return list(seen)
        def tagged(): return getattr(tagged, "tag", None)
        def everything(_):
            with MIXED["lock"], POOL.lock:
                return (
                    Model().scale(), CONFIG.depth, MIXED["size"], sorted(MIXED), POOL.size,
                    getattr(LOCAL, "name", None), dict(shop.prices.TABLE), recall(), with_default(),
                    tagged(), REQUEST.get(),
                )
        """,
        shop____init__="",
        shop__prices="TABLE = {}",
    )


def test_patches_and_registrations_come_and_go(project):
    project(
        """
        import functools, math, lib, plugin
        from unittest import mock
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args): return 2 * function(*args)
            return wrapper
        class Mine(lib.Rule): pass
        plain = same(lib.report)
        patches = [
            mock.patch.object(lib, "helper", lambda x: -x),
            mock.patch.object(lib, "helper", math.sqrt),
            mock.patch.object(lib, "helper", doubled(lib.helper)),
            mock.patch.object(lib, "helper", lib.tripled(lib.helper)),
            mock.patch.object(lib.Rule, "apply", lambda self, x: "patched"),
            mock.patch.object(lib.Rule, "size", property(lambda self: 9)),
            mock.patch.dict(lib.HANDLERS, mine=Mine),
        ]
        for patch in patches:
            with patch:
                assert same(lib.report) != plain, patch
            assert same(lib.report) == plain, patch
        lib.show.register(int, lambda x: "whole")
        assert same(lib.report) != plain
        same(lambda _: sorted({each.__name__ for each in lib.Rule.__subclasses__()}))
        """,
        lib="""
        import functools
        HANDLERS = {}
        def helper(x): return x
        def tripled(function):
            return functools.wraps(function)(lambda x: 3 * function(x))
        @functools.singledispatch
        def show(x): return "other"
        class Rule:
            def apply(self, x): return x
            @property
            def size(self): return 1
        def report(x):
            made = {name: make().apply(x) for name, make in HANDLERS.items()}
            return helper(x), Rule().apply(x), Rule().size, show(x), made
        """,
        plugin="import lib\nclass Theirs(lib.Rule): pass\nlib.HANDLERS['theirs'] = Theirs",
    )


def test_identity_is_kept(project):
    project(
        """
        import dataclasses, functools, graph
        from graph import LOCK, METRE, MISSING
        same(lambda key: graph.find(key) is MISSING, ["a", "z"])
        same(graph.is_metre, [METRE, graph.Unit("m")])
        assert list(fq.imap(graph.is_metre, iter([METRE] * 3), workers=1)) == [True] * 3
        assert fq.map(graph.find, "zzz", workers=1) == [MISSING] * 3
        assert fq.map(lambda _: METRE, "zzz", workers=1) == [METRE] * 3
        same(lambda marker: marker is functools._NOT_FOUND, [functools._NOT_FOUND])
        same(lambda _: LOCK.locked())
        graph.load(["a", "b"])
        same(lambda name: graph.INDEX[name] in graph.NODES, ["a"])
        (renamed,) = fq.map(lambda unit: setattr(unit, "name", "km") or unit, [METRE], workers=1)
        assert (renamed.name, METRE.name) == ("km", "m")
        """,
        graph="""
        import threading
        class Unit:
            def __init__(self, name): self.name = name
        MISSING, METRE, LOCK, NODES, INDEX = object(), Unit("m"), threading.Lock(), [], {}
        def find(key, default=MISSING): return {"a": 1}.get(key, default)
        def is_metre(unit): return unit is METRE
        def load(names):
            NODES.extend(map(Unit, names))
            INDEX.update(zip(names, NODES))
        """,
    )


def test_what_a_worker_loads_or_connects_stays_its_own(project):
    project(
        """
        import lib
        from support import notes
        for lib.RATE in (1, 2, 3):
            assert fq.map(lib.predict, [1], workers=1) == [lib.RATE]
        assert len(notes("loads")) == 1
        assert lib.query(0) == lib.STORE.query() == lib.client().query() == 1
        same(lib.query); same(lambda _: lib.STORE.query()); same(lambda _: lib.client().query())
        with fq.Executor(workers=1, initializer=lib.prepare) as executor:
            assert fq.map(abs, [0], executor=executor) == [0]
            for lib.RATE in (4, 5):
                (seen,) = fq.map(lib.prepared, [0], executor=executor)
                assert seen == ("ready", {"a": 1}, lib.RATE)
        """,
        lib="""
        import sqlite3
        from support import note
        RATE, IS_OPEN, TABLE = 0, False, {}
        MODEL = CONNECTION = CLIENT = STATE = None
        def predict(x):
            global MODEL
            MODEL = MODEL or note("loads")
            return x * RATE
        def query(_):
            global IS_OPEN, CONNECTION
            if not IS_OPEN:
                IS_OPEN, CONNECTION = True, sqlite3.connect(":memory:")
            return CONNECTION.execute("SELECT 1").fetchone()[0]
        class Store:
            def __init__(self): self.is_open, self.connection = False, None
            def query(self):
                if not self.is_open:
                    self.is_open, self.connection = True, sqlite3.connect(":memory:")
                return self.connection.execute("SELECT 1").fetchone()[0]
        STORE = Store()
        def client():
            global CLIENT
            CLIENT = CLIENT or Store()
            return CLIENT
        def prepare():
            global STATE
            STATE = "ready"
            TABLE["a"] = 1
        def prepared(_): return STATE, TABLE, RATE
        """,
    )


def test_modules_that_cannot_be_imported_by_name(project):
    project(
        """
        import importlib.util, types
        spec = importlib.util.spec_from_file_location("by_path", "plugins/rules.py")
        sys.modules["by_path"] = by_path = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(by_path)
        sys.modules["made"] = made = types.ModuleType("made")
        exec(open("plugins/rules.py").read(), vars(made))
        sys.path.insert(0, "plugins"); import rules; del sys.path[0]
        for module in (by_path, made, rules):
            module.BONUS = 5
            same(module.score); same(lambda n: module.Scorer().run(n))
        """,
        plugins__rules="""
        BONUS = 1
        def score(n): return n + BONUS
        class Scorer:
            def run(self, n): return score(n)
        """,
    )


def test_an_edit_without_a_reload_never_runs(project):
    project(
        """
        import importlib, pathlib, used, unused, shifted
        def edit(name, text): pathlib.Path(name + ".py").write_text(text)
        same(used.f)
        edit("used", "def f(x): return 'edited'")
        with fq.Executor(workers=1) as fresh:
            assert fq.map(used.f, [1], executor=fresh) == ["old"]
        edit("unused", "def f(x): return 'edited'")
        assert "unused.py was edited" in refusal(lambda: fq.map(unused.f, [1]))
        edit("shifted", "K = 2\\ndef new(): pass\\ndef f(x, k=2): return K, k")
        assert same(shifted.f) == [(1, 1)] * 2
        for module in (used, unused):
            assert same(importlib.reload(module).f) == ["edited"] * 2
        """,
        used="def f(x): return 'old'",
        unused="def f(x): return 'old'",
        shifted="K = 1\ndef f(x, k=1): return K, k",
    )


def test_an_edit_during_a_run_misses_even_a_module_that_is_imported_late(project):
    project(
        """
        def task(_):
            import late
            open("deeper.py", "w").write("WORD = 'edited'")
            return late.word()
        with fq.Executor(workers=1, max_tasks_per_child=1) as executor:
            assert fq.map(task, range(2), executor=executor) == ["old"] * 2
        """,
        late="def word():\n    import deeper\n    return deeper.WORD",
        deeper="WORD = 'old'",
    )


def test_a_module_that_is_imported_late_counts_in_the_fingerprint(project):
    script = """
        def task(_):
            import rates
            return rates.RATE
        if sys.argv[1:]:
            import rates
            rates.RATE = int(sys.argv[1])
        try:
            print(*fq.map(task, [0], run_id="r"))
        except fq.RunMismatchError as error:
            print(error)
    """
    assert project(script, rates="RATE = 1") == project(script, 1) == project(script) == "1"
    assert "value rates.RATE changed" in project(script, 2)


SUBMIT = """
    import decimal, lib
    decimal.getcontext().prec = 3
    lib.RATE, lib.CONFIG["size"] = 2, 5
    fq.Client().submit_map(lib.look, [0], run_id="job")
    lib.COPY = os.environ["SHOP_TOKEN"]
    same(lambda _: (lib.look(0), lib.COPY))
"""
LIB = """
    import decimal, os
    RATE, COPY, TOKEN = 1, None, os.environ["SHOP_TOKEN"]
    CONFIG = {"size": 1, "url": f"db://me:{TOKEN}@host"}
    def look(_): return str(decimal.Decimal(RATE) / 3), TOKEN, CONFIG
"""


def test_a_worker_runs_what_was_submitted_and_no_secret_is_stored(project, monkeypatch):
    project(SUBMIT, env={"SHOP_TOKEN": "s3cret-of-the-caller"}, lib=LIB)
    assert not any(b"s3cret" in path.read_bytes() for path in Path(".flexiq_mp").glob("*.db*"))
    Path("lib.py").write_text("def look(_): return 'edited'")
    monkeypatch.setenv("SHOP_TOKEN", "the-workers")
    assert command("worker", "--drain", "--workers", "1").returncode == 0
    with fq.Client() as client:
        config = {"size": 5, "url": "db://me:the-workers@host"}
        assert client.run("job").result() == [("0.667", "the-workers", config)]


def test_a_resume_takes_an_edit_and_keeps_what_the_script_set(project):
    lib = "BASE = {}\nSHARE = BASE * 2\nUNIT = ''\ndef split(n): return f'{{n / SHARE}} {{UNIT}}'"
    script = """
        import lib
        lib.UNIT = "kg"
        fq.map(lib.split, [8], run_id="job", on_error="collect")
    """
    project(script, lib=lib.format(0))
    Path("lib.py").write_text(lib.format(2))
    assert command("resume", "job", "--workers", "1").returncode == 0
    with fq.Client() as client:
        assert client.run("job").result() == ["2.0 kg"]


def test_a_future_sees_variables_and_settings_as_they_are_at_submit(project):
    project(
        """
        import decimal, lib
        from pathlib import Path
        futures, expected = [], []
        with fq.Executor(workers=1) as executor:
            executor.submit(__import__("support").wait_for_file, os.path.abspath("go"))
            for n in range(1, 60):
                lib.RATE = lib.TABLE["n"] = n
                if n % 20 == 0:
                    decimal.getcontext().prec = n
                if n == 50:
                    os.environ["MODE"] = "late"
                futures.append(executor.submit(lib.look))
                expected.append(lib.look())
            Path("go").touch()
            assert [future.result() for future in futures] == expected
            lib.RATE = 1
            assert fq.map(lambda _: lib.look(), [0], executor=executor) == [lib.look()]
        """,
        lib="""
        import decimal, os
        RATE, TABLE = 0, {}
        def look(): return decimal.Decimal(RATE) / 7, dict(TABLE), os.getenv("MODE")
        """,
    )


def test_a_modules_generator_gives_each_item_its_own_draws(project):
    project(
        """
        import noise
        drawn = [x for _ in range(2) for x in fq.map(noise.draw, range(20), workers=2)]
        with fq.Executor(workers=2) as executor:
            futures = [executor.submit(noise.draw, n) for n in range(20)]
        assert len({*drawn, *(future.result() for future in futures)}) == 60
        assert fq.map(noise.draw, [0], run_id="r") == fq.map(noise.draw, [0], run_id="r")
        """,
        noise="import random\nRNG = random.Random(0)\ndef draw(_): return RNG.random()",
    )
