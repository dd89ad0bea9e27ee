PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-gpu lint

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/unstall demo

test: $(READY)
	$(BIN)/pytest

# On a machine with an NVIDIA GPU, under a PYTHON that has torch, pytest and our dependencies. It installs nothing.
test-gpu:
	PYTHONPATH="$(CURDIR)/src" $(PYTHON) -m pytest tests/gpu -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
