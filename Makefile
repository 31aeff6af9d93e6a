PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NEWEST_PYTHON = 3.14
FOR_CONTRACT = hypothesis numpy pandas psutil pyarrow pytest 'pytest-asyncio>=1.4' pytest-timeout tqdm
BUILD = setup.py --quiet build_ext --inplace
INTERPRETED = ASYNCDAG_INTERPRETED=1

.PHONY: install wheel demo test test-interpreted test-oldest test-newest lint docs models search bench chaos chaos-pools chaos-keyed fuzz

# It compiles the extensions whose sources have changed, so every target that runs the package depends on it.
install: $(VENV)/.installed
	$(BIN)/python $(BUILD)

wheel: $(VENV)/.installed
	rm -rf build/lib.*
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

# The tests need Graphviz's dot and a PostgreSQL server, which PyPI does not have.
$(VENV)/.test: $(VENV)/.installed
	tests/install-dot $(abspath $(VENV))/graphviz
	tests/install-postgresql $(abspath $(VENV))/postgresql
	touch $@

# The dependencies that pyproject.toml declares, each at its lower bound.
$(VENV)-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(INTERPRETED) $(@D)/bin/python -m pip install --quiet -e . $(FOR_CONTRACT) \
		$$(sed -n '/^dependencies/{s/.*\[//;s/[]",]//g;s/>=/==/gp;}' pyproject.toml)
	touch $@

$(VENV)-newest/.installed: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python -m pip install --quiet -e . $(FOR_CONTRACT) cython setuptools
	touch $@

$(VENV)/.search: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -e '.[search,learning]'
	$(BIN)/python -m examples.search_service.models
	$(BIN)/python -m examples.agent.model
	touch $@

$(VENV)/.bench: $(VENV)/.search $(VENV)/.test
	$(BIN)/python -m pip install --quiet -e '.[bench]'
	touch $@

demo: install
	$(BIN)/python examples/hello.py

test: install $(VENV)/.test
	PATH="$$PATH:$(abspath $(VENV))/graphviz/bin" $(BIN)/python -m pytest -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The tests that patch or trace what is otherwise compiled, and those of the modules that have two forms.
test-interpreted: $(VENV)/.installed
	$(INTERPRETED) $(BIN)/python -m pytest -m 'interpreted or both_forms' $(ARGS)

test-oldest: $(VENV)-oldest/.installed
	$(INTERPRETED) $(VENV)-oldest/bin/python -m pytest tests/contract $(ARGS)

# conda-forge's Pythons lack some system calls, so it also runs the tests of what stands in for those.
test-newest: $(VENV)-newest/.installed
	$(VENV)-newest/bin/python $(BUILD)
	$(VENV)-newest/bin/python -m pytest tests/contract tests/engine/dynamic tests/everyday tests/tasks \
		tests/durable/test_function.py 'tests/durable/test_random_programs.py::test_every_replay_does_the_same[sqlite]' \
		tests/stress/test_sequential.py tests/transport/test_pipe.py tests/transport/test_service_threads.py tests/wire/test_plain_codec.py \
		tests/cluster/test_shared_memory.py tests/backends/test_scripts.py tests/backends/test_main_module.py $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, with search and a generated reference, in build/docs. A broken link fails it.
docs: $(VENV)/.installed
	$(BIN)/mkdocs build

# The packages and models of the search and agent examples. Without them, their tests are skipped.
models: $(VENV)/.search

search: install models
	$(BIN)/python -m examples.search_service $(ARGS)

bench: install $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install $(VENV)/.test
	$(BIN)/python -m tests.chaos.pools
	$(BIN)/python -m tests.chaos.keyed
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-pools: install
	$(BIN)/python -m tests.chaos.pools $(ARGS)

chaos-keyed: install $(VENV)/.test
	$(BIN)/python -m tests.chaos.keyed $(ARGS)

# It builds a copy of the package with AddressSanitizer, which needs GCC. Warnings of failed allocations are expected.
fuzz: $(VENV)/.installed
	rm -rf build/fuzz/asyncdag
	mkdir -p build/fuzz
	tar -c --exclude='*.so' asyncdag tests/fuzz setup.py pyproject.toml README.md LICENSE | tar -x -C build/fuzz
	cd build/fuzz && ASYNCDAG_INTERPRETED=0 ASYNCDAG_CFLAGS='-g -O1 -fsanitize=address' $(abspath $(BIN))/python $(BUILD)
	cd build/fuzz && LD_PRELOAD=$$(gcc -print-file-name=libasan.so) PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=64 \
		$(abspath $(BIN))/python -m tests.fuzz $(ARGS)
