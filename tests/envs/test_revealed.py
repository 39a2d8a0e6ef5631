import numpy as np
import pytest
from helpers import key, simulator
from simulators import Line

import quickstudy as qs

GOALS = {"goal": qs.uniform(-1, 1)}


@pytest.mark.parametrize(
    ("env", "vary", "workers", "expected"),
    [
        ("navigation", {}, None, lambda task: task["goal"]),
        (
            str(simulator("OwnTasks")),
            {"gain": qs.uniform(1, 2)},
            2,
            lambda task: [task["gain"], task["task"]["goal"]],
        ),
        (
            Line,
            {"unused": qs.choice("wet", "dry")},
            0,
            lambda task: [task["unused"] == x for x in ("dry", "wet")],
        ),
    ],
    ids=["compiled", "own tasks in workers", "text"],
)
def test_the_task_is_appended_and_nothing_else_changes(env, vary, workers, expected):
    rollouts = []
    for reveal_task in (False, True):
        family = qs.tasks(env, vary=vary, reveal_task=reveal_task, horizon=3)
        with qs.Sampler(family, workers=workers, num_envs=2) as sampler:
            tasks = sampler.draw(6, key(), "test")
            rollouts.append(sampler.episodes(qs.RandomActor(family.spec), tasks, key(), slots=1))
    hidden, shown = rollouts
    size = hidden.obs.shape[-1]
    np.testing.assert_array_equal(shown.obs[..., :size], hidden.obs)
    np.testing.assert_array_equal(shown.reward, hidden.reward)
    for obs in (shown.obs[:, 0, 0], shown.final_obs[:, 0, 2]):
        np.testing.assert_array_equal(obs[:, size:], np.float32(list(map(expected, tasks))))


def test_a_controller_is_told_the_task_by_name():
    tasks = qs.tasks(Line, vary=GOALS, reveal_task=True)
    algorithm = qs.PPO(num_envs=32, rollout_steps=8, hidden_sizes=(8,), learning_rate=0.01)
    controller = qs.train(algorithm, tasks, iterations=15, workers=0).controller(True)
    left, right = (
        controller.act({"observation": [0], "task": {"goal": [goal]}}) for goal in (-1, 1)
    )
    assert left < -0.1 < 0.1 < right


def test_what_cannot_be_revealed_is_refused():
    class Named(Line):
        def sample_tasks(self, count):
            return ["left"] * count

        def set_task(self, task):
            self.goal = -1

    with pytest.raises(qs.InputError, match="nothing to reveal"):
        qs.tasks(Line, reveal_task=True)
    with pytest.raises(qs.InputError, match="cannot be revealed"):
        qs.tasks(Named, reveal_task=True)
    with pytest.raises(qs.InputError, match="would defeat it"):
        qs.train(qs.RL2(), qs.tasks(Line, vary=GOALS, reveal_task=True))


def test_the_space_names_what_is_revealed_so_other_meanings_are_refused():
    def space(usual, **others):
        return qs.tasks(Line, vary={"unused": usual}, reveal_task=True, **others).spaces[0]

    roads = space("choice(wet,dry)")
    assert space("choice(dry,wet)") == roads != space("choice(dry,icy)")
    with_ood = space("choice(wet,dry)", vary_ood={"unused": "choice(icy)"})
    assert with_ood.members[1].keys == ("unused=dry", "unused=icy", "unused=wet")
