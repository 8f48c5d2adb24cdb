PYTHON ?= python3
BENCH ?= speed growth reruns folds cores dask

.PHONY: demo test lint bench chaos

demo: .venv-demo/ready
	.venv-demo/bin/python examples/complexity.py
	.venv-demo/bin/flexiq-mp csv examples/loans.py:schedule examples/loans.csv -o -

test: .venv-test/ready
	.venv-test/bin/pytest -n 3 --dist worksteal

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(BENCH) --save build/benchmarks.json --docs

chaos: .venv-test/ready
	.venv-test/bin/python tests/chaos/harness.py --kills 1000 --seed 1

GROUPS_test = --group test --group lint
GROUPS_bench = --group bench

# Dependency groups need pip 25.1.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet "pip>=25.1"
	.venv-$*/bin/python -m pip install --quiet --editable . $(GROUPS_$*)
	touch $@

.PRECIOUS: .venv-%/ready
