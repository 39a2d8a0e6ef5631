import json

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import quickstudy as qs
from quickstudy.core.spaces import (
    Box,
    SpaceMismatch,
    describe_action_space,
    describe_space,
    space_from_json,
    space_to_json,
)

shapes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
starts = st.integers(-5, 5)
bounds = st.sampled_from(
    [(-1, 1), (2, 10), (0.1, 0.7), (-np.inf, np.inf), (3, np.inf), (-np.inf, -3)]
)
action_spaces = st.one_of(
    st.builds(
        lambda b, s, t: spaces.Box(*map(t, b), s, t),
        bounds,
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(lambda s: spaces.Box(-3, 4, s, np.int16), shapes),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), starts),
    st.builds(
        lambda s, start: spaces.MultiDiscrete(2 + np.indices(s).sum(0), start=np.full(s, start)),
        shapes,
        starts,
    ),
    st.builds(spaces.MultiBinary, shapes),
)
observation_spaces = st.recursive(
    action_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(observation_spaces)
def test_flattening_agrees_with_gymnasium(space):
    space.seed(0)
    value, ours = space.sample(), describe_space(space)
    assert ours.size == spaces.flatdim(space)
    for xp in (np, jnp):
        np.testing.assert_allclose(ours.flatten(value, xp), spaces.flatten(space, value), rtol=1e-6)


@given(observation_spaces)
def test_a_space_survives_strict_json(space):
    ours = describe_space(space)
    assert space_from_json(json.loads(json.dumps(space_to_json(ours), allow_nan=False))) == ours


@given(action_spaces, st.integers(0, 1000))
def test_every_action_of_a_policy_becomes_a_legal_one(space, seed):
    rng, ours = np.random.default_rng(seed), describe_action_space(space)
    if isinstance(ours, Box):
        actions = rng.normal(0, 3, (8, ours.size)).astype(np.float32)
    else:
        actions = rng.integers(ours.counts, size=(8, len(ours.counts)), dtype=np.int32)
    assert all(space.contains(action) for action in ours.legal(actions))
    np.testing.assert_allclose(
        ours.legal(jnp.asarray(actions[0]), jnp), ours.legal(actions[0]), 1e-5
    )


def test_actions_are_scaled_only_where_both_bounds_exist():
    largest = np.finfo(np.float32).max
    space = spaces.Box(
        np.float32([2, -np.inf, 0, -largest]), np.float32([10, np.inf, np.inf, largest])
    )
    actions = np.float32([[-1] * 4, [0.5] * 4, [7] * 4])
    box = describe_action_space(space)
    assert box.legal(actions).tolist() == [[2, -1, 0, -1], [8, 0.5, 0.5, 0.5], [10, 7, 7, 7]]
    assert box.out_of_bounds(actions).sum(axis=1).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 1, (3,)), 0.5),
        (spaces.Box(0, 1, (3,)), np.zeros((1, 3))),
        (spaces.Box(0, 1, (1,)), ["text"]),
        (spaces.Discrete(3), -1),
        (spaces.Discrete(3, start=1), 4),
        (spaces.Discrete(3), 1.5),
        (spaces.Discrete(3), None),
        (spaces.Dict({"a": spaces.Discrete(2)}), {"b": 0}),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0,)),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(space, value):
    with pytest.raises(SpaceMismatch):
        describe_space(space).flatten(value)


def test_unsupported_spaces_are_refused():
    with pytest.raises(qs.InputError, match="Text"):
        describe_space(spaces.Text(5))
    with pytest.raises(qs.InputError, match=r"a Dict.* only in a single Gymnasium environment"):
        describe_action_space(spaces.Dict({"a": spaces.Discrete(2)}))
