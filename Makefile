PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: install demo test lint models search bench chaos

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

$(VENV)/.search: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -e '.[search]'
	$(BIN)/python -m examples.search_service.models
	touch $@

$(VENV)/.bench: $(VENV)/.search
	$(BIN)/python -m pip install --quiet -e '.[bench]'
	touch $@

demo: install
	$(BIN)/python examples/hello.py

test: install
	$(BIN)/python -m pytest $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The search example's packages and models. Without them, its tests are skipped.
models: $(VENV)/.search

search: models
	$(BIN)/python -m examples.search_service $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)
