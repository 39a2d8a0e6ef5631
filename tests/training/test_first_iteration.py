"""A long first iteration may not be many times the budget of steps."""

import pytest
from simulators import Line

import quickstudy as qs
from quickstudy.runs.memory import require_iteration_within_budget
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling.layout import Layout


class Brief(Line):
    def step(self, action):
        obs, reward, _, *rest = super().step(action)
        return obs, reward, True, *rest


def check(algorithm, horizon, env="point-goal", **budget):
    family = qs.tasks(env, horizon=horizon)
    plan = algorithm.plan(family.spec)
    require_iteration_within_budget(plan, family, Budget(**budget), Layout(workers=0))


@pytest.mark.parametrize(
    ("algorithm", "horizon", "least"),
    [
        (qs.Belief(), 35_040, 315_360),
        (qs.Belief(), 8000, 72_000),
        (qs.RL2(), 8000, 64 * 2 * 8000),
        (qs.MAML(), 8000, 20 * 20 * 2 * 8000),
        (qs.PEARL(), 8000, (64 + 16 * 3) * 8000),
    ],
)
def test_it_is_refused_with_a_budget_that_will_do(algorithm, horizon, least):
    with pytest.raises(qs.InputError, match=f"--steps {least} or more.*--horizon"):
        check(algorithm, horizon, steps=3000)
    check(algorithm, horizon, steps=least)
    check(algorithm, horizon, iterations=1)


def test_short_iterations_are_let_through_on_any_budget():
    check(qs.Belief(), 1000, steps=1)
    check(qs.Reptile(), 200, steps=1)
    check(qs.PPO(), 35_040, steps=1)


def test_episodes_that_end_early_count_for_their_real_length():
    check(qs.Belief(), 35_040, Brief, steps=3000)
    check(qs.MAML(), 35_040, Brief, steps=3000)
