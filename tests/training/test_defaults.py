"""Defaults that scale with the horizon and the sizes."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, line_tasks

import quickstudy as qs
from quickstudy.core.options import Unchosen, worked_out
from quickstudy.core.spaces import Box, Choices
from quickstudy.core.types import Spec


def spec(observations=3, actions=1, horizon=100):
    observation, action = (Box((n,), (-1.0,), (1.0,), "float32") for n in (observations, actions))
    return Spec(observation, action, horizon)


@pytest.mark.parametrize("cls", [qs.PPO, qs.RL2, qs.SAC, qs.TD3, qs.DDPG, qs.DQN, qs.PEARL])
def test_the_discount_follows_the_horizon(cls):
    found = [worked_out(cls(), spec(horizon=h)).gamma for h in (1, 10, 100, 200, 1000)]
    assert found == [0.99, 0.95, 0.97, 0.985, 0.99]
    assert not any(isinstance(x, Unchosen) for x in vars(worked_out(cls(), spec())).values())


def test_the_spread_follows_the_actions_and_stays_above_its_floor():
    assert [worked_out(qs.PPO(), spec(actions=n)).initial_std for n in (1, 4, 25)] == [1, 0.5, 0.2]
    floors = (qs.RL2(min_std=floor) for floor in (0.3, 0.9))
    assert [worked_out(each, spec(actions=25)).initial_std for each in floors] == [0.6, 1]
    choices = dataclasses.replace(spec(), action=qs.tasks("bandit").spec.action)
    assert isinstance(choices.action, Choices) and worked_out(qs.PPO(), choices).initial_std == 1


def test_a_small_plant_gets_small_networks():
    small, large = (worked_out(qs.SAC(), spec(observations=n)) for n in (9, 10))
    assert (small.hidden_sizes, small.batch_size, small.target_rate) == ((128, 128), 128, 0.02)
    assert (large.hidden_sizes, large.batch_size, large.target_rate) == ((256, 256), 256, 0.005)


def test_a_chosen_value_holds_though_it_is_what_the_default_reads_as():
    chosen = qs.SAC(gamma=0.99, hidden_sizes=(256, 256), batch_size=256, target_rate=0.005)
    assert chosen == qs.SAC() and worked_out(chosen, spec()) == chosen


@pytest.mark.parametrize(
    "copied", [dataclasses.replace, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_still_scales(copied):
    assert worked_out(copied(qs.SAC()), spec()) == worked_out(qs.SAC(), spec()) != qs.SAC()


def test_a_run_records_the_values_and_its_report_does_not_take_them_for_flags(cli):
    cli("train ppo navigation --iterations 1 --num-envs 2 --rollout-steps 4 --out run")
    options = json.loads(Path("run/config.json").read_text())["options"]
    assert (options["gamma"], options["initial_std"]) == (0.97, 0.71)
    cli("report run --no-eval --out page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "--rollout-steps" in page and "--gamma" not in page and "--initial-std" not in page
    assert "1 - 3/horizon" in " ".join(cli("train ppo --help").out.split())


def test_an_instance_that_opens_a_run_gets_its_values():
    sizes = {"meta_batch_size": 2, "memory_size": 4, "hidden_sizes": (4,)}
    trained = qs.RL2(**sizes, activation="tanh", gamma=0.5)
    agent = qs.train(trained, line_tasks(), iterations=1, workers=0, out="run")
    opened = qs.load("run", algorithm=qs.RL2(**sizes))
    assert opened.algorithm == agent.algorithm
    assert_same(*(x.controller(deterministic=True).act(np.ones(1)) for x in (opened, agent)))
