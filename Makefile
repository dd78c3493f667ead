PYTHON ?= python3
BIN := .venv/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
CHECK_PYTHON := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14) and \
	"The pinned torch needs Python 3.11 to 3.14. Install one, and name it: make PYTHON=python3.13")

.PHONY: train test lint notebooks docs benchmark

# More options for fit: make train ARGS="--data.path my.txt"
train: .venv/.installed
	$(BIN)/python -m src.cli fit --config configs/gpt_small.yaml $(ARGS)

# The slow tests alone: make test ARGS="-m slow"
test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(if $(STEADYGPT_TEST_ALL),,-m "not slow") $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs them. To store their outputs too: make notebooks ARGS=--inplace
notebooks: .venv/.installed-dev
	. $(BIN)/activate && jupyter execute --timeout 900 $(ARGS) notebooks/*.ipynb

docs: .venv/.installed
	$(BIN)/python docs/settings_page.py > docs/settings.md

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.installed: pyproject.toml $(CONSTRAINTS)
	@test -x $(BIN)/python || $(PYTHON) -c '$(CHECK_PYTHON)'
	@echo "Setting up .venv. This takes a few minutes, once."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable . || { echo "See 'If the install fails' in docs/machines.md." >&2; exit 1; }
	touch $@

# The book's package is a peer for tests and benchmarks. Its dependencies would bring TensorFlow.
.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps llms-from-scratch
	touch $@
