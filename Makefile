PYTHON ?= python3
# The release that the tests run on. The package itself accepts torch 2.11 and later.
TORCH ?= torch==2.13.0
EXTRAS := test,lint,docs
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo train test test-peers test-torch lint docs benchmark

demo: $(VENV)/installed
	$(BIN)/python scripts/demo.py

train: $(VENV)/installed
	$(BIN)/python scripts/train.py --task simstate/Cartpole-v0 --out runs/make-train --overwrite

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# ManiSkill and what it needs take hundreds of megabytes, so they have an environment of their own.
test-peers: .venv-lerobot/installed
	$(MAKE) .venv-peers/installed VENV=.venv-peers EXTRAS=maniskill,lerobot ALSO=pytest
	.venv-peers/bin/python -m pytest tests/peers

# LeRobot needs an older torch than simstate accepts, so it reads our data sets from a third.
.venv-lerobot/installed:
	$(PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/python -m pip install --no-compile 'lerobot==0.4.4'
	touch $@

# The oldest release that the package accepts, and the newest that there is.
test-torch:
	$(MAKE) test VENV=.venv-torch-oldest TORCH='torch==2.11.*'
	$(MAKE) test VENV=.venv-torch-newest TORCH=torch PIP_FLAGS=--upgrade --always-make

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the reference, as a site in site/. A dead link fails it.
docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/installed
	$(BIN)/python scripts/benchmark.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("simstate needs Python 3.11 or later; name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PIP_FLAGS) '$(TORCH)' --editable '.[$(EXTRAS)]' $(ALSO)
	touch $@
