# Each target makes its own virtual environment. To choose the Python: make test PYTHON=python3.13
PYTHON ?= python3
VENV := .venv/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
STEPS := $(VENV)/examples/bin/python -m benchmarks.steps

.PHONY: demo test lint bench bench-all

demo: $(VENV)/demo/ready
	$(<D)/bin/python -m examples.demo

test: $(VENV)/test/ready
	$(<D)/bin/python -m pytest --numprocesses 2 --quiet

lint: $(VENV)/test/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

bench: $(VENV)/examples/ready
	$(STEPS)
	$(STEPS) --trees 300-leaves --calls donated eager --recipes adamw clip+adamw clip+noise+adamw
	$(<D)/bin/python -m benchmarks.floor
	$(<D)/bin/python -m benchmarks.training_step
	$(<D)/bin/python -m benchmarks.cross_validation

bench-all: bench
	$(STEPS) --trees mlp resnet transformer-124M 300-leaves 3000-leaves
	$(STEPS) --trees mlp resnet 300-leaves --calls jitted eager scanned vmapped flax
	$(VENV)/examples/bin/python -m benchmarks.precision
	$(VENV)/examples/bin/python -m benchmarks.convergence

$(VENV)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
