PYTHON ?= python3
NEWEST_PYTHON ?= $(PYTHON)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALLER ?= $(BIN)/python -m pip install --quiet
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
DOC_EXAMPLES = tests/test_docs.py::test_examples_run
QUICK_START = tests/fitting/test_quick_start.py
APART = algorithms cli fitting support cluster meta_world outside

# Other sets of packages have an environment each. uv shares their files.
UV = $(BIN)/uv --quiet
METAWORLD_VENV ?= $(VENV)-metaworld
OUTSIDE_VENV ?= $(VENV)-outside
LOWEST_VENV ?= $(VENV)-lowest
NEWEST_VENV ?= $(VENV)-newest
TEST_TOOLS = hypothesis pytest pytest-timeout
# Between them, these put each dependency to use.
BOUNDS_TESTS = $(addprefix tests/, \
	algorithms/test_teams.py::test_real_pettingzoo_in_workers_matches_a_plain_loop \
	algorithms/test_teams.py::test_rewards_are_discounted_back_to_their_decision \
	cli/test_commands.py::test_train_eval_adapt_resume \
	cli/test_processes.py::test_a_terminal_gets_a_progress_bar \
	cli/test_play.py::test_an_mp4_of_a_task_of_the_users \
	cli/test_play.py::test_the_window_shows_the_video_and_closes \
	data/test_demo_formats.py \
	data/test_demo_layouts.py \
	envs/test_pettingzoo_ids.py \
	training/test_export.py::test_a_run_that_must_adapt_first_is_warned_of \
	training/test_export.py::test_a_users_own_actor_is_translated \
	training/test_formats.py::test_it_goes_on_as_it_would_have[format-1/pearl] \
	)

.PHONY: install demo test test-cli test-learners test-docs test-support test-exhaustive
.PHONY: test-quick-start test-ray test-metaworld test-outside test-lowest test-newest lint

# These run each program so briefly that optimizing it costs far more than it saves.
BRIEF = test test-cli test-learners test-docs test-support test-exhaustive test-ray \
	test-outside test-lowest test-newest
$(BRIEF): export JAX_DISABLE_MOST_OPTIMIZATIONS ?= 1

install: $(VENV)/.installed

demo: $(VENV)/.installed
	@$(BIN)/quickstudy study examples/oven.py:Oven \
		--vary "power=loguniform(1000,4000)" --vary "loss=uniform(4,12)" \
		--baseline examples/pid.py:PI --baseline-arg "kp=loguniform(0.005,1)" \
		--baseline-arg "ki=loguniform(0.0001,0.1)" --baseline-arg "bias=uniform(0,1)" \
		--track temperature=set-point --limit "temperature<=371" --minutes 1.45 $(DEMO_FLAGS)

test: $(VENV)/.installed-test
	$(PYTEST) --deselect $(DOC_EXAMPLES) $(APART:%=--ignore tests/%) -m 'not exhaustive'
	$(PYTEST) tests/algorithms -m learns

test-cli: $(VENV)/.installed-test
	$(PYTEST) tests/fitting tests/cli --ignore $(QUICK_START) -m 'not exhaustive'

test-learners: $(VENV)/.installed-test
	$(PYTEST) tests/algorithms -m 'not learns and not exhaustive'

# Apart, because it trains for long enough that optimizing its programs pays.
test-quick-start: $(VENV)/.installed-test
	$(BIN)/pytest -q $(QUICK_START)

# Apart, because each example compiles programs of its own.
test-docs: $(VENV)/.installed-test
	$(PYTEST) $(DOC_EXAMPLES)

test-support: $(VENV)/.installed-test
	$(PYTEST) tests/support -m 'not exhaustive'

test-exhaustive: $(VENV)/.installed-test
	$(PYTEST) $(patsubst %,--ignore tests/%,cluster meta_world outside) -m exhaustive

# In one process, so that one cluster serves them all.
test-ray: $(VENV)/.installed-test $(VENV)/.installed-ray
	$(BIN)/pytest -q tests/cluster

# Meta-World pins a MuJoCo that the other tests cannot use. Our robots must run on it too,
# and Gymnasium-Robotics needs it.
test-metaworld: $(METAWORLD_VENV)/.installed-tests
	$(METAWORLD_VENV)/bin/pytest -q tests/meta_world tests/sampling/test_native.py

$(METAWORLD_VENV)/.installed-tests: pyproject.toml | $(BIN)/uv
	$(UV) venv --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) --editable '.[metaworld,robotics]' $(TEST_TOOLS)
	@touch $@

# Other people's simulators, on the newest Gymnasium, with quickstudy installed from its wheel.
test-outside: $(OUTSIDE_VENV)/.installed-tests | $(BIN)/uv
	$(UV) pip install --python $(OUTSIDE_VENV) --no-deps --reinstall-package quickstudy .
	$(OUTSIDE_VENV)/bin/pytest -q --disable-warnings tests/outside

$(OUTSIDE_VENV)/.installed-tests: pyproject.toml examples/outside/requirements.txt | $(BIN)/uv
	$(UV) venv --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) '.[fmu,mujoco,onnx]' $(TEST_TOOLS) \
		--requirement examples/outside/requirements.txt
	$(UV) pip install --python $(@D) --no-deps 'pcgym>=0.1.8'
	@touch $@

# The lowest versions that pyproject.toml admits, and the newest.
test-lowest: $(LOWEST_VENV)/.installed-tests
	$(LOWEST_VENV)/bin/pytest -q --disable-warnings $(BOUNDS_TESTS)

test-newest: $(NEWEST_VENV)/.installed-tests
	$(NEWEST_VENV)/bin/pytest -q --disable-warnings $(BOUNDS_TESTS)

$(LOWEST_VENV)/.installed-tests: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) --only-binary :all: --resolution lowest-direct \
		--editable '.[demos,multiagent,onnx,play]'
	$(UV) pip install --python $(@D) $(TEST_TOOLS)
	@touch $@

$(NEWEST_VENV)/.installed-tests: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(NEWEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --editable '.[demos,multiagent,onnx,play]' $(TEST_TOOLS)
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

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALLER) --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALLER) --editable '.[$*]'
	@touch $@
