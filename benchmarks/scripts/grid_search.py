"""scikit-learn's GridSearchCV on a joblib backend."""

import numpy as np
from harness import WORKERS, Figures, digest, main, timed
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from tools import TOOLS, joblib_backend


def grid_search(tool: str, size: int, backend: str = "loky", large: bool = False) -> Figures:
    """`size` is the number of candidates, each fitted on five folds."""
    if large:
        samples, labels = make_classification(100_000, 50, random_state=0)
        model, grid = GaussianNB(), {"var_smoothing": np.logspace(-9, -2, size)}
    else:
        samples, labels = make_classification(1000, random_state=0)
        model, grid = SVC(), {"C": np.logspace(-1, 2, size)}
    search = GridSearchCV(model, grid, n_jobs=1 if tool == "serial" else WORKERS, refit=False)
    if tool != "serial":
        with TOOLS[tool](backend=backend):
            pass  # Both backends keep their warm workers for the next `Parallel`.
    with joblib_backend(backend):
        seconds, _ = timed(lambda: search.fit(samples, labels))
    return {"seconds": seconds, "answer": digest(search.cv_results_["mean_test_score"].tolist())}


if __name__ == "__main__":
    main(globals())
