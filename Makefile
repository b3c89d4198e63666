PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
INSTALLED := .venv/.installed
NEWEST := .venv/newest
TESTS ?= test
# More than a small machine has cores, because many tests wait for other processes.
WORKERS ?= $(if $(filter 1 2,$(shell getconf _NPROCESSORS_ONLN)),3,4)
# The store and SQLite sync every write, so the quick tests' files go to memory if there is room.
IN_MEMORY = $(shell findmnt -nbo AVAIL,OPTIONS /dev/shm 2>/dev/null | \
	awk '$$1 > 8e9 && !/noexec/ { print "PYTEST_DEBUG_TEMPROOT=/dev/shm"; exit }')

# Collecting every test would take each worker a minute.
GPU_TESTS = $(shell grep -rlF --include='test_*.py' mark.gpu tests)

PATIENT_TESTS = tests/platform/engine/estimate/test_real_sizes.py \
	tests/platform/ml/train/test_ranks.py tests/platform/ml/train/test_sharded_state.py

# Without bytecode, each of the tests' many processes would compile weightline anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-servers test-long test-gpu chaos bench lint format
.PHONY: newest newest-versions reference docs

install: $(INSTALLED)

# torch goes in with pip, which honours the wheel or index that a machine is set up for.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/weightline init demo
	$(BIN)/weightline run demo --project demo

test: $(INSTALLED)
	$(IN_MEMORY) $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal \
		-o tmp_path_retention_count=1 -m 'not servers and not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'slow and not servers'

test-servers: $(INSTALLED)
	$(BIN)/pytest -m servers

# Both of the above, side by side. The deployment's many pods need the machine to themselves, so
# beside them run only tests that have no deadline, in the third of the time that the pods leave idle.
test-long: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'slow or servers' \
		$(addprefix --ignore=,tests/k8s $(PATIENT_TESTS))
	nice -n 19 $(BIN)/pytest -m slow $(PATIENT_TESTS) & patient=$$!; \
		$(BIN)/pytest -m 'slow or servers' tests/k8s; deployment=$$?; \
		wait $$patient && exit $$deployment

test-gpu: $(INSTALLED)
	$(BIN)/pytest --gpu --numprocesses $(WORKERS) --dist worksteal -m gpu $(GPU_TESTS)

# Resolves, and installs nothing.
newest-versions: $(INSTALLED)
	$(BIN)/python tests/newest.py > $(NEWEST).in
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --upgrade --no-annotate --no-header \
		--output-file $(NEWEST).txt $(NEWEST).in
	@awk -F== 'NR == FNR { tested[$$1] = $$2; next } $$1 in tested \
		{ print $$1, $$2, ($$2 == tested[$$1] ? "" : "(tested: " tested[$$1] ")") }' \
		constraints.txt $(NEWEST).txt

newest: newest-versions
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --constraint $(NEWEST).txt uv torch
	$(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python --compile-bytecode \
		--requirements $(NEWEST).txt
	$(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python --no-deps --editable .
	$(MAKE) $(TESTS) BIN=$(NEWEST)/bin INSTALLED=

chaos: $(INSTALLED)
	WEIGHTLINE_CHAOS=full WEIGHTLINE_CHAOS_SEED=$(SEED) $(BIN)/pytest tests/chaos $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

reference: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m manual.reference

docs: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m manual.site

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
