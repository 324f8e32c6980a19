PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest lint

demo: .venv/demo-installed
	$(BIN)/opecast demo

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest tests/data/tables tests/data/bandit tests/workflows/compare tests/workflows/monitor

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[mujoco]"
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Every dependency at the lowest version that pyproject.toml allows.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -nE 's/^ +"([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' pyproject.toml > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable . \
		hypothesis lightgbm openpyxl pytest
	touch $@
