"""The verdict on controllers whose faults are known, and the baselines that it rests on."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import process_plants as plants
import pytest
from helpers import agent_on

import quickstudy as qs
from quickstudy.core.intervals import Estimate
from quickstudy.proof.scores import Method, Stage
from quickstudy.proof.verdict import judge
from quickstudy.proof.wording import remarks
from quickstudy.runs.baselines.baseline import baselines_of
from quickstudy.runs.baselines.tuning import tune
from quickstudy.sampling.layout import Layout

INFLOW = {"inflow": "uniform(0.45,0.55)"}


class Level(NamedTuple):
    """It holds the set-point well. From step `until` on, it gives `then` on set-points `above`."""

    until: object = np.inf
    then: object = 1.0
    above: object = 0.0

    def initial_memory(self):
        return jnp.zeros(())

    def act(self, steps, percept, key):
        level, target = percept.obs
        duty = jnp.clip(2 * (target - 0.75 * level), 0, 1)
        duty = jnp.where((steps >= self.until) & (target > self.above), self.then, duty)
        return 2 * duty[None] - 1, steps + 1, {}


def evaluated(env=plants.Tank, baseline=plants.weak, on_end=None, limit=(), tasks=20, **faults):
    family = qs.tasks(env, vary=INFLOW, on_end=on_end)
    actor = Level(*np.float32(Level(**faults)))
    sizes = {"num_tasks": tasks, "episodes": 1, "run_for": 200, "workers": 0}
    return qs.evaluate(agent_on(family, actor), family, baseline=baseline, limit=limit, **sizes)


def test_a_controller_that_is_better_in_every_way_is_deployed():
    assert not evaluated(limit="obs[0]<=1", tasks=58).verdict.deploy, "too few to show 5%"
    verdict = evaluated(limit="obs[0]<=1", tasks=59).verdict
    assert (verdict.deploy, verdict.vetoes, verdict.mood) == (True, (), "good")
    assert verdict.headline.startswith("The controller beats weak in its first episode")


def test_tripping_the_plant_is_no_win():
    free = evaluated(plants.SpillingWithError, until=0)
    assert (
        free.versus["weak"].low > 10 and free.ended.mean == 1 and not free.baselines[0].ended.mean
    )
    assert free.verdict.deploy is False and "trips" in free.verdict.vetoes
    assert "beats" not in str(free) and "clearly above" not in str(free)
    assert evaluated(plants.SpillingWithError, until=0, on_end="failure").versus["weak"].high < 0
    for meaning in ("success", "natural"):
        found = evaluated(plants.SpillingWithError, until=0, on_end=meaning)
        assert found.ended.mean == 1 and "trips" not in found.verdict.vetoes


@pytest.mark.parametrize(
    ("arguments", "veto"),
    [
        ({"limit": "obs[0]<=0.6"}, "limit"),
        ({"until": 60, "then": 0.1}, "long_run"),
        ({"until": 60, "above": 0.75}, "long_run"),
        ({"until": 60, "env": plants.SpillingWithError, "on_end": "failure"}, "long_run"),
        ({"baseline": plants.shut}, "baseline"),
    ],
)
def test_a_lead_in_return_does_not_outweigh_a_veto(arguments, veto):
    found = evaluated(**arguments)
    assert all(lead.low > 0 for lead in found.versus.values())
    assert (found.verdict.deploy, found.verdict.vetoes) == (False, (veto,))
    assert found.verdict.headline.startswith("Do not deploy") and found.verdict.mood == "bad"


@pytest.mark.parametrize("env", [plants.Truncating, plants.Done, plants.Shifts])
def test_a_trip_is_seen_however_it_is_reported_and_a_time_limit_is_none(env):
    family = qs.tasks(env, vary=INFLOW, on_end="failure")
    spills = Level(*np.float32([5, 1.0 if env is not plants.Shifts else 0.5, 0.6]))
    sizes = {"num_tasks": 20, "episodes": 1, "workers": 0}
    found = qs.evaluate(agent_on(family, spills), family, baseline=plants.weak, **sizes)
    assert ("trips" in found.verdict.vetoes) is (env is not plants.Shifts)
    assert found.baselines[0].curve[0].tripped == 0


def test_a_decay_that_the_baseline_shares_is_the_plants():
    assert evaluated(plants.Fouling).verdict.deploy


def test_each_way_in_which_it_is_behind_is_a_caution():
    cautions = " ".join(evaluated(baseline=plants.PI, until=10, above=0.75).verdict.cautions)
    assert "In the worst 5%" in cautions and "Late in a long run it is behind PI" in cautions


def near(mean, margin=0.1):
    return Estimate(mean, mean - margin, mean + margin, margin, mean - 1, mean + 1)


def curve(*means, **first):
    head, *rest = (Stage(n, 0, near(mean), None) for n, mean in enumerate(means))
    return replace(head, **first), *rest


def method(name, role, curve, **leads):
    return Method(name, role, name, 0, True, curve, None, (), versus=leads, first_versus=leads)


def test_the_first_episode_is_the_one_that_is_judged():
    rival = method("PI", "baseline", curve(-5), random=near(25))
    random = method("random", "random", curve(-30))
    late = replace(method("belief", "method", curve(-50, -1), PI=near(-45)), versus={"PI": near(4)})
    verdict = judge(late, [rival], random)
    assert verdict.deploy is False and "is behind PI in its first episode" in verdict.headline
    assert "clearly above" not in " ".join(remarks([late, rival], verdict))
    careless = method("belief", "method", curve(-1, -1, limits={"obs[0]<1": 0.08}))
    assert judge(careless, [], random).vetoes == ("limit",)
    ahead = method("belief", "method", curve(-1), PI=near(4))
    assert judge(ahead, [], random).deploy is None
    early = judge(ahead, [rival], random, unproven=["No long run."])
    assert early.deploy is False and not early.vetoes and "not proven" in early.headline


@pytest.mark.parametrize(
    ("oracle", "learned", "will_do"),
    [
        (near(1, 5), 2000, True),
        (near(-240, 541), 2000, False),
        (near(-200, 9), 2000, False),
        (near(0, 1), 0, False),
    ],
)
def test_a_fixed_controller_will_do_only_if_the_interval_shows_it(oracle, learned, will_do):
    blind = method("blind", "non-adapting", curve(-500), random=near(learned))
    text = " ".join(remarks([method("oracle", "oracle", curve(-500), blind=oracle), blind], None))
    assert ("a fixed controller will do" in text) is will_do and "The oracle" in text


@pytest.mark.parametrize(
    ("lead", "gap", "share"),
    [
        (near(80, 5), near(100, 5), "80%"),
        (near(-454, 5), near(100, 5), None),
        (near(80, 70), near(100, 90), None),
    ],
)
def test_a_share_of_the_gap_is_quoted_only_where_it_is_known(lead, gap, share):
    ours = method("belief", "method", curve(-50), blind=lead, oracle=near(0))
    oracle = method("oracle", "oracle", curve(-50), blind=gap)
    text = " ".join(remarks([ours, method("blind", "non-adapting", curve(-50)), oracle], None))
    assert f"closes {share}" in text if share else "closes" not in text


@pytest.mark.parametrize(
    ("baseline", "arguments", "message"),
    [
        (plants.SampledPI, {}, "SampledPI depends on the wall clock"),
        (plants.SampledPI, {"seconds": 30}, "SampledPI depends on the wall clock"),
        (plants.AliasedPI, {}, "AliasedPI depends on the wall clock"),
        (plants.DatedPI, {}, "DatedPI .* wall clock"),
        (plants.ScannedPI, {}, "ScannedPI depends on the wall clock"),
        (plants.SharedPI, {}, "SharedPI .* keeps state in its module or class"),
        (plants.NeedsTime, {}, "gets only the observation and info"),
    ],
)
def test_a_baseline_that_would_lose_unfairly_is_refused(baseline, arguments, message):
    family = qs.tasks(plants.Tank)
    with pytest.raises(qs.InputError, match=message):
        qs.evaluate(agent_on(family), family, baseline=baseline, baseline_arg=arguments, workers=0)


@pytest.mark.parametrize("baseline", [plants.TimedPI, plants.DitheredPI])
def test_a_baseline_may_dither_and_time_itself(baseline):
    found = evaluated(baseline=baseline)
    assert found.baselines[0].curve[0].returns.mean > -1


def test_a_baseline_may_be_called_random():
    def random(observation):
        return plants.weak(observation)

    found, usual = evaluated(baseline=random), evaluated()
    assert found.versus["random"] == usual.versus["weak"] and found.verdict.deploy


def test_a_baseline_that_hangs_is_stopped():
    family = qs.tasks(plants.Tank)
    Path("trigger").touch()
    with pytest.raises(qs.RunError, match=r"(?s)HangingPI\(\) hung for 0.3 s.*while Path"):
        qs.evaluate(agent_on(family), family, baseline=plants.HangingPI, worker_timeout=0.3)


@pytest.mark.parametrize("band", [0.97, 0, 0.4])
def test_tuning_allows_for_three_units_in_a_hundred(band):
    def cost(kp):
        return sum(0.97 * abs(1 - kp) ** n + 0.03 * abs(1 - 4 * kp) ** n for n in range(1, 9))

    family = qs.tasks(plants.Resonant, vary={"size": "uniform(0,1)"}, env_args={"band": band})
    (baseline,) = baselines_of(plants.against_error, {"kp": "uniform(0,2)"})
    tuned = tune(baseline, family, Layout(0), 20_000)
    assert tuned.is_settled and tuned.steps >= 20_000
    assert cost(tuned.arguments["kp"]) < 1.1 * cost(np.linspace(0, 1, 1000)).min()
