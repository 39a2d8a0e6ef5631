"""Made-up agents of every method and space, and what their controllers do."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import lax

import quickstudy as qs
from quickstudy.belief.estimator import Trust
from quickstudy.core.spaces import describe_space, with_mask
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.teams import Member, Team
from quickstudy.core.types import Spec
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.registry import algorithm_class
from quickstudy.methods.meta.pearl import Belief
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.agent import method_for
from quickstudy.runs.storage.checkpoint import Checkpoint
from quickstudy.runs.storage.config import Config, Progress
from quickstudy.sampling.request import run_key

EPISODES = (5, 3, 5, 4, 5)  # more than RL²'s trial, and some end early

VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (3, 9, 14), np.uint8)
TORQUE, THREE = spaces.Box(-2, 2, (1,)), spaces.Discrete(3, start=-1)
# In float32 these bounds round outwards.
DOUBLES = spaces.Box(np.array([[-0.1, 0, -np.inf]]), np.array([[0.1, 0.3, np.inf]]), dtype=float)
PARTS = spaces.MultiDiscrete([2, 4], start=[3, -2])
GOALS = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), VECTOR))
NESTED = spaces.Dict({"a": spaces.Tuple((THREE, PARTS)), "a.0": spaces.MultiBinary(2), "b": IMAGE})
MASKED = spaces.Dict({"observation": VECTOR, "action_mask": spaces.Box(0, 1, (3,), np.int8)})

VARY = {"mass": qs.loguniform(1, 9), "wiring": qs.choice("right", "wrong")}
TASKS = TaskSpace.of([{"mass": n, "place": [n, -n], "wiring": "right"} for n in (1, 9)], VARY)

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
    reward_only: tuple = ()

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
    "belief": Case("belief", options=REPLAY),
    "belief, a goal in the reward": Case("belief", options=REPLAY, reward_only=("place",)),
    "belief, critic": Case("belief", options={**REPLAY, "route": "critic"}),
    "belief, discrete, masks": Case("belief", MASKED, THREE, options=REPLAY),
    "belief, blind": Case("belief", options={**REPLAY, "knows": "nothing"}),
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


def spec_of(case):
    seen = describe_space(case.observation)
    if case.team is None:
        task = TASKS.with_reward_only(case.reward_only)
        return Spec(seen, describe_space(case.action), max(EPISODES), task=task)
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
    if case.algorithm == "belief":
        trust = Trust(*np.full((2, TASKS.size), [[0.9], [0.1]], "f4"))
        calibration = state.calibration._replace(trust=trust)
        state = state._replace(calibration=calibration, start=jax.tree.map(abs, state.start))
    if case.adapted:
        state = state._replace(start=jax.tree.map(np.asarray, state.start.at_next_episode()))
    config = Config(case.algorithm, options, "made up", Recipe(None, vary=VARY), spec)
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
        jnp.arcsinh(9 * x),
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
