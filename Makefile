VENV ?= .venv
BIN := $(VENV)/bin
PYTHON_VERSION := $(shell cat .python-version)
VERSION_CHECK := import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))
# Each candidate is executed, because a pyenv shim exists on PATH even when its version is not selected.
PYTHON ?= $(shell exec 2>/dev/null; \
	for candidate in $$(which -a python$(PYTHON_VERSION) python3) \
		"$$(pyenv prefix $(PYTHON_VERSION))/bin/python" "$$(uv python find $(PYTHON_VERSION))"; \
	do "$$candidate" -c '$(VERSION_CHECK)' && echo "$$candidate" && break; done)
GPU_RUN := runs/gpu-$(shell date +%Y%m%d-%H%M%S)

.PHONY: quickstart test test-slow test-h100 lint lint-cloud format docs benchmark gpu create-venv

quickstart: $(VENV)/.installed  ## Train on the built-in corpus and track a conversation.
	$(BIN)/python -m launch.quickstart

test: $(VENV)/.installed  ## The quick tests: no corpus, no download.
	$(BIN)/python -m pytest -m "not slow"

test-slow: $(VENV)/.installed  ## The rest. GSAT_JAX_RAW names the directory that holds woz/, dstc2/, m2m/, sgd/, multiwoz21/ and restaurant8k/.
	$(BIN)/python -m pytest -m "slow and not h100" --numprocesses=2 --dist=loadfile --no-loadscope-reorder
	$(MAKE) test-h100

test-h100: $(VENV)/h100/.installed  ## Compile for an H100, on Linux and with no GPU, and count the kernels.
	PYTHONPATH=$(VENV)/h100 JAX_PLATFORMS=cpu $(BIN)/python -m pytest -m h100

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-cloud: $(VENV)/kubernetes/.installed  ## Check the templates in launch/cloud, offline. Needs shellcheck and npx.
	shellcheck launch/cloud/*.sh
	npx --yes dockerfile-utils@0.16.3 lint launch/cloud/Dockerfile
	PYTHONPATH=$(VENV)/kubernetes $(BIN)/python -m kubernetes_validate --strict launch/cloud/job.yaml

format: $(VENV)/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.installed  ## Write docs/flags.md from the commands' flags.
	$(BIN)/python docs/flags.py > docs/flags.md

benchmark: $(VENV)/.peers  ## Race a G-SAT model against its peers: make benchmark MODEL=runs/woz/model DATA=data/woz
	$(BIN)/python -m benchmarks.peers --model="$(MODEL)" --data="$(DATA)" --plot=docs/speed.svg
	$(BIN)/python -m benchmarks.timings --model="$(MODEL)" --data="$(DATA)"

gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu: $(VENV)/.cuda  ## On a machine with a GPU: tests, a training, a profile and races. make gpu DATA=data/woz
	@test -d "$(DATA)" || { echo "Give a data directory from launch.convert: make gpu DATA=DIRECTORY" >&2; exit 2; }
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(BIN)/python -m pytest tests/accelerators -m "not h100"
	$(BIN)/python -m launch.train --data="$(DATA)" --tracker=gsat --workdir=$(GPU_RUN)
	$(BIN)/python -m launch.profile --model=$(GPU_RUN)/model --output=$(GPU_RUN)/profile
	$(BIN)/python -m benchmarks.gpu --model=$(GPU_RUN)/model --data="$(DATA)"
	$(BIN)/python -m benchmarks.timings --model=$(GPU_RUN)/model --data="$(DATA)"
	$(MAKE) test

# A virtual environment of another Python version is out of date. Only the default one, .venv, is ever replaced.
ifneq ($(shell $(BIN)/python -c '$(VERSION_CHECK)' 2>/dev/null && echo current),current)
$(VENV)/.installed: create-venv
endif
create-venv:
	@"$(PYTHON)" -c '$(VERSION_CHECK)' 2>/dev/null || { echo "Python $(PYTHON_VERSION) is required:" \
		"run 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)', or set PYTHON to its path." >&2; exit 2; }
	@test "$(VENV)" = .venv || test ! -e $(BIN) || \
		{ echo "VENV=$(VENV) does not run Python $(PYTHON_VERSION): delete it, or set VENV to a new directory." >&2; exit 2; }
	"$(PYTHON)" -m venv $(if $(filter .venv,$(VENV)),--clear) $(VENV)

$(VENV)/.installed: pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[serve,dev]"
	touch $@

$(VENV)/.peers: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[peers]"
	touch $@

# PyTorch's wheels and the cuda extra are both for CUDA 13, so they share one cuDNN.
$(VENV)/.cuda: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[peers,cuda]"
	touch $@

# CUDA's compiler alone, and off the path: a JAX that finds the plugin looks for a GPU at each start.
$(VENV)/h100/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --target=$(@D) nvidia-cuda-nvcc \
		"jax-cuda13-plugin==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	touch $@

$(VENV)/kubernetes/.installed: | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --target=$(@D) kubernetes-validate
	touch $@
