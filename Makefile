PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
DOC_EXAMPLES = tests/test_docs.py::test_examples_run
APART = algorithms support cluster meta_world outside
METAWORLD_VENV ?= $(VENV)-metaworld
OUTSIDE_VENV ?= $(VENV)-outside

.PHONY: install demo test test-learners test-docs test-support test-exhaustive test-ray test-metaworld test-outside lint

# These run each program so briefly that optimizing it costs far more than it saves.
test test-docs test-support test-exhaustive test-ray test-outside: export JAX_DISABLE_MOST_OPTIMIZATIONS ?= 1

install: $(VENV)/.installed

demo: $(VENV)/.installed
	@$(BIN)/quickstudy train maml navigation --iterations 15 $(DEMO_FLAGS)

test: $(VENV)/.installed-test
	$(PYTEST) --deselect $(DOC_EXAMPLES) $(APART:%=--ignore tests/%)

test-learners: $(VENV)/.installed-test
	$(PYTEST) tests/algorithms

# Apart, because each example compiles programs of its own.
test-docs: $(VENV)/.installed-test
	$(PYTEST) $(DOC_EXAMPLES)

test-support: $(VENV)/.installed-test
	$(PYTEST) tests/support -m 'not exhaustive'

test-exhaustive: $(VENV)/.installed-test
	$(PYTEST) tests/support

# In one process, so that one cluster serves them all.
test-ray: $(VENV)/.installed-test $(VENV)/.installed-ray
	$(BIN)/pytest -q tests/cluster

# Meta-World pins a MuJoCo that the other tests cannot use. Our robots must run on it too,
# and Gymnasium-Robotics needs it.
test-metaworld: $(METAWORLD_VENV)/.installed-tests
	$(METAWORLD_VENV)/bin/pytest -q tests/meta_world tests/sampling/test_native.py

$(METAWORLD_VENV)/.installed-tests: pyproject.toml
	$(PYTHON) -m venv $(METAWORLD_VENV)
	$(METAWORLD_VENV)/bin/python -m pip install --quiet --editable '.[metaworld,robotics]' hypothesis pytest pytest-timeout
	@touch $@

# Other people's simulators, on the newest Gymnasium, with quickstudy installed from its wheel.
test-outside: $(OUTSIDE_VENV)/.installed-tests
	$(OUTSIDE_VENV)/bin/python -m pip install --quiet --no-deps --force-reinstall .
	$(OUTSIDE_VENV)/bin/pytest -q --disable-warnings tests/outside

$(OUTSIDE_VENV)/.installed-tests: pyproject.toml examples/outside/requirements.txt
	$(PYTHON) -m venv $(OUTSIDE_VENV)
	$(OUTSIDE_VENV)/bin/python -m pip install --quiet '.[fmu,mujoco,onnx]' hypothesis pytest pytest-timeout \
		--requirement examples/outside/requirements.txt
	$(OUTSIDE_VENV)/bin/python -m pip install --quiet --no-deps 'pcgym>=0.1.8'
	@touch $@

# mypy reads the types of the extras that the tests install.
lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quickstudy needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
