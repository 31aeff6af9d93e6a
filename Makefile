PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NEWEST_PYTHON = 3.14
FOR_CONTRACT = hypothesis numpy pandas psutil pyarrow pytest 'pytest-asyncio>=1.4' pytest-timeout tqdm

.PHONY: install demo test test-oldest test-newest lint models search bench chaos

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

# The tests of pictures need Graphviz's dot, which PyPI does not have.
$(VENV)/.test: $(VENV)/.installed
	tests/install-dot $(abspath $(VENV))/graphviz
	$(BIN)/python -m compileall -q asyncdag # or each of the tests' actors may compile it again
	touch $@

# The dependencies that pyproject.toml declares, each at its lower bound.
$(VENV)-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet -e . $(FOR_CONTRACT) \
		$$(sed -n '/^dependencies/{s/.*\[//;s/[]",]//g;s/>=/==/gp;}' pyproject.toml)
	touch $@

$(VENV)-newest/.installed: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python -m pip install --quiet -e . $(FOR_CONTRACT)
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

test: $(VENV)/.test
	PATH="$$PATH:$(abspath $(VENV))/graphviz/bin" $(BIN)/python -m pytest $(ARGS)

test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/python -m pytest tests/contract $(ARGS)

# conda-forge's Pythons lack some system calls, so it also runs the tests of what stands in for those.
test-newest: $(VENV)-newest/.installed
	$(VENV)-newest/bin/python -m pytest tests/awaiting tests/contract tests/ordinary tests/cluster/test_shared_memory.py \
		tests/process/test_scripts.py tests/unit/test_threads.py $(ARGS)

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
