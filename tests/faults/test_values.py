"""Functions, items, results and exceptions on their way to real workers and back."""

import os
import threading
import traceback

import pytest
from faults import kit
from support import notes, posix_only, run_script

import flexiq_mp as fq


def test_a_scripts_classes_come_back_as_themselves_also_from_an_earlier_process():
    source = """
        import dataclasses, enum
        from support import note
        import flexiq_mp as fq

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            colour: Colour

        class Refused(Exception):
            def __init__(self, code, *, point):
                super().__init__(f"refused with {code}")
                self.code, self.point = code, point

        def move(point):
            if point.x < 0:
                raise Refused(403, point=point)
            note("ran")
            return Point(point.x + 1, Colour.RED)

        method = Point.__eq__
        (moved,) = fq.map(move, [Point(1, Colour.RED)], run_id="good")
        assert isinstance(moved, Point) and moved == Point(2, Colour.RED)
        assert moved.colour is Colour.RED and Point.__eq__ is method
        client = fq.Client()
        if len(client.runs()) == 1:
            fq.map(move, [Point(-1, Colour.RED)], run_id="bad", on_error="collect")
        try:
            client.run("bad").result()
        except Refused as error:
            print(error, error.code, error.point == Point(-1, Colour.RED))
    """
    assert [run_script(source)[0] for _ in range(2)] == ["refused with 403 403 True\n"] * 2
    assert len(notes("ran")) == 1


def test_a_cached_helper_runs_once_for_each_worker_and_run():
    source = """
        import functools, os, time
        from support import note
        import flexiq_mp as fq

        @functools.cache
        def model():
            note("loads", os.getpid())
            return 10

        print(sum(fq.map(lambda x: time.sleep(0.002) or model() * x, range(100), workers=2)))
    """
    assert run_script(source)[0] == "49500\n"
    assert 1 <= len(notes("loads")) == len(set(notes("loads")))


def test_tasks_see_the_initializers_globals_also_in_a_replacement_worker():
    source = """
        import os
        from faults import kit
        from support import note
        import flexiq_mp as fq

        factor = None

        def prepare(value):
            global factor, fresh
            factor, fresh = value, 1
            note("prepared", os.getpid())

        def task(x):
            if x == 2 and kit.is_first_time("once"):
                os._exit(1)
            return factor * x + fresh

        with fq.Executor(workers=1, initializer=prepare, initargs=(10,)) as executor:
            print(fq.map(task, range(4), executor=executor), factor)
            print(executor.submit_workflow(fq.Workflow("w").step("a", task, args=(5,))).result())
    """
    assert run_script(source)[0] == "[1, 11, 21, 31] None\n51\n"
    assert len(notes("prepared")) == 2


def test_a_scripts_traceback_shows_file_line_and_source():
    source = "import flexiq_mp as fq\ndef task(x):\n    return 10 // x\nfq.map(task, [1, 0])"
    _, err = run_script(source, code=1)
    assert 'script.py", line 3, in task\n    return 10 // x' in err
    assert "ZeroDivisionError" in err and "task[1]" in err


def test_a_captured_lock_is_named():
    guard = threading.Lock()
    with pytest.raises(fq.SerializationError, match="guard"):
        fq.map(lambda _: guard.locked(), range(3))


def list_of_zeros(size):
    return [0] * size


def array_of_zeros(size):
    import numpy as np

    return np.zeros(size)


class _BadOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("run_id", [None, "job"])
@pytest.mark.parametrize("make_bad", [threading.Lock, _BadOnArrival], ids=["dump", "load"])
@pytest.mark.parametrize("where", ["list", "iterator", "result"])
def test_one_value_that_cannot_travel_fails_alone(where, make_bad, run_id):
    def spoil(x):
        return make_bad() if x == 500 else [x]

    items = {"list": [*map(spoil, range(999))], "iterator": map(spoil, range(999))}.get(where)
    fn = spoil if where == "result" else list
    results = fq.map(fn, items or range(999), on_error="collect", run_id=run_id)
    failure = results.pop(500)
    assert results == [[x] for x in range(999) if x != 500]
    assert failure.index == 500 and isinstance(failure.exception, fq.SerializationError)
    assert [each.index for each in fq.last_run().failures()] == [500]


def test_an_item_that_kills_whoever_unpickles_it_ends_in_an_error():
    class Bomb:
        def __reduce__(self):
            return os._exit, (5,)

    with pytest.raises(fq.WorkerCrashedError, match="code 5"):
        fq.map(id, [Bomb()])


@pytest.mark.parametrize("make_bad", [threading.Lock, _BadOnArrival], ids=["dump", "load"])
def test_an_exception_that_cannot_travel_still_tells_its_story(make_bad):
    def task(x):
        if x == 1:
            error = LookupError("the real reason")
            error.extra = make_bad()
            raise error
        return x

    first, failure, last = fq.map(task, range(3), on_error="collect")
    assert (first, last) == (0, 2)
    assert "LookupError: the real reason" in "".join(traceback.format_exception(failure.exception))


@pytest.mark.parametrize("call", [fq.map, fq.imap])
@pytest.mark.parametrize("kind", [StopIteration, GeneratorExit, KeyboardInterrupt, MemoryError])
def test_an_exception_that_steers_python_never_cuts_the_results_short_quietly(call, kind):
    def task(x):
        if x == 1:
            raise kind("from the task")
        return x

    with pytest.raises(BaseException) as caught:
        list(call(task, range(3)))
    assert "from the task" in "".join(traceback.format_exception(caught.value))
    assert [each.index for each in fq.last_run().failures()] == [1]


@pytest.mark.parametrize("run_id", [None, "job"])
@pytest.mark.parametrize("size", [10, 1 << 20])
@pytest.mark.parametrize("make", [list_of_zeros, array_of_zeros])
def test_a_retry_and_the_caller_see_the_original_argument(make, size, run_id):
    def task(values):
        values[0] += 1
        return 1 / 0 if kit.is_first_time("once") else values[0]

    item = make(size)
    assert fq.map(task, [item], max_retries=1, run_id=run_id) == [1]
    assert item[0] == 0


@pytest.mark.parametrize(("size", "count"), [(3, 3_000), (100_000, 12)])
@pytest.mark.parametrize("make", [list_of_zeros, array_of_zeros])
def test_a_reused_buffer_counts_with_its_value_at_that_moment(make, size, count):
    buffer = make(size)

    def fill(x):
        buffer[-1] = x
        return buffer

    assert [each[-1] for each in fq.map(fill, range(count))] == list(range(count))
    assert fq.map(lambda values: values[-1], map(fill, range(count))) == list(range(count))


@pytest.mark.parametrize("run_id", [None, "job"])
def test_arrays_of_any_size_are_writable_on_both_sides(run_id):
    import numpy as np

    def double(array):
        array *= 2
        return array

    arrays = [np.arange(size) for size in (0, 1, 1_000, 8_191, 8_192, 16_385, 140_000, 1 << 20)]
    arrays += [np.ones((600, 600), order="F"), np.arange(400_000)[::2]]
    for _ in range(2):  # The second time, a durable run's come from the store.
        for array, result in zip(arrays, fq.map(double, arrays, run_id=run_id), strict=True):
            assert np.array_equal(result, array * 2)
            result += 1


def test_large_results_outlive_their_run():
    import numpy as np

    with fq.Executor("job.db", workers=1) as executor:
        (array,) = executor.submit_map(np.ones, [1 << 20], run_id="job").result()
        assert os.listdir("job.db-blobs") and not kit.stray_blobs("job.db")
        executor.delete_run("job")
    assert array.sum() == 1 << 20


@posix_only("Windows has no limit on descriptors to set")
def test_many_live_large_results_need_few_descriptors():
    source = """
        import resource
        import flexiq_mp as fq

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        results = fq.map(lambda x: bytearray([x % 256]) * 800_000, range(200), workers=2)
        print(all(each[-1] == x % 256 for x, each in enumerate(results)))
    """
    assert run_script(source) == ("True\n", "")


def test_a_result_over_sqlites_limit_for_a_value_is_stored():
    import numpy as np

    size = 1_000_000_001
    with fq.Executor("job.db", workers=1) as executor:
        (result,) = executor.submit_map(lambda n: np.zeros(n, "u1"), [size], run_id="job").result()
        assert (len(result), result[-1]) == (size, 0)
        executor.delete_run("job")


@posix_only("Windows has no limit on descriptors to set")
def test_a_fan_in_gets_more_large_results_than_descriptors_may_be_in_flight():
    source = """
        import os, resource, tempfile
        import flexiq_mp as fq

        def flow(count):
            return (
                fq.Workflow("flow")
                .step("sizes", list, args=([800_000] * count,))
                .fan_out("arrays", bytearray, after="sizes")
                .fan_in("count", len, after="arrays")
            )

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with fq.Executor(workers=1) as executor:
            executor.submit_workflow(flow(1)).result()  # Imports, and starts the worker.
            if os.geteuid() == 0:
                os.seteuid(65534)  # The kernel's limit on descriptors in flight spares root.
            try:
                print(executor.submit_workflow(flow(200)).result())
            finally:
                os.seteuid(os.getuid())
    """
    assert run_script(source, env={"TMPDIR": "/tmp"})[0] == "200\n"
