"""scikit-learn's GridSearchCV on a joblib backend."""

import numpy as np
from harness import WORKERS, Figures, digest, main, timed
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from tools import TOOLS, joblib_backend


def grid_search(tool: str, size: int, backend: str = "loky") -> Figures:
    """`size` is the number of candidates, each fitted on five folds."""
    samples, labels = make_classification(n_samples=1000, random_state=0)
    jobs = 1 if tool == "serial" else WORKERS
    search = GridSearchCV(SVC(), {"C": np.logspace(-1, 2, size)}, n_jobs=jobs, refit=False)
    if tool != "serial":
        with TOOLS[tool](backend=backend):
            pass  # Both backends keep their warm workers for the next `Parallel`.
    with joblib_backend(backend):
        seconds, _ = timed(lambda: search.fit(samples, labels))
    return {"seconds": seconds, "answer": digest(search.cv_results_["mean_test_score"].tolist())}


if __name__ == "__main__":
    main(globals())
