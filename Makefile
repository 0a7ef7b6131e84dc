# Each target makes its own virtual environment. To choose the Python: make test PYTHON=python3.13
PYTHON ?= python3
VENV := .venv/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
STEPS := $(VENV)/examples/bin/python -m benchmarks.steps

.PHONY: demo test test-slow test-cuda lint docs bench bench-all bench-cuda race

demo: $(VENV)/demo/ready
	$(<D)/bin/python -m examples.demo

test: $(VENV)/test/ready
	$(<D)/bin/python -m pytest --numprocesses 2 --quiet -m "not slow"

# Meshes, saved and converted states, random nestings, sparse gradients, the manual and the examples.
test-slow: $(VENV)/test/ready
	$(<D)/bin/python -m pytest --numprocesses 2 --quiet -m slow

# This and bench-cuda compile for H100s and need no GPU. They need Linux and Python 3.12 or newer.
test-cuda: $(VENV)/cuda/ready
	JAX_PLATFORMS=cpu $(<D)/bin/python -m pytest --quiet tests/cuda/test_*.py

lint: $(VENV)/test/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports

# Every warning, such as a broken link or anchor, is an error. A fresh build checks every page.
docs: $(VENV)/docs/ready
	rm -rf build/docs
	$(<D)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs

bench: $(VENV)/examples/ready
	$(STEPS)
	$(STEPS) --trees 300-leaves --calls donated eager --recipes adamw clip+adamw clip+noise+adamw
	$(<D)/bin/python -m benchmarks.floor
	$(<D)/bin/python -m benchmarks.training_step
	$(<D)/bin/python -m benchmarks.cross_validation
	$(<D)/bin/python -m benchmarks.sparse

bench-all: bench
	$(STEPS) --trees mlp resnet transformer-124M 300-leaves 3000-leaves
	$(STEPS) --trees mlp resnet 300-leaves --calls jitted eager scanned vmapped flax
	$(VENV)/examples/bin/python -m benchmarks.precision
	$(VENV)/examples/bin/python -m benchmarks.few_slots
	$(VENV)/examples/bin/python -m benchmarks.fused

bench-cuda: $(VENV)/cuda/ready
	JAX_PLATFORMS=cpu $(<D)/bin/python -m benchmarks.cuda $(ARGS)
	JAX_PLATFORMS=cpu $(<D)/bin/python -m benchmarks.cuda.llama_8b
	JAX_PLATFORMS=cpu $(<D)/bin/python -m benchmarks.cuda.llama_8b --largest

race: $(VENV)/examples/ready
	$(<D)/bin/python -m benchmarks.race

$(VENV)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
