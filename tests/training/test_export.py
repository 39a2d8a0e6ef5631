"""Exported files against `agent.controller`, in ONNX Runtime and in a process without JAX."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import REPOSITORY
from jax import lax

import quickstudy as qs
from quickstudy.algorithms.meta.pearl import Belief
from quickstudy.algorithms.registry import algorithm_class
from quickstudy.algorithms.teams.team_method import method_for
from quickstudy.cli.main import run
from quickstudy.core.errors import InputError
from quickstudy.core.spaces import describe_space, with_mask
from quickstudy.core.teams import Member, Team
from quickstudy.core.types import Spec
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.export.model import build_model
from quickstudy.export.wiring import wiring_of
from quickstudy.nets.normalizer import Normalizer
from quickstudy.sampling.run_keys import run_key
from quickstudy.storage.budget import Progress
from quickstudy.storage.checkpoint import Checkpoint
from quickstudy.storage.config import Config

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"
EPISODES = (5, 3, 5, 4, 5)  # more than RL²'s trial, and some end early

VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (3, 9, 14), np.uint8)
TORQUE, THREE = spaces.Box(-2, 2, (1,)), spaces.Discrete(3, start=-1)
# In float32 these bounds round outwards.
DOUBLES = spaces.Box(np.array([[-0.1, 0, -np.inf]]), np.array([[0.1, 0.3, np.inf]]), dtype=float)
PARTS = spaces.MultiDiscrete([2, 4], start=[3, -2])
GOALS = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), VECTOR))
NESTED = spaces.Dict({"a": spaces.Tuple((THREE, PARTS)), "a.0": spaces.MultiBinary(2), "b": IMAGE})
MASKED = spaces.Dict({"observation": VECTOR, "action_mask": spaces.Box(0, 1, (3,), np.int8)})

TRIAL = {"trial_episodes": 3, "memory_size": 4}
REPLAY = {"buffer_size": 2000}
SKILLS = {"position": ("0",), "num_skills": 4}
MANAGER = {"period": 2, "num_skills": 4, "skill_body": (1, 2), "skill_sizes": (8,)}


class Case(NamedTuple):
    algorithm: str
    observation: Any = VECTOR
    action: Any = TORQUE
    options: Any = None
    flags: str = ""
    team: str | None = None  # its mode; `action` is then each agent's
    masks_in_info: bool = False
    adapted: bool = False

    @property
    def takes_masks(self):
        return self.masks_in_info or "--action-mask" in self.flags


CASES = {
    "maml": Case("maml"),
    "maml sampled": Case("maml", flags="--sample"),
    "meta-sgd, float64 actions": Case("meta-sgd", action=DOUBLES),
    "promp, Discrete both ways": Case("promp", THREE, THREE),
    "reptile, whole-number actions": Case("reptile", action=spaces.Box(-9, 9, (2,), np.int32)),
    "ppo, MultiDiscrete, masks": Case("ppo", action=PARTS, flags="--action-mask"),
    "ppo sampled, masks": Case("ppo", action=PARTS, flags="--action-mask --sample"),
    "ppo, recurrent": Case("ppo", options={"recurrent": True, "memory_size": 4}),
    "trpo, MultiBinary": Case("trpo", action=spaces.MultiBinary((2, 2))),
    "a2c, a mask in the observation": Case("a2c", MASKED, THREE),
    "bc, nested observations": Case("bc", NESTED),
    "rl2": Case("rl2", options=TRIAL),
    "rl2 adapted": Case("rl2", options=TRIAL, adapted=True),
    "rl2 sampled, discrete": Case("rl2", action=THREE, options=TRIAL, flags="--sample"),
    "rl2, the plain GRU": Case("rl2", options={**TRIAL, "memory": "gru"}),
    "tesp": Case("tesp"),
    "pearl": Case("pearl", options=REPLAY),
    "pearl sampled": Case("pearl", options=REPLAY, flags="--sample"),
    "sac, goals": Case("sac", GOALS, options=REPLAY),
    "td3, an image": Case("td3", IMAGE, options=REPLAY),
    "ddpg": Case("ddpg", options=REPLAY),
    "dqn, masks": Case("dqn", action=PARTS, options=REPLAY, flags="--action-mask"),
    "skills": Case("skills", options=SKILLS, flags="--skill 2"),
    "manager": Case("manager", options=MANAGER),
    "decentralized": Case("ppo", action=(THREE, THREE), team="decentralized", masks_in_info=True),
    "concurrent": Case("ppo", action=(THREE, TORQUE), team="concurrent", flags="--agent bob"),
    "centralized": Case("ppo", action=(THREE, PARTS), team="centralized", masks_in_info=True),
    "centralized, continuous": Case("ppo", action=(TORQUE, DOUBLES), team="centralized"),
}

DRIVER = """
import pickle, sys
from drive_onnx import OnnxController, main

results = {}
for name, steps in pickle.load(open("steps.pickle", "rb")).items():
    controller, results[name] = OnnxController(name + ".onnx"), []
    for observation, others, reward, done in steps:
        results[name].append(controller.act(observation, **others))
        controller.observe(reward, done)
pickle.dump(results, open("actions.pickle", "wb"))
sys.argv[1:] = ["rl2.onnx", "Pendulum-v1", "--env-args", '{"g": 3}', "--episodes", "4"]
main()
assert not {"jax", "quickstudy"} & sys.modules.keys()
"""


def spec_of(case):
    seen = describe_space(case.observation)
    if case.team is None:
        return Spec(seen, describe_space(case.action), max(EPISODES))
    agents = tuple(
        Member(name, with_mask(seen, own) if case.masks_in_info else seen, own, case.masks_in_info)
        for name, own in zip(("ann", "bob"), map(describe_space, case.action), strict=True)
    )
    team = Team(agents, case.team, "together", None, solo=False)
    return Spec(*team.spaces, max(EPISODES), team)


def perturbed(state, rng):
    """A new policy ignores its inputs, and a new normalizer does nothing."""

    def shaken(x, low, high):
        is_float = getattr(x, "dtype", None) == np.float32
        return np.asarray(np.asarray(x) + rng.uniform(low, high, x.shape), "f4") if is_float else x

    def changed(node):
        if isinstance(node, Normalizer | Belief):
            return type(node)(*(shaken(x, 0.1, 0.6) for x in node))
        # Small biases, so that the action depends on the inputs.
        most = 1.5 / np.sqrt(np.prod(np.shape(node)[:-1])) if np.ndim(node) > 1 else 0.1
        return shaken(node, -most, most)

    return jax.tree.map(changed, state, is_leaf=lambda x: isinstance(x, Normalizer | Belief))


def agent_of(case):
    options, spec = {"hidden_sizes": (8,), **(case.options or {})}, spec_of(case)
    algorithm = algorithm_class(case.algorithm)(**options)
    state = method_for(algorithm, spec).init(spec, run_key(0, "init"))
    state = perturbed(state, np.random.default_rng(0))
    if case.adapted:
        state = state._replace(start=jax.tree.map(np.asarray, state.start.at_next_episode()))
    config = Config(case.algorithm, options, "made up", Recipe(None), spec)
    return qs.Agent(algorithm, config, Checkpoint(state, Progress(), np.zeros(0, np.uint64)))


def random_mask(action, rng):
    counts = describe_space(action).counts
    return np.concatenate([np.arange(count) != rng.integers(count) for count in counts])


def controllers_noise(case):
    """The uniform numbers behind each step's draws, in a controller with seed 0."""
    key, action = run_key(0, "control"), describe_space(case.action)
    shape = (len(action.counts), max(action.counts)) if hasattr(action, "counts") else (1,)
    while True:
        key, own = jax.random.split(key)
        draws = [(own, shape)]
        if case.algorithm == "pearl":
            draws = zip(jax.random.split(own), [(qs.PEARL().latent_size,), shape], strict=True)
        yield np.concatenate([np.ravel(jax.random.uniform(*each)) for each in draws])


def played(case, agent):
    """What the file is to be fed at each step, and what the controller did."""
    rng, noise, steps, actions = np.random.default_rng(1), controllers_noise(case), [], []
    controller = agent.controller(
        "--sample" not in case.flags, skill=2 if "--skill" in case.flags else None
    )
    case.observation.seed(0)
    for done in (step == length - 1 for length in EPISODES for step in range(length)):
        reward = rng.normal()
        if case.team:
            obs, others, action = team_step(case, controller, rng)
            controller.observe({"bob": reward}, done)
        else:
            obs, others = case.observation.sample(), {}
            if case.observation is MASKED:
                obs["action_mask"] = random_mask(case.action, rng)
            if case.takes_masks:
                others["action_mask"] = random_mask(case.action, rng)
            action = controller.act(obs, **others)
            controller.observe(reward, done)
        if "--sample" in case.flags:
            others["noise"] = next(noise)
        steps.append((obs, others, reward, done))
        actions.append(action)
    return steps, actions


def team_step(case, controller, rng):
    own = dict(zip(("ann", "bob"), case.action, strict=True))
    present = {"ann": rng.random() < 0.6, "bob": True}
    obs = {name: case.observation.sample() for name in own}
    masks = {name: random_mask(own[name], rng) for name in own if case.takes_masks}
    action = controller.act(*({k: x[k] for k in x if present[k]} for x in (obs, masks)))
    if case.team == "centralized":
        return obs, {"present": present, "action_mask": masks}, action
    return obs["bob"], {"action_mask": masks.get("bob")}, action["bob"]


class Exported(NamedTuple):
    folder: Path
    expected: dict
    found: dict
    printed: str


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, steps, expected = tmp_path_factory.mktemp("exported"), {}, {}
    for name, case in CASES.items():
        agent = agent_of(case)
        agent.save(folder / name)
        words = ["export", str(folder / name), f"{folder / name}.onnx", *case.flags.split()]
        assert run(words, io.StringIO()) == 0, name
        steps[name], expected[name] = played(case, agent)
    (folder / "steps.pickle").write_bytes(pickle.dumps(steps))
    source = f"import sys; sys.path.append({str(REPOSITORY / 'examples')!r})\n{DRIVER}"
    driven = subprocess.run(
        [sys.executable, "-Bc", source], cwd=folder, capture_output=True, text=True
    )
    assert driven.returncode == 0, driven.stderr
    found = pickle.loads((folder / "actions.pickle").read_bytes())
    return Exported(folder, expected, found, driven.stdout)


@pytest.mark.parametrize("name", CASES)
def test_the_file_acts_as_the_controller_does(exported, name):
    case, expected, found = CASES[name], exported.expected[name], exported.found[name]
    onnx.checker.check_model(exported.folder / f"{name}.onnx", full_check=True)
    assert len(set(map(str, expected))) > 1, "a constant action would prove little"
    legal = (
        dict(zip(("ann", "bob"), case.action, strict=True)) if case.team else {"bob": case.action}
    )
    for wanted, got in zip(expected, found, strict=True):
        if case.team != "centralized":
            wanted, got = {"bob": wanted}, {"bob": got}
        for agent, action in wanted.items():
            assert got[agent] in legal[agent] and got[agent].dtype == legal[agent].dtype
            np.testing.assert_allclose(got[agent], action, rtol=0, atol=1e-4)


def test_the_example_drives_an_environment_from_the_file_alone(exported):
    controller = qs.load(exported.folder / "rl2").controller(deterministic=True)
    env, returns = gym.make("Pendulum-v1", g=3), np.zeros(4)
    for episode in range(4):
        obs, _ = env.reset(seed=episode)
        for step in range(5):
            obs, reward, *_ = env.step(controller.act(obs))
            controller.observe(reward, step == 4)
            returns[episode] += reward
    printed = [float(line.split()[-1]) for line in exported.printed.splitlines()]
    np.testing.assert_allclose(printed, returns, atol=0.01)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("maml", "observation"),
        ("maml sampled", "observation noise"),
        ("ppo, recurrent", "observation first memory"),
        ("rl2", "observation reward first memory"),
        ("skills", "observation first memory"),
        ("decentralized", "observation action_mask"),
        ("centralized, continuous", "observation.ann present.ann observation.bob present.bob"),
    ],
)
def test_a_file_has_only_the_inputs_that_it_needs(exported, name, inputs):
    model = onnx.load(exported.folder / f"{name}.onnx")
    assert [each.name for each in model.graph.input] == inputs.split()
    assert list(json.loads(model.metadata_props[0].value)["inputs"]) == inputs.split()


def test_a_file_of_all_skills_draws_each_as_often(exported, cli):
    assert "--skill, from 0 to 3" in cli("export", exported.folder / "skills", "all.onnx").err
    session, rng = onnxruntime.InferenceSession("all.onnx"), np.random.default_rng(0)
    feed = {each.name: np.zeros(each.shape, "f4") for each in session.get_inputs()}
    feed["first"] = np.array(True)
    actions = [
        session.run(["action"], feed | {"noise": rng.random(feed["noise"].shape, "f4")})[0]
        for _ in range(800)
    ]
    counts = np.unique(actions, return_counts=True)[1]
    assert len(counts) == 4 and counts.min() > 160


@pytest.mark.parametrize(("sample", "warns"), [("trained", 1), ("adapted", 0), ("rl2", 0)])
def test_a_run_that_must_adapt_first_is_warned_of(cli, sample, warns):
    result = cli("export", SAMPLES / sample, "out.onnx")
    assert result.status == 0 and result.err.count("quickstudy adapt") == warns


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("maml", "", "Name a run and a file"),
        ("maml", "out.txt", "must end in .onnx"),
        ("maml", "old.onnx", "never overwritten"),
        ("maml", "nowhere/out.onnx", "There is no folder"),
        ("maml", "out.onnx --action-mask", "continuous"),
        ("maml", "out.onnx --skill 0", "no skills"),
        ("maml", "out.onnx --agent ann", "takes no --agent"),
        ("ddpg", "out.onnx --sample", "draws no actions"),
        ("skills", "out.onnx --skill 4", "at most 3"),
        ("concurrent", "out.onnx", "--agent NAME. They are: ann, bob"),
        ("concurrent", "out.onnx --agent bobb", "Did you mean bob"),
        ("centralized", "out.onnx --agent bob", "takes no --agent"),
    ],
)
def test_refusals(exported, cli, name, words, message):
    Path("old.onnx").write_text("mine")
    result = cli("export", exported.folder / name, words)
    assert result.status == 2 and message in result.err
    assert [x.read_text() for x in Path().iterdir()] == ["mine"]


def test_a_missing_extra_gives_the_install_line(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "quickstudy.export.model")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("export", SAMPLES / "rl2", "out.onnx")
    assert result.status == 2 and 'pip install ".[onnx]"' in result.err


def own_controller(act, memory=None, outputs=1):
    """Of a user's actor, whose action is all that `act(memory, obs, key)` computes."""

    class Own(NamedTuple):
        def initial_memory(self):
            return memory

        def act(self, memory, percept, key):
            parts, memory = act(memory, percept.obs, key)
            unused = {"ranks": jnp.sort(percept.obs)}
            return jnp.concatenate([x.ravel() for x in parts], dtype="f4"), memory, unused

    seen, done = (describe_space(spaces.Box(-np.inf, np.inf, (n,))) for n in (6, outputs))
    return qs.Controller(Own(), Spec(seen, done, 5), run_key(0, "control"))


def many_operations(memory, x, key):
    count, seen = memory
    grid, whole = x.reshape(2, 3), (4 * x).astype("i4")  # some indices are out of bounds
    parts = [
        *(f(x) for f in (jax.nn.gelu, jax.nn.elu, jax.nn.softplus, jax.nn.standardize, jnp.cumsum)),
        *(f(x) for f in (jnp.round, lax.round, jnp.argmin, jnp.prod, jnp.isfinite, jnp.flip)),
        *(x**3, x % 0.7, whole // 3, whole % -3, whole**2, ~whole, (x > 0).any(), (x > 1) ^ seen),
        *(x[whole], grid[whole[0]], grid[:, whole[:2]], jnp.take(x, whole, fill_value=7), x[::2]),
        *(x.at[whole].add(x), grid.at[:, whole[1]].set(9), x.at[whole[2]].max(0.5, mode="clip")),
        jnp.take_along_axis(grid, whole.reshape(2, 3) % 3, axis=1),
        lax.dynamic_update_slice(grid, x[None, :2], whole[:2]),
        jnp.einsum("bi,bj->bji", grid, grid),
        *(grid @ grid.T, jnp.pad(grid, ((1, 0), (0, 2))), jnp.tile(x, 2), *jnp.unstack(grid)),
        lax.switch(whole[0], [jnp.sin, jnp.cos, jnp.negative], x),
        jax.random.normal(jax.random.key(1), (2,)),  # a constant, and not noise
        *(count % 1000, lax.div(7, whole), lax.rem(7, whole)),
    ]
    return parts, (count - 77, seen | (x > 1))


def test_a_users_own_actor_is_translated():
    memory = (np.int32(-(2**30) - 1), np.zeros(6, bool))  # float32 would round it
    shapes = jax.eval_shape(many_operations, memory, np.zeros(6, "f4"), None)[0]
    controller = own_controller(many_operations, memory, sum(x.size for x in shapes))
    model = build_model(wiring_of(controller, None, False), {})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    packed = np.zeros(session.get_inputs()[-1].shape, "f4")
    for obs in np.random.default_rng(0).normal(size=(30, 6)).astype("f4"):
        action, packed = session.run(None, {"observation": obs, "memory": packed})
        np.testing.assert_allclose(action, controller.act(obs), atol=1e-4)


@pytest.mark.parametrize(
    ("compute", "memory", "message"),
    [
        (lambda x, key: jnp.sort(x)[0], None, "ONNX here: sort"),
        (lambda x, key: x[0] + jax.random.gamma(key, 2.0), None, "ONNX here: .*(gamma|while|scan)"),
        (lambda x, key: x[0], np.zeros(2, np.uint32), "its memory holds uint32"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(compute, memory, message):
    controller = own_controller(lambda memory, *given: ([compute(*given)], memory), memory)
    with pytest.raises(InputError, match=message):
        build_model(wiring_of(controller, None, False), {})
