"""Whether a key gives the episode of the simulator that was built by hand with its value."""

import numpy as np
import pytest
from helpers import assert_same_episodes
from plants import Slider

import quickstudy as qs
from quickstudy.plants.checks.findings import try_out
from quickstudy.sampling.layout import Layout

SOME = qs.uniform(2, 3)


def assert_reaches(env, key, by_hand, own=1.0, **options):
    """Drawn, scaled, fixed and named; before and after the survey has chosen the cheapest route."""
    family = qs.tasks(env, vary={key: SOME}, **options)
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    for _ in range(2):
        assert_same_episodes(family, tasks, lambda task: by_hand(task[key]))
        found = try_out(family, Layout(workers=0))
        assert found.keys[key].effect

    scaled = qs.tasks(env, vary={key: "scale(2,2)"}, **options)
    assert scaled.sample(np.random.default_rng(0), 1, "test") == [{key: pytest.approx(2 * own)}]
    arguments = {**options.pop("env_args", {}), key: 2.5}
    assert_same_episodes(qs.tasks(env, env_args=arguments, **options), [{}], lambda _: by_hand(2.5))
    assert_same_episodes(family, [family.task_from({key: 1.5})], lambda _: by_hand(1.5))
    return found.keys[key].route


def loaded(load):
    """What each of the next simulators is, once its source has that load."""
    return Slider(1 + load, 0.1 * load)


class Loaded(Slider):
    def step(self, action):
        self.drag = 0.1 * self.own_load()
        return super().step(action)

    def own_load(self):
        return self.load
