PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Environments that only some targets need.
ENVS ?= build
CONDA ?= micromamba

.PHONY: setup demo test test-manual test-install test-gpu gpu-wheels test-compat bench fuzz lint

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/unstall demo

# The tests mostly wait, so two at a time take half as long even on two cores.
# They start hundreds of Pythons, each of which would compile our source again where PYTHONDONTWRITEBYTECODE is set.
test: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-manual: $(READY)
	WHOLE_MANUAL=1 $(BIN)/pytest tests/docs

test-install: $(READY)
	TEST_INSTALL=1 $(BIN)/pytest tests/install

# On a machine with a GPU, under a PYTHON that has torch. With no package registry there, bring build/wheels along.
test-gpu:
	$(PYTHON) benchmarks/gpu_check.py

gpu-wheels:
	$(PYTHON) benchmarks/gpu_check.py --download $(GPU_PYTHON)

# From conda-forge, whose torch for the CPU is far smaller than PyPI's.
test-compat: $(ENVS)/oldest/.ready $(ENVS)/newest/.ready
	$(ENVS)/oldest/bin/python -m pytest tests/capture tests/safety
	$(ENVS)/newest/bin/python -m pytest tests/capture tests/safety

$(ENVS)/oldest/.ready: PACKAGES := python=3.10 pytorch-cpu=2.4
$(ENVS)/newest/.ready: PACKAGES := pytorch-cpu=2.14
$(ENVS)/oldest/.ready $(ENVS)/newest/.ready: pyproject.toml
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge $(PACKAGES) pip
	$(@D)/bin/python -m pip install --quiet --editable . pytest hypothesis
	touch $@

# It fails if a target is missed, once it has shown them all.
bench: $(ENVS)/peers/.ready $(ENVS)/hta/.ready
	$(ENVS)/peers/bin/python benchmarks/overhead.py; missed=$$?; \
	$(ENVS)/peers/bin/python benchmarks/traces.py --hta $(ENVS)/hta/bin/python $(TRACE) || missed=1; \
	$(ENVS)/peers/bin/python benchmarks/scale.py && exit $$missed

fuzz: $(ENVS)/peers/.ready
	$(ENVS)/peers/bin/python tests/store/fuzz_reader.py -max_total_time=60 -rss_limit_mb=512 -timeout=5
	$(ENVS)/peers/bin/python tests/traces/fuzz_parser.py -max_total_time=60 -rss_limit_mb=512 -timeout=5

# HolisticTraceAnalysis needs an older pandas, and none of the JupyterLab that it asks for.
$(ENVS)/hta/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'pandas<3' plotly networkx psutil pydot pyyaml
	$(@D)/bin/pip install --quiet --no-deps HolisticTraceAnalysis==0.5.0
	touch $@

$(ENVS)/peers/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable . \
		traceml-ai==0.5.0 py-spy Pillow atheris
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

include integrations.mk
