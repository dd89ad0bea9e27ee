# The tests against real frameworks and launchers, in two environments of their own.
PYTHON ?= python3
FRAMEWORKS := build/integrations/frameworks
MOSAIC := build/integrations/mosaic
REQUIREMENTS := tests/integrations/requirements
INTEGRATIONS ?= tests/integrations

.PHONY: test-integrations example-streaming

test-integrations: $(FRAMEWORKS)/.ready $(MOSAIC)/.ready
	UNSTALL_INTEGRATIONS=1 UNSTALL_MOSAIC_PYTHON="$(CURDIR)/$(MOSAIC)/bin/python" \
		$(FRAMEWORKS)/bin/pytest -rs $(INTEGRATIONS)

example-streaming: $(MOSAIC)/.ready
	$(MOSAIC)/bin/python examples/streaming/run.py

$(FRAMEWORKS)/.ready: pyproject.toml constraints.txt $(REQUIREMENTS)/frameworks.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet --no-compile -r constraints.txt -r $(REQUIREMENTS)/frameworks.txt --editable .
	touch $@

# MosaicML Streaming needs torchvision. conda-forge has a small CPU build; pip's comes with gigabytes of CUDA.
$(MOSAIC)/bin/python:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$(MOSAIC)" --channel conda-forge \
			python=3.11 pip 'pytorch-cpu=2.13' 'torchvision=0.28=cpu*' 'numpy<2.2'; \
	else $(PYTHON) -m venv $(MOSAIC); fi

# Composer asks for an older torch, which its launcher does not need.
$(MOSAIC)/.ready: pyproject.toml $(REQUIREMENTS)/mosaic.txt | $(MOSAIC)/bin/python
	$(MOSAIC)/bin/pip install --quiet --no-compile -r $(REQUIREMENTS)/mosaic.txt --editable .
	$(MOSAIC)/bin/pip install --quiet --no-compile --no-deps mosaicml==0.32.1
	touch $@
