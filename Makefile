PYTHON ?= python3
VENV ?= .venv
FIELD ?= .venv-field
BIN := $(VENV)/bin
PYTEST := pytest -q -rfEs -n auto --maxprocesses 4 --dist loadfile
NEED_EXTRAS := field frontends ops lowering cli/test_bad_files.py cli/test_check.py cli/test_made_up.py \
	cli/test_models.py examples/test_answer_service.py examples/test_ingest.py ordering/test_sanitizer.py \
	runtime/test_clusters.py trace/test_browser.py trace/test_docs.py trace/test_page.py trace/test_otel.py
CORE_TESTS := $(addprefix --ignore=tests/,$(NEED_EXTRAS)) --deselect tests/cli/test_explore.py::test_a_cluster \
	--deselect tests/cli/test_explore.py::test_an_address_that_dask

INTERPRETED := ASYNCGERT_INTERPRETED=1
COMPILE := -m asyncgert.compiling.build
SECOND_PASS := -m "interpreted or both_ways" -k "not uvloop"

.PHONY: compile demo test test-long test-core test-lowest coverage lint bench models mutants soak installs field

demo: $(VENV)/.has-core
	$(BIN)/asyncgert demo --trace demo-trace.html

# Rebuilds what has changed, in this checkout. With `VENV=...` it borrows an environment, and installs nothing.
compile: $(if $(filter file,$(origin VENV)),$(VENV)/.has-compile)
	$(INTERPRETED) $(BIN)/python $(COMPILE)

test: $(VENV)/.has-test
	$(INTERPRETED) $(BIN)/python $(COMPILE)
	$(BIN)/$(PYTEST) -m "not long"
	$(INTERPRETED) $(BIN)/$(PYTEST) $(SECOND_PASS)

test-long: $(VENV)/.has-test compile
	$(BIN)/$(PYTEST) -m long

# The tests that need no extra, in an environment that has none.
test-core:
	$(PYTHON) -m venv --clear .venv-core
	.venv-core/bin/python -m pip install -q -e ".[test-core]" $(PINS)
	$(INTERPRETED) .venv-core/bin/python $(COMPILE)
	.venv-core/bin/$(PYTEST) $(CORE_TESTS)
	$(INTERPRETED) .venv-core/bin/$(PYTEST) $(CORE_TESTS) $(SECOND_PASS)

test-lowest:
	$(MAKE) test-core PINS="$(shell sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)"

coverage: $(VENV)/.has-test
	$(INTERPRETED) $(BIN)/$(PYTEST) $(CORE_TESTS) --cov=asyncgert --cov-branch --cov-report=
	for folder in scheduler waiting device ordering; do \
		$(BIN)/coverage report --include="asyncgert/$$folder/*" --fail-under=95 -m || exit; \
	done

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real models on every stream count and many seeds, of which `make test` runs a part.
models: $(VENV)/.has-test
	$(BIN)/python -m tests.lowering.sweep

# Bugs that are planted by editing the source. Each must make some test fail.
mutants: $(VENV)/.has-test
	$(INTERPRETED) $(BIN)/$(PYTEST) -o python_files=mutants.py

# `make bench ONLY=scheduler` runs one suite.
bench: $(VENV)/.has-bench compile
	$(BIN)/python -m benchmarks $(ONLY)

# Long versions of what `make test` samples: the checker against brute force, on one device and with peers
# and graphs, a million troubled runs, the example service under overload, and damaged traces and
# schedule strings.
soak: $(VENV)/.has-test compile
	$(BIN)/python -m tests.ordering.soak 200000
	$(BIN)/python -m tests.ordering.peer_soak 200000
	$(BIN)/python -m tests.soak.runs 1000000
	$(BIN)/python -m tests.soak.service 2000
	$(BIN)/python -m tests.soak.traces 12000
	$(BIN)/python -m tests.soak.schedules 10000

# The demo, installed outside the checkout from a wheel, and with no C compiler from the last commit's git URL.
installs:
	$(PYTHON) -m tests.installs

# Real libraries under the checker. `make field ONLY="FILE FILE.CASE -v"` runs some, and prints their reports.
field: $(FIELD)/.has-libraries $(addprefix $(FIELD)/beside/,$(shell grep '^[a-z]' tests/field/requirements/beside.txt))
	$(if $(ONLY),,$(FIELD)/bin/python -m pytest -q tests/field/triton_kernels.py)
	$(FIELD)/bin/python -m tests.field $(ONLY)
	$(if $(ONLY),,$(FIELD)/bin/python -m tests.field.suites)

$(FIELD)/.has-libraries: tests/field/requirements/base.txt tests/field/requirements/libraries.txt
	test -d $(FIELD) || $(PYTHON) -m venv $(FIELD)
	$(FIELD)/bin/python -m pip install -q -e . -r tests/field/requirements/base.txt
	$(FIELD)/bin/python -m pip install -q --no-deps -r tests/field/requirements/libraries.txt
	touch $@

$(FIELD)/beside/%: | $(FIELD)/.has-libraries
	$(FIELD)/bin/python -m pip install -q --no-deps --target $@ $*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
