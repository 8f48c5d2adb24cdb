"""Items that lie far apart, as after a few edits, share batches and still fail alone."""

import csv
import os
import time
from pathlib import Path

import pytest
from support import note, notes, segfault, wait_for_file

import flexiq_mp as fq
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._pool import local
from flexiq_mp._scheduling.dispatcher import Assignment

STORED = {"store": "jobs.db", "run_id": "job"}
SIZE = 3_000
EDITED = [at for at in range(SIZE) if at % 7 == 3 or at % 100 == 4]
MIDDLE = EDITED[200]


def edited(**special):
    items = [f"new {at}" if at in EDITED else f"old {at}" for at in range(SIZE)]
    for word, at in special.items():
        items[at] = word
    return items


def work(item):
    if item == "raises":
        raise ValueError(item)
    if item == "crashes":
        segfault()
    if item == "hangs":
        time.sleep(60)
    if item == "waits":
        wait_for_file("last")
    if item == "last":
        Path("last").touch()
    if item.startswith("new"):
        note("ran", item)
    return item, os.urandom(4)


@pytest.fixture
def batches(monkeypatch):
    sent, send = [], local.LocalPool.send

    def noting(pool, slot, batch):
        sent.append(batch)
        send(pool, slot, batch)

    monkeypatch.setattr(local.LocalPool, "send", noting)
    return sent


def rerun(items, **options):
    """Return the rerun's results, once those of the old items are known to be the first run's."""
    options |= {"workers": options.get("workers", 2), "on_error": "collect", **STORED}
    first = fq.map(work, [f"old {at}" for at in range(SIZE)], **options)
    second = fq.map(work, items, **options)
    assert all(second[at] == first[at] for at in set(range(SIZE)).difference(EDITED))
    return second


@pytest.mark.parametrize("workers", [0, 2])
def test_each_edited_item_runs_once(workers, batches):
    items = edited()
    assert [item for item, _ in rerun(items, workers=workers)] == items
    assert sorted(notes("ran")) == sorted(items[at] for at in EDITED)
    assert not workers or any(len(batch.spans) > 1 for batch in batches)


@pytest.mark.parametrize(
    ("word", "error"),
    [("raises", ValueError), ("crashes", fq.WorkerCrashedError), ("hangs", fq.TaskTimeoutError)],
)
def test_one_of_them_fails_alone(word, error):
    items = edited(**{word: MIDDLE})
    results = rerun(items, task_timeout=2 if word == "hangs" else None)
    failure = results.pop(MIDDLE)
    assert failure.index == MIDDLE and isinstance(failure.exception, error)
    assert [item for item, _ in results] == items[:MIDDLE] + items[MIDDLE + 1 :]


def test_those_behind_a_slow_one_go_to_another_worker():
    items = edited(waits=MIDDLE, last=EDITED[201])
    assert [item for item, _ in rerun(items)] == items
    assert len(notes("ran")) == len(EDITED) - 2


def draw(item):
    return item, fq.rng().random()


def test_each_has_the_random_stream_of_its_own_index():
    fq.map(draw, [f"old {at}" for at in range(SIZE)], seed=1, **STORED)
    assert fq.map(draw, edited(), seed=1, **STORED) == fq.map(draw, edited(), seed=1)


def read(path):
    return path.read_text()


def test_each_keeps_its_own_file():
    paths = [Path(f"{at}.txt") for at in range(120)]
    for changed in paths, paths[::3], paths[::6]:
        for path in changed:
            path.write_text("x" * len(changed))
        assert fq.map(read, paths, **STORED) == list(map(read, paths))


def shout(row):
    return {**row, "text": row["text"].upper()}


def test_edited_rows_of_a_file():
    for items in [f"old {at}" for at in range(SIZE)], edited():
        Path("in.csv").write_text("n,text\n" + "".join(f"1,{item}\n" for item in items))
        fq.map_csv(shout, "in.csv", "out.csv", **STORED)
        with open("out.csv", encoding="utf-8-sig") as file:
            assert [row["text"] for row in csv.DictReader(file)] == list(map(str.upper, items))


@pytest.mark.parametrize("ran", [0, 1])
def test_a_batch_that_comes_back_has_advanced_only_if_an_item_ran(ran):
    # Otherwise its peak of zero would lower the estimate of the items' memory.
    batch = Assignment(None, None, None, 0, 3, 11, None, scattered=IndexSet([(3, 4), (10, 11)]))
    batch.remove(ran, [(3 + ran, 11)])
    assert batch.start == batch.stop and (batch.start > 3) == bool(ran)


def test_edited_rows_of_a_frame_and_of_parquet():
    import pandas as pd

    for items in [f"old {at}" for at in range(SIZE)], edited():
        frame = pd.DataFrame({"n": 1, "text": items})
        wanted = frame.assign(text=frame["text"].str.upper())
        pd.testing.assert_frame_equal(fq.apply(shout, frame, **STORED), wanted)
        frame.to_parquet("in.parquet")
        fq.map_rows(shout, "in.parquet", "out.parquet", store="jobs.db", run_id="file")
    fq.map_rows(shout, "in.parquet", "fresh.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), wanted)
    assert Path("out.parquet").read_bytes() == Path("fresh.parquet").read_bytes()
