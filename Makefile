PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadscope --nbval-lax
TEST_PATHS := $(filter tests% notebooks% ./% $(CURDIR)/%,$(ARGS))

.PHONY: demo test test-all test-live lint hooks lab bench docs docs-serve

demo: .venv/installed-demo
	$(BIN)/tpukit demo

# The quick tests (see tests/tiers.py). If ARGS names a path, every test in that path.
test: .venv/installed-$(EXTRAS)
	$(PYTEST) $(if $(TEST_PATHS),,-m 'not slow') $(ARGS)

test-all: .venv/installed-$(EXTRAS)
	$(PYTEST) $(ARGS)

# Spends money: see docs/fidelity.md.
test-live: .venv/installed-$(EXTRAS)
	$(BIN)/python -m tests.contract.live $(ARGS)

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: .venv/installed-$(EXTRAS)
	$(BIN)/pre-commit install

lab: .venv/installed-$(EXTRAS)
	$(BIN)/jupyter lab notebooks/dashboard.ipynb

bench: .venv/installed-$(EXTRAS)
	$(BIN)/python -m tests.benchmarks $(ARGS)

# The manual as a site, in site/. A broken link or a page left out of mkdocs.yml fails it.
docs: .venv/installed-$(EXTRAS)
	$(BIN)/mkdocs build

docs-serve: .venv/installed-$(EXTRAS)
	$(BIN)/mkdocs serve

.venv/installed-%: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpukit needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
