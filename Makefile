# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The toolkit extra that suits the driver: cu12, cu13, or none without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
TOOLKIT := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cu12,cu13))

.PHONY: run test lint bench

run: .venv/run-$(TOOLKIT)
	$(BIN)/python -m trio_gpu

test: .venv/dev-$(TOOLKIT)
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev-$(TOOLKIT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev-$(TOOLKIT)
	$(BIN)/python -m benchmarks $(ARGS)

# Debian and Ubuntu ship Python without ensurepip; the system's pip can fill the environment.
$(BIN)/pip:
	$(PYTHON) -m venv .venv || \
	  ($(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip)

.venv/run-$(TOOLKIT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(TOOLKIT),[$(TOOLKIT)])'
	touch $@

# The tests compile our kernels to PTX, which needs a toolkit but no GPU.
.venv/dev-$(TOOLKIT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,$(or $(TOOLKIT),cu13)]'
	touch $@
