"""No method plays a masked action, however the mask is given. The simulators assert that."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import masked_simulators as games
import numpy as np
import pytest
from helpers import REPOSITORY, key, read_metrics
from sizes import small_options

import quickstudy as qs
from quickstudy.core.spaces import flat_dtype
from quickstudy.extras.demos.episodes import Demonstrations
from quickstudy.extras.demos.fitting import fitted_steps
from quickstudy.learning.registry import algorithm_class, builtins_that

GAMES = REPOSITORY / "tests" / "masked_simulators.py"
SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"
DISCRETE = builtins_that(lambda can: can.actions != "continuous")
PLAIN_DEMOS = [qs.Episode(np.array([0, 1, 0]), np.array([2, 2, 1]), np.ones(3))] * 2


def family(game="Barred", **options):
    vary = {} if game in ("Compiled", "Spoilt", "Goals") else {"pay": qs.uniform(1, 2)}
    return qs.tasks(f"{GAMES}:{game}", vary=vary, **options)


def trained(name, tasks, **changes):
    inputs = {"demos": PLAIN_DEMOS} if name in ("bc", "mcpo") else {}
    if name == "manager":
        inputs["skills"] = trained("skills", tasks)
    algorithm = algorithm_class(name)(**small_options(name) | changes)
    return qs.train(algorithm, tasks, iterations=2, workers=0, **inputs)


def random_episodes(tasks):
    with qs.Sampler(tasks, workers=0) as sampler:
        return sampler.episodes(qs.RandomActor(tasks.spec), sampler.draw(2, key()), key(), slots=4)


@pytest.mark.parametrize("name", DISCRETE)
def test_every_method_obeys_masks_in_training_and_in_a_controller(name):
    controller = trained(name, family()).controller()
    assert [controller.act(1, action_mask=np.eye(4)[x]) for x in range(4)] == [-1, 0, 1, 2]
    assert controller.act(1) in (-1, 0, 1, 2)


@pytest.mark.parametrize(
    ("name", "game", "options"),
    [
        ("ppo", "wrapped", {}),
        ("ppo", "Barred", {"reveal_task": True}),
        ("ppo", "Timed", {"discount_rate": 0.1}),
        ("dqn", "InDict", {"reveal_task": True}),
        ("dqn", "Parts", {}),
        ("dqn", "Pictured", {}),
        ("maml", "InDict", {}),
    ],
)
def test_each_way_of_giving_masks_is_obeyed(name, game, options):
    trained(name, tasks := family(game, **options))
    assert random_episodes(tasks).valid.all()


def test_a_teams_masks_are_obeyed_by_maml():
    tasks = qs.tasks(
        f"{GAMES.with_name('team_simulators.py')}:Echo", vary={"flip": qs.choice(0, 1)}
    )
    act = trained("maml", tasks).controller().act
    name, seen = (agent := tasks.spec.team.agents[0]).name, agent.observation.members[0]
    obs = np.zeros(seen.shape, seen.dtype)
    assert [act({name: obs}, {name: x})[name] for x in np.eye(3)] == [0, 1, 2]


def test_hindsight_replays_masked_steps():
    assert trained("dqn", family("Goals"), her=True).state.reward_range.tolist() == [0, 1]


def test_pixels_stay_bytes_beside_a_mask():
    assert flat_dtype(family("Pictured").spaces[0]) == np.uint8


def test_a_compiled_environments_mask_is_obeyed_and_may_not_be_empty():
    tasks = family("Compiled")
    actor = qs.TESP().actor(trained("tesp", tasks).state)
    with qs.Sampler(tasks) as sampler:
        assert sampler.episodes(actor, sampler.draw(2, key()), key(), slots=8).reward.min() >= 0
    with pytest.raises(qs.RunError, match="allows no action"):
        random_episodes(family("Compiled", env_args={"stuck": True}))


@pytest.mark.parametrize("mask", [None, [0, 0, 0, 0], []])
def test_the_last_step_needs_no_mask(mask):
    assert random_episodes(family("Spoilt", env_args={"at": 6, "mask": mask})).valid.all()


@pytest.mark.parametrize(
    ("at", "mask", "message"),
    [
        (3, "[0,0,0,0]", "has not ended its episode, but its action mask allows no action"),
        (3, "[1,1]", "has 2 flags, and Discrete(4, start -1) has 4 choices"),
        (0, "None", "after step, but none after reset"),
    ],
)
def test_an_unusable_mask_gets_one_message(cli, at, mask, message):
    arguments = f"--env-arg at={at} --env-arg mask={mask} --workers 0"
    result = cli("check", Path(f"{GAMES}:Spoilt"), arguments)
    assert result.status and "Traceback" not in result.err
    assert message in result.err


@pytest.mark.parametrize(
    ("algorithm", "iterations"),
    [
        (qs.PPO(hidden_sizes=(4,), num_envs=4, rollout_steps=60, learning_rate=0.03), 12),
        (qs.DQN(hidden_sizes=(8,), gamma=0.5, warmup_steps=200, learning_rate=0.01), 2),
    ],
)
def test_it_learns_the_best_action_that_is_allowed(algorithm, iterations):
    agent = qs.train(algorithm, qs.tasks(games.Barred), iterations=iterations, workers=0)
    act = agent.controller(deterministic=True).act
    assert [act(coin, np.arange(4) != barred) for coin in (0, 1) for barred in (0, 3)] == [2, 1] * 2


def test_the_commands_obey_masks(cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained("maml", family()).save("run")
    for command in (
        "eval run --tasks 2 --episodes 2",
        "adapt run --task pay=1.5 --out adapted",
        "demos record run --out demos.npz",
        "play adapted --video film.gif",
    ):
        assert (result := cli(command, "--workers 0")).status == 0, result.err
    assert qs.read_episodes("demos.npz")[0].observations.shape == (7,)
    assert cli("export adapted file.onnx").status == 0
    session = onnxruntime.InferenceSession("file.onnx")
    for choice, mask in enumerate(np.eye(4, dtype=bool)):
        inputs = {"observation": np.array(1), "action_mask": mask}
        assert session.run(["action", "ok"], inputs) == [choice - 1, True]
    assert qs.load("run").adapt(games.Barred()).controller().act(0, [0, 0, 1, 0]) == 1


def test_demonstrations_may_bring_their_masks():
    coins, actions = np.array([0, 1]), np.array([2, 0])
    masks = np.array([[0, 1, 1, 1], [1, 1, 0, 0]])

    def flags(obs, actions=actions):
        found = Demonstrations("demos", "", [qs.Episode(obs, actions)])
        return fitted_steps(found, *family().spaces).obs[:, 2:].tolist()

    assert flags(coins) == [[1] * 4] * 2
    assert flags({"action_mask": masks, "observation": coins}) == masks.tolist()
    assert flags(np.column_stack([coins, masks])) == masks.tolist()
    with pytest.raises(qs.InputError, match="step 1: the action is forbidden"):
        flags(np.column_stack([coins, masks]), np.array([2, 2]))


@dataclass(frozen=True)
class Stubborn:
    """Knows nothing of masks, and always chooses the last action."""

    def plan(self, spec):
        return qs.Plan(2, 4, stages=0)

    def init(self, spec, key):
        return {"seen": np.zeros(spec.observation.size)}

    def iterate(self, state, collect, key):
        rollout = collect.episodes(self.actor(state), collect.draw(2, key), key, slots=4)
        assert (rollout.action == 3).all() and (rollout.reward == 0).any()
        return {"seen": rollout.obs.sum(axis=(0, 1, 2))}, {"return": 0.0}

    def adapt(self, state, collect, tasks, key):
        return state

    def actor(self, state, deterministic=False):
        return Last()


class Last(NamedTuple):
    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        return np.int32([3]), None, {}


def test_a_users_algorithm_sees_the_plain_observation_and_plays_no_masked_action():
    agent = qs.train(Stubborn(), family(), iterations=1, workers=0)
    assert agent.state["seen"].shape == (2,) and agent.controller().act(0, [0, 1, 1, 0]) == 0


@pytest.mark.parametrize("name", ["dqn", "bc"])
def test_a_run_from_before_masks_were_obeyed_goes_on_under_them(cli, name):
    shutil.copytree(SAMPLES / f"unmasked-{name}", "old")
    old, game = qs.load("old"), Path(f"{GAMES}:Barred")
    assert old.spec.observation.size == 2
    assert old.controller().act(0, [1, 0, 0, 0]) == -1
    assert cli("eval old --tasks 2 --episodes 4 --workers 0 --env", game).status == 0
    assert (result := cli("resume old --iterations 3 --workers 0 --env", game)).status == 0, result
    assert [line["iteration"] for line in read_metrics("old")] == [1, 2, 3]
    assert "replay buffer, so it warms up" not in result.err
