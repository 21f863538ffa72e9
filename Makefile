PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-core test-lowest lint bench models soak installs

demo: $(VENV)/.has-core
	$(BIN)/asyncgert demo --trace demo-trace.html

test: $(VENV)/.has-test
	$(BIN)/pytest -q -rs

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real models on every stream count and many seeds, of which `make test` runs a part.
models: $(VENV)/.has-test
	$(BIN)/python -m tests.lowering.sweep

# `make bench ONLY=scheduler` runs one suite.
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ONLY)

# Long versions of what `make test` samples: the checker against brute force, a million troubled runs, and
# the example service under overload.
soak: $(VENV)/.has-test
	$(BIN)/python -m tests.ordering.soak 200000
	$(BIN)/python -m tests.soak.runs 1000000
	$(BIN)/python -m tests.soak.service 2000

# The demo, installed outside the checkout from a wheel and from the git URL of the last commit.
installs:
	$(PYTHON) -m tests.installs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
