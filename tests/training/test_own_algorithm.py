"""A slip in a user's own algorithm is named."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from helpers import line_tasks

import quickstudy as qs


class Still(NamedTuple):
    action: Any

    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        return self.action, None, {}


@dataclass(frozen=True)
class NoPytree:
    action: Any
    initial_memory, act = Still.initial_memory, Still.act


@dataclass(frozen=True)
class Slipping:
    slip: str

    def plan(self, spec):
        return qs.Plan(0 if self.slip == "plan" else 2, 1, 0)

    def init(self, spec, key):
        return {"action": np.zeros(spec.action.size, np.float32)}

    def actor(self, state, deterministic=False):
        return (NoPytree if self.slip == "actor" else Still)(state["action"])

    def adapt(self, state, collect, tasks, key):
        return state

    def iterate(self, state, collect, key):
        reward = collect.episodes(self.actor(state), collect.draw(2, key), key, slots=1).reward
        if self.slip == "state":
            state = {"action": qs.PerTask(np.stack([state["action"]] * 2))}
        return state, {"return": reward if self.slip == "metric" else reward.mean()}


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("plan", "plans 0 tasks"),
        ("actor", "a NamedTuple"),
        ("metric", "'return' is not one number"),
    ],
)
def test_it_is_refused(slip, message):
    with pytest.raises(qs.InputError, match=message):
        qs.train(Slipping(slip), line_tasks(), iterations=1, workers=0)


def test_a_state_that_could_not_be_loaded_is_warned_of_at_once():
    with pytest.warns(qs.QuickstudyWarning, match=r"form of state\['action'\]"):
        qs.train(Slipping("state"), line_tasks(), iterations=1, workers=0)
