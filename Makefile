# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
ORACLE := .venv-oracle/bin
OLDEST := .venv-oldest/bin

.PHONY: demo test lint test-install test-browser test-stacks test-oracle test-oldest test-shared \
	benchmark docs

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

# Needs Chromium and pdflatex on the PATH.
test-browser: .venv/.dev
	$(BIN)/pytest -m browser

test-stacks: .venv/.dev .venv/.stacks
	$(BIN)/pytest -m stacks

# Against bert-score itself, on the last transformers that it is right on.
test-oracle: .venv-oracle/.ready
	$(ORACLE)/pytest -m "oracle and not shared" tests/oracle

# The core on the floors of pyproject.toml.
test-oldest: .venv-oldest/.ready
	$(OLDEST)/pytest -n 2 --dist loadfile -k "not (wandb or mlflow or tensorboard or modernbert)" \
		tests/test_scorer.py tests/test_calibrate.py tests/results tests/scoring tests/metric \
		tests/lightning/test_tracker.py tests/lightning/test_callback.py

# These need the golden cases and data sets in ../shared.
test-shared: .venv/.dev .venv-oracle/.ready
	$(BIN)/pytest -m "shared and not oracle" -rP
	$(ORACLE)/pytest -m shared tests/shared/test_golden.py tests/oracle

benchmark: .venv/.dev .venv/.benchmark
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.engines

docs: .venv/.dev
	$(BIN)/griffe2md torchbertscore --format-md -o docs/api.md

%/.torch: constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install -q -c constraints.txt torch
	touch $@

.PRECIOUS: %/.torch

.venv/.demo .venv/.dev .venv/.stacks .venv/.benchmark: .venv/.%: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@

.venv-oracle/.ready: .venv-oracle/.torch pyproject.toml
	$(ORACLE)/pip install -q -e . transformers==4.46.3 bert-score==0.3.13 pytest sacremoses
	touch $@

.venv-oldest/.ready: constraints-oldest.txt pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install -q --no-compile -c constraints-oldest.txt -e ".[lightning,plot,pandas]" \
		nltk pytest pytest-xdist
	touch $@
