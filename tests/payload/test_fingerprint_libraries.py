"""Libraries' objects count by content: not by address, timing, layout in memory or past use."""

import importlib
import json
import pickle
import random
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import run_script

from flexiq_mp._fingerprint.digests import describe_changes, differing, fingerprint


class Library:
    """A module that is imported on first use. Each of xdist's workers collects this file."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks for its own marks
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


numba, pl, scipy, sklearn = map(Library, ["numba", "polars", "scipy", "sklearn"])
LABELS = np.arange(40) % 2
ONES = np.ones(3)


def points(k):
    return np.random.default_rng(k).random((40, 3))


def predict(model):
    model.predict(points(0))


def check(make, use=None):
    """`make(1)` matches itself, made again or after `use`, and does not match `make(2)`."""
    first = make(1)
    before = fingerprint(first, "x")
    if use:
        use(first)
    assert fingerprint(first, "x") == fingerprint(make(1), "x") == before
    assert fingerprint(make(2), "x") != before


def counter_class(k):
    @numba.experimental.jitclass([("n", numba.int64)])
    class Counter:
        def __init__(self, n):
            self.n = n

        def scaled(self):
            return self.n * k

    return Counter


def scale_into(k):
    def scale(x, out):
        out[0] = x[0] * k

    return scale


def summing(k):
    def total(n):
        t = 0
        for i in range(n):
            t += i * k
        return t

    return numba.njit(locals={"t": numba.float64})(total)


GRID = [{"C": [1.0]}, {"tol": [0.1]}]
CASES = {
    "njit": (summing, lambda f: f(2)),
    "njit's options": (lambda k: numba.njit(fastmath=k == 1)(lambda x: x), None),
    "njit's signature": (lambda k: numba.njit(f"f{4 * k}(f8)")(lambda x: x), None),
    "vectorize": (lambda k: numba.vectorize(lambda x: x * k), lambda f: f(ONES)),
    "guvectorize": (lambda k: numba.guvectorize("(n)->(n)")(scale_into(k)), None),
    "cfunc": (lambda k: numba.cfunc("f8(f8)")(lambda x: x * k), lambda f: f.ctypes(1)),
    "stencil": (lambda k: numba.stencil(lambda x: x[0] * k), None),
    "jitclass": (counter_class, None),
    "vectorizer": (
        lambda k: sklearn.feature_extraction.text.TfidfVectorizer(stop_words=["a"]).fit(
            ["red fox", "owl" * k]
        ),
        lambda words: words.transform(["fox"]),
    ),
    "forest": (
        lambda k: sklearn.ensemble.RandomForestClassifier(2, random_state=0).fit(points(k), LABELS),
        predict,
    ),
    "neighbors": (
        lambda k: sklearn.pipeline.make_pipeline(sklearn.neighbors.KNeighborsClassifier()).fit(
            points(k), LABELS
        ),
        predict,
    ),
    "search": (
        lambda k: sklearn.model_selection.GridSearchCV(
            sklearn.linear_model.LogisticRegression(), GRID, cv=2
        ).fit(points(k), LABELS),
        None,
    ),
    "sparse": (lambda k: scipy.sparse.csr_array(np.eye(3) * k), lambda matrix: matrix.max()),
    "sparse dict": (lambda k: scipy.sparse.dok_array(np.eye(3) * k), None),
    "factors": (lambda k: scipy.sparse.linalg.splu(scipy.sparse.csc_array(np.eye(3) * k)), None),
    "distribution": (lambda k: scipy.stats.norm(0, k), lambda normal: normal.rvs()),
    "k-d tree": (lambda k: scipy.spatial.KDTree(points(k), 4), lambda tree: tree.query(ONES)),
    "triangles": (
        lambda k: scipy.spatial.Delaunay(points(k)),
        lambda mesh: mesh.find_simplex(ONES),
    ),
    "groups": (lambda k: pd.DataFrame({"a": [1, k]}).groupby("a"), lambda groups: groups.size()),
    "own generator": (np.random.RandomState, None),
    "shared generator": (lambda k: [random._inst, k], lambda _: random.random()),
    "objects in polars": (lambda k: pl.Series([{k}], dtype=pl.Object), None),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_real_change_counts(case):
    check(*CASES[case])


def test_the_fields_of_a_jitclass_instance_count():
    check(counter_class(1))


TENSORS = {
    "view": lambda torch, k: torch.cat([torch.rand(2), torch.ones(1) * k])[2:],
    "column": lambda torch, k: (torch.ones(1, 3) * k)[:, 1],
    "scalar": lambda torch, k: torch.tensor(k, dtype=torch.bfloat16),
    "type": lambda torch, k: torch.zeros(2, dtype=[torch.int32, torch.float32][k - 1]),
    "sparse": lambda torch, k: (torch.eye(2) * k).to_sparse(),
    "generator": lambda torch, k: torch.Generator().manual_seed(k),
}


@pytest.mark.parametrize("case", TENSORS)
def test_tensors_count_by_content(case):
    torch = pytest.importorskip("torch")
    check(lambda k: TENSORS[case](torch, k))
    stored = pickle.loads(pickle.dumps([TENSORS[case](torch, 1)] * 2))
    assert differing(stored, [TENSORS[case](torch, k) for k in (1, 2)]) == [1]


def test_a_torch_model_counts_by_its_weights_and_hooks():
    torch = pytest.importorskip("torch")

    def model(seed, factor=1):
        torch.manual_seed(seed)
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 1))
        layer.register_forward_hook(lambda _, given, result: result * factor)
        return layer

    check(model, lambda layer: layer(torch.ones(3)))
    check(lambda k: model(0, k))


COLUMNS = {
    "numbers": ([1, None, 2, 3], [1, 2, None, 3], [1, None, 2, 4], [1.0, None, 2.0, 3.0]),
    "flags": ([True, None, False], [True, None, True]),
    "text": (["ab", None, "c", "é" * 20], ["a", None, "bc", "é" * 20], ["ab", "", "c", "é" * 20]),
    "bytes": ([b"a", b"b"], [b"ab", b""]),
    "lists": ([[1], [], None, [2, None]], [[], [1], None, [2, None]], [[1], [], None, [2, 0]]),
    "structs": ([{"a": 1}, None, {"a": None}], [{"a": 1}, {"a": None}, None], [{"b": 1}] * 3),
}


def polars_frames(values):
    whole = pl.DataFrame({"x": values})
    return whole, pl.concat([whole[:1], pl.concat([whole, whole])[1 : len(values)]], rechunk=False)


def arrow_tables(values):
    whole = pa.table({"x": values})
    return whole, pa.concat_tables([whole[:1], whole[:0], whole[1:]])


@pytest.mark.parametrize("tables", [polars_frames, arrow_tables])
@pytest.mark.parametrize("case", COLUMNS)
def test_columns_count_by_value_however_they_are_cut(case, tables):
    wholes, pieces = zip(*map(tables, COLUMNS[case]), strict=True)
    assert differing(wholes, pieces) == []
    assert len({fingerprint(table, "x")["x"] for table in wholes}) == len(wholes)


def test_the_padding_of_long_doubles_does_not_count():
    old, new = (np.full(64, byte, "u1").view(np.longdouble) for byte in (0, 255))
    for array in (old, new):
        np.add(np.ones(len(array)), 1, out=array, dtype=np.longdouble)
    assert differing([old, old], [new, new + 1]) == [1]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_the_value_of_a_type_alias_counts():
    def alias(k):
        exec(f"type Row = {'int' if k == 1 else 'str'}", namespace := {"__name__": "__main__"})
        return namespace["Row"]

    check(alias)


def test_a_parallel_ufunc_counts_as_the_module_that_has_it():
    kernels = (
        "import numba\nscale = numba.vectorize(['f8(f8)'], target='parallel')(lambda x: x * 3)"
    )
    script = """
        import json, pathlib, kernels
        from flexiq_mp._fingerprint.digests import fingerprint
        before = fingerprint(kernels.scale, "x")
        file = pathlib.Path("kernels.py")
        file.write_text(file.read_text().replace("3", "4"))
        print(json.dumps([before, fingerprint(kernels.scale, "x")]))
    """
    with open("kernels.py", "w") as file:
        file.write(kernels)
    assert describe_changes(*json.loads(run_script(script)[0])) == ["module kernels changed"]
