# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The toolkit extra that suits the driver and the cards: cu12, cu13, or none without a GPU.
# CUDA 13 needs a driver for it, and compiles for no card below compute capability 7.5.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null)
TOO_OLD_FOR_13 := $(filter 11 12,$(CUDA)) $(filter 5.% 6.% 7.0 7.2,$(CARDS))
TOOLKIT := $(if $(CUDA),$(if $(strip $(TOO_OLD_FOR_13)),cu12,cu13))

# pip builds with these in a place of its own. Having them in .venv makes a rebuild quick.
BUILD_TOOLS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
# It compiles only the modules whose sources have changed.
BUILD_CORE := $(BIN)/python setup.py --quiet build_ext --inplace

# The tests that keep the core's threads busy.
THREADED := tests/native tests/runtime/test_host_copies.py tests/backends/test_submitter.py \
  tests/backends/test_cards.py tests/api/test_host_arrays.py tests/ops/test_files.py \
  tests/api/test_cancellation.py tests/runtime/test_asyncio_copies.py
# Its forks all write one array at once, to save memory.
RACING := tests/ops/test_files.py::test_large_calls_behind_held_work_need_few_descriptors

# Makes an environment. Debian and Ubuntu ship Python without ensurepip; the system's pip can fill it.
new_venv = $(PYTHON) -m venv $(1) || \
  ($(PYTHON) -m venv --without-pip $(1) && $(PYTHON) -m pip --python $(1)/bin/python install pip)

.PHONY: run test test-slow test-asan test-tsan lint bench test-install

run: .venv/run-$(TOOLKIT)
	$(BUILD_CORE)
	$(BIN)/python -m trio_gpu

# With more than six processes, a GPU may run out of channels. ARGS=-n0 runs the tests in one.
# The tests start many more, which would each compile the same sources if no bytecode were kept.
test: MARKS = not slow
test-slow: MARKS = slow
test test-slow: .venv/dev-$(TOOLKIT)
	$(BUILD_CORE)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses=6 --dist=worksteal \
	  -m '$(MARKS)' $(ARGS)

# With the core built under AddressSanitizer and UBSan, or under ThreadSanitizer. If ARGS names no
# tests, the first runs them all, and the second those in THREADED.
test-asan: .venv/dev-$(TOOLKIT)
	.ci/sanitize address $(ARGS)

test-tsan: .venv/dev-$(TOOLKIT)
	.ci/sanitize thread -o 'testpaths=$(THREADED)' --deselect $(RACING) $(ARGS)

lint: .venv/dev-$(TOOLKIT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint trio_gpu/*/*.pyx trio_gpu/*/*.pxd
	$(BIN)/mypy

bench: .venv/dev-$(TOOLKIT)
	$(BUILD_CORE)
	$(BIN)/python -m benchmarks $(ARGS)

# Installs as a user does, from a wheel, an sdist and a git URL, each into a new environment outside
# this folder, and runs the demo there. The first two have the files as they are, and the URL the
# last commit. Older versions of pip refuse a URL with no host.
test-install:
	set -e; unset PYTHONPATH; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(call new_venv,"$$scratch/tools"); \
	"$$scratch/tools/bin/pip" install --quiet build; \
	"$$scratch/tools/bin/pyproject-build" --quiet --outdir "$$scratch" .; \
	cd "$$scratch"; \
	for source in file://"$$scratch"/"$$(echo *.whl)" file://"$$scratch"/"$$(echo *.tar.gz)" \
	    "git+file://localhost$(subst $() ,%20,$(CURDIR))"; do \
	  echo "Installing from $$source"; \
	  tools/bin/python -m venv --clear --without-pip env; \
	  tools/bin/pip --python env/bin/python install --quiet --no-compile \
	    "trio-gpu$(if $(TOOLKIT),[$(TOOLKIT)]) @ $$source"; \
	  TRIO_GPU_CACHE_DIR="$$scratch/env/cache" env/bin/trio-gpu; \
	done

$(BIN)/pip:
	$(call new_venv,.venv)

.venv/run-$(TOOLKIT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(BUILD_TOOLS) --editable '.$(if $(TOOLKIT),[$(TOOLKIT)])'
	touch $@

# The tests compile our kernels to PTX, which needs a toolkit but no GPU.
.venv/dev-$(TOOLKIT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(BUILD_TOOLS) --editable '.[dev,$(or $(TOOLKIT),cu13)]'
	touch $@
