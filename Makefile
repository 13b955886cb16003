# Each target sets up what it needs in $(VENV). ARGS goes to the command that it runs:
#
#     make demo ARGS="--text book.txt"
#     make bench ARGS="gpt resnet --json results.json"
#     make test PYTHON=python3.14 VENV=.venv314 JAX=0.12.1

PYTHON ?= python3
VENV ?= .venv
JAX ?=
ARGS ?=
OUT ?= build/gpu-check

RUN = "$(VENV)/bin/python"
PYTEST = $(RUN) -m pytest -n 2 --dist worksteal
INSTALL = $(RUN) -m pip install --disable-pip-version-check --quiet $(if $(JAX),"jax==$(JAX)")
DEMO_READY = $(VENV)/demo$(JAX).ready
DEV_READY = $(VENV)/dev$(JAX).ready
PLANS_READY = $(VENV)/plans$(JAX).ready
PLAN_TESTS = tests/backend_xla/test_gpu_plans.py

.PHONY: demo test test-all lint bench install-check gpu-plans
.PHONY: gpu-check gpu-check-tests gpu-check-benchmark gpu-check-offload

demo: $(DEMO_READY)
	$(RUN) examples/demo.py $(ARGS)

test: $(DEV_READY)
	$(PYTEST) --ignore $(PLAN_TESTS) -m "not slow" $(ARGS)

# With the long ones: examples, other libraries and processes, stress, and the benchmarks.
test-all: $(DEV_READY)
	$(PYTEST) --ignore $(PLAN_TESTS) $(ARGS)

lint: $(DEV_READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy -p anfgrad

bench: $(DEV_READY)
	$(RUN) -m benchmarks $(ARGS)

# Runs the README's example as a user would, in an environment of its own.
install-check:
	.ci/install-check "$(PYTHON)" $(if $(JAX),"jax==$(JAX)")

# Compiles for GPUs that need not be here.
gpu-plans: $(PLANS_READY)
	ANFGRAD_NEEDS_CUDA=1 $(PYTEST) $(PLAN_TESTS) $(ARGS)

# For a machine with a card. These use $(PYTHON) as it is, install nothing, and write to $(OUT).
gpu-check:
	$(MAKE) --keep-going --jobs=1 gpu-check-tests gpu-check-benchmark gpu-check-offload

gpu-check-tests:
	mkdir -p "$(OUT)"
	$(PYTHON) -m tests.on_device --json "$(OUT)/tests.json"

gpu-check-benchmark:
	mkdir -p "$(OUT)"
	$(PYTHON) -m benchmarks.gpu --seconds 450 --rounds 5 --json "$(OUT)/benchmark.json" $(ARGS)

gpu-check-offload:
	mkdir -p "$(OUT)"
	$(PYTHON) -m benchmarks.offload --json "$(OUT)/offload.json"

$(VENV)/bin/pip:
	$(PYTHON) -m venv "$(VENV)"

$(DEMO_READY): pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --editable . tqdm
	@touch "$@"

$(DEV_READY): pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --editable ".[examples,dev]"
	@touch "$@"

$(PLANS_READY): $(DEV_READY)
	$(INSTALL) --editable ".[plans]" "jax-cuda13-plugin==$$($(RUN) -c 'import jax; print(jax.__version__)')"
	@touch "$@"
