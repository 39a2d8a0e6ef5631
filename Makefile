PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
DOC_EXAMPLES = tests/test_docs.py::test_examples_run

.PHONY: install demo test test-docs lint

install: $(VENV)/.installed

demo: $(VENV)/.installed
	@$(BIN)/quickstudy train maml navigation --iterations 15 $(DEMO_FLAGS)

test: $(VENV)/.installed-test
	$(PYTEST) --deselect $(DOC_EXAMPLES)

# Apart, because each example compiles programs of its own.
test-docs: $(VENV)/.installed-test
	$(PYTEST) $(DOC_EXAMPLES)

lint: $(VENV)/.installed-lint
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
