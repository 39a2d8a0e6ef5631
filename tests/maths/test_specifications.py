"""Limits, tracking figures and margins, against answers that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conditioned_plants import Heater
from helpers import key
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import quickstudy as qs
from quickstudy.core.intervals import upper_bound
from quickstudy.core.spaces import Box, Choices
from quickstudy.core.specifications import Specifications, Specified, tasks_to_show
from quickstudy.core.types import Names, Rollout, Spec
from quickstudy.proof.margins import margins
from quickstudy.proof.tracking import Tracker
from quickstudy.runs.baselines.baseline import BaselineActor, baselines_of

VALUES = np.array([[0, 0.5], [0.5, -2], [3, 0], [np.nan, 0], [-np.inf, 0]], np.float32)
SEEN = Box((2,), (-9.0,), (9.0,), "float32")
VALVES = Box((2,), (0.0,), (1.0,), "float32")
NAMES = Names(("level", "set-point"), ("in let", "outlet"))


def parsed(action=VALVES, **options):
    return Specifications.of(Specified(**options), Spec(SEEN, action, 10, names=NAMES))


@pytest.mark.parametrize(
    ("text", "margins", "holds"),
    [
        ("obs[0]<=0.5", [0.5, 0, -2.5, np.nan, np.inf], [1, 1, 0, 0, 1]),
        ("level < 0.5", [0.5, 0, -2.5, np.nan, np.inf], [1, 0, 0, 0, 1]),
        ("action>=0", [0, -2, 0, np.nan, -np.inf], [1, 0, 1, 0, 0]),
        ("info.x[1]>0", [0.5, -2, 0, 0, 0], [1, 0, 0, 0, 0]),
    ],
)
def test_a_limit_holds_where_its_margin_is_positive(text, margins, holds):
    (limit,) = parsed(limit=text).limits
    for run in (lambda f: f(VALUES), lambda f: jax.jit(f)(VALUES)):
        np.testing.assert_array_equal(run(limit.margin), margins)
        np.testing.assert_array_equal(run(limit.holds), holds)


def test_the_margins_gradient_leads_away_from_the_worst_entry():
    (limit,) = parsed(limit="obs<=1").limits
    assert jax.grad(limit.margin)(jnp.array([0.0, 3.0])).tolist() == [0, -1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": "level"}, "is written as level=set-point"),
        ({"track": "levle=1"}, "Did you mean level"),
        ({"track": "level=obs[0]"}, "follow itself"),
        ({"track": "level=nan"}, "finite"),
        ({"track": ["level=1", "level=2"]}, "twice"),
        ({"track": "outlet=1"}, "Write obs"),
        ({"limit": "level=2"}, "is not of the form"),
        ({"limit": "obs[2]<=1"}, "index from 0 to 1"),
        ({"limit": ["outlet<=0.2", "outlet>=0.3"]}, "leaves no legal action"),
        ({"max_rate": "outlet=0"}, "above 0"),
        ({"max_rate": "level=1"}, "Write action"),
        ({"safe_action": "outlet=2"}, "is outside"),
        ({"safe_action": "outlet=0", "limit": "outlet>=0.1"}, "breaks a --limit"),
        ({"risk": 0}, "at least"),
    ],
)
def test_a_specification_that_cannot_be_meant_is_refused(options, message):
    with pytest.raises(qs.InputError, match=message):
        parsed(**options)


def test_a_rate_is_refused_for_choices():
    with pytest.raises(qs.InputError, match="real-valued"):
        parsed(Choices("Discrete", (), (3,), (0,), "int64"), max_rate="action=1")


@given(st.floats(-1e3, 1e3), st.floats(0.5, 100), st.floats(0.05, 0.95), st.floats(-1, 1))
def test_no_rounding_takes_an_action_past_its_limit_or_its_rate(low, width, share, last):
    space, bound = Box((2,), (low,), (low + width,), "float32"), low + share * width
    asked = parsed(space, limit=f"in let<{bound}", max_rate={"outlet": width / 10})
    before = np.float32([-1, last])
    for wanted in (-9, 9):
        action = np.clip(np.float32(wanted), *asked.envelope.window(before, True))
        inlet, outlet = space.legal(action).astype(float)
        assert inlet < bound and abs(outlet - space.legal(before)[1]) <= width / 10
    assert inlet == pytest.approx(bound, abs=0.01 * width)


@pytest.mark.parametrize(("events", "trials"), [(0, 59), (1, 100), (7, 20)])
def test_the_bound_on_a_share_is_exact(events, trials):
    assert stats.binom.cdf(events, trials, upper_bound(events, trials)) == pytest.approx(0.05)


def test_the_fewest_tasks_that_show_a_risk():
    assert (tasks_to_show(0.05), tasks_to_show(0.01)) == (59, 299)
    assert upper_bound(0, 59) < 0.05 < upper_bound(0, 58)


def test_tracking_figures_of_a_response_that_is_drawn_by_hand():
    error = np.concatenate([[-8, -4, 1.5, 0.6], 0.2 + np.tile([0.1, -0.1], 13)])
    wanted, action = np.repeat([0.0, 10.0], 30), np.tile([0.0, 0.04], 30)
    after = np.stack([wanted + np.tile(error, 2), np.append(wanted[1:], 10)], axis=-1)
    flags = np.arange(60) == 0
    fields = dict.fromkeys(Rollout._fields) | {"info": {}, "valid": flags | True, "first": flags}
    rollout = Rollout(**fields | {"final_obs": after, "action": np.stack([action] * 2, -1)})
    tracker = Tracker(parsed(track="level=set-point"), VALVES)
    tracker.note(0, jax.tree.map(lambda x: x[None, None], rollout), 0)
    found = tracker.tracking()["level"]
    figures = found.offset, found.ripple, found.overshoot, found.settling_steps
    np.testing.assert_allclose([x.worst for x in figures], [0.2, 0.1, 1.5, 4])
    assert (found.rest_move, found.span) == pytest.approx((0.02, 10))


def proportional(observation, kp):
    return np.clip([kp * (observation[1] - observation[0])], -1, 1)


@pytest.mark.parametrize(("kp", "high", "delay"), [(0.4, 3, 2), (1.5, 1.3, 0)])
def test_margins_are_where_an_integrator_under_proportional_control_goes_unstable(kp, high, delay):
    """With a loop gain of k and d steps of delay, it is stable for k < 2 sin(π / (4d + 2))."""
    family = qs.tasks(Heater, env_args={"gain": 1.0, "loss": 0.0, "noise": 0.0, "lag": 1.0})
    (baseline,) = baselines_of(proportional, {"kp": kp})
    asked = Specifications.of(Specified(track="obs[0]=obs[1]"), family.spec)
    with qs.Sampler(family, workers=0) as sampler:
        actor = BaselineActor(baseline, {"kp": kp}, family.spec, False)
        found = margins(actor, sampler, asked, [{}] * 10, key())
    assert found.gain.high == high and delay <= found.delay <= delay + (kp < 1)
