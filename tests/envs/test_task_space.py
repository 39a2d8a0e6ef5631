"""Tasks as vectors, against the distributions that they were drawn from."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quickstudy as qs
from quickstudy.core.task_space import TaskSpace

DRAWN = {
    "mass": qs.uniform(1, 5),
    "gain": qs.loguniform(0.5, 2),
    "wind": qs.uniform([0, -3], [0, 3]),
    "road": qs.choice("wet", "dry", "dry", [1, 2]),
}


def drawn_tasks(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{key: each.sample(rng) for key, each in DRAWN.items()} for _ in range(count)]


SPACE = TaskSpace.of(drawn_tasks(2000), DRAWN)


def test_vectors_are_standardized_and_a_choice_has_a_flag_for_each_value():
    vectors = SPACE.vectors(drawn_tasks(2000, seed=1))
    np.testing.assert_allclose(vectors.mean(axis=0), [0, 0, 0, 0, 0.25, 0.5, 0.25], atol=0.08)
    np.testing.assert_allclose(vectors[:, :4].std(axis=0), [1, 1, 0, 1], atol=0.05)
    assert SPACE.categories[0].shares == (0.25, 0.5, 0.25)


@given(st.integers(0, 10**6))
def test_a_certain_belief_gives_the_task_back(seed):
    (task,) = drawn_tasks(1, seed)
    (vector,) = SPACE.vectors([task])
    found = SPACE.described(vector[:4], np.zeros(4), vector[4:])
    for key in ("mass", "gain", "wind"):
        np.testing.assert_allclose(found[key], [task[key], 0 * task[key]], atol=1e-5)
    label = task["road"] if isinstance(task["road"], str) else (1, 2)
    assert found["road"][label] == sum(found["road"].values()) == 1


def test_a_logarithms_moments_are_those_of_draws():
    gain = SPACE.quantities[0]
    draws = np.exp(gain.mean[0] + gain.std[0] * np.random.default_rng(0).normal(0.7, 0.9, 400_000))
    found = gain.moments(np.array([0.7]), np.array([0.9]))
    np.testing.assert_allclose(found, [draws.mean(), draws.std()], rtol=0.01)


def test_it_survives_json():
    assert TaskSpace.from_json(json.loads(json.dumps(dataclasses.asdict(SPACE)))) == SPACE


class Own(NamedTuple):
    goal: float
    mass: float


def test_an_environments_own_fields_go_by_their_names_unless_a_key_has_taken_one():
    space = TaskSpace.of([{"mass": n, "task": Own(n, -n)} for n in range(3)], {})
    assert [each.name for each in space.parts] == ["mass", "goal", "task.mass"]


@pytest.mark.parametrize(
    "make", [lambda n: [0] * (n + 1), lambda n: object(), str, lambda n: np.full(500, n)]
)
def test_what_is_no_vector_has_no_space(make):
    assert TaskSpace.of([{"task": make(n)} for n in range(50)], {}) is None


def test_a_task_that_lacks_a_key_is_refused():
    with pytest.raises(qs.InputError, match="gain, which these tasks lack"):
        SPACE.vectors([{"mass": 1.0}])
