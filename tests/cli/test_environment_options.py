"""Each field of a Recipe is a flag, a TOML key, a stored value and an argument of qs.tasks."""

import inspect
import json
from pathlib import Path

import pytest

import quickstudy as qs
from quickstudy.cli.config_file import read_config_file
from quickstudy.cli.options import add_environment_options, typed_recipe
from quickstudy.cli.parser import Parser
from quickstudy.core.options import flagged_fields
from quickstudy.plants.recipe import Recipe
from quickstudy.report.commands import _environment_flags
from quickstudy.runs.storage.config import Config, config_from_json, config_to_json

OPTIONS = {field.name for field in flagged_fields(Recipe).values()}
TOML = """
env = "Pendulum-v1"
env-arg = {g = 9.5, label = "3"}
vary = {model.mass = "uniform(1,2)"}
vary_ood = ["model.mass=choice(3,4)"]
conditions = "units.csv"
allow-no-effect = true
on-failure = "end"
on-end = "failure"
horizon = 20
reset-seed = 0
reveal-task = true
hide-reward = true
sensor-noise = [0.1, 0.2]
action-delay = "choice(0,2)"
action-lag = "uniform(1,3)"
sensor-bias = [0.5, -1.0]
multi-agent = "concurrent"
discount-rate = 0.0
"""


def test_qs_tasks_takes_every_option():
    assert set(inspect.signature(qs.tasks).parameters) == OPTIONS | {"env", "setter"}


@pytest.mark.parametrize(("given", "other"), [("drift", "redraw_every"), ("redraw_every", "drift")])
def test_every_option_survives_the_file_the_run_and_the_command(given, other):
    Path("units.csv").write_text("l\n1\n2\n3\n")
    Path("all.toml").write_text(f"{TOML}{given} = 5\n")
    recipe = read_config_file("all.toml").recipe
    assert set(recipe.chosen()) == OPTIONS - {other}

    config = Config("ppo", {}, "pendulum", recipe, qs.tasks("Pendulum-v1").spec)
    assert config_from_json(json.loads(json.dumps(config_to_json(config))), "").recipe == recipe

    add_environment_options(parser := Parser("check", ""))
    typed = parser.parse([word for flag in _environment_flags(recipe) for word in flag])
    assert typed_recipe(typed | {"env": recipe.env}) == recipe

    assert recipe.overlaid(Recipe(None)) == recipe == Recipe("x", **{other: 9}).overlaid(recipe)
