PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt torch
# Python then compiles only the modules that are used, and each once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs bench test-gpu bench-gpu

demo: $(VENV)/.base
	$(BIN)/samestep demo $(ARGS)

# On the CPU, wherever it runs: test-gpu has the rest.
test: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# What the scripts in benchmarks/ compare with.
bench: $(VENV)/.bench

# These two use the machine's own torch and Triton, so that they need no network.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/optimizers.py --device cuda $(ARGS)
	PYTHONPATH=src $(PYTHON) benchmarks/engine_cuda.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
