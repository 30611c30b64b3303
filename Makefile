PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: run test test-full gpu-report lint

run: $(READY)
	$(BIN)/dovetail serve $(MODEL) $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-full: $(READY)
	$(PYTEST) -m '' $(ARGS)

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
