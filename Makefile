PYTHON ?= python3
PINS ?=
WHICH := not slow
BIN := .venv/bin
RUNNABLE := .venv/.runnable
READY := .venv/.installed
UV := .venv/bin/uv
FRAMEWORKS := .frameworks/.installed
SOURCES := pyproject.toml $(wildcard vlplat/backends/native/cpu/csrc/*)
# As pip does. uv's own certificates fail behind a company's proxy.
export UV_SYSTEM_CERTS ?= 1

.PHONY: run test test-slow test-slow-part test-frameworks test-deploy test-matrix test-matrix-quick lint gpu gpu-bundle docs surface

run: $(RUNNABLE)
	$(BIN)/vlplat launch smolvlm
	$(BIN)/vlplat chat smolvlm --image docs/cat.jpg --detail low "What is in this picture?"
	@echo "The server is still running. Stop it with: $(BIN)/vlplat shutdown"

# The tests start hundreds of processes, which would each compile the package where Python writes no bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q vlplat
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(WHICH)" $(ONLY)

test-slow: WHICH := slow
test-slow: $(FRAMEWORKS) test

test-frameworks: WHICH := frameworks
test-frameworks: $(FRAMEWORKS) test

test-deploy: WHICH := deploy
test-deploy: ONLY = tests/test_deploy_tools.py --dist load
test-deploy: test

# Another part with each commit.
test-slow-part: ONLY = --part $(shell git rev-list --count HEAD 2>/dev/null || date +%-j)/8
test-slow-part: WHICH := slow and not frameworks and not deploy
test-slow-part: test

test-matrix-quick: PART := quick
test-matrix test-matrix-quick: | $(UV)
	UV=$(UV) tools/matrix.sh newest $(PART); newest=$$?; UV=$(UV) tools/matrix.sh oldest $(PART) && exit $$newest

gpu-bundle: $(READY)
	$(BIN)/python -m tools.gpu_bundle.build

gpu: $(READY)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

docs: $(READY)
	$(BIN)/python -m tools.reference

surface: $(READY)
	$(BIN)/pytest tests/test_public_surface.py --record-surface

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 vlplat/system.py
	$(BIN)/mypy --platform darwin vlplat/system.py
	$(BIN)/lint-imports

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "vlplat needs Python 3.11 to 3.14: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# `auto` takes the torch that suits the NVIDIA driver, or with none the build for CPUs, which is far smaller.
$(RUNNABLE): $(SOURCES) | $(UV)
	$(UV) pip install --python .venv --torch-backend auto --editable . || { \
	    echo "PyTorch's own index failed, so the usual torch is installed. On Linux it takes 5 GB more."; \
	    $(UV) pip install --python .venv --editable .; }
	touch $@

$(READY): $(SOURCES) | $(UV)
	$(BIN)/pip install --editable '.[dev]' $(PINS)
	touch $(RUNNABLE) $@

$(FRAMEWORKS): tests/support/frameworks/requirements.txt tests/support/frameworks/package.json | $(UV)
	$(UV) venv --clear --python $(BIN)/python .frameworks
	$(UV) pip install --python .frameworks --requirement tests/support/frameworks/requirements.txt
	cp tests/support/frameworks/package.json .frameworks
	npm install --prefix .frameworks --ignore-scripts --no-audit --no-fund
	touch $@
