# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
ORACLE := .venv-oracle/bin
OLDEST := .venv-oldest/bin
NEWEST := .venv-newest/bin

.PHONY: demo test test-slow lint test-install test-browser test-stacks test-oracle test-oldest test-shared \
	test-simulated test-newest benchmark docs

demo: .venv/.demo
	$(BIN)/python examples/finetune.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

# Whole examples, runs on several processes, and each dtype on a real encoder.
test-slow: .venv/.dev
	$(BIN)/pytest -m "slow and not stacks and not shared"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: .venv/.dev
	$(BIN)/pytest -m install

# Needs Chromium, Firefox and pdflatex on the PATH.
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
		tests/lightning/test_tracker.py tests/lightning/test_callback.py \
		tests/lightning/test_habits.py tests/hf/test_generation.py

# The `cuda` tests on a simulated device: all of them as an H100, and some as a T4 and on two GPUs.
SIMULATED := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
SIMULATE := -m pytest -p tests.simulator -m "cuda and not shared"
SOME_CUDA_TESTS := tests/cuda/test_scores.py tests/cuda/test_costs.py tests/cuda/test_faults.py \
	-k "auto_at or flash or kernels or sdpa or stepped_around or (tf32_on and modernbert)"

test-simulated: .venv/.dev
	$(SIMULATED) $(BIN)/python $(SIMULATE) -n 2 tests/cuda tests/scoring/test_gpu_memory.py \
		--ignore tests/cuda/test_two_gpus.py
	$(SIMULATED) SIM_CC=7.5 $(BIN)/python $(SIMULATE) -n 2 $(SOME_CUDA_TESTS)
	$(SIMULATED) SIM_GPUS=2 $(BIN)/python $(SIMULATE) -n 2 tests/cuda/test_two_gpus.py \
		tests/cuda/test_ranks.py -k "not nccl"

# Some of them on the newest torch, which may choose other kernels.
test-newest: .venv-newest/.ready
	$(SIMULATED) $(NEWEST)/python $(SIMULATE) -n 2 $(SOME_CUDA_TESTS)

# These need the golden cases and data sets in ../shared.
test-shared: .venv/.dev .venv-oracle/.ready
	$(BIN)/pytest -m "shared and not oracle" -rP
	$(SIMULATED) $(BIN)/python -m pytest -p tests.simulator -m "cuda and shared" -rP tests/cuda
	$(ORACLE)/pytest -m shared tests/shared/test_golden.py tests/oracle

# OpenVINO comes without its dependencies, one of which is its telemetry.
benchmark: .venv/.dev .venv/.benchmark
	$(BIN)/pip install -q --no-deps openvino
	$(BIN)/python -m benchmarks

# The API reference, and then the site in build/site. A broken link or anchor fails it.
docs: .venv/.dev
	$(BIN)/griffe2md torchbertscore --format-md -o docs/api.md
	rm -rf build/pages && mkdir -p build/pages
	cp -r README.md CHANGELOG.md CONTRIBUTING.md docs examples build/pages
	$(BIN)/mkdocs build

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

.venv-newest/.ready: requirements-newest.txt pyproject.toml
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install -q --no-compile -r requirements-newest.txt -e .
	touch $@
