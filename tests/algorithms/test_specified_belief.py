"""`belief` with an engineer's specifications, and from the engineer's own controller."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from conditioned_plants import Doors, Fuse, Heater, Sluggish
from helpers import REPOSITORY, assert_same, read_metrics

import quickstudy as qs
from quickstudy.runs.baselines.baseline import BaselineActor, baselines_of

FILE = f"{REPOSITORY}/tests/conditioned_plants.py"
VARY = {"gain": "uniform(0.2,0.4)"}
SMALL = {"hidden_sizes": (64, 64), "batch_size": 64, "route": "model"}
TINY = "--hidden-sizes 4 --batch-size 4 --iteration-steps 80 --updates-per-step 0.2 --workers 0"


def heaters(plant=Heater, **options):
    return qs.tasks(plant, vary=VARY, hide_reward=True, **options)


@functools.cache
def specified():
    asked = {"track": {"level": "wanted"}, "limit": "info.flow<=0.12", "max_rate": "power=0.5"}
    return qs.train(qs.Belief(**SMALL), heaters(), steps=16_000, workers=0, **asked)


def supervised(plant, steps, reading=lambda step, obs: obs, enabled=True, seed=0):
    controller, baseline, rows = specified().controller(), Sluggish(0.5), []
    obs = plant.reset(seed=seed)[0]
    for step in range(steps):
        action, mode = controller.supervise(reading(step, obs), baseline.act(obs), enabled)
        obs = plant.step(action)[0]
        rows.append((plant.level - plant.wanted, mode))
    errors, modes = zip(*rows, strict=True)
    return controller, np.array(errors), np.array(modes)


@pytest.mark.learns("belief")
def test_it_keeps_a_limit_that_the_reward_would_break_and_has_no_offset_under_a_load():
    found = qs.evaluate(specified(), heaters(), episodes=1, workers=0, baseline=Sluggish)
    (flow, moves), (baseline,) = found.limits.values(), found.baselines
    # The best return takes a flow of 0.2 or more in a quarter of the episodes.
    assert flow.mean <= 0.05 and moves.mean == 0 and found.versus["Sluggish"].low > 0
    assert found.tracking["level"].offset.mean < baseline.tracking["level"].offset.mean / 2
    assert found.margins.gain.high >= 1.3 and "delay margin" in str(found)
    plant, controller, errors = Heater(load=0.1), specified().controller(), []
    obs = plant.reset(seed=0)[0]
    for _ in range(800):
        obs = plant.step(controller.act(obs))[0]
        errors.append(plant.level - plant.wanted)
    assert abs(np.mean(errors[400:])) < 0.003


@pytest.mark.learns("belief")
def test_it_falls_back_on_a_frozen_sensor_or_a_strange_plant_and_not_on_a_sound_one():
    assert (supervised(Heater(), 600)[2] == "learned").mean() > 0.95
    assert "unfamiliar" in supervised(Heater(gain=1.5), 10)[2]
    stuck = []

    def frozen(step, obs):
        stuck[:] = stuck if 40 < step < 80 else obs
        return np.array(stuck)

    modes = supervised(Heater(), 200, frozen)[2]
    assert "unfamiliar" in modes[40:60] and modes[39] == modes[-1] == "learned"


@pytest.mark.learns("belief")
def test_in_shadow_its_estimate_is_honest():
    holds = []
    for seed, gain in enumerate(np.linspace(0.2, 0.4, 40)):
        mean, std = supervised(Heater(gain), 40, enabled=False, seed=seed)[0].estimate()["gain"]
        holds.append(abs(mean - gain) < 1.96 * std)
    assert np.mean(holds) >= 0.8 and std < 0.05


@pytest.mark.learns("belief")
def test_from_a_baseline_it_learns_a_plant_that_random_actions_trip_at_once():
    fuses, given = heaters(Fuse, on_end="failure"), {"baseline": Sluggish, "workers": 0}
    qs.train(qs.Belief(**SMALL), fuses, steps=14_000, out="run", keep_every=1, **given)
    copy, last = (
        qs.evaluate(qs.load("run", checkpoint=x), fuses, num_tasks=40, episodes=1, **given)
        for x in (1, "last")
    )
    theirs = copy.baselines[0].curve[0].returns.mean
    assert copy.curve[0].returns.mean == pytest.approx(theirs, rel=0.25)
    assert last.curve[0].returns.mean > 0.75 * theirs and last.curve[0].tripped == 0


def test_a_copy_of_a_baseline_of_discrete_actions():
    agent = qs.train(
        qs.Belief(hidden_sizes=(8,), iteration_steps=80, updates_per_step=0.1),
        qs.tasks(Doors),
        iterations=1,
        workers=0,
        baseline=lambda observation: 1,
    )
    assert agent.controller().act(0, [1, 1, 0]) == 1


@pytest.mark.parametrize("route", ["model", pytest.param("critic", marks=pytest.mark.exhaustive)])
def test_the_commands_store_the_specifications_and_resume_exactly(cli, route):
    command = f"train belief {FILE}:Heater --vary gain=uniform(0.2,0.4) {TINY} --route {route}"
    command += " --track level=0.5 --limit level<=1.2 --limit power>=-0.5 --max-rate power=0.1"
    command += f" --baseline {FILE}:Sluggish --baseline-arg kp=uniform(0.1,1)"
    for name, iterations in (("whole", 3), ("parts", 2)):
        assert cli(command, f"--iterations {iterations} --out {name}").status == 0
    assert cli("resume parts --iterations 3").status == 0
    assert cli("train --config whole --out again").status == 0
    for other in ("parts", "again"):
        assert_same(*(qs.load(name, checkpoint="last").state for name in ("whole", other)))
    assert "limit_pressure" in read_metrics("whole")[-1]

    found = cli("eval whole --tasks 4 --episodes 1 --limit wanted<=0 --risk 0.1 --json").json
    assert [found["limits"][x]["mean"] for x in ("power>=-0.5", "power moves<=0.1")] == [0, 0]
    assert found["limits"]["wanted<=0"]["mean"] > 0 and "gain from" in str(found["breached_at"])
    assert found["risk"] == 0.1 and found["tracking"]["level"]["offset"].keys() == {"mean", "worst"}
    assert cli("report whole --no-eval").status == 0
    assert "--max-rate power=0.1" in Path("whole/report.html").read_text()


def test_a_run_that_names_a_baseline_runs_it_only_once_trusted(cli):
    command = f"{FILE}:Heater --vary gain=uniform(0.2,0.4) {TINY} --iterations 1 --out run"
    assert cli("train belief", command).status == 0
    config = json.loads(Path("run/config.json").read_text())
    config["inputs"]["baseline"] = f"{Path('theirs.py').absolute()}:act"
    Path("run/config.json").write_text(json.dumps(config))
    Path("run/metrics.jsonl").unlink()
    Path("theirs.py").write_text("open('ran', 'w')")
    for command in ("resume run --iterations 2", "train --config run --out other"):
        assert "pass --trust" in cli(command).err and not Path("ran").exists()


def test_a_limit_is_judged_on_the_true_value_and_not_on_added_noise(cli):
    command = f"{FILE}:Heater --vary gain=uniform(0.2,0.4) {TINY} --iterations 1 --out run"
    assert cli("train belief", command).status == 0
    found = cli("eval run --tasks 5 --episodes 1 --sensor-noise 9 --limit wanted<=1 --json").json
    assert found["limits"]["wanted<=1"]["mean"] == 0


def test_a_baseline_is_held_to_the_same_rate_and_is_told_what_was_applied():
    spec, (baseline,) = heaters().spec, baselines_of(Sluggish, {})
    baseline = baseline.held_like(qs.Belief(max_rate="action[0]=0.25"), spec)
    player = BaselineActor(baseline, {"kp": 1}, spec, True).player()
    actions = [player.act(np.float32([0, x]), False, {})[0] for x in (0, 0.6, 0.6, 0.6)]
    np.testing.assert_allclose(actions, [0, 0.25, 0.5, 0.6], atol=1e-5)
    np.testing.assert_allclose(player.own.followed, [0.25, 0.5], atol=1e-5)


def test_a_baseline_that_takes_info_acts_as_one_that_reads_the_same_in_the_observation():
    def informed(observation, info):
        return [np.clip(0.2 * info["error"], -1, 1)]

    exact, options = heaters(env_args={"noise": 0.0}), qs.Belief(iteration_steps=80, batch_size=4)
    agent = qs.train(options, exact, iterations=2, workers=0, baseline=informed)
    found = qs.evaluate(agent, exact, num_tasks=3, workers=0, baseline=[informed, Sluggish])
    first, second = (each.curve[0].returns.mean for each in found.baselines)
    assert first == pytest.approx(second, rel=1e-4)


def test_check_suggests_tracking_a_set_point(cli):
    assert "--track level=wanted" in cli(f"check {FILE}:Heater --json").out
    assert "--track" not in cli(f"check {FILE}:Tagged --vary paint=uniform(0,1)").out


def test_other_methods_refuse_what_they_would_ignore(cli):
    assert "belief can" in cli(f"train ppo {FILE}:Heater --baseline {FILE}:Sluggish").err
    with pytest.raises(qs.InputError, match="Only belief"):
        qs.train(qs.PPO(), heaters(), track="level=wanted")
