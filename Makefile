# Each target makes the virtual environment that it needs, in .venv.
PYTHON ?= python3
MODEL ?= models/penguins.bn
BIN := .venv/bin

.PHONY: run test lint docs hooks bench

run: .venv/run
	$(BIN)/bndsl run $(MODEL)

test: .venv/test
	$(BIN)/pytest -q -n auto

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build --strict

hooks: .venv/lint
	$(BIN)/pre-commit install

bench: .venv/test
	$(BIN)/python benchmarks/run.py $(JOBS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
