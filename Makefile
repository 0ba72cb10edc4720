# Each target sets up what it needs in .venv. Choose the interpreter with: make test PYTHON=python3.12
VENV ?= .venv
BIN := $(VENV)/bin
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for name in python3.13 python3.12 python3.11 python3; do \
	$$name -c '$(SUPPORTED)' 2>/dev/null && echo $$name && break; done)
SOURCES := pyproject.toml setup.py bitnet_jax/data/tokenizers/merge.c $(wildcard bitnet_jax/backends/kernels/csrc/*)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: quickstart test test-slow test-release test-gpu compile-gpu lint

quickstart: $(VENV)/.installed
	$(BIN)/python -m experiments.run --config quickstart

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not (slow or release or peer or tpu)"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m "slow and not (release or peer or tpu)"

test-release: $(VENV)/.installed-dev
	.ci/release

# Install JAX's CUDA plug-in first: .venv/bin/pip install "jax[cuda12]"
test-gpu: $(VENV)/.installed-dev
	JAX_PLATFORMS=cuda $(PYTEST) -m "not (peer or tpu)" -rs

compile-gpu:
	PYTHON="$(PYTHON)" .ci/compile-gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "bitnet_jax needs Python 3.11, 3.12 or 3.13. Name one with PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed
