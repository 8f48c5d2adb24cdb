PYTHON ?= python3
BENCH ?= speed growth reruns data folds frames cores dask
JOBS ?= 3
NEWEST_PYTHON ?= 3.15
CONDA ?= $(firstword $(shell for name in micromamba mamba conda; do command -v $$name || :; done) conda)
PYTEST = -m pytest -n $(JOBS) --dist worksteal
# Each guarantee of docs/guarantees.md, a kernel's interrupt and the short chaos run.
QUICK_ON_WINDOWS = tests/systems tests/chaos tests/reruns/test_updates.py \
	$(patsubst %,tests/calls/test_%.py,array_views csv futures map workflows) \
	$(patsubst %,tests/faults/test_%.py,caller_signals clocks locks lost_files memory owners \
		stalled_stores store_faults system unpickling worker_deaths) \
	tests/reruns/test_files.py::test_own_and_shared_files \
	tests/reruns/test_files.py::test_a_changed_shared_file_is_named_and_can_be_kept \
	tests/faults/frozen/test_archive.py::test_its_runs_can_be_read

.PHONY: demo test test-windows test-windows-quick test-macos-path test-newest lint bench chaos

demo: .venv-demo/ready
	.venv-demo/bin/python examples/complexity.py
	.venv-demo/bin/flexiq-mp csv examples/loans.py:schedule examples/loans.csv -o -

test: .venv-test/ready
	.venv-test/bin/python $(PYTEST)

# Windows CPython under Wine. The script installs what is missing.
test-windows:
	tests/systems/wine.sh $(PYTEST) --timeout 600 $(TESTS)

test-windows-quick:
	$(MAKE) test-windows TESTS="$(QUICK_ON_WINDOWS)"

test-macos-path: .venv-test/ready
	FLEXIQ_MP_NO_LINUX_CALLS=1 .venv-test/bin/python $(PYTEST) $(TESTS)

# Pickling and fingerprints depend on bytecode, which each version of Python changes.
test-newest: .venv-newest/ready
	.venv-newest/bin/python $(PYTEST) tests/payload tests/faults/frozen

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/mypy --platform win32 --cache-dir .mypy_cache/win32
	.venv-test/bin/mypy --platform darwin --cache-dir .mypy_cache/darwin
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(BENCH) --save build/benchmarks.json --docs

chaos: .venv-test/ready
	.venv-test/bin/python tests/chaos/harness.py --kills 1000 --seed 1

GROUPS_test = --group test --group lint
GROUPS_bench = --group bench
GROUPS_newest = --group test

.venv-newest/ready: override PYTHON = .venv-python-$(NEWEST_PYTHON)/bin/python
.venv-newest/ready: .venv-python-$(NEWEST_PYTHON)/bin/python

# The newest Python comes from the PATH, or else from conda-forge.
.venv-python-%/bin/python:
	if python$* -V >/dev/null 2>&1; then python$* -m venv --without-pip .venv-python-$*; \
	else $(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv-python-$*" \
		--override-channels --channel conda-forge python=$*; fi

# Dependency groups need pip 25.1.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet "pip>=25.1"
	.venv-$*/bin/python -m pip install --quiet --editable . $(GROUPS_$*)
	touch $@

.PRECIOUS: .venv-%/ready
