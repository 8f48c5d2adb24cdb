"""Arrays that are views of a mapped file."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import IS_WINDOWS, posix_only, wait_until

import flexiq_mp as fq
from flexiq_mp._pickling.serializer import Serializer

removes_a_mapped_file = posix_only("Windows cannot remove a mapped file")
VIEWS = {
    "rows": lambda a: a[1:3],
    "reversed and strided": lambda a: a[::-2, 1::2],
    "transposed": lambda a: a.T[1],
    "plain array": lambda a: np.asarray(a)[2],
    "other type": lambda a: a.view("int32")[3],
    "window": lambda a: np.lib.stride_tricks.sliding_window_view(a[0], 2, writeable=True)[1],
}


def increment(view):
    view += 1
    return view


@pytest.fixture
def table():
    array = np.memmap("table.raw", "int64", "w+", offset=5000, shape=(4, 6))
    array[:] = np.arange(24).reshape(4, 6)
    return array


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_items_and_results_are_views_of_the_file(table, view):
    expected = np.array(table)
    increment(increment(view(expected)))
    (result,) = fq.map(increment, [view(table)], workers=2)
    assert type(result) is type(view(table))
    increment(result)
    assert np.fromfile("table.raw", "int64", offset=5000).tolist() == expected.ravel().tolist()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list a process's mappings")
def test_a_warm_worker_lets_go_of_a_file_that_a_script_s_function_reached():
    script = {"__name__": "__main__", "os": os, "out": np.memmap("out.raw", "u1", "w+", shape=4)}
    exec("def fill(at):\n out[at] = 1\n return os.getpid()", script)
    (pid,) = fq.map(script["fill"], [0], workers=1)
    assert script.pop("out").tolist() == [1, 0, 0, 0]
    if IS_WINDOWS:
        Path("out.raw").write_text("Windows refuses this while the file is mapped")
    else:
        wait_until(lambda: "out.raw" not in str(psutil.Process(pid).memory_maps()))


def test_captured_memmaps_futures_and_joblib_write_to_the_file():
    from joblib import Parallel, delayed

    import flexiq_mp.joblib  # noqa: F401

    out = np.lib.format.open_memmap("out.npy", "w+", "int8", (3, 2), fortran_order=True)
    fq.map(lambda column: out.__setitem__((0, column), 5), range(2), workers=2)
    Parallel(2, backend="flexiq_mp")(delayed(increment)(row) for row in out[1:])
    with fq.Executor(workers=1) as executor:
        executor.submit(increment, np.asarray(out)[2]).result()
    assert np.load("out.npy").tolist() == [[5, 5], [1, 1], [2, 2]]


def test_rows_of_a_structured_memmap_are_views_too():
    rows = np.memmap("rows.raw", [("id", "i4"), ("size", "f8")], "w+", shape=(3,))
    items = [rows[0], rows.view(np.recarray)[1], rows.view(np.recarray)[2:]]
    fq.map(lambda row: row.__setitem__("size", 1.5), items, workers=2)
    assert rows.tolist() == [(0, 1.5)] * 3


def test_read_only_and_copy_on_write_modes_leave_the_file_alone(table):
    read_only, private = (np.memmap("table.raw", "int64", mode, 5000) for mode in "rc")
    assert fq.map(lambda a: (a[3], a.filename), [read_only], workers=2) == [(3, table.filename)]
    with pytest.raises(ValueError, match="read-only"):
        fq.map(increment, [read_only], workers=2)
    private[0] = 70
    assert fq.map(increment, [private[:2]], workers=2)[0].tolist() == [71, 2]
    assert table[0, :2].tolist() == [0, 1]


@pytest.mark.parametrize(
    "fate",
    [
        *(pytest.param(fate, marks=removes_a_mapped_file) for fate in ("deleted", "replaced")),
        pytest.param("nameless", marks=posix_only("Windows has no file without a name")),
    ],
)
def test_a_memmap_without_a_file_can_be_read_but_not_written(table, fate):
    if fate == "nameless":
        with tempfile.TemporaryFile() as file:
            table = np.memmap(file, "int64", "w+", shape=(276,))
        table[:] = 1
    else:
        os.remove("table.raw")
    if fate == "replaced":
        np.zeros(1000).tofile("table.raw")
    assert fq.map(np.sum, [table], workers=2) == [276]
    with pytest.raises(ValueError, match="read-only"):
        fq.map(increment, [table], workers=2)


def test_writes_reach_a_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        table = np.memmap(file, "int64", "w+", shape=(4,))
        fq.map(increment, [table[:2], table[3:]], workers=2)
        assert table.tolist() == [1, 1, 0, 1]


@removes_a_mapped_file
def test_a_reader_without_the_file_names_it(table):
    payload = Serializer.caller().dump(table)
    os.rename("table.raw", "moved.raw")
    with pytest.raises(fq.SerializationError, match=r"table\.raw does not exist on"):
        Serializer.caller().load(payload)
    np.zeros(1000).tofile("table.raw")
    with pytest.raises(fq.SerializationError, match="is not the file that was mapped"):
        Serializer.caller().load(payload)


def test_many_views_share_one_mapping():
    rows = np.memmap("rows.raw", "int8", "w+", shape=(3000, 2))
    results = fq.map(increment, rows, workers=2)
    assert rows.all()
    assert len({id(each._mmap) for each in results}) <= 2


def test_small_arrays_are_stored_with_their_item_size():
    assert (
        np.dtype("int64").str.encode() in Serializer.caller().dump(np.arange(3, dtype="int64")).data
    )
