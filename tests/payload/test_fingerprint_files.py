"""Memmaps, compiled code and lazy imports: what lies in a file counts where it decides results."""

import ctypes
import gc
import importlib.util
import json
import operator
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support import IS_WINDOWS, notes, posix_only, run_script

import flexiq_mp as fq
from flexiq_mp._fingerprint.digests import describe_changes, differing, fingerprint


def mapped(mode, values=None, path="data.raw"):
    array = np.memmap(path, "<i8", mode, shape=(4,))
    if values is not None:
        array[:] = values
    return array


def backdate(path="data.raw"):
    """File times move in ticks, so two writes may get the same one."""
    if not IS_WINDOWS:
        return os.utime(path, (0, 0))
    import msvcrt

    with open(path, "r+b") as file:  # `os.utime` does not share the file with a mapping.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        year_1970 = ctypes.byref(ctypes.c_int64(116_444_736 * 10**9))
        assert ctypes.WinDLL("kernel32").SetFileTime(handle, None, None, year_1970)
    return None


def stored(array):
    """The fingerprint as a store keeps it. A fresh one may refer to the array."""
    return json.loads(json.dumps(fingerprint(array, "x")))


def changes(old, array):
    return describe_changes(old, fingerprint(array, "x"))


@pytest.mark.parametrize("view", [lambda out: out, np.asarray, lambda out: out[1:]])
def test_what_tasks_write_to_a_memmap_is_no_change(view):
    out = mapped("w+")
    before = fingerprint(view(out), "x")
    out[2] = 7
    assert changes(before, view(out)) == changes(before, view(mapped("r+"))) == []


def test_the_place_of_a_writable_memmap_counts():
    out = mapped("w+", 1)
    views = [out, out[:2], out[2:], out[::2], out.view("<f8"), mapped("w+", 1, "other.raw")]
    assert len({fingerprint(view, "x")["x"] for view in views}) == len(views)


def test_erasing_what_tasks_wrote_is_a_change():
    out = mapped("w+")
    backdate()
    before = stored(out)
    assert changes(before, mapped("r+")) == []
    out[0] = 7
    del out
    assert changes(before, mapped("w+")) == [f"the content of {Path.cwd() / 'data.raw'} changed"]


def test_the_content_of_a_memmap_that_the_script_fills_counts():
    before = stored(mapped("w+", 3))
    assert changes(before, mapped("w+", 3)) == []
    assert changes(before, mapped("w+", 4)) != []


@pytest.mark.parametrize("mode", ["r", "c"])
def test_the_content_of_a_memmap_that_tasks_cannot_write_counts(mode):
    mapped("w+", 3)
    before = fingerprint(mapped(mode), "x")
    assert changes(before, mapped(mode)) == []
    mapped("r+", 4)
    assert changes(before, mapped(mode)) == ["x changed"]


def test_a_memmap_that_release_0_1_0_stored_is_compared_by_content():
    old, array = {"x": "1fa251715587890068819241"}, mapped("w+", 3)
    assert describe_changes(old, fingerprint(array, "x"), is_legacy=True) == []
    assert differing([np.array(array), np.zeros(4, "<i8")], [array, array]) == [1]
    array[0] = 4
    assert describe_changes(old, fingerprint(array, "x"), is_legacy=True) == ["x changed"]


def fill(out, row):
    with open("ran", "a") as log:
        print(row, file=log)
    out[row] = row + 1 if row < 3 or os.path.exists("fixed") else 1 / 0


def as_item(out):
    return fq.starmap(fill, [(out, row) for row in range(4)], run_id="r", workers=1)


def as_captured(out):
    return fq.map(lambda row: fill(out, row), range(4), run_id="r", workers=1)


def as_argument(out):
    workflow = fq.Workflow("fill")
    for row in range(4):
        workflow.step(f"s{row}", fill, args=(out, row), after=[f"s{row - 1}"] if row else [])
    with fq.Executor(workers=1) as executor:
        return executor.submit_workflow(workflow, run_id="r").result()


@pytest.mark.parametrize("call", [as_item, as_captured, as_argument])
def test_a_run_that_fills_a_memmap_resumes_unless_the_file_was_erased(call):
    out = mapped("w+")
    backdate()
    with pytest.raises(ZeroDivisionError):
        call(out)
    Path("fixed").touch()
    call(mapped("r+"))
    assert out.tolist() == [1, 2, 3, 4] and notes("ran") == list("01233")
    # Windows cannot erase a mapped file, and the error's traceback and `last_run` refer to it.
    del out
    fq.map(int, ["another failure"], workers=0, on_error="collect")
    gc.collect()
    if call is not as_item:
        with pytest.raises(fq.RunMismatchError):
            call(mapped("w+"))
    else:
        call(out := mapped("w+"))
        assert out.tolist() == [1, 2, 3, 4]


def test_an_edit_to_a_writable_memmap_that_tasks_only_read_is_seen():
    def call():
        values = mapped("r+")
        return fq.map(lambda row: values[row], range(2), run_id="r", workers=1)

    mapped("w+", 3)
    backdate()
    assert call() == call() == [3, 3]
    mapped("r+", 4)
    with pytest.raises(fq.RunMismatchError, match=r"the file .* changed"):
        call()


@pytest.mark.parametrize("wrap", [lambda array: array.sum, lambda array: lambda: array.sum()])
def test_an_edit_to_a_read_only_memmap_among_the_items_is_seen(wrap):
    def call():
        return fq.map(operator.call, [wrap(mapped("r"))], run_id="r", workers=1)

    mapped("w+", 3)
    backdate()
    assert call() == call() == [12]
    mapped("r+", 4)
    assert call() == [16]


EXTENSION = """
#include <Python.h>
long plain(void) { return ANSWER; }
static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(plain()); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {NULL}};
static PyTypeObject Thing = {PyVarObject_HEAD_INIT(NULL, 0) "Thing", sizeof(PyObject)};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddType(module, &Thing);
    return module;
}
"""
PRINT = """
import json
from flexiq_mp._fingerprint.digests import fingerprint
print(json.dumps({name: fingerprint(each, "f") for name, each in TASKS.items()}))
"""


def fingerprints(script, *args):
    return json.loads(run_script(script + PRINT, *args, env={"PYTHONDONTWRITEBYTECODE": "1"})[0])


@posix_only("builds a shared object with cc")
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_rebuilt_extension_counts_for_what_reaches_it():
    script = """
import ctypes, fast
from fast import Thing, answer
library = ctypes.CDLL("./fast.so")
plain = library.plain
TASKS = {
    "module": lambda: fast.answer(), "function": lambda: answer(), "class": lambda: Thing,
    "library": lambda: library.plain(), "symbol": lambda: plain(), "unrelated": lambda: len,
}"""

    def build(answer):
        Path("fast.c").write_text(EXTENSION)
        flags = ["-shared", "-fPIC", f"-DANSWER={answer}", "-I", sysconfig.get_path("include")]
        flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        subprocess.run(["cc", *flags, "fast.c", "-o", "fast.so"], check=True)
        return fingerprints(script)

    old, new = build(1), build(2)
    assert fingerprints(script) == new
    assert {name: describe_changes(old[name], new[name]) for name in new} == {
        **{name: ["extension fast changed"] for name in ("module", "function", "class")},
        **{name: ["library fast.so changed"] for name in ("library", "symbol")},
        "unrelated": [],
    }


@pytest.mark.skipif(not IS_WINDOWS, reason="stands in for the test above on Windows")
def test_a_changed_pyd_counts_for_what_reaches_it():
    script = """
import ctypes, winsound
from winsound import Beep
symbol = ctypes.CDLL("./winsound.pyd").PyInit_winsound
TASKS = {"module": lambda: winsound, "function": lambda: Beep, "symbol": lambda: symbol}"""
    shutil.copyfile(importlib.util.find_spec("winsound").origin, "winsound.pyd")
    old = fingerprints(script)
    with open("winsound.pyd", "ab") as file:
        file.write(b"built again")
    new = fingerprints(script)
    assert {name: describe_changes(old[name], new[name]) for name in new} == {
        **{name: ["extension winsound changed"] for name in ("module", "function")},
        "symbol": ["library winsound.pyd changed"],
    }


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_counts_whether_or_not_it_has_been_used():
    Path("pkg").mkdir()
    Path("pkg/__init__.py").touch()
    Path("steps.py").write_text(
        "lazy import pkg.one, pkg.two, rates, not_installed\n"
        "lazy from rates import RATE\n"
        "def by_module(): return rates.RATE if rates else not_installed\n"
        "def by_name(): return RATE\n"
        "def by_submodule(): return pkg.one.RATE\n"
        "def by_package(): return getattr(pkg, 'one').RATE\n"
    )
    script = """
import sys, steps
TASKS = {name: getattr(steps, name) for name in dir(steps) if name.startswith("by_")}
if sys.argv[1:]:
    [task() for task in TASKS.values()]"""

    def with_rate(rate, *args):
        for path in ("rates.py", "pkg/one.py", "pkg/two.py"):
            Path(path).write_text(f"RATE = {rate}")
        return fingerprints(script, *args)

    old, new = with_rate(1), with_rate(2)
    assert with_rate(1, "used") == old
    assert len(new) == 4 and all(describe_changes(old[name], new[name]) for name in new)
