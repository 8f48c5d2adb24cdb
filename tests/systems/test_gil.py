"""A thread that computes gives way to another's urgent work, within limits."""

import threading
from types import SimpleNamespace

import pytest

from flexiq_mp._platform import gil
from flexiq_mp._platform.sync import Latch


class RecordingLatch(Latch):
    def __init__(self):
        super().__init__()
        self.timeouts = []

    def wait(self, timeout=None):
        self.timeouts.append(timeout)


@pytest.fixture
def work(monkeypatch):
    """Urgent work of this thread, whose `age` a test sets."""
    work = SimpleNamespace(age=0.0, ended=RecordingLatch())
    monkeypatch.setattr(gil, "time", SimpleNamespace(monotonic=lambda: work.age))
    gil.begin_urgent(work.ended)
    yield work
    gil.end_urgent()


def give_way_on_another_thread():
    thread = threading.Thread(target=gil.give_way)
    thread.start()
    thread.join()


@pytest.mark.parametrize(("age", "expected"), [(0.001, []), (0.04, [0.06]), (0.5, [])])
def test_only_work_that_is_held_up_is_waited_for_and_not_for_long(work, age, expected):
    work.age = age
    give_way_on_another_thread()
    assert work.ended.timeouts == pytest.approx(expected)


def test_no_thread_waits_for_its_own_work_or_for_work_that_has_ended(work):
    work.age = 0.04
    gil.give_way()
    gil.end_urgent()
    give_way_on_another_thread()
    assert work.ended.is_set
    assert work.ended.timeouts == []
