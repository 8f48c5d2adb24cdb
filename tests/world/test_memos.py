"""What tasks have kept in a module's variables, once the caller changes what it came from."""

import pytest

FILLERS = {
    "global": """
        def task(_):
            global MODEL
            if MODEL is None:
                MODEL = load()
            return MODEL
    """,
    "or": """
        def task(_):
            global MODEL
            MODEL = MODEL or load()
            return MODEL
    """,
    "early return": """
        def task(_):
            global MODEL
            if MODEL is not None:
                return MODEL
            MODEL = []
            MODEL.append(PATH)
            return MODEL
    """,
    "loader": """
        def fill():
            global MODEL
            MODEL = [] if __debug__ and IS_LOADED is not None else [0]
            MODEL.append(PATH)
        def task(_):
            MODEL is None and fill()
            return MODEL
    """,
    "argument": """
        def get(path):
            global MODEL
            if MODEL is None:
                MODEL = path
            return MODEL
        def task(_): return get(PATH)
    """,
    "local": """
        def task(_):
            global MODEL
            stem = PATH
            name = stem + ".bin"
            if MODEL is None:
                MODEL = name
            return MODEL
    """,
    "two steps": """
        def task(_):
            global MODEL
            if MODEL is None:
                MODEL = Holder()
            if not MODEL.own:
                MODEL.__init__(load())
            return MODEL.own
    """,
    "flag": """
        def task(_):
            global IS_LOADED, MODEL
            if not IS_LOADED:
                IS_LOADED, MODEL = True, load()
            return MODEL
    """,
    "class": """
        def task(_):
            Holder.shared = Holder.shared or load()
            return Holder.shared
    """,
    "object": """
        def task(_):
            HOLDER.own = HOLDER.own or load()
            return HOLDER.own
    """,
    "entry": """
        def task(_):
            STATE["model"] = STATE["model"] or load()
            return STATE["model"]
    """,
    "entry beside a lock": """
        def task(_):
            with LOCKED["lock"]:
                LOCKED["model"] = LOCKED["model"] or load()
            return LOCKED["model"]
    """,
    "list": """
        def task(_):
            ROWS or ROWS.append(load())
            return ROWS[0]
    """,
    "setdefault": """
        def task(_): return EMPTY.setdefault("model", load())
    """,
    "late import": """
        def task(_):
            global MODEL
            if MODEL is None:
                import late
                MODEL = late.wrap(PATH)
            return MODEL
    """,
}
LIB = """
        import os, threading
        PATH, MODEL, IS_LOADED, ROWS = "", None, False, []
        STATE, LOCKED = {"model": None}, {"model": None, "lock": threading.Lock()}
        EMPTY = {}
        class Holder:
            shared = None
            def __init__(self, own=None): self.own = own
        HOLDER = Holder()
        def load(): return PATH + os.getenv("FLAVOR", "")
        def path(_): return PATH
        def reset():
            vars(HOLDER)["own"] = Holder.shared = STATE["model"] = LOCKED["model"] = None
            globals().update(MODEL=None, IS_LOADED=False)
            ROWS.clear(), EMPTY.clear()
"""
LATE = "def wrap(path): return [path]"


@pytest.mark.parametrize("filler", FILLERS)
def test_a_memo_follows_what_it_was_computed_from(project, filler):
    project(
        """
        import lib
        def check(call):
            lib.reset()
            got = call()
            assert got == lib.task(0), (lib.PATH, got)
            lib.reset()
        for lib.PATH in "ab":
            check(lambda: fq.map(lib.task, [0], workers=1)[0])
        lib.PATH = "c"
        same(lib.path)  # The change comes with a call that does not reach the memo.
        check(lambda: fq.map(lib.task, [0], workers=1)[0])
        os.environ["FLAVOR"] = "sweet"
        check(lambda: fq.map(lib.task, [0], workers=1)[0])
        with fq.Executor(workers=1) as executor:
            for lib.PATH in map(str, range(12)):  # Soon each future brings the value.
                check(lambda: executor.submit(lib.task, 0).result())
        """,
        lib=LIB + FILLERS[filler],
        late=LATE,
    )


def test_a_memo_stays_while_nothing_that_it_needs_changes(project):
    project(
        """
        import lib
        from support import notes
        for lib.RATE in (1, 2, 3):
            assert fq.map(lib.predict, [1], workers=1) == [lib.RATE]
        lib.HOOK, os.environ["UNRELATED"] = lambda x: x, "1"
        for _ in range(3):
            fq.map(lib.draw, [1], workers=1)
            fq.map(lib.predict, [1], workers=1)
        assert (len(notes("models")), len(notes("tables"))) == (1, 1)
        """,
        lib="""
        import random
        from support import note
        RATE, PATH, MODEL, TABLES, HISTORY, RNG = 0, "models", None, {}, [], random.Random(1)
        HOOK = None
        class Model:
            def __init__(self, device): note(PATH)
            def predict(self, x): return x * RATE
        def get(device):
            global MODEL
            if MODEL is None:
                MODEL = Model(device)
            return MODEL
        def describe():
            if MODEL is None:
                return "none"
            return MODEL, RATE
        def predict(x):
            HISTORY.append(x)
            return get("cpu").predict(x) * RATE // RATE
        def draw(x):
            if x not in TABLES:
                TABLES[x] = HOOK(x), note("tables")
            return RNG.random()
        """,
    )


def test_a_flag_stays_in_step_with_what_it_guards(project):
    project(
        """
        import lib
        for lib.WORD in "abc":
            assert fq.map(lib.task, [0], workers=1) == [([(lib.WORD,)], 5_001)]
        """,
        lib="""
        import sqlite3
        WORD, IS_READY, WORDS = "", False, list(map(str, range(5_000)))
        DATABASE = sqlite3.connect(":memory:")
        def task(_):
            global IS_READY
            if not IS_READY:
                DATABASE.execute("CREATE TABLE words AS SELECT ?", [WORD])
                WORDS.append(WORD)
                IS_READY = True
            return DATABASE.execute("SELECT * FROM words").fetchall(), len(WORDS)
        """,
    )


def test_a_memo_follows_a_patch_and_leaves_what_an_initializer_filled(project):
    project(
        """
        from unittest import mock
        import lib
        lib.PATH = "real"
        assert fq.map(lib.task, [0], workers=1) == ["real"]
        for fake in "ab":
            with mock.patch("lib.load", lambda fake=fake: fake):
                assert fq.map(lib.task, [0], workers=1) == [fake]
        assert fq.map(lib.task, [0], workers=1) == ["real"]
        with fq.Executor(workers=1, initializer=lambda: lib.task(0)) as executor:
            for lib.PATH in "ab":
                assert fq.map(lib.task, [0], executor=executor) == ["a"]
        """,
        lib=LIB + FILLERS["global"],
    )


@pytest.mark.parametrize("statement", ["import plugin", "__import__('plug' + NAME)"])
def test_what_a_tasks_import_registered_is_no_memo(project, statement):
    project(
        """
        import lib
        for lib.RATE in (1, 2, 3):
            assert fq.map(lambda _: lib.RATE, [0], workers=1) == [lib.RATE]
            assert fq.map(lib.task, [0], workers=1) == [(lib.RATE, "fast", ["own", "plugin"])]
        """,
        lib=f"""
        RATE, NAME, BACKEND, RULES = 0, "in", None, ["own"]
        def register(backend):
            global BACKEND
            BACKEND = backend
            RULES.append("plugin")
        def task(_):
            {statement}
            return RATE, BACKEND, RULES
        """,
        plugin="import lib; lib.register('fast')",
    )


GETTER = """
        def get(path="default", device=None):
            global MODEL
            if MODEL is None:
                MODEL = path
            return MODEL
        def predict(x, path="default"): return get(device=x, path=path)
        def from_item(item): return get(item["path"])
        def first(_): return get("a")
        def second(_): return get("b")
        def own_filler(_):
            global MODEL
            if MODEL is None:
                MODEL = "own"
            return MODEL
        def look_up(key, path):
            if key not in TABLE:
                TABLE[key] = key, path
            return TABLE[key]
        def by_local(key, path):
            found = TABLE.get(key)
            if found is None:
                found = TABLE[key] = path
            return found
        def by_error(key, path):
            try:
                return TABLE[key]
            except KeyError:
                TABLE[key] = path
            return TABLE[key]
        def by_default(key, path): return TABLE.setdefault(key, path)
        def over_lines(_, path):
            name = os.path.join(
                "models",
                path,
            )
            return get(name)
        def by_choice(_, path):
            if path == "a":
                name = "first"
            else:
                name = "second"
            return get(name)
        def on_one_line(_, path):
            global MODEL
            MODEL = MODEL or path
            return MODEL
        def with_options(_, **options): return get(**options)
        class Predictor:
            def __init__(self, path): self.path = path
            def __call__(self, _):
                if Holder.shared is None:
                    Holder.shared = self.path
                return Holder.shared
        TABLE = {}
"""


def test_a_memo_follows_the_arguments_that_it_was_filled_from(project):
    project(
        """
        import argparse, functools
        import lib
        from lib import get as renamed
        def closure(path): return lambda _: lib.get(path)
        def fills_it_here(_):
            if lib.MODEL is None:
                lib.MODEL = PATH
            return lib.MODEL
        def check(task, item=0, **kwargs):
            got = fq.map(task, [item], workers=1, kwargs=kwargs)
            assert got == [task(item, **kwargs)], (task, PATH, got)
            lib.reset()
            lib.TABLE.clear()
        options = argparse.Namespace()
        for call in [
            lambda: check(lambda _: lib.get(PATH)),
            lambda: check(lambda x: lib.predict(x, options.path)),
            lambda: check(lambda x: lib.get(os.environ["MODEL"])),
            lambda: check(lambda x: renamed(PATH)),
            lambda: check(lambda path: lib.get(path), PATH),
            lambda: check(closure(PATH)),
            lambda: check(fills_it_here),
            lambda: check(lib.predict, path=PATH),
            lambda: check(functools.partial(lib.on_one_line, path=PATH)),
            lambda: check(lib.with_options, path=PATH),
            lambda: check(lib.from_item, {"path": PATH}),
            lambda: check(lib.look_up, path=PATH),
            lambda: check(lib.by_local, path=PATH),
            lambda: check(lib.by_error, path=PATH),
            lambda: check(lib.by_default, path=PATH),
            lambda: check(lambda x: lib.by_default(x, PATH)),
            lambda: check(lib.over_lines, path=PATH),
            lambda: check(lib.by_choice, path=PATH),
            lambda: check(lib.Predictor(PATH)),
        ]:
            for PATH in "ab":
                options.path = os.environ["MODEL"] = PATH
                call()
        for task in lambda _: lib.get("c"), lambda _: lib.get(), lib.first, lib.second:
            check(task)
        check(lib.own_filler)
        with fq.Executor(workers=1) as executor:
            for task, expected in (lib.first, "a"), (lib.second, "b"):
                assert executor.submit(task, 0).result() == expected
            for task, path in (lib.predict, "c"), (lib.on_one_line, "d"):
                assert executor.submit(task, 0, path).result() == path
        """,
        lib=LIB + GETTER,
    )


def test_a_worker_stays_while_its_memos_have_the_same_arguments(project):
    project(
        """
        import lib
        def workers(*tasks, **options):
            return {fq.map(task, [n], workers=1, **options)[0][0] for n, task in enumerate(tasks)}
        PATH = "a"
        def by_global(x): return os.getpid(), lib.predict(x, PATH)
        def alike(x): return os.getpid(), lib.predict(-x, PATH)
        assert len(workers(by_global, by_global, alike)) == 1
        by_default = lambda x: (os.getpid(), lib.get()), lambda x: (os.getpid(), lib.get(device=x))
        assert len(workers(*by_default)) == 1
        assert len(workers(lambda x: (os.getpid(), lib.first(x)), lib.early, lib.early)) == 1
        assert len(workers(lib.warns_once, lib.warns_once)) == 1
        assert len(workers(lib.keyed, lib.keyed)) == 1
        assert len(workers(lib.grouped, lib.grouped)) == 1
        """,
        lib=LIB
        + GETTER
        + """
        def keyed(x, y=1):
            key = x, y
            if key not in TABLE:
                TABLE[key] = os.getpid(), x * y
            return TABLE[key]
        def grouped(x):
            TABLE.setdefault(x % 2, []).append(x)
            return os.getpid(), TABLE.setdefault(x + 2, x)
        def warns_once(x):
            global IS_LOADED
            if not IS_LOADED:
                IS_LOADED = True
                print("odd", x)
            return os.getpid(), x
        def early(x):
            if ROWS:
                return os.getpid(), x
            ROWS.append(1)
            return os.getpid(), x
        """,
    )


def test_many_methods_of_one_name_are_each_followed_once(project):
    subclass = """
        class Loader{}(Loader{}):
            def load(self, path): return super().load(path)"""
    project(
        """
        import lib
        for path in "ab":
            assert fq.map(lambda _: lib.Loader30().load(path), [0], workers=1) == [path]
        """,
        lib="""
        MODEL = None
        class Loader0:
            def load(self, path):
                global MODEL
                if MODEL is None:
                    MODEL = path
                return MODEL"""
        + "".join(subclass.format(n + 1, n) for n in range(30)),
    )
