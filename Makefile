PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --dist loadfile

.PHONY: install demo test sweeps lint conformance models real bench

install: .venv/installed

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/convert HuggingFaceTB/SmolLM2-135M-Instruct --target ios18

test: install
	$(PYTEST) -m "not sweep"

sweeps: install
	$(PYTEST) -m sweep

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: install
	$(BIN)/python -m conformance.mil
	$(BIN)/python -m conformance.aten
	$(BIN)/python -m conformance.frontend
	$(BIN)/python -m conformance.opinfo

models: install
	$(BIN)/python -m conformance.models

real: install
	$(BIN)/python -m conformance.real

bench: install
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.embedding
