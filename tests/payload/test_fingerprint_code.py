import json
import os
import subprocess
import sys

import pytest

from flexiq_mp._fingerprint.digests import describe_changes, fingerprint

SCRIPT = """
import abc, collections, contextlib, dataclasses, enum, functools, json, logging, math
import pickle, sys, threading, typing
from random import choice, random
import cloudpickle
import mylib, space.inner
from mylib import Scaler
from flexiq_mp._fingerprint.digests import differing, fingerprint

THRESHOLD = 10
WORDS = {"ant", "bee", "cat", ("dog", frozenset("xyz"))}
MANY = {str(n) for n in range(99)}

def helper(x, bonus=1): return x + bonus + THRESHOLD
def unrelated(): return "unrelated"

@functools.cache
def cached(x): return x * 101

@contextlib.contextmanager
def managed(): yield 102

@functools.singledispatch
def dispatched(x): return 0
@dispatched.register
def _(x: collections.abc.Sized): return 103

def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args): return fn(*args)
    return wrapper
@logged
def decorated(x): return x + 104

class Base(abc.ABC):
    def inherited(self): return 105
@dataclasses.dataclass
class Point(Base):
    x: typing.Optional["int"] = 106
    marker: object = object()
    tags: frozenset = frozenset("abcdef")
    @property
    def size(self): return 107
    @staticmethod
    def origin(): return 108
    def __call__(self): return self.x
class Mode(enum.Flag):
    FAST = 1
    SAFE = 128
Pair = collections.namedtuple("Pair", "left right")

def task(x):
    class Local: pass
    try: total = helper(x) + cached(x) + decorated(x) + dispatched([])
    except ValueError: pass
    with managed() as extra: total += extra
    if x in {"a", "b", "c"} or x in WORDS or x in MANY: return choice([random()])
    return [math.sqrt(total), Point().size, ~(Mode.FAST | Mode.SAFE), Pair(1, 2), Local,
            mylib.clean(x), space.inner.deep(), Scaler().scale(x)]

def late(x):
    from lazy import sub
    return sub.run(x)

def by_name(name): return getattr(mylib, name)()

point = Point()
if "warm" in sys.argv:
    task(1), late(1), isinstance(1, Base), pickle.dumps(point), cloudpickle.dumps(Point)
    typing.get_type_hints(Point)
roots = dict(task=task, late=late, by_name=by_name, instance=point, method=point.inherited)
prints = {name: fingerprint(root, "function") for name, root in roots.items()}
assert ("lazy" in sys.modules) == ("warm" in sys.argv)
assert "numpy" not in sys.modules
items = pickle.loads(pickle.dumps([WORDS, MANY, point, Mode.SAFE]))
if "save" in sys.argv:
    with open(sys.argv[1], "wb") as file: pickle.dump(items, file)
elif "warm" in sys.argv:
    with open(sys.argv[1], "rb") as file: old = pickle.load(file)
    assert differing(old, items) == differing(old[:2], items[:2]) == []
print(json.dumps(prints))
"""
FILES = {
    "script.py": SCRIPT,
    "mylib.py": """
import logging, sqlite3, threading
LOCK, LOG, DB = threading.Lock(), logging.getLogger("a"), sqlite3.connect(":memory:")
def clean(x):
    with LOCK: return LOG.debug(DB.execute("select 201").fetchone())
def spare(): return 202
class Scaler:
    factor = 203
    def scale(self, x): return x * self.factor
""",
    "space/inner.py": "def deep(): return 204",
    "lazy/__init__.py": "",
    "lazy/sub.py": "from .base import STEP\ndef run(x): return x + STEP",
    "lazy/base.py": "STEP = 205",
}


def run(folder, items, *flags, edits=(), seed=1, script="script.py"):
    for name, text in FILES.items():
        for old, new in edits:
            text = text.replace(old, new)
        path = folder / name.replace("script.py", script)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    command = [sys.executable, script, str(items), *flags]
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return tmp_path_factory.mktemp("items") / "items.pickle"


@pytest.fixture(scope="module")
def original(tmp_path_factory, items):
    return run(tmp_path_factory.mktemp("original"), items, "save")


def test_layout_hash_seed_and_earlier_calls_are_no_change(original, items, tmp_path):
    edits = [
        ("\ndef ", "\n\n# a comment\ndef "),
        ("try: ", "try:\n        "),
        ("Error: pass", "Error:\n        pass"),
        (" + cached(x)", " + \\\n cached(\nx\n)"),
        ("STEP = 205", "# a comment\nSTEP = (\n205)"),
        ('return "unrelated"', "return 0"),
    ]
    assert run(tmp_path, items, "warm", edits=edits, seed=2, script="renamed.py") == original


@pytest.mark.parametrize(
    "blamed",
    [
        {
            ("THRESHOLD = 10", "THRESHOLD = 11"): "value THRESHOLD",
            ("101", "0"): "function cached",
            ("102", "0"): "function managed",
            ("103", "0"): "function dispatched",
            ("104", "0"): "function decorated",
            ("105", "0"): "class Base",
            ("106", "0"): "class Point",
            ("128", "64"): "class Mode",
            ("left right", "right left"): "class Pair",
            ("201", "0"): "function mylib.clean",
            ("203", "0"): "class mylib.Scaler",
            ("204", "0"): "function space.inner.deep",
        },
        {("bonus=1", "bonus=2"): "function helper", ("107", "0"): "class Point"},
        {('"xyz"', '"xy"'): "value WORDS", ("108", "0"): "class Point"},
        {("except ValueError", "except KeyError"): "function"},
    ],
)
def test_an_edit_is_blamed_on_its_own_part(original, items, tmp_path, blamed):
    old, new = original["task"], run(tmp_path, items, edits=blamed)["task"]
    assert old.keys() == new.keys()
    assert {name for name in old if old[name] != new[name]} == set(blamed.values())


def test_edits_count_only_for_what_reaches_them(original, items, tmp_path):
    new = run(tmp_path, items, edits=[("202", "0"), ("205", "0")])
    assert {name: describe_changes(original[name], new[name]) for name in new} == {
        "task": [],
        "late": ["module lazy.base changed"],
        "by_name": ["function mylib.spare changed"],
        "instance": [],
        "method": [],
    }


def cells(*sources):
    namespace = {"__name__": "__main__"}
    for number, source in enumerate(sources):
        exec(compile(source, f"<cell {number}>", "exec"), namespace)
    return fingerprint(namespace["f"], "function")


def test_the_cell_that_holds_an_import_does_not_matter():
    source = "def f(x): return math.sqrt(x)"
    assert cells("import math", source) == cells(f"import math\n{source}")


def test_wrapping_a_comprehension_is_no_change():
    source = "def f(xs): return [x%sfor x in xs%sif x is not None and x.ok]"
    assert cells(source % (" ", " ")) == cells(source % ("\n", "\n"))


def test_recursion_is_reported_once():
    source = "def f(x): return g(x) + %d\ndef g(x): return f(x)"
    assert describe_changes(cells(source % 1), cells(source % 2)) == ["function changed"]


@pytest.mark.parametrize(
    ("template", "old", "new"),
    [
        ("def f(x): return x %s 1", "<", "<="),
        ("def f(x): return %s", "1", "1.0"),
        ("def f(x):\n while True:\n  if x.a: return\n  if x.%s: continue", "a", "b"),
        ("def f(xs): return [x for x in xs if %s x]", "", "not"),
        ("def f(x):\n if %s x:\n  while True: pass", "", "not"),
        ("def f(x): return dict(%s=x)", "a", "b"),
        ("def f(%s): return x", "x, y", "x, *y"),
        ("def f(x): return [lambda: K for _ in x]\nK = %s", "1", "2"),
        ("def f(x):\n if x:\n  x()\n%sx()", " ", "  "),
        ("def f(x):\n%s\n finally: x.c", " x.a\n try: x.b", " try: x.a; x.b"),
        ("from math import %s as g\ndef f(x): return g(x)", "sin", "cos"),
        ("import %s as m\ndef f(x): return m.sqrt(x)", "math", "cmath"),
        ("class A:\n def m(s): return super().%s\nf = A().m", "a", "b"),
        ("import numpy\nf = numpy.vectorize(lambda x: %s)", "1", "2"),
        ("def g(): A\na = g\ndef g(): B\nb = g\na, b = %s\ndef f(): a() - b()", "a, b", "b, a"),
        ("def m(n): return type('C', (), {'n': n})\nf = [m(n) for n in %s]", "(1, 2)", "(2, 1)"),
    ],
)
def test_small_edits_are_changes(template, old, new):
    assert cells(template % old) == cells(template % old)
    assert cells(template % old) != cells(template % new)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import decimal as d\ndef f(): return d.Decimal(1)", {"decimal"}),
        ("import decimal\ndef f(): return 1", set()),
        ("from decimal import Decimal\nONE = [Decimal(1)]\ndef f(): return ONE", {"decimal"}),
        ("from json import dumps\ndef g(): dumps(1)\ndef f(): g()", {"json"}),
        ("from math import sin\ndef f(x): return sin(x)", {"math"}),
        ("import json\nclass A(json.JSONEncoder): pass\nf = A()", {"json"}),
        ("import numpy\nA = numpy.ones(2)\ndef f(): return A", {"numpy"}),
        (
            "def f():\n import wave, xml.dom, not_installed\n from csv import x",
            {"wave", "xml", "csv"},
        ),
        ("def f():\n import own_helpers", {"os", "textwrap"}),
    ],
)
def test_the_libraries_that_a_function_reaches_are_collected(
    source, expected, tmp_path, monkeypatch
):
    (tmp_path / "own_helpers.py").write_text("import os\ndef g():\n import textwrap\n return os")
    monkeypatch.syspath_prepend(tmp_path)
    namespace, libraries = {"__name__": "__main__"}, set()
    exec(source, namespace)
    fingerprint(namespace["f"], "function", libraries=libraries)
    assert libraries - {"builtins", "copyreg"} == expected


def test_a_function_may_import_one_module_in_both_ways():
    source = "def f():\n import json\n from json import %s"
    assert cells(source % "dumps") != cells(source % "loads")
