"""Instances of a simulator must not share a task, a setting or a random stream."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from helpers import key, problems_of
from simulators import Line, OldGym

import quickstudy as qs
from quickstudy.core.tasks import task_id
from quickstudy.sampling.layout import Layout


def play(family, tasks):
    with qs.Sampler(family, workers=0, num_envs=64) as sampler:
        return sampler.episodes(qs.RandomActor(sampler.spec), tasks, key(), slots=3)


class Configured(Line):
    def __init__(self, config={"offset": 0}):  # noqa: B006, the fault under test
        super().__init__()
        self.config = config

    def reset(self, **options):
        self.offset = self.config["offset"]
        return super().reset(**options)


def test_a_path_into_an_argument_changes_one_instance_only():
    config, vary = {"offset": 0}, {"config.offset": qs.uniform(1, 9)}
    family = qs.tasks(Configured, env_args={"config": config}, vary=vary)
    obs = play(family, [{"config.offset": 3}, {"config.offset": 7}]).obs
    assert obs[:, :, 0, 0].round().tolist() == [[3] * 3, [7] * 3]
    assert config == {"offset": 0} and not problems_of(family, Layout(workers=0))


def test_a_path_into_a_default_argument_leaves_the_default_alone():
    family = qs.tasks(Configured, vary={"config.offset": qs.uniform(1, 9)})
    obs = play(family, [{"config.offset": 3}, {"config.offset": 7}]).obs
    assert obs[:, :, 0, 0].round().tolist() == [[3] * 3, [7] * 3]
    assert Configured().config == {"offset": 0} and not problems_of(family, Layout(workers=0))


def test_a_generator_that_the_constructor_seeds_still_differs_between_slots():
    class Stubborn(Line):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(0)

        def reset(self, **options):
            super().reset(**options)
            return self.rng.random(1), {}

    assert len(np.unique(play(qs.tasks(Stubborn), [{}, {}]).obs[:, :, 0])) == 6


def test_reset_seed_reaches_the_global_generator():
    starts = play(qs.tasks(OldGym, reset_seed=1), [{"task": 0.1}, {"task": 0.2}]).obs[:, :, 0]
    assert (starts == np.float32(np.random.RandomState(1).uniform(-0.1, 0.1))).all()


@dataclasses.dataclass(slots=True)
class Slotted:
    start: np.ndarray


class Pair(NamedTuple):
    start: np.ndarray


def editing(kind):
    class Editing(Line):
        def sample_tasks(self, count):
            return [kind(self.np_random.random(1)) for _ in range(count)]

        def set_task(self, task):
            self.start = task.start

        def reset(self, **options):
            super().reset(**options)
            self.start += 1
            return self.start, {}

    return qs.tasks(Editing)


@pytest.mark.parametrize("kind", [Slotted, Pair])
def test_a_structured_task_can_be_named_and_is_never_edited(kind):
    family = editing(kind)
    task = family.task_from({"start": [0.5]})
    assert (play(family, [task]).obs[:, :, 0] == 1.5).all()
    assert task["task"].start == 0.5
    with pytest.raises(qs.InputError, match=r"--task start=\.\.\."):
        family.task_from({"task": 0.5})


def test_tasks_that_print_alike_have_different_ids():
    first, second = Slotted(np.zeros((40, 40))), Slotted(np.zeros((40, 40)))
    assert task_id(first) == task_id(second)
    second.start[20, 20] = 1
    assert repr(first) == repr(second) and task_id(first) != task_id(second)
