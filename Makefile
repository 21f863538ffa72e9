PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo models test lint bench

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

# The checker against brute force, on a hundred times the programs that `make test` runs.
soak: $(VENV)/.has-test
	$(BIN)/python -m tests.ordering.soak 200000

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
