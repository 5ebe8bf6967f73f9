# Each target works alone on a fresh clone: it makes the virtual environment that it needs.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With an NVIDIA GPU, the extra that suits it, its driver and what the environment already holds.
# `make train EXTRAS=` installs none. With -S, Python ignores packages outside that environment.
ifeq ($(origin EXTRAS),undefined)
EXTRAS := $(shell $(or $(wildcard $(BIN)/python),$(PYTHON) -S) backends/cuda/machine.py)
endif
# Python compiles the few modules that are imported, once. pip would compile them all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
BASE := $(VENV)/installed-with-$(EXTRAS)

# Tests share the cores with each other, so no idle thread may spin, as those of OpenBLAS would.
TESTS := test examples parity metal kernels mpi packaging lowest
$(TESTS): export OMP_WAIT_POLICY = passive
$(TESTS): export OPENBLAS_NUM_THREADS = 1
SIDE_BY_SIDE := --numprocesses logical --maxprocesses 4 --dist loadfile
DOCS := tests/test_docs.py tests/test_examples.py tests/test_tutorial.py

.PHONY: train $(TESTS) lint properties benchmark tools

train: $(BASE)
	$(BIN)/minitorch-ut train --recipe fast $(ARGS)

test: $(VENV)/dev
	$(BIN)/pytest $(SIDE_BY_SIDE) -o testpaths=tests $(DOCS:%=--ignore %) $(ARGS)

# The examples, the tutorial and every code block of the docs, each from start to finish.
examples: $(VENV)/dev
	$(BIN)/pytest $(SIDE_BY_SIDE) examples $(DOCS) $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p minitorch_ut -m tests.typed_sample
	$(BIN)/lint-imports

parity: $(VENV)/for-parity
	$(BIN)/pytest -m parity

# The suite on the Metal back end, over MLX's CPU device. On a Mac, `make test` uses the GPU.
metal: $(VENV)/for-metal
	MINITORCH_UT_METAL_ON_CPU=1 $(BIN)/pytest -k "metal or doctor" $(ARGS)

kernels: $(VENV)/for-kernels
	PYTHONPATH=$(VENV)/cuda12 LD_LIBRARY_PATH=$(VENV)/cuda12/nvidia/cuda_nvrtc/lib $(BIN)/pytest -m nvrtc
	$(BIN)/pytest -m inspect

# There are more ranks than cores, so a rank that waits must give up its core.
mpi: $(VENV)/for-mpi
	MPIR_CVAR_ENABLE_HEAVY_YIELD=1 $(BIN)/pytest -m mpi

packaging: $(VENV)/for-packaging
	$(BIN)/pytest -m packaging

# The CPU's kernels on the oldest wheels that pyproject.toml admits, in an environment of their own.
lowest: LOWEST = $(VENV)/lowest
lowest: $(VENV)/for-packaging
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --system-certs --python $(LOWEST) --resolution lowest-direct --only-binary :all: \
		--requirements pyproject.toml --extra hub --extra plot "pytest>=8"
	NUMBA_CACHE_DIR=$(LOWEST)/cache $(LOWEST)/bin/pytest tests/backends $(ARGS)

# The property tests, on many more cases than `make test` draws.
properties: $(VENV)/dev
	MINITORCH_UT_LONG_RUN=1 $(BIN)/pytest tests/properties $(ARGS)

benchmark: $(BASE)
	$(INSTALL) torch==2.13.0 "transformers>=5,<6" "peft>=0.17,<1" optax "jax$(if $(EXTRAS),[$(EXTRAS)])"
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(BASE): pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[plot$(EXTRAS:%=,%)]"
	touch $@

$(VENV)/dev: $(BASE)
	$(INSTALL) --editable ".[dev,hub]"
	touch $@

# All that the tests install. After this, `make --jobs` is safe: no two copies of pip run at once.
tools: $(addprefix $(VENV)/for-,parity metal kernels mpi packaging)

$(VENV)/for-parity: $(VENV)/dev Makefile
	$(INSTALL) torch==2.13.0 "transformers>=5,<6" "peft>=0.17,<1"
	touch $@

# MLX compiles each fused kernel with g++, which a precompiled header makes five times as quick.
MLX = $$(echo $(VENV)/lib/*/site-packages/mlx/include)
$(VENV)/for-metal: $(VENV)/dev Makefile
	$(INSTALL) --editable ".[metal]"
	$(if $(filter Linux,$(shell uname)),g++ -w -std=c++17 -O3 -fPIC -I $(MLX) -x c++-header $(MLX)/mlx/backend/cpu/compiled_preamble.h)
	touch $@

# CUDA 12's NVRTC, in a folder of its own so that it cannot clash with the cuda13 extra.
$(VENV)/for-kernels: $(VENV)/dev Makefile
	$(INSTALL) --upgrade --target $(VENV)/cuda12 "cuda-bindings>=12.9.2,<13" nvidia-cuda-nvrtc-cu12
	$(INSTALL) --editable ".[inspect]"
	touch $@

$(VENV)/for-mpi: $(VENV)/dev Makefile
	$(INSTALL) --editable ".[mpi]" mpich
	touch $@

$(VENV)/for-packaging: $(VENV)/dev Makefile
	$(INSTALL) build "uv>=0.11"
	touch $@
