PYTHON ?= python3
PINS ?=
WHICH := not slow
BIN := .venv/bin
READY := .venv/.installed
KERNELS := vlplat/backends/native/cpu

.PHONY: run test test-slow lint gpu docs

run: $(READY)
	$(BIN)/vlplat launch --model smolvlm
	$(BIN)/vlplat chat smolvlm --image docs/cat.jpg --detail low "What is in this picture?"
	@echo "The server is still running. Stop it with: $(BIN)/vlplat shutdown"

# The tests start hundreds of processes, which would each compile the package where Python writes no bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q vlplat
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(WHICH)"

test-slow: WHICH := slow
test-slow: test

gpu: $(READY)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.card

docs: $(READY)
	$(BIN)/python -m tests.support.backend_table

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 vlplat/system.py
	$(BIN)/mypy --platform darwin vlplat/system.py
	$(BIN)/lint-imports

$(READY): pyproject.toml $(wildcard $(KERNELS)/*.h $(KERNELS)/*.cpp)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vlplat needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]' $(PINS)
	touch $@
