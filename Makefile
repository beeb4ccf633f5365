PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Tests start Python dozens of times, and each start would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test lint collect test-gpu test-services

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pip
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python train.py model=imnet

# Compiling every installed file would double the install's time, and most are never imported.
test: PIP_OPTIONS = --no-compile
test: install
	$(MAKE) --no-print-directory --jobs 2 lint collect
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/services

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Compiles what the tests import, on the core that mypy leaves idle. `make test` reports any error afterwards.
collect: install
	-$(BIN)/pytest --collect-only --ignore tests/services > /dev/null

# Needs a GPU, but no download. It installs nothing, and without a .venv it uses the machine's own Python.
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu.checks

# Starts its own PostgreSQL, MLflow, S3 and Slurm on loopback. docs/clusters.md lists the programs that it needs.
test-services: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,services]'
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs tests/services
