import functools
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
from support import IS_WINDOWS

from flexiq_mp._pickling.by_value import functions
from flexiq_mp._pickling.serializer import Serializer, run_initializer
from flexiq_mp.errors import SerializationError

FUNCTIONS = {
    "globals": "K = 3\ndef g(x): return x * K\ndef f(x): return [g(y) for y in [x]][0]",
    "recursion": "def f(n): return 3 if n < 2 else n * f(n - 1)",
    "partial": "import functools\nf = functools.partial(lambda a, b, *, c=1: a * b * c, 3)",
    "method": "class A:\n  def __m(self, x): return 3 * x\n  def m(s): return s.__m\nf = A().m()",
    "classmethod": "class A:\n  k = 3\n  @classmethod\n  def m(cls, x): return cls.k * x\nf = A.m",
    "submodule": "import xml.dom.minidom\ndef f(x): return xml.dom.minidom.Node.TEXT_NODE * x",
    "class body": "K = 3\ndef f(x):\n  class A: k = K\n  return A.k * x",
    "stream": "from sys import stderr\ndef f(x): return stderr.write('') + 6",
    "view": "KEYS = {1: 0, 2: 0}.keys()\ndef f(x): return sum(KEYS) * x",
    "attribute name": "import threading\nreal = threading.Lock()\ndef f(x): return x.real * 3",
    "shared cell": """
        def make():
            n = 0
            def add(x):
                nonlocal n
                n += x
            def f(x):
                add(x), add(4)
                return n
            return f
        f = make()
    """,
    "library decorators": """
        import contextlib, functools
        @contextlib.contextmanager
        def three(): yield 3
        @functools.singledispatch
        def f(x): return None
        @f.register
        def _(x: int):
            with three() as k: return k * x
    """,
    "caches that call each other": """
        import functools
        @functools.cache
        def f(n): return g(n - 1) + 3 if n else 0
        @functools.lru_cache(maxsize=2)
        def g(n): return f(n - 1) + 3
    """,
    "local caches that call each other": """
        import functools
        def make():
            @functools.cache
            def f(n): return g(n - 1) + 3 if n else 0
            @functools.cache
            def g(n): return f(n - 1) + 3
            return f
        f = make()
    """,
    "sentinel": """
        NOTHING = object()
        class Box:
            def get(self, default=NOTHING): return default
        def f(x): return 6 * (Box().get() is NOTHING)
    """,
    "separate globals": """
        a, b = {"K": 2}, {"K": 3}
        g, h = eval("lambda: K", a), eval("lambda: K", b)
        def f(x): return g() * h()
    """,
    "typing": """
        import typing as t
        T, P, N = t.TypeVar("T", bound=int), t.ParamSpec("P"), t.NewType("N", int)
        def f(x: T, g: t.Callable[P, "T"] = None) -> N: return N(x * 3)
    """,
}


@pytest.mark.parametrize("source", FUNCTIONS.values(), ids=FUNCTIONS)
def test_script_functions_run_in_a_worker(cell, link, source):
    assert link.map(cell(source).f, [2]) == [6]


def test_a_second_run_sees_what_changed(cell, new_link):
    main = cell("K = [1]\nclass A:\n  k = 1\ndef f(x): return K[0], A.k")
    assert new_link().map(main.f, [0]) == [(1, 1)]
    cell("K[0] = 2\nA.k = 3")
    assert new_link().map(main.f, [0]) == [(2, 3)]


def test_a_cached_helper_is_computed_once_for_all_of_a_runs_code(cell, link):
    main = cell("""
        import functools
        @functools.cache
        def model(): return object()
        def first(): return model()
        def second(): return model()
    """)
    assert link.ship(main.first)() is link.ship(main.second)()
    assert main.model.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("module", "name"), [("random", "random"), ("random", "getstate"), ("numpy.random", "rand")]
)
def test_global_random_generators_are_the_workers_own(cell, link, module, name):
    main = cell(f"from {module} import {name} as draw\ndef f(): return draw")
    assert link.ship(main.f)().__self__ is main.draw.__self__


def test_functions_among_items_travel_once_and_come_back(cell, link):
    main = cell("TABLE = bytes(100_000)\ndef size(): return len(TABLE)")
    (block,) = link.caller.blocks([main.size], 0, snapshots=False)
    assert block.payload.size < 200
    assert link.map(lambda g: (g, g()), [main.size]) == [(main.size, 100_000)]
    assert link.caller.user_code == {"__main__:size": main.size}


def test_a_lambda_from_a_worker_leaves_the_callers_globals_alone(cell, link):
    main = cell("K = 1\ndef f(x):\n  global K\n  K = x\n  return lambda: K")
    (result,) = link.map(main.f, [5])
    assert (result(), main.K) == (5, 1)


def test_a_tasks_own_pickling_and_nested_calls_work(cell, link, monkeypatch):
    main = cell("class A: pass\ndef f(): return A()")
    function = link.ship(main.f)
    monkeypatch.setitem(sys.modules, "__main__", link.worker.module)
    kind = type(function())
    assert pickle.loads(pickle.dumps((function, kind))) == (function, kind)
    assert type(type(link)().map(lambda _: function(), [0])[0]) is kind


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def g(): return f, LOCK\ndef f(): return g()", r"variable 'LOCK' that g\(\) uses"),
        ("def f(guard=LOCK): pass", "variable 'guard'"),
        ("f = (lambda held: lambda: held)(LOCK)", "variable 'held'"),
        ("D = {'db': LOCK}\ndef f(): return D", "entry 'db', in the variable 'D'"),
        ("class A:\n  guard = LOCK\ndef f(): return A", "attribute 'guard' of the class A"),
        ("class A:\n  def m(self): pass\na = A()\na.guard = LOCK\nf = a.m", "attribute 'guard'"),
    ],
)
def test_a_captured_lock_is_named(cell, link, source, words):
    cell("import threading\nLOCK = threading.Lock()")
    with pytest.raises(SerializationError, match=words):
        link.caller.dump((cell(source).f, ()))


def test_an_unpicklable_argument_is_named(link):
    with pytest.raises(SerializationError, match="argument 'file'"):
        link.caller.dump(functools.partial(print, file=threading.Lock()))


def test_code_from_another_python_is_refused(cell, link, monkeypatch):
    payload = link.caller.dump(cell("def f(): pass").f)
    monkeypatch.setattr(functions, "PYTHON", "cpython 3.99")
    with pytest.raises(SerializationError, match=r"cannot be loaded by cpython 3\.99"):
        link.worker.load(payload)


def initialized_by(function, *arguments):
    serializer = Serializer.caller()
    payload = serializer.dump((function, arguments))
    worker = Serializer.worker(serializer.take_definitions().get)
    return run_initializer(worker, *worker.load(payload))


def test_what_the_initializer_left_wins_and_the_rest_is_current(cell, new_link):
    main = cell("""
        import threading
        MODEL, CACHE, SCALE, READ = None, {}, 1, [1]
        def init(x):
            global MODEL, LOCK
            MODEL, LOCK = x * SCALE * READ[0], threading.Lock()
            CACHE["model"] = x
        def f(_):
            with LOCK: return MODEL, CACHE, SCALE, READ
    """)
    initialized = initialized_by(main.init, 7)
    assert set(initialized) == {"MODEL", "LOCK", "CACHE"}
    cell("SCALE, READ = 2, [2]")
    assert new_link(initialized).map(main.f, [0]) == [(7, {"model": 7}, 2, [2])]


def test_the_initializers_objects_belong_to_the_runs_classes(cell, new_link):
    main = cell("""
        import enum
        class Mode(enum.Enum): FAST = 1
        class Answer: pass
        class Model:
            weights = None
            def scaled(self): return self.weights * SCALE
        SCALE = 1
        def init(mode):
            global MODE, MODEL, ANSWER
            MODE, MODEL, ANSWER, Model.weights = mode, Model(), Answer(), 5
        def f(_): return MODE is Mode.FAST, isinstance(MODEL, Model), MODEL.scaled(), ANSWER
    """)
    initialized = initialized_by(main.init, main.Mode.FAST)
    cell("SCALE = 2")
    ((*facts, answer),) = new_link(initialized).map(main.f, [0])
    assert facts == [True, True, 10]
    assert type(answer) is main.Answer


@pytest.mark.parametrize(
    "source",
    [
        "BIG = numpy.ones(100_000)\ndef f(): return BIG",
        "class A:\n  big = numpy.ones(100_000)\ndef f(): return A.big",
        "@functools.cache\ndef g(): return numpy.ones(9)\ndef f(): return g()",
    ],
)
def test_closing_frees_what_the_run_held(cell, link, source):
    cell("import functools, numpy")
    gc.disable()
    try:
        held = weakref.ref(link.ship(cell(source).f)())
        assert held() is not None
        link.worker.close()
        assert held() is None
    finally:
        gc.enable()


def test_closing_spares_the_initializers_objects_and_other_runs(cell, new_link):
    main = cell("""
        BIG = bytes(1_000_000)
        class Model:
            def size(self): return len(BIG)
        def init():
            global MODEL
            MODEL = Model()
        def f(): return isinstance(MODEL, Model) and MODEL.size()
    """)
    initialized = initialized_by(main.init)
    staying, leaving = new_link(initialized), new_link(initialized)
    function = staying.ship(main.f)
    leaving.ship(main.f)
    leaving.worker.close()
    assert function() == 1_000_000


def test_a_definition_by_name(cell, link):
    link.caller.dump(cell("class A: pass").A)
    assert link.worker.definition("__main__:A") == link.definitions["__main__:A"]
    with pytest.raises(SerializationError, match="__main__:B"):
        link.worker.definition("__main__:B")


def test_a_local_initializer_in_a_module(new_link):
    def init():
        global MODEL
        MODEL = 3

    assert new_link(initialized_by(init)).map(lambda x: x * MODEL, [2]) == [6]
    assert "MODEL" not in globals()


def test_importable_functions_and_plain_data_do_without_cloudpickle():
    script = """if True:
        import datetime, functools, json, pathlib, sys
        from flexiq_mp._pickling.serializer import Serializer
        serializer = Serializer.caller()
        serializer.load(serializer.dump(functools.partial(json.dumps, indent=1)))
        items = [{"day": datetime.date.today()}, pathlib.Path(), ValueError(1), {1j}, range(2)]
        (block,) = serializer.blocks(list(map(serializer.snapshot, items)), 0, snapshots=True)
        sys.exit(serializer.unpack(block)[1] or "cloudpickle" in sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_submodule_that_only_an_inner_function_uses_is_imported(cell, link, monkeypatch):
    main = cell("import xml.dom.pulldom\ndef f(): return lambda: xml.dom.pulldom.COMMENT")
    payload = link.caller.dump(main.f)
    monkeypatch.delitem(sys.modules, "xml.dom.pulldom")
    monkeypatch.delattr(main.xml.dom, "pulldom")
    assert link.worker.load(payload)()() == "COMMENT"


def test_a_worker_imports_little():
    script = """if True:
        import sys
        before = set(sys.modules)
        from flexiq_mp._model.payloads import Payload
        from flexiq_mp._pickling.serializer import Serializer
        serializer = Serializer.worker({}.get)
        function = serializer.load(Payload(sys.stdin.buffer.read()))
        list(serializer.blocks([serializer.snapshot(function(1))], 0, snapshots=True))
        print(*set(sys.modules) - before)
    """
    data = Serializer.caller().dump(lambda x: [[x]]).data
    output = subprocess.check_output([sys.executable, "-c", script], input=data).decode()
    heavy = {"cloudpickle", "ctypes", "dataclasses", "dis", "numpy", "tempfile", "traceback"}
    if IS_WINDOWS:  # There, the system's calls go through ctypes.
        heavy.remove("ctypes")
    assert "flexiq_mp._pickling.serializer" in output
    assert heavy.isdisjoint(output.split())
