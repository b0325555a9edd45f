PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: demo test test-live lint lab bench

demo: .venv/installed-demo
	$(BIN)/tpukit demo

test: .venv/installed-$(EXTRAS)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadscope --nbval-lax $(ARGS)

# Spends money: see docs/fidelity.md.
test-live: .venv/installed-$(EXTRAS)
	$(BIN)/python -m tests.contract.live $(ARGS)

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/installed-$(EXTRAS)
	$(BIN)/jupyter lab notebooks/dashboard.ipynb

bench: .venv/installed-$(EXTRAS)
	$(BIN)/python -m tests.benchmarks $(ARGS)

.venv/installed-%: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpukit needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
