PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install run test test-gpu test-services

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python train.py model=imnet

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/services

# Needs a GPU, but no download. It installs nothing, and without a .venv it uses the machine's own Python.
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu.checks

# Starts its own PostgreSQL, MLflow, S3 and Slurm on loopback. docs/clusters.md lists the programs that it needs.
test-services: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,services]'
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs tests/services
