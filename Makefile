# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
OLD := .venv-oracle/bin

.PHONY: demo test lint test-install test-browser test-oracle test-shared benchmark docs

demo: .venv/.demo
	$(BIN)/python examples/finetune.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: .venv/.dev
	$(BIN)/pytest -m install

# Needs Chromium on the PATH.
test-browser: .venv/.dev
	$(BIN)/pytest -m browser

# Against bert-score itself, on the last transformers that it is right on.
test-oracle: .venv-oracle/.ready
	$(OLD)/pytest -m "oracle and not shared" tests/oracle

# These need the golden cases and data sets in ../shared.
test-shared: .venv/.dev .venv-oracle/.ready
	$(BIN)/pytest -m "shared and not oracle" -rP tests/shared
	$(OLD)/pytest -m shared tests/shared/test_golden.py tests/oracle

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.speed

docs: .venv/.dev
	$(BIN)/griffe2md torchbertscore --format-md -o docs/api.md

%/.torch: constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install -q -c constraints.txt torch
	touch $@

.PRECIOUS: %/.torch

.venv/.demo .venv/.dev: .venv/.%: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@

.venv-oracle/.ready: .venv-oracle/.torch pyproject.toml
	$(OLD)/pip install -q -e . transformers==4.46.3 bert-score==0.3.13 pytest sacremoses
	touch $@
