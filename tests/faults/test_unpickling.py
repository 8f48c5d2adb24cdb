"""Items whose unpickling hangs or kills the worker."""

import os
import time
from pathlib import Path

import pytest
from faults import kit
from support import note, segfault

import flexiq_mp as fq


class Handle:
    """Does `act` when it is unpickled anywhere but here."""

    def __init__(self, act=None):
        self.act, self.home = act, os.getpid()

    def __setstate__(self, state):
        if state["act"] and state["home"] != os.getpid():
            state["act"]()


def errors(results):
    return {at: type(r.exception) for at, r in enumerate(results) if isinstance(r, fq.Failure)}


def collect(items, **options):
    return errors(fq.map(bool, items, on_error="collect", workers=1, **options))


def test_an_item_that_hangs_in_unpickling_times_out_alone():
    items = [Handle(), Handle(kit.hold_the_gil), Handle()]
    assert collect(items, task_timeout=0.3) == {1: fq.TaskTimeoutError}


@pytest.mark.parametrize("form", [list, iter])
def test_an_item_that_kills_its_unpickler_fails_alone(form):
    items = [Handle(segfault if at == 7 else None) for at in range(20)]
    assert collect(form(items)) == {7: fq.WorkerCrashedError}


def crash_twice():
    if note("deaths") <= 2:
        os._exit(1)


def test_a_crash_in_unpickling_is_retried():
    assert collect([Handle(), Handle(crash_twice)]) == {}


def test_items_that_share_the_value_at_fault_fail_together():
    shared = Handle(kit.hold_the_gil)
    found = collect([[shared], [Handle()], {"key": shared}], task_timeout=0.3)
    assert found == {0: fq.TaskTimeoutError, 2: fq.TaskTimeoutError}


def nap():
    time.sleep(0.1)


def test_neither_its_neighbours_nor_an_import_use_up_an_items_time(monkeypatch):
    Path("heavy.py").write_text(
        f"import os, time\ntime.sleep(0.7 * (os.getpid() != {os.getpid()}))\nclass Thing: pass"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    import heavy

    assert collect([heavy.Thing(), *(Handle(nap) for _ in range(6))], task_timeout=0.5) == {}
