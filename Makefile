PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test tutorial

train: .venv/.installed
	$(BIN)/python scripts/train.py model=mlp loss=ssm

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

tutorial: .venv/.installed
	$(BIN)/python tests/test_tutorial.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
