# Each target sets up what it needs in $(VENV). ARGS goes to the command that it runs:
#
#     make demo ARGS="--text book.txt"
#     make bench ARGS="gpt resnet --json results.json"
#     make test PYTHON=python3.12 VENV=.venv312 JAX=0.11.2

PYTHON ?= python3
VENV ?= .venv
JAX ?=
ARGS ?=

RUN = "$(VENV)/bin/python"
INSTALL = $(RUN) -m pip install --disable-pip-version-check --quiet $(if $(JAX),"jax==$(JAX)")
DEMO_READY = $(VENV)/demo$(JAX).ready
DEV_READY = $(VENV)/dev$(JAX).ready

.PHONY: demo test lint bench

demo: $(DEMO_READY)
	$(RUN) examples/demo.py $(ARGS)

test: $(DEV_READY)
	$(RUN) -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(DEV_READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy -p anfgrad

bench: $(DEV_READY)
	$(RUN) -m benchmarks $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv "$(VENV)"

$(DEMO_READY): pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --editable . tqdm
	@touch "$@"

$(DEV_READY): pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) --editable ".[examples,dev]"
	@touch "$@"
