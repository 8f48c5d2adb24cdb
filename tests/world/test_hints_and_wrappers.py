"""A script's annotations that are text, and its functions inside libraries' wrappers."""

import pytest
from support import run_script

POSTPONED = "from __future__ import annotations\n"
RERUN = """
import flexiq_mp as fq
try:
    got = fq.map(task, [1, 2], workers=1, run_id="r", store="store/runs.db")
    assert got == [task(1), task(2)], got
    assert fq.map(task, [1, 2], workers=1) == got  # now that the caller has used it all
    print("same")
except fq.RunMismatchError as error:
    print(error)
"""


def rerun(script):
    return run_script(script + RERUN)[0].strip()


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.glob("store/**/*") if path.is_file())


@pytest.mark.parametrize("head", ["", POSTPONED], ids=["quoted", "postponed"])
def test_type_hints_of_classes_and_functions(head, tmp_path):
    script = f"""{head}
import dataclasses, decimal, threading, typing
from typing import Annotated, Literal, NamedTuple, Optional, TypedDict
token, LIMIT = "hunter" + str(2), 5
Many = list["Leaf"]
@dataclasses.dataclass
class Tree:
    parent: Optional["Tree"]
    leaves: "Many"
    price: "Annotated[decimal.Decimal, LIMIT]"
    kind: Literal["token"]
class Pair(NamedTuple):
    row: "Row"
class Row(TypedDict):
    cells: list["Cell"]
class Unused:
    guard: "Guard"
class Guard:
    lock = threading.Lock()
class Leaf: size = SIZE
class Cell: pass
class Answer: pass
def ask(x: "Answer"): pass
def task(x):
    hints = [typing.get_type_hints(each, include_extras=True) for each in (Tree, Pair, ask)]
    row = typing.get_type_hints(hints[1]["row"])
    return repr(hints), repr(row), hints[0]["leaves"].__args__[0].size, Unused.__name__
"""
    assert rerun(script.replace("SIZE", "1")) == rerun(script.replace("SIZE", "1")) == "same"
    assert "class Leaf changed" in rerun(script.replace("SIZE", "2"))
    assert b"hunter2" not in stored(tmp_path)


@pytest.mark.parametrize("head", ["", POSTPONED], ids=["quoted", "postponed"])
def test_a_pydantic_model_that_names_a_later_class(head):
    pytest.importorskip("pydantic")
    script = f"""{head}
import pydantic
class Order(pydantic.BaseModel):
    lines: list["Line"]
    parent: "Order | None" = None
@pydantic.dataclasses.dataclass
class Box:
    line: "Line"
class Line(pydantic.BaseModel):
    count: int
    price: int = PRICE
def task(x): return Order(lines=[{{"count": str(x)}}]).model_dump(), repr(Box({{"count": x}}))
"""
    assert rerun(script.replace("PRICE", "1")) == rerun(script.replace("PRICE", "1")) == "same"
    assert "class Line changed" in rerun(script.replace("PRICE", "2"))


DECORATORS = [
    "cachetools.cached({})",
    "cachetools.cached(cachetools.LRUCache(9), lock=threading.Lock())",
    "cachetools.cached(cachetools.TTLCache(9, 60), lock=threading.RLock(), info=True)",
    "cachetools.func.lru_cache()",
    "pydantic.validate_call",
    "pydantic.validate_call(validate_return=True)",
]


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_decorated_function(decorator, tmp_path):
    library = decorator.partition(".")[0]
    pytest.importorskip(library)
    script = f"""
import threading, {"cachetools.func" if library == "cachetools" else library}
import flexiq_mp as fq
token, lock = "hunter" + str(2), threading.Lock()
@{decorator}
def total(x: int) -> int: return x and total(x - 1) + K
def task(x): return total(x)
"""
    more = "assert fq.map(total, [3], workers=1) == fq.map(lambda f: f(3), [total], workers=1)\n"
    first = script.replace("K\n", "1\n") + more
    assert rerun(first) == rerun(first) == "same"
    assert "total changed" in rerun(script.replace("K\n", "2\n"))
    assert b"hunter2" not in stored(tmp_path)


def test_a_cache_stays_the_scripts_and_a_cached_item_decides_a_rerun(project):
    pytest.importorskip("cachetools")
    project(
        """
        import cachetools, threading
        cache, lock = {}, threading.Lock()
        @cachetools.cached(cache, lock=lock)
        def double(x): return 2 * x
        def task(x):
            cache.clear()
            return double(x), len(cache)
        same(task)
        same(lambda f: f(1), [double], run_id="r")
        @cachetools.cached({})
        def double(x): return 3 * x
        assert "double changed" in refusal(lambda: same(lambda f: f(1), [double], run_id="r"))
        """
    )


def test_a_wrapper_that_pickles_as_a_name_brings_its_state_but_no_other_lock(project):
    project(
        """
        import functools, threading
        class Memo:
            def __init__(self, fn):
                functools.update_wrapper(self, fn)
                self.known, self.lock = {2: "known"}, threading.Lock()
            def __call__(self, x):
                with self.lock:
                    return self.known.setdefault(x, self.__wrapped__(x))
            def __reduce__(self): return self.__qualname__
        @Memo
        def double(x): return 2 * x
        assert "lock" in refusal(lambda: same(double))
        Memo.cache_clear = lambda self: self.known.clear()
        assert same(double) == [2, "known"]
        """
    )


def test_an_object_whose_getattr_needs_its_state(project):
    project(
        """
        class Options:
            def __init__(self, **values): self.values = values
            def __getattr__(self, name):
                if name in self.values:
                    return self.values[name]
                raise AttributeError(name)
        class Slotted(Options):
            __slots__ = ("values",)
        options = Options(rate=2)
        same(lambda each: each.rate * options.rate, [Options(rate=3), Slotted(rate=4)])
        """
    )


def test_a_workflow_sees_a_change_in_a_class_that_only_an_annotation_names(project):
    project(
        """
        import typing
        class Order:
            line: "Line"
        class Line: size = 1
        flow = fq.Workflow("flow")
        flow.step("a", lambda: typing.get_type_hints(Order)["line"].size)
        with fq.Executor(workers=1, store="runs.db") as pool:
            run = lambda: pool.submit_workflow(flow, run_id="r").result()
            assert run() == run() == 1
            Line.size = 2
            assert "class Line changed" in refusal(run)
        """
    )


def test_using_a_pydantic_model_does_not_change_it(project):
    pytest.importorskip("pydantic")
    project(
        """
        import pydantic
        class Order(pydantic.BaseModel):
            line: "Line"
        @pydantic.dataclasses.dataclass
        class Box:
            line: "Line"
        class Line(pydantic.BaseModel):
            count: int = 1
        for _ in range(2):
            same(lambda x: Order(line={}).line.count + Box({}).line.count, run_id="r")
        """
    )


def test_an_annotation_does_not_send_a_variable_that_is_no_type(project, tmp_path):
    project(
        """
        date = "hunter" + str(2)
        class Row:
            day: "date | None" = None
        same(lambda x: Row.day, run_id="r", store="store/runs.db")
        """
    )
    assert b"hunter2" not in stored(tmp_path)
