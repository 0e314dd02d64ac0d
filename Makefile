PYTHON ?= python3
# The release that the tests run on. The package itself accepts torch 2.11 and later.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo train test lint benchmark

demo: .venv/installed
	$(BIN)/python scripts/demo.py

train: .venv/installed
	$(BIN)/python scripts/train.py --task simstate/Cartpole-v0 --out runs/make-train --overwrite

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/python scripts/benchmark.py

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("simstate needs Python 3.11 or later; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) '$(TORCH)' --editable '.[test,lint]'
	touch $@
