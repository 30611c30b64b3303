PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
SEED ?= $(shell $(PYTHON) -c 'import secrets; print(secrets.randbits(32))')
BIN := .venv/bin
READY := .venv/.installed
OUTSIDE := .venv/outside
SITE := -c 'import site; print(site.getsitepackages()[0])'
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# The tests start dozens of Python processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-full test-clients gpu-report lint

run: $(READY)
	$(BIN)/dovetail serve $(MODEL) $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

# Property tests get a new seed in each run. SEED=N repeats one.
test-full: $(READY)
	$(PYTEST) -m '' --hypothesis-seed=$(SEED) $(ARGS)

test-clients: $(OUTSIDE)/.installed
	DOVETAIL_TEST_CLIENTS=$(OUTSIDE)/bin $(BIN)/pytest -rP tests/serve/ingress/test_client_examples.py tests/serve/test_trl.py $(ARGS)

# Uses $(PYTHON) as it is: no network, no Ray and no install step.
gpu-report:
	PYTHONPATH=kernels:engine $(PYTHON) -m benchmarks.gpu_report $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# It sees the packages of .venv, torch among them, and changes none.
$(OUTSIDE)/.installed: $(READY) tests/serve/outside.txt
	$(PYTHON) -m venv --without-pip $(OUTSIDE)
	$(BIN)/python $(SITE) > "$$($(OUTSIDE)/bin/python $(SITE))/dovetail.pth"
	$(OUTSIDE)/bin/python -m pip install --quiet --requirement tests/serve/outside.txt
	touch $@
