import gc
import multiprocessing
import os
import sys
import threading
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed
from support import interrupt, kill, note, notes, wait_until

import flexiq_mp.joblib  # noqa: F401
from flexiq_mp import _worker
from flexiq_mp._futures import joblib_backend


@pytest.fixture(autouse=True)
def backend():
    with joblib.parallel_config("flexiq_mp", n_jobs=2):
        yield


@pytest.fixture
def own_pools():
    """Lets go of the pool that stays warm after a call with options."""
    yield
    joblib_backend._CustomPool._latest = None
    gc.collect()


def is_on_our_worker():
    return _worker.is_this_process


def test_calls_run_on_our_workers_in_order():
    assert Parallel()(delayed(lambda x: x * x)(x) for x in range(5000)) == [
        x * x for x in range(5000)
    ]
    assert all(Parallel()(delayed(is_on_our_worker)() for _ in range(4)))


def test_generators():
    ordered = Parallel(return_as="generator")(delayed(abs)(-x) for x in range(300))
    unordered = Parallel(return_as="generator_unordered")(delayed(abs)(-x) for x in range(300))
    assert list(ordered) == sorted(unordered) == list(range(300))


@pytest.mark.parametrize("inner", [None, "flexiq_mp"])
def test_nested_calls(inner):
    def outer(count):

        return sum(Parallel(n_jobs=2, backend=inner)(delayed(abs)(x) for x in range(count)))

    assert Parallel()(delayed(outer)(count) for count in (3, 4, 5)) == [3, 6, 10]


def test_an_error_is_raised_and_the_next_call_works():
    with Parallel() as parallel:
        with pytest.raises(ZeroDivisionError):
            parallel(delayed(divmod)(1, x) for x in range(-5, 100))
        assert parallel(delayed(abs)(x) for x in (-1, -2)) == [1, 2]


def test_a_grid_search_gives_the_serial_scores_though_a_worker_is_killed():
    from sklearn.datasets import make_classification
    from sklearn.metrics import accuracy_score
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    def score(estimator, features, labels):
        if is_on_our_worker() and note("scored") == 5:
            note("killed")
            kill()
        return accuracy_score(labels, estimator.predict(features))

    def scores(n_jobs):
        grid = {"max_depth": [1, 2, 4, 8]}
        search = GridSearchCV(
            DecisionTreeClassifier(random_state=0), grid, scoring=score, n_jobs=n_jobs
        )
        return list(
            search.fit(*make_classification(300, random_state=0)).cv_results_["mean_test_score"]
        )

    assert scores(2) == scores(1)
    assert notes("killed")


def test_one_calls_generator_is_anothers_input():
    squares = Parallel(return_as="generator")(delayed(pow)(x, 2) for x in range(3000))
    assert Parallel()(delayed(str)(x) for x in squares) == [str(x * x) for x in range(3000)]


def test_an_error_leaves_another_call_on_the_same_backend_alone():
    others = Parallel(return_as="generator")(delayed(abs)(-x) for x in range(50_000))
    with pytest.raises(ZeroDivisionError):
        Parallel()(delayed(divmod)(1, x) for x in range(-5, 5))
    assert list(others) == list(range(50_000))


def test_an_error_does_not_wait_for_an_earlier_call():
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(time.sleep)(600), delayed(divmod)(1, 0)])


def test_an_error_in_the_input_does_not_wait_for_an_earlier_call():
    def calls():
        yield delayed(time.sleep)(600)
        yield from (delayed(abs)(x) for x in range(20))
        raise KeyError("input")

    with pytest.raises(KeyError):
        Parallel()(calls())


def test_the_timeout_holds():
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.2)(delayed(time.sleep)(600) for _ in range(2))


def test_slow_calls_in_one_of_joblibs_batches_are_shared_out():
    def meet(x):
        if x < 2:  # Neither ends before the other has started.
            note("arrived")
            wait_until(lambda: len(notes("arrived")) == 2)
        return x

    assert Parallel(batch_size=8)(delayed(meet)(x) for x in range(16)) == list(range(16))


def test_a_large_array_travels_once_for_each_call_of_parallel(monkeypatch):
    from flexiq_mp._platform.blobs import Blob

    write, written = Blob.write, []
    monkeypatch.setattr(Blob, "write", lambda chunks: written.append(1) or write(chunks))
    tables = {"inside another argument": np.arange(200_000)}
    (table,) = tables.values()
    with Parallel(batch_size=2) as parallel:
        for step in (1, 2):
            table[7] = -step
            look_up = delayed(lambda x, of: int(next(iter(of.values()))[x]))
            assert parallel(look_up(x, of=tables) for x in range(40)) == table[:40].tolist()
            assert len(written) == step


def test_one_argument_still_points_into_another():
    nodes, array = [[x] for x in range(50_000)], np.ones(200_000)
    check = delayed(lambda nodes, node, pair: nodes[node[0]] is node and pair[0] is pair[1])
    assert all(Parallel()(check(nodes, nodes[x], (array, array)) for x in range(6)))


@pytest.mark.parametrize("pre_dispatch", ["all", "2 * n_jobs"])
def test_what_an_error_cut_short_stays_out_of_the_next_call(pre_dispatch):
    parallel = Parallel(-1, pre_dispatch=pre_dispatch)
    for _ in range(30):
        with pytest.raises(ZeroDivisionError):
            parallel(delayed(divmod)(1, x) for x in range(40))
        assert parallel(delayed(abs)(x) for x in range(3)) == [0, 1, 2]


@pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])
@pytest.mark.parametrize("count", [0, 50])
def test_batches_that_were_never_submitted_stay_out_of_the_next_call(return_as, count):
    # joblib cuts two batches at a time, and submits the second only if the first succeeds.
    with Parallel(return_as=return_as, batch_size=1, pre_dispatch=1) as parallel:
        with pytest.raises(ZeroDivisionError):
            list(parallel([delayed(abs)(1)] + [delayed(divmod)(1, 0)] * 9))
        assert sorted(parallel(delayed(abs)(x) for x in range(count))) == list(range(count))


def test_ctrl_c_stops_the_work_though_the_input_is_blocked():
    import psutil

    released = threading.Event()

    def sleep():
        note("sleeping", os.getpid())
        time.sleep(600)

    def calls():
        yield from [delayed(sleep)(), delayed(wait_until)(lambda: notes("sleeping"))]
        interrupt()
        released.wait()

    try:
        with pytest.raises(KeyboardInterrupt):
            Parallel(batch_size=1, pre_dispatch=2)(calls())
        wait_until(lambda: not psutil.pid_exists(int(notes("sleeping")[0])))
    finally:
        released.set()


def test_closing_a_generator_leaves_another_call_on_the_same_backend_alone():
    closed = Parallel(return_as="generator")(delayed(abs)(x) for x in range(50_000))
    others = Parallel(return_as="generator")(delayed(abs)(x) for x in range(50_000))
    next(closed)
    with pytest.warns(UserWarning, match="adjusting the input"):
        closed.close()
    assert list(others) == list(range(50_000))


def test_a_nested_call_uses_threads_as_with_joblibs_own_backend():
    def inner_places():
        place = delayed(lambda: (os.getpid(), threading.get_ident()))
        return Parallel(2)(place() for _ in range(2)), os.getpid(), threading.get_ident()

    ((places, worker, main_thread),) = Parallel()([delayed(inner_places)()])
    assert all(pid == worker and thread != main_thread for pid, thread in places)


def test_a_malformed_task_is_an_error():
    with pytest.raises(TypeError):
        Parallel()(None if x == 50 else delayed(abs)(x) for x in range(100))


def test_the_input_may_make_a_call_without_input():
    calls = (delayed(abs)(x + len(Parallel()([]))) for x in range(40))
    assert Parallel()(calls) == list(range(40))


def test_a_call_that_changes_a_large_argument_leaves_it_whole_for_later_batches():
    def spoil(array):
        total = array.sum()
        array[:] = 0
        return total

    ones = np.ones(200_000)
    assert Parallel(batch_size=1)(delayed(spoil)(ones) for _ in range(12)) == [200_000] * 12


def test_large_arguments_that_differ_are_not_mixed_up():
    def calls():
        for x in range(60):
            array = np.full(200_000, x)  # Its id is soon free for another.
            yield from [delayed(np.max)(array)] * 3

    assert Parallel(batch_size=1)(calls()) == [x for x in range(60) for _ in range(3)]


def test_an_initializer_runs_once_in_each_of_its_own_workers(own_pools):
    def prepare(name):
        note("prepared", os.getpid())
        sys.prepared_for = name

    def prepared_for():
        return getattr(sys, "prepared_for", None), os.getpid()

    def run(**options):
        names, pids = zip(
            *Parallel(**options)(delayed(prepared_for)() for _ in range(6)), strict=True
        )
        return set(names), {str(pid) for pid in pids}

    with joblib.parallel_config("flexiq_mp", initializer=prepare, initargs=("a",)):
        first, second, other = run(), run(), run(initargs=("b",))
    assert (first[0], second[0], other[0], run()[0]) == ({"a"}, {"a"}, {"b"}, {None})
    assert all(notes("prepared").count(pid) == 1 for pid in first[1] | second[1] | other[1])
    assert len(first[1] | second[1]) <= 2
    with pytest.raises(ValueError, match="initargs must be a tuple"):
        run(initializer=prepare, initargs="a")


def test_inner_max_num_threads_wins_over_the_environment(own_pools, monkeypatch):
    from threadpoolctl import threadpool_info

    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    calls = [delayed(os.getenv)(name) for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")]
    with joblib.parallel_config("flexiq_mp", inner_max_num_threads=3):
        assert Parallel()(calls) == ["3", "3"]
    with joblib.parallel_config("flexiq_mp", inner_max_num_threads=1):
        (pools,) = Parallel()([delayed(lambda: (np.ones(1), threadpool_info())[1])()])
        assert {pool["num_threads"] for pool in pools} == {1}
    assert Parallel()(calls) == ["5", "5"]
