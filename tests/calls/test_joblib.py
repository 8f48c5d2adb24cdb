import os
import signal

import joblib
import pytest
from joblib import Parallel, delayed
from sklearn.datasets import make_classification
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier
from support import note, notes

import flexiq_mp.joblib  # noqa: F401
from flexiq_mp import worker


@pytest.fixture(autouse=True)
def backend():
    with joblib.parallel_config("flexiq_mp", n_jobs=2):
        yield


def is_on_our_worker():
    return worker.is_this_process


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
    def score(estimator, features, labels):
        if is_on_our_worker() and note("scored") == 5:
            note("killed")
            os.kill(os.getpid(), signal.SIGKILL)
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
