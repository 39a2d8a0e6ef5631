"""The MuJoCo back end, with a plain loop over one MjData as the oracle."""

import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from helpers import REPOSITORY, assert_same, differ, key, read_metrics
from scipy import stats
from scipy.spatial.distance import pdist

import quickstudy as qs
from quickstudy.core.randomness import keyed_bits, keyed_normal, keyed_uniform
from quickstudy.plants.names import FAMILIES, builtin_class

ROBOTS = [name for name, family in FAMILIES.items() if family.summary.startswith("MuJoCo")]
PUCK = f"{REPOSITORY}/examples/puck.py:Puck"
DYNAMICS = {name: qs.uniform(0.5, 2) for name in ("mass", "friction", "damping", "gravity")}
PPO = qs.PPO(num_envs=8, rollout_steps=12, hidden_sizes=(8,), minibatch_size=48)


def random_episodes(family, count=2, slots=1, quota=1, **layout):
    with qs.Sampler(family, **layout) as sampler:
        tasks, actor = sampler.draw(count, key()), qs.RandomActor(family.spec)
        return tasks, sampler.episodes(actor, tasks, key(), slots=slots, quota=quota)


def plain_loop(file, task, controls):
    """For each step: the data after it, the speed along x, and the contact forces."""
    model = mujoco.MjModel.from_xml_path(str(file))
    model.body_mass *= task.get("mass", 1)
    model.body_inertia *= task.get("mass", 1)
    model.geom_friction *= task.get("friction", 1)
    model.dof_damping *= task.get("damping", 1)
    model.opt.gravity *= task.get("gravity", 1)
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetData(model, data)
    for control in controls:
        data.ctrl, start = control, data.qpos[0]
        mujoco.mj_step(model, data, 4)
        mujoco.mj_forward(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        forces = data.cfrc_ext.clip(-1, 1).ravel()
        mujoco.mj_step(model, data)
        yield data, (data.qpos[0] - start) / 0.05, forces


PROGRESS = {
    "cheetah-dir": lambda task, data, speed: task["direction"] * speed,
    "cheetah-vel": lambda task, data, speed: -abs(speed - task["velocity"]),
    "ant-dir": lambda task, data, speed: task["direction"] * speed,
    "ant-vel": lambda task, data, speed: 1 - abs(speed - task["velocity"]),
    "ant-pos": lambda task, data, speed: 4 - abs(data.qpos[:2] - task["goal"]).sum(),
}


@pytest.mark.parametrize(
    ("name", "vary", "scale"),
    [
        *((name, {}, 1) for name in PROGRESS),
        ("cheetah-dir", DYNAMICS, 0.5),
        ("ant-pos", DYNAMICS, 4),
    ],
)
def test_every_step_matches_a_plain_loop(name, vary, scale):
    still = type("Still", (builtin_class(name),), {"position_noise": 0, "velocity_noise": 0})
    family = qs.tasks(still, vary=vary, env_args={"action_scale": scale}, horizon=12)
    tasks, rollout = random_episodes(family, count=3)
    for number, task in enumerate(tasks):
        ours = jax.tree.map(lambda x, k=number: x[k, 0][rollout.valid[k, 0]], rollout)
        controls = (ours.action / np.float32(scale)).clip(-1, 1)
        for row, (data, speed, forces) in enumerate(plain_loop(still.model_file, task, controls)):
            effort, reward = np.sum(data.ctrl**2), PROGRESS[name](task, data, speed)
            if name.startswith("cheetah"):
                obs, fell = [*data.qpos[1:], *data.qvel, *data.xpos[1]], False
                reward -= 0.05 * effort
            else:
                obs = [*data.qpos, *data.qvel, *forces, *data.xmat[1], *data.xpos[1]]
                reward += 0.05 - 0.005 * effort - 0.0005 * np.sum(forces**2)
                fell = not 0.2 <= data.qpos[2] <= 1
            np.testing.assert_allclose(ours.final_obs[row], obs, atol=1e-4)
            assert ours.reward[row] == pytest.approx(reward, abs=1e-4)
            assert (ours.terminated[row], ours.truncated[row]) == (fell, row == 11)
    assert name.startswith("cheetah") or rollout.final_obs[..., 29:113].any()


@pytest.mark.parametrize("name", ROBOTS)
def test_tasks_differ_and_stay_hidden(name):
    family = qs.tasks(name, vary={} if name not in ("ant", "cheetah") else DYNAMICS, horizon=5)
    with qs.Sampler(family) as sampler:
        actor, tasks = qs.RandomActor(family.spec), sampler.draw(6, key())
        rollouts = [sampler.episodes(actor, [task], key(), slots=1) for task in tasks]
    assert len({each.reward.tobytes() for each in rollouts}) > 1
    assert len({each.obs[0, 0, 0].tobytes() for each in rollouts}) == 1


@pytest.mark.parametrize(("name", "spacing"), [("wheeled", 0.1), ("reacher-4", 0.11)])
def test_goal_sets_keep_apart(name, spacing):
    sets = builtin_class(name)().task_sets()
    train, test, ood = (np.array([t["goal"] for t in sets[s]]) for s in ("train", "test", "ood"))
    assert len(ood) == 100 and pdist(np.concatenate([train, test, ood])).min() > spacing
    assert 0.2 < np.hypot(*test.T).min() < np.hypot(*test.T).max() < 1.1 < np.hypot(*ood.T).min()


def test_the_arms_tip_is_where_mujoco_puts_it():
    family = qs.tasks("reacher-4", horizon=20)
    obs = random_episodes(family)[1].final_obs[0, 0, 10]
    data = mujoco.MjData(family.model)
    data.qpos = np.arctan2(obs[4:8], obs[:4])
    mujoco.mj_kinematics(family.model, data)
    np.testing.assert_allclose(obs[-2:], data.site("tip").xpos[:2], atol=1e-5)
    assert abs(data.qpos).max() > 0.05


def test_threads_and_waves_change_nothing_and_every_episode_starts_anew():
    family = qs.tasks("cheetah-vel", vary=DYNAMICS, horizon=4)
    whole, in_waves = (
        random_episodes(family, 3, slots=3, quota=2, **layout)[1]
        for layout in ({"workers": 2}, {"workers": 0, "num_envs": 4})
    )
    assert_same(whole, in_waves)
    assert (whole.first == (np.arange(8) % 4 == 0)).all()
    assert (whole.truncated == (np.arange(8) % 4 == 3)).all()
    assert len(np.unique(whole.obs[whole.first], axis=0)) == 18
    fixed = random_episodes(qs.tasks("cheetah-vel", horizon=4, reset_seed=3), slots=3, quota=2)[1]
    assert len(np.unique(fixed.obs[fixed.first], axis=0)) == 1


@pytest.mark.filterwarnings("ignore:A simulation")
def test_halves_that_take_turns_give_the_same_rollout():
    def rollout(workers):
        with qs.Sampler(qs.tasks(Fragile), workers=workers) as sampler:
            result = sampler.episodes(Reckless(np.float32(0.01)), [{}], key(), slots=301, quota=2)
            batches = sampler._backend._pools[1]._batch_of.cache_info().currsize
            return result, sampler.usage.divergences, batches

    (whole, diverged, unused), (halved, as_many, used) = rollout(1), rollout(2)
    assert_same(whole, halved)
    assert diverged == as_many > 0 and (unused, used) == (0, 1)


def test_a_factor_does_not_outlast_its_task():
    with qs.Sampler(qs.tasks("cheetah", horizon=3)) as sampler:
        usual, heavy, again = (
            sampler.episodes(qs.RandomActor(sampler.spec), [task], key(), slots=1)
            for task in ({}, {"mass": 3.0}, {})
        )
    assert differ(usual, heavy)
    assert_same(usual, again, atol=1e-6)


def test_a_factor_in_the_environments_own_task_is_applied():
    class Loaded(builtin_class("cheetah")):
        frame_skip = 0.1 / 0.02

        def sample_task(self, rng):
            return {"mass": rng.uniform(1, 9)}

    def rollout(env):
        with qs.Sampler(qs.tasks(env, horizon=3)) as sampler:
            return sampler.episodes(qs.RandomActor(sampler.spec), [{"mass": 3.0}], key(), slots=1)

    assert_same(rollout(Loaded), rollout("cheetah"))


def test_keyed_noise():
    # The first outputs of SplitMix64 from a seed of 0.
    first = keyed_bits(np.zeros(2, np.uint64), np.arange(2))
    assert first.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    seeds = np.arange(2000, dtype=np.uint64)
    for draw, name in ((keyed_uniform, "uniform"), (keyed_normal, "norm")):
        assert stats.kstest(draw(seeds, 3).ravel(), name).pvalue > 0.01
        assert abs(np.corrcoef(draw(seeds, 2).T)[0, 1]) < 0.07


class Fragile(qs.MujocoEnv):
    model_file, horizon = REPOSITORY / "examples" / "puck.xml", 6

    def edit_model(self, spec):
        for actuator in spec.actuators:
            actuator.ctrllimited = mujoco.mjtLimited.mjLIMITED_FALSE

    def reward(self, task, data, velocity):
        return 1 + data.ctrl[:, 0]


class Reckless(eqx.Module):
    """Now and then it pushes so hard that the engine gives up, and quietly resets the state."""

    chance: np.ndarray

    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        return jnp.full(2, jnp.where(jax.random.uniform(key) < self.chance, 9e9, 0.5)), None, {}


class Costly(Fragile):
    def reward(self, task, data, velocity):
        return np.full(len(velocity), -2.0)


def test_an_episode_that_diverges_has_failed_and_is_charged_for_its_steps():
    with qs.Sampler(qs.tasks(Costly)) as sampler:
        with pytest.warns(qs.QuickstudyWarning, match="counts as a failure"):
            rollout = sampler.episodes(Reckless(np.float32(0.03)), [{}], key(), slots=20, quota=2)
        exploded = (rollout.action[..., 0] > 1) & rollout.valid
        assert sampler.usage.divergences == sampler.usage.failures == exploded.sum() > 3
        assert (rollout.terminated == exploded).all() and sampler.usage.env_steps < 240
        assert (rollout.reward.sum(axis=-1) == -2 * 2 * sampler.spec.horizon).all()
        assert (rollout.final_obs[exploded] == rollout.obs[exploded]).all()
        with pytest.raises(qs.RunError, match="diverged at every step"):
            sampler.episodes(Reckless(np.float32(1)), [{}], key(), slots=20)


@pytest.mark.filterwarnings("ignore:A simulation")
def test_a_stream_goes_on_after_a_divergence_with_a_new_episode():
    with qs.Sampler(qs.tasks(Fragile)) as sampler:
        rollout = sampler.rows(Reckless(np.float32(0.1)), [{}], key(), slots=20, rows=12)
    failed = rollout.terminated
    assert rollout.valid.all() and sampler.usage.divergences == failed.sum() > 10
    assert (rollout.reward[~failed] == 1.5).all() and (rollout.reward[failed] <= 0).all()
    assert rollout.first[..., 1:][failed[..., :-1]].all()


def test_a_stream_is_not_disturbed_by_resuming_or_validating():
    tasks = qs.tasks("cheetah", horizon=20)
    qs.train(PPO, tasks, iterations=4, out="whole")
    qs.train(PPO, tasks, iterations=1, out="parts", validate_every=1)
    qs.resume("parts", tasks, iterations=4)
    assert_same(*(qs.load(run, checkpoint="last").state for run in ("whole", "parts")))
    assert read_metrics("parts")[1]["episode_length"] == 20


def test_a_users_own_model_is_learned_when_the_task_is_revealed(cli):
    options = "--reveal-task --vary mass=uniform(1,2) --num-envs 64 --rollout-steps 30"
    result = cli("train ppo", Path(PUCK), options, "--iterations 15 --out run --json").json
    assert result["held_out"] and result["curve"][0]["return"]["high"] > -12  # standing still: -23


def test_a_run_records_its_range_and_scale(cli):
    options = "--hidden-sizes 8 --num-envs 8 --rollout-steps 12 --minibatch-size 48 --horizon 20"
    assert cli("train ppo HalfCheetahVel-v2 --iterations 1 --out run", options).status == 0
    recipe = qs.load("run")._config.recipe
    assert (recipe.env, recipe.env_args) == ("cheetah-vel", {"action_scale": 1, "max_speed": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cheetah --vary gravity=uniform(-12,-8)", "As a factor"),
        ("cheetah --vary frictoin=uniform(1,2)", "Did you mean friction"),
        ("cheetah --env-arg action_scale=0", "action_scale must be above 0"),
        ("ant-vel --env-arg max_speed=fast", "max_speed must be a number"),
        ("mine.py:Absent", "does not exist"),
        ("mine.py:Broken", "MuJoCo cannot load"),
        ("mine.py:Misnamed", "ends in .xml"),
        ("mine.py:Unset", "needs a model_file"),
        ("mine.py:Unpaid", "needs a method reward"),
        ("mine.py:Noisy", "position_noise must be one number, or 2"),
        ("mine.py:Listed", "must give a dict"),
        ("mine.py:OnlySets", "same keys as sample_task"),
        ("mine.py:Sideways", "As a factor"),
        ("mine.py:Unbatched", "one value for each of the 2 simulations"),
    ],
)
def test_refusals(arguments, message, cli):
    Path("broken.xml").write_text("<mujoco><worldbody></mujoco>")
    Path("mine.py").write_text(
        "from quickstudy import MujocoEnv\n"
        "class Unbatched(MujocoEnv):\n"
        f"    model_file = {str(Fragile.model_file)!r}\n"
        "    def reward(self, task, data, velocity): return data.qpos.sum()\n"
        "class Absent(Unbatched): model_file = 'absent.xml'\n"
        "class Broken(Unbatched): model_file = 'broken.xml'\n"
        "class Misnamed(Unbatched): model_file = 'mine.py'\n"
        "class Unset(Unbatched): model_file = None\n"
        "class Unpaid(MujocoEnv): pass\n"
        "class Noisy(Unbatched): position_noise = [1, 2, 3]\n"
        "class Listed(Unbatched): sample_task = lambda *_: [1]\n"
        "class OnlySets(Unbatched): task_sets = lambda _: {'test': [{'goal': 1}]}\n"
        "class Sideways(Unbatched): sample_task = lambda *_: {'gravity': [1, 0, 0]}\n"
    )
    result = cli("check", arguments)
    assert result.status == 2 and message in result.err


def test_without_mujoco_the_install_line_is_given(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    result = cli("check cheetah-dir")
    assert result.status == 2 and 'pip install ".[mujoco]"' in result.err
