# Each target sets up .venv on first use. Pass flags as in: make demo ARGS="--steps 600"
PYTHON ?= python3
VENV ?= .venv
PIP = "$(VENV)/bin/python" -m pip
TORCH = 2.13.0

# A test file to each worker, and a thread to each test: many tests start processes of their own.
PYTEST = OMP_NUM_THREADS=1 "$(VENV)/bin/python" -m pytest -n logical --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all lint

demo: $(VENV)/.requirements
	"$(VENV)/bin/accelerate" launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/wan_lora.py --output runs/demo $(ARGS)

test: $(VENV)/.requirements-dev
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.requirements-dev
	$(PYTEST) -m "" $(ARGS)

lint: $(VENV)/.requirements-dev
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/mypy"

$(VENV)/.requirements: requirements.txt pyproject.toml | $(VENV)/.torch
	$(PIP) install -r requirements.txt
	@touch $@

# The last two packages are oracles for a few tests, which need none of their heavy dependencies.
$(VENV)/.requirements-dev: requirements-dev.txt $(VENV)/.requirements
	$(PIP) install -r requirements-dev.txt
	$(PIP) install --no-deps diffsynth==2.1.12
	SKIP_CUDA_BUILD=1 $(PIP) install --no-deps --no-build-isolation fouroversix==1.0.5
	@touch $@

# On Linux the usual torch brings gigabytes of CUDA. Without a GPU, take the CPU build if pip can find one.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	"$(VENV)/bin/python" -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv "$(VENV)"
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1 && ! $(PIP) show -q torch 2>/dev/null; then \
		echo "No NVIDIA GPU found: looking for the CPU build of torch $(TORCH)."; \
		$(PIP) install "torch==$(TORCH)+cpu" 2>/dev/null \
			|| echo "pip has none, so the CUDA build serves. PIP_EXTRA_INDEX_URL can name PyTorch's CPU index."; \
	fi
	@touch $@
