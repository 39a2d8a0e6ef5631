"""Presets are one source for the command line and for Python."""

import dataclasses
import json
from pathlib import Path

import pytest
from helpers import SMALL, SMALL_FLAGS, assert_same, read_metrics, without_times

import quickstudy as qs
from quickstudy.methods import presets
from quickstudy.methods.presets import Preset
from quickstudy.runs.storage.folder import RunFolder

NAVIGATION = "maml navigation --env-arg actions=scale"


def config(run):
    return json.loads(Path(run, "config.json").read_text())


@pytest.fixture
def short_preset(monkeypatch):
    settings = {**SMALL, "inner_lr": 0.3, "iterations": 3, "validate_every": 2}
    short = Preset("maml", "navigation", settings | {"validation_tasks": 4}, {"actions": "scale"})
    monkeypatch.setattr(presets, "PRESETS", (short,))


def test_python_trains_the_agent_that_the_command_does(short_preset, cli, capsys):
    assert f"with the preset {NAVIGATION}" in cli("train maml navigation --out command").err
    agent = qs.train(qs.preset("maml", "navigation"), qs.tasks("navigation"), out="python")
    assert f"with the preset {NAVIGATION}" in capsys.readouterr().err
    assert config("python") == config("command") and config("python")["preset"] == NAVIGATION
    assert ["validation_return" in line for line in read_metrics("python")] == [False, True, True]
    assert without_times(read_metrics("python")) == without_times(read_metrics("command"))
    assert_same(agent.state, qs.load("command").state)

    assert cli("report python --no-eval --out page.html").status == 0
    assert f"preset {NAVIGATION}" in Path("page.html").read_text(encoding="utf-8")
    qs.resume("python", qs.tasks("navigation"), iterations=4)
    assert config("python")["preset"] == NAVIGATION


def test_what_train_is_given_beats_the_preset(short_preset):
    tasks = qs.tasks("navigation")
    qs.train(qs.preset(qs.MAML, tasks), tasks, steps=1, validate_every=7, out="run")
    assert config("run")["budget"] == {"iterations": None, "steps": 1, "minutes": None}
    assert [config("run")["run"][x] for x in ("validate_every", "validation_tasks")] == [7, 4]


def test_a_plain_algorithm_gets_no_preset_and_nor_does_its_repetition(cli, capsys):
    qs.train(qs.MAML(**SMALL), qs.tasks("navigation"), iterations=1, out="run")
    assert capsys.readouterr().err == ""
    assert (config("run")["preset"], config("run")["run"]["validate_every"]) == (None, 20)
    assert "preset" not in cli("train --config run --out again").err
    assert config("again") == config("run")


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "flags"),
    [
        ("maml", "2DNavigation-v0", SMALL, SMALL_FLAGS),
        ("rl2", "bandit", {"trial_episodes": 100}, "--trial-episodes 100"),
        ("dqn", "bit-flip", {}, ""),
        ("dqn", "bit-flip", {"num_envs": 32}, "--num-envs 32"),
    ],
)
def test_both_resolve_the_same_settings(algorithm, env, options, flags, cli, monkeypatch):
    configs = []

    def note(run, *_):
        configs.append(run.config)
        raise KeyboardInterrupt

    monkeypatch.setattr("quickstudy.runs.run.Run.train", note)
    cli("train", algorithm, env, flags)
    with pytest.raises(KeyboardInterrupt):
        qs.train(qs.preset(algorithm, env, **options), qs.tasks(env))
    command, python = configs
    assert python.preset is not None
    # Not giving --on-failure is the same as giving stop.
    assert dataclasses.replace(python, recipe=command.recipe) == command


def test_the_environments_arguments_choose_the_preset():
    clipped = qs.tasks("navigation", env_args={"actions": "clip"})
    assert qs.preset("maml", clipped).inner_lr == 0.003
    assert qs.preset("maml", "navigation").inner_lr == 0.2


def test_without_a_preset_there_are_the_defaults():
    class Own(qs.MAML):
        pass

    assert qs.preset("maml", "Pendulum-v1") == qs.MAML()
    assert qs.preset(qs.PPO, "navigation", gamma=0.5) == qs.PPO(gamma=0.5)
    assert qs.preset(Own, "navigation") == Own()


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("mamll", "navigation", {}, "Did you mean maml"),
        ("maml", "navigaton", {}, "Did you mean navigation"),
        ("maml", "navigation", {"iner_lr": 1}, "Did you mean --inner-lr"),
        (qs.MAML(), "navigation", {}, "by name or as a class"),
        ("maml", 3, {}, "not a task family"),
    ],
)
def test_refusals(algorithm, env, options, message):
    with pytest.raises(qs.InputError, match=message):
        qs.preset(algorithm, env, **options)


def test_format_1_names_no_preset():
    assert (
        RunFolder(Path(__file__).parents[1] / "samples/format-1/ppo").read_config().preset is None
    )
