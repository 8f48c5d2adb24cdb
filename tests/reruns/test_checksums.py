"""Flipped bytes in a store never give a wrong answer."""

import contextlib
import os
import sqlite3
import threading
import zlib
from pathlib import Path

import pytest

import flexiq_mp as fq

ITEMS, RESULTS = 0, 1
SIZES = {"row": 100, "pack": 400_000, "blob": 1_000_000}


def sql(statement, *parameters):
    with contextlib.closing(sqlite3.connect("s.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def flip(key):
    """Change one bit in the middle of a parcel, and say where the parcel lies."""
    [(data, name, offset, size)] = sql(
        "SELECT data, blob, offset, size FROM parcels WHERE key = ?", key
    )
    path = name and Path("s.db-blobs", name)
    content = bytearray(path.read_bytes() if path else data)
    content[(offset or 0) + (size or len(data)) // 2] ^= 1
    if path:
        path.write_bytes(content)
        return "pack" if data is None else "blob"
    sql("UPDATE parcels SET data = ? WHERE key = ?", content, key)
    return "row"


def flip_first(role):
    return flip(sql("SELECT parcel FROM spans WHERE role = ? ORDER BY node, start", role)[0][0])


def logged(value):
    log = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(log, b".")
    os.close(log)
    return value


def calls():
    return os.path.getsize("calls")


def fail_once(value):
    if not os.path.exists("calls"):
        raise ValueError(logged("first"))
    return value


def stored_run():
    return fq.Client("s.db").run("r")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("place", SIZES)
def test_a_damaged_result_is_refused_and_then_computed_again(place, workers, request):
    if place == "pack":
        request.getfixturevalue("without_links")
    items = [b"a" * SIZES[place]]
    options = {"store": "s.db", "run_id": "r", "workers": workers}
    fq.map(logged, items, **options)
    assert stored_run().result() == items
    assert flip_first(RESULTS) == place
    with pytest.raises(fq.StoreError, match="checksum"):
        stored_run().result()
    for _ in range(2):
        assert fq.map(logged, items, **options) == items
        assert calls() == 2


def test_a_retry_computes_only_the_damaged_result():
    import numpy as np

    with fq.Executor("s.db", workers=1) as executor:
        run = executor.submit_map(logged, [np.full(50_000, n) for n in range(3)])
        run.wait()
        flip_first(RESULTS)
        assert [set(each) for each in run.retry().result()] == [{0}, {1}, {2}]
    assert calls() == 4


@pytest.mark.parametrize("place", SIZES)
def test_a_damaged_item_never_reaches_the_function(place):
    items = [b"a" * SIZES[place]]
    with fq.Executor("s.db", workers=0) as executor:
        run = executor.submit_map(fail_once, items, run_id="r")
        assert flip_first(ITEMS) == place
        with pytest.raises(fq.StoreError, match="checksum"):
            run.retry().result()
        assert executor.submit_map(fail_once, items, run_id="r").result() == items


@pytest.mark.parametrize("kind", ["function", "definition"])
def test_damaged_code_is_never_run(kind):
    with fq.Executor("s.db", workers=1) as executor:
        run = executor.submit_map(lambda n: fail_once(n), [1], run_id="r")
        run.wait()
        for (key,) in sql("SELECT parcel FROM code WHERE kind = ?", kind):
            flip(key)
        with pytest.raises(fq.FlexiqError, match="checksum"):
            run.retry().result()
        assert executor.submit_map(lambda n: fail_once(n), [1], run_id="r").result() == [1]


def test_a_step_never_reads_a_damaged_result():
    flow = (
        fq.Workflow("w")
        .step("make", bytes, args=(100,))
        .step("use", fail_once, args=(fq.result_of("make"),), after="make")
    )
    with fq.Executor("s.db", workers=0) as executor:
        run = executor.submit_workflow(flow)
        flip_first(RESULTS)
        assert run.retry().result() == bytes(100)


@pytest.mark.parametrize("store", [None, "s.db"])
def test_only_the_maker_of_a_durable_payload_sums_it(store, monkeypatch):
    summed, crc32 = [], zlib.crc32

    def spy(data, *start):
        summed.append((threading.current_thread(), len(data)))
        return crc32(data, *start)

    monkeypatch.setattr(zlib, "crc32", spy)
    items = [bytes([n]) * size for n, size in enumerate([100, 400_000, 1_000_000, 1_000_000])]
    assert fq.map(bytes, items, store=store) == items
    assert {thread for thread, _ in summed} <= {threading.current_thread()}
    total = sum(size for _, size in summed)
    assert 2_400_000 < total < 2_500_000 if store else total == 0
