"""Noise, delay and changing conditions, on each back end."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from helpers import key, played
from proof_plants import Echo

import quickstudy as qs
from quickstudy.belief import trials as playing
from quickstudy.core.spaces import describe_space, unflattened
from quickstudy.core.tasks import LATER, at_start, conditions_at
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.storage.config import recipe_to_json

GAIN = {"gain": "uniform(1,2)"}
FAMILIES = {
    "host": ("Pendulum-v1", {"vary": {"g": "uniform(2,14)"}, "horizon": 8}),
    "compiled": ("navigation", {"horizon": 8}),
    "native": ("cheetah-vel", {"vary": {"mass": "uniform(0.5,2)"}, "horizon": 8}),
}


def family_of(kind, **options):
    return qs.tasks(FAMILIES[kind][0], **FAMILIES[kind][1], **options)


def drawn(family, count=2):
    return family.sample(np.random.default_rng(0), count, "train")


class Script(qs.RandomActor):
    """Its action is a function of the step alone. It can hold back, as a delay would."""

    late: int = 0

    def initial_memory(self):
        return np.float32(0)

    def act(self, step, percept, key):
        value = jax.numpy.sin(1 + step - self.late) * (step >= self.late)
        return np.ones(self.spec.action.size, "f4") * value, step + 1, {}


def scripted(family, tasks, late=0):
    with qs.Sampler(family, workers=0) as sampler:
        return sampler.episodes(Script(family.spec, late), tasks, key(), slots=1)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_delay_is_the_same_actions_later(kind):
    plain = family_of(kind)
    delayed, wanted = family_of(kind, action_delay=2), scripted(plain, drawn(plain), late=2)
    np.testing.assert_allclose(
        scripted(delayed, drawn(plain)).final_obs, wanted.final_obs, atol=1e-5
    )
    assert np.abs(scripted(plain, drawn(plain)).final_obs - wanted.final_obs).max() > 1e-2


def lanes_of_echoes(num_envs=1):
    return gym.vector.SyncVectorEnv([Echo] * num_envs)


@pytest.mark.parametrize("env", [Echo, lanes_of_echoes, "navigation"])
def test_a_lag_gives_the_plant_the_mean_of_a_continuous_lag_from_a_random_start(env):
    family = qs.tasks(env, action_lag=2.5, horizon=6)
    rollout = scripted(family, drawn(family, 8))
    arrived = rollout.final_obs[:, 0, :, 1] / 2
    if env == "navigation":
        arrived = 10 * (rollout.final_obs - rollout.obs)[:, 0, :, 0]
    means, states = [], np.array([0.0, 1.0])
    for step in range(6):  # by small Euler steps
        fine = [states := states + (np.sin(1 + step) - states) / 2.5 / 2000 for _ in range(2000)]
        means.append(np.mean(fine, axis=0))
    from_zero, from_one = np.transpose(means)
    starts = (arrived[:, :1] - from_zero[0]) / (from_one - from_zero)[0]
    np.testing.assert_allclose(arrived, from_zero + starts * (from_one - from_zero), atol=1e-3)
    assert np.abs(starts).max() < 1.01 and starts.std() > 0.25


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_bias_shifts_the_readings_and_leaves_the_plant_alone(kind):
    tasks = drawn(plain := family_of(kind))
    wanted, found = scripted(plain, tasks), scripted(family_of(kind, sensor_bias=-0.5), tasks)
    np.testing.assert_allclose(found.final_obs + 0.5, wanted.final_obs, atol=1e-4)
    np.testing.assert_allclose(found.reward, wanted.reward, atol=1e-5)


@pytest.mark.parametrize("kind", FAMILIES)
def test_noise_has_each_columns_size_and_leaves_the_plant_alone(kind):
    plain = family_of(kind)
    sizes, tasks = np.arange(plain.spec.observation.size) / 10, drawn(plain, 60)
    clean, noisy = (scripted(x, tasks) for x in (plain, family_of(kind, sensor_noise=sizes)))
    np.testing.assert_allclose(noisy.reward, clean.reward, atol=1e-5)
    errors = (noisy.final_obs - clean.final_obs).reshape(-1, len(sizes))
    np.testing.assert_allclose(errors.std(axis=0), sizes, rtol=0.15, atol=1e-5)
    assert abs(np.corrcoef(errors[:-1, 1], errors[1:, 1])[0, 1]) < 0.15


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("change", ["redraw_every", "drift"])
def test_the_oracle_is_told_the_conditions_that_the_plant_has(kind, change):
    family = family_of(kind, reveal_task=True, **{change: 3})
    tasks = drawn(family)
    rollout = played(family, tasks, num_envs=2)
    for task, seen in zip(tasks, rollout.obs[:, 0], strict=True):
        each = (conditions_at(task, step % 8) for step in range(16))
        wanted = [np.hstack([now[name] for name in sorted(now)]) for now in each]
        np.testing.assert_allclose(seen[:, -len(wanted[0]) :], wanted, rtol=1e-5, atol=1e-6)
        assert len({tuple(x) for x in wanted}) == (3 if change == "redraw_every" else 8)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_jump_changes_the_physics_at_its_step_and_nothing_else(kind):
    family = family_of(kind, redraw_every=3)
    task, plain = drawn(family)[0], family_of(kind)
    steady = {name: [values[0]] * len(values) for name, values in task[LATER]["values"].items()}
    usual = scripted(plain, [at_start(task)] * 2).reward[:, 0]
    found = scripted(family, [task, {**task, LATER: {**task[LATER], "values": steady}}]).reward[
        :, 0
    ]
    np.testing.assert_allclose(found[1], usual[1], atol=1e-4)
    np.testing.assert_allclose(found[0, :3], usual[0, :3], atol=1e-4)
    assert np.abs(found[0, 3:5] - usual[0, 3:5]).max() > 1e-3


def test_an_argument_glides_in_the_attribute_that_keeps_it():
    family = qs.tasks(Echo, vary=GAIN, drift=4)
    tasks = drawn(family, 3)
    for task, gains in zip(tasks, played(family, tasks).final_obs[:, 0, :, 0], strict=True):
        first, second, third = task[LATER]["values"]["gain"][:3]
        wanted = np.interp(np.arange(6), [0, 4, 8], [first, second, third])
        np.testing.assert_allclose(gains, np.tile(wanted, 2), rtol=1e-6)


def test_belief_learns_from_each_steps_own_conditions():
    family = qs.tasks(Echo, vary=GAIN, redraw_every=4)

    def gains(tasks):
        return np.array([[task["gain"]] for task in tasks])

    with qs.Sampler(family, workers=0) as sampler:
        actor, schedule = qs.RandomActor(family.spec), playing.Schedule.of(40, 6)
        features = qs.Belief().init(family.spec, key()).features
        (trials,) = playing.played(schedule, sampler, actor, features, gains, key())
    np.testing.assert_allclose(trials.info["task"][..., 0], trials.final_obs[..., 0], rtol=1e-6)


def test_a_drawn_delay_is_a_condition():
    family = qs.tasks(Echo, action_delay="choice(0,3)", sensor_noise=qs.uniform(0, 1e-9))
    tasks = drawn(family, 8)
    assert family.varies and family.task_space().entry_names[0] == "sensor_noise"
    arrived = scripted(family, tasks).final_obs[:, 0, :, 1]
    assert (np.abs(arrived) > 1e-3).argmax(axis=1).tolist() == [x["action_delay"] for x in tasks]
    assert family.task_from({"action_delay": 3}) == {"action_delay": 3, "sensor_noise": 0}


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_no_delayed_action_reaches_a_lanes_next_episode(mode):
    class Uneven(Echo):
        def step(self, action):
            obs, reward, _, truncated, info = super().step(action)
            return obs, reward, self.steps > 2 + 3 * self.start, truncated, info

    def lanes(num_envs=1):
        return gym.vector.SyncVectorEnv([Uneven] * num_envs, autoreset_mode=mode)

    with qs.Sampler(qs.tasks(lanes, action_delay=1)) as sampler:
        rollout = sampler.rows(qs.RandomActor(sampler.spec), [{}], key(), slots=4, rows=40)
    arrived = rollout.final_obs[..., 1]
    assert rollout.first.sum() > 20 and not arrived[rollout.first].any()
    assert arrived[rollout.valid & ~rollout.first].all()


def test_a_stream_of_mujoco_rows_goes_on_through_its_delay_and_its_jumps():
    family = family_of("native", action_delay=2, redraw_every=3)
    actor, tasks = Script(family.spec), drawn(family)
    with qs.Sampler(family) as whole, qs.Sampler(family) as parts:
        wanted = whole.rows(actor, tasks, key(), slots=1, rows=8).reward
        found = [parts.rows(actor, tasks, key(), slots=1, rows=4).reward for _ in range(2)]
    np.testing.assert_allclose(np.concatenate(found, axis=-1), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"derived": "uniform(1,2)"}, "drift": 2}, "derived cannot change in mid-episode"),
        ({"vary": {"reset.x": "uniform(1,2)"}, "redraw_every": 2}, "reset.x cannot change"),
        ({"vary": {"gain": "choice(1.0,2.0)"}, "drift": 2}, "gain cannot --drift"),
        ({"redraw_every": 2}, "needs a --vary"),
        ({"vary": GAIN, "redraw_every": 2, "drift": 2}, "either jump or glide"),
        ({"sensor_noise": [1, 2]}, "one for each of Echo's 3"),
        ({"sensor_noise": -1}, "at least 0"),
        ({"action_delay": 1.5}, "whole number"),
        ({"action_delay": "normal(1,1)"}, "needs bounds"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(qs.InputError, match=message):
        qs.tasks(Echo, **options)


def test_a_run_records_them_and_eval_replaces_them():
    recipe = Recipe("x", sensor_noise="uniform([0,0],[1,2])", action_delay=1, drift=5)
    assert Recipe(**recipe_to_json(recipe)).real_plant == recipe.real_plant
    changed = recipe.overlaid(Recipe(None, sensor_noise=0, redraw_every=3))
    assert changed.real_plant == {"action_delay": 1, "redraw_every": 3}


def test_unflattening_undoes_flattening():
    from export_cases import NESTED

    space, value = describe_space(NESTED), NESTED.sample()
    found = unflattened(space, space.flatten(value))
    assert NESTED.contains(found) and all(
        jax.tree.leaves(jax.tree.map(np.array_equal, found, dict(value)))
    )
