PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test test-full lint

run: $(READY)
	$(BIN)/dovetail serve $(MODEL) $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

test-full: $(READY)
	$(BIN)/pytest -m '' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
