"""A script's globals that only an item or an argument names."""

import pytest

SCRIPT = """
import math
from functools import partial
from math import pow
w, names = 3, ["f", "g"]
def f(x): return x + w
def g(x): return x * w
class Job:
    def __init__(self, name): self.name = name
def call(name, x=3): return globals()[name](x)
this = sys.modules[__name__]
"""


def test_each_way_to_look_a_name_up(project):
    project(
        SCRIPT
        + """
same(lambda name: globals()[name](3), ["f", "g"])
same(lambda name: globals().get(name, 0), ["w", "nothing", "__file__"])
same(lambda name: name in globals(), ["w", "nothing"])
same(lambda name: getattr(sys.modules[__name__], name, 0), ["w", "nothing"])
same(lambda name: getattr(this, name, 0), ["w", "nothing"])
same(lambda name: globals()[name]("a").name, ["Job"])
same(lambda text: eval(text), ["math.sqrt(4) * w", "repr(pow(2, 2))", "[f(1) for _ in 'a']"])
same(lambda text: eval(text, globals(), {"x": 1}), ["x + w"])
same(lambda text: eval(text, None, {"x": 1}), ["x + w"])
same(lambda text: list(map(eval, [text])), ["w"])
def run(text):
    exec(text, globals(), found := {})
    return found
same(run, ["y = w"])
same(lambda text, clean=str.strip: eval(clean(text)), [" w"])
same(lambda text: eval(text if text else "0"), ["w"])
def or_default(name):
    if not name:
        name = "nothing"
    return globals().get(name)
same(or_default, ["w"])
"""
    )


def test_each_place_of_the_name(project):
    project(
        SCRIPT
        + """
same(lambda job: call(job["name"]), [{"name": "f"}, {"name": "g"}])
same(lambda job: call(job.name), [Job("f"), Job("g")])
same(lambda at: call(names[at]), [0, 1])
same(partial(call, "g"))
same(lambda pair: pair[0](pair[1]), [(call, "g")])
same(lambda x: call("g", x))
same(lambda name: call(globals()[name][0]), ["names"])
assert fq.map(lambda x, name: call(name, x), [1], kwargs={"name": "f"}, workers=1) == [4]
assert fq.map(call, ["f", "g"], [1, 2], workers=1) == [4, 6]
assert fq.map(lambda job: call(job.name), iter([Job("f"), Job("g")]), workers=1) == [6, 9]
late = ("f" if at < 40_000 else "g" for at in range(40_001))
assert list(fq.imap(call, late, workers=1)) == [6] * 40_000 + [9]
"""
    )


def test_a_future_gets_the_global_as_it_is_at_submit(project):
    project(
        """
        def get(name): return globals().get(name, 0)
        with fq.Executor(workers=1) as pool:
            futures = [pool.submit(get, "w")]
            for w in range(1, 13):
                futures.append(pool.submit(get, "w"))
            assert [each.result() for each in futures] == list(range(13))
        """
    )


def test_pandas_queries_and_columns_of_text(project):
    project(
        """
        import pandas as pd
        frame, limit, a = pd.DataFrame({"a": [1, 2, 3]}), 1, "not the column"
        same(lambda text: len(frame.query(text)), ["a > @limit", "a > 2"])
        same(lambda text: len(frame.query(text)), ["not a > @limit or `a` in [3]"])
        rules = pd.DataFrame({"rule": ["limit + 1", "limit * 5"]})
        assert fq.apply(lambda row: eval(row["rule"]), rules, workers=1).tolist() == [2, 5]
        eval_one = lambda text: eval(text)
        assert fq.apply(eval_one, rules.rule.astype(object), workers=1).tolist() == [2, 5]
        each = lambda texts: list(map(eval_one, texts))
        assert fq.map(each, rules.rule.to_numpy(str), batch_size=2, workers=1) == [2, 5]
        """
    )


# By the library: a script's globals, what its task returns, and an item.
IN_LIBRARIES = {
    "numexpr": ("w = 2", "int(numexpr.evaluate(text))", "w + 1"),
    "duckdb": (
        "import pandas; w = pandas.DataFrame({'a': [1]})",
        "duckdb.sql(text).fetchall()",
        "select a from w",
    ),
    "patsy": (
        "a = 5; w = lambda a: [2]",
        "patsy.dmatrices(text, {'a': [-1]})[1].tolist()",
        "a ~ w(a)",
    ),
}


@pytest.mark.parametrize("library", IN_LIBRARIES)
def test_a_library_looks_the_name_up(project, library):
    pytest.importorskip(library)
    project("import {}\n{}\nsame(lambda text: {}, [{!r}])".format(library, *IN_LIBRARIES[library]))


def test_a_global_that_was_not_sent_is_refused(project):
    project(
        """
        import threading
        w, lock = 3, threading.Lock()
        def swallow(name):
            try:
                return eval(name.lower() + " + 1")
            except Exception:
                return None
        for task in (
            swallow,
            lambda name: globals().get(name.lower(), 0),
            lambda name: isinstance(globals()[name.lower()], int),
            lambda name: 2 * getattr(sys.modules[__name__], name.lower(), 0),
        ):
            assert "global 'w'" in refusal(lambda: fq.map(task, ["W"], workers=1))
        show = lambda name: str(globals()[name])
        good, bad = fq.map(show, ["w", "lock"], workers=1, on_error="collect")
        assert good == "3" and "global 'lock'" in str(bad)
        same(lambda name: (name.lower() in globals(), callable(globals()[name.lower()])), ["W"])
        """
    )


def test_an_initializer_still_wins(project):
    project(
        """
        v, w = 1, 2
        def set_up(name): globals()[name] = 5
        get = lambda name: globals()[name]
        assert fq.map(get, ["v", "w"], workers=1, initializer=set_up, initargs=["v"]) == [5, 2]
        """
    )


def test_other_globals_are_not_stored(project, tmp_path):
    project(
        """
        token, x, w = "hunter" + str(2), "hunter" + str(2), 3
        def formula(text, x=1): return eval(text)
        for number, (task, item) in enumerate([
            (formula, "x + w"),
            (lambda name: globals().get(name), "the token"),
            (lambda row: globals()[min(row.values())], {"token": "w"}),
            (lambda text: eval(text, dict(token=1)), "token"),
            (lambda text: globals().get("w", 0) * text, "token"),
        ]):
            same(task, [item], run_id=f"r{number}", store="store/runs.db")
        """
    )
    assert b"x + w" in stored(tmp_path)
    assert b"hunter2" not in stored(tmp_path)


@pytest.mark.parametrize("others", [0, 2_100])
def test_a_rerun_sees_the_global_change_appear_and_go(project, others):
    def rerun(line, on_change="error"):
        return project(
            f"""
            {line}
            items = [*map("a{{}}".format, range({others})), "w"]
            try:
                same(lambda n: globals().get(n, 0), items, run_id="r", on_change="{on_change}")
                print("same")
            except fq.RunMismatchError as error:
                print(error)
            """
        )

    assert rerun("other = 1") == rerun("other = 2") == "same"
    assert "changed" in rerun("other = w = 1")
    assert rerun("other = w = 1", "restart") == rerun("other, w = 2, 1") == "same"
    assert "value w changed" in rerun("other = w = 2")
    assert "changed" in rerun("other = 1")
    assert rerun("other = 1", "restart") == "same"


@pytest.mark.parametrize("workers", [0, 1])
def test_another_process_retries_with_the_stored_global(project, workers):
    project(
        """
        w = 3
        def task(name):
            open("ready").close()
            return globals().get(name, 0)
        fq.map(task, ["w"], workers=1, run_id="r", store="runs.db", on_error="collect")
        """
    )
    project(
        f"""
        open("ready", "w").close()
        with fq.Executor(workers={workers}, store="runs.db") as pool:
            assert pool.run("r").retry().result() == [3]
        """
    )


def test_a_retry_with_a_function_takes_the_new_global(project):
    project(
        """
        def f(): return 1 / 0
        def task(name): return globals()[name]()
        fq.map(task, ["f"], workers=1, on_error="collect")
        def f(): return 1
        assert fq.last_run().retry(task).result() == [1]
        """
    )


# Tasks that look text up, or seem to, but never the word of their item.
BYSTANDERS = """
import math, pandas
class Index:
    def query(self, text): return len(text)
class Slotted:
    __slots__ = "name", "word"
    def __init__(self, name, word): self.name, self.word = name, word
def op_a(word): return word
def assign(word): globals()["_" + word] = globals()[word + "_"] = 1
def assign_whole(word):
    if word.isupper(): globals()[word] = 1
def named_first(row):
    text = row.get("tags").strip()
    return eval(text)
words = ["notes", "later", *map("word{}".format, range(2_100))]
for number, (task, items) in enumerate([
    (lambda text: Index().query(text), [f"hello @{word}" for word in words]),
    (assign, words[:2]),
    (assign_whole, words),
    (lambda word: globals().update(k=1), words),
    (lambda word: sys.modules["math"].sqrt(len(word)), words),
    (lambda pair: globals()["op_" + pair[0]](pair[1]), [("a", word) for word in words]),
    (lambda pair: globals()[pair[0]](pair[1]), [("op_a", word) for word in words]),
    (lambda job: globals()[job.name](job.word), [Slotted("op_a", word) for word in words]),
    (lambda row: eval(row["tags"]), [{"tags": "op_a(1)", "word": word} for word in words]),
    (named_first, [{"tags": " op_a(1)", "word": word} for word in words]),
]):
    same(task, items, run_id=f"r{number}", store="store/runs.db")
"""


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.glob("store/**/*") if path.is_file())


def test_text_that_is_never_looked_up_names_no_global(project, tmp_path):
    project(f"notes = 'hunter' + str(2)\n{BYSTANDERS}")
    project(f"notes = later = 1\n{BYSTANDERS}")
    assert b"hunter2" not in stored(tmp_path)


def test_only_the_column_that_is_evaluated_names_globals(project, tmp_path):
    project(
        """
        import pandas as pd
        w, notes = 2, "hunter" + str(2)
        rows = pd.DataFrame({"rule": ["w + 1"], "word": ["notes"]})
        options = dict(workers=1, run_id="r", store="store/runs.db")
        assert fq.apply(lambda row: eval(row["rule"]), rows, **options).tolist() == [3]
        """
    )
    assert b"hunter2" not in stored(tmp_path)


def test_a_parameter_of_constant_sql_names_no_frame(project, tmp_path):
    pytest.importorskip("duckdb")
    project(
        """
        import duckdb, pandas
        sales = pandas.DataFrame({"a": ["hunter" + str(2)]})
        def task(text):
            sql = "select length(?)"
            return duckdb.execute(sql, [text]).fetchall()
        same(task, ["sales", "far from sales"], run_id="r", store="store/runs.db")
        """
    )
    assert b"hunter2" not in stored(tmp_path)


def test_an_item_cannot_send_a_secret(project, tmp_path):
    project(
        """
        password, url = "hunter" + str(2), "mysql://me:hunter%d@host" % 2
        get = lambda name: globals().get(name)
        for name in "password", "url":
            call = lambda: same(get, [name], run_id=name, store="store/runs.db")
            assert f"global {name!r}" in refusal(call)
        """
    )
    assert b"hunter2" not in stored(tmp_path)
