PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
# The extra that suits this machine's GPUs, driver and PyTorch, or nothing without a GPU.
CUDA := $(shell $(or $(wildcard $(BIN)/python),$(PYTHON)) -I orch/extras.py)

.PHONY: run test lint

run: .venv/installed-$(or $(CUDA),cpu)
	$(BIN)/orch submit examples/allreduce_direct_n16.json --gpus 16

test: .venv/installed-dev
	$(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-$(or $(CUDA),cpu): pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

# NVRTC needs no GPU, so the tests compile kernels everywhere.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".[dev,postgres,$(or $(CUDA),cuda13)]"
	touch $@
