"""Starting from the user's controller: it plays the first trials, and the policy copies it.

Random actions may trip a plant at once, or drive it far from where it operates. The teacher plays
with a little noise, and the copy learns what it would have done without (after Laskey et al. 2017).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from quickstudy.belief import model_route
from quickstudy.belief.losses import copy_loss
from quickstudy.belief.model_route import Modelling
from quickstudy.belief.networks import ActionScale, Features
from quickstudy.belief.options import Options
from quickstudy.belief.state import State, replayed_steps, stored
from quickstudy.belief.trials import Steps, with_trials
from quickstudy.belief.tuning import TUNING
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Envelope
from quickstudy.core.types import InfoShapes, Rollout, Spec
from quickstudy.learning.arrays import host_rng
from quickstudy.learning.updates import Report, TrainState, learn, working_copy
from quickstudy.sampling.batched_actor import Info, Player, PythonActor

_BLOCK = 100  # updates in one compiled call


def taught(
    options: Options,
    state: State,
    spec: Spec,
    teacher: PythonActor,
    play: Callable[..., list[Rollout]],
    key: PRNGKeyArray,
) -> State:
    """The warm-up with a baseline. It plays as it is, and then with noise to suit its actions."""
    plain_key, noisy_key, copy_key = jax.random.split(key, 3)
    plain = play(teacher, key=plain_key)
    scale = action_scale(state.features, plain[0])
    explorer = Noisy(teacher, scale.size, state.features.specifications.envelope)
    noisy = play(explorer if isinstance(spec.action, Box) else teacher, key=noisy_key)
    lessons = state.replay._replace(store=state.replay.store.emptied())
    for trials in (*plain, *(relabelled(teacher, each) for each in noisy)):
        lessons = with_trials(lessons, trials)
    state = stored(options, stored(options, state, spec, plain), spec, noisy)
    state, rng = state._replace(features=state.next_features), host_rng(copy_key)
    steps = replayed_steps(options, state._replace(replay=lessons), spec, rng)
    given = *steps, options.batch_size, options.learning_rate, rng
    if state.modelling:
        model, policy = (eqx.tree_at(lambda x: x.scale, y.average, scale) for y in state.modelling)
        networks = model, copied(policy, *given)
        return state._replace(modelling=Modelling(*map(model_route.Averaged.of, networks)))
    assert state.sac
    policy = copied(state.sac.average_policy, *given)
    return state._replace(
        sac=state.sac._replace(policy=TrainState.of(policy), average_policy=policy)
    )


def with_the_copy(learned: State, taught: State) -> State:
    """The first controller is the copy itself, so that validation makes later ones beat it."""
    if learned.modelling and taught.modelling:
        return learned._replace(
            modelling=learned.modelling._replace(policy=taught.modelling.policy)
        )
    return learned._replace(sac=taught.sac)


@dataclass(frozen=True, eq=False)
class Noisy(PythonActor):
    """A teacher of continuous actions, which explores as the model's policy does."""

    teacher: PythonActor
    scale: Float[np.ndarray, " action"]
    envelope: Envelope | None

    @property
    def info_shapes(self) -> InfoShapes:
        return self.teacher.info_shapes

    def player(self, seed: int = 0) -> Player:
        return _NoisyPlayer(self, np.random.default_rng(seed))


class _NoisyPlayer:
    def __init__(self, how: Noisy, rng: np.random.Generator) -> None:
        self._teacher, self._rng, self._envelope = how.teacher.player(), rng, how.envelope
        self._last = np.zeros_like(how.scale), False
        self._size = how.scale * np.exp(rng.uniform(*np.log(TUNING.action_noise_range)))

    def act(self, obs: np.ndarray, first: bool, info: Info) -> np.ndarray:
        if first or self._rng.random() < TUNING.random_action_redraw:
            self._noise = self._size * self._rng.uniform(-1, 1, len(self._size))
        window = self._envelope.window(*self._last) if self._envelope else (-1, 1)
        self._last = np.clip(self._teacher.act(obs, first, info) + self._noise, *window), True
        return self._last[0]

    def observe(self, reward: float, done: bool) -> None:
        self._teacher.observe(reward, done)


def action_scale(features: Features, trials: Rollout) -> ActionScale:
    """From a teacher's noise-free trials. An action that it never moves gives no hint."""
    actions, whole = trials.action[trials.valid].astype(np.float32), ActionScale.whole(features)
    size = actions.std(axis=0) / TUNING.full_noise_spread
    is_narrow = (size > 1e-6) & (size < 1)
    return replace(
        whole, centre=is_narrow * actions.mean(axis=0), size=np.where(is_narrow, size, 1)
    )


def relabelled(teacher: PythonActor, trials: Rollout) -> Rollout:
    """With the teacher's own action in place of each that was applied."""
    actions, ended = trials.action.copy(), trials.terminated | trials.truncated
    for trial, length in enumerate(trials.valid.sum(axis=1)):
        player = teacher.player()
        for row in ((trial, step) for step in range(length)):
            info = {name: x[trial, max(row[1] - 1, 0)] for name, x in trials.extras.items()}
            actions[row] = player.act(trials.obs[row], bool(trials.first[row]), info)
            player.observe(float(trials.reward[row]), bool(ended[row]))
    return trials._replace(action=actions)


def copied(
    policy: Any, steps: Steps, rows: int, batch_size: int, rate: float, rng: np.random.Generator
) -> Any:
    """The policy, fitted to the steps' actions. A teacher has no belief, so that is blurred."""
    rates = iter(np.geomspace(rate, rate / 10, math.ceil(TUNING.copy_updates / _BLOCK)))

    def batches() -> Any:
        shape = (_BLOCK, batch_size)
        noise = rng.standard_normal((*shape, steps.now.belief.shape[1]), np.float32)
        return rng.integers(rows, size=shape), noise, np.full(_BLOCK, next(rates), np.float32)

    start = working_copy(TrainState.of(policy))
    return learn(update_copy, None, start, steps, batches, _BLOCK, TUNING.copy_updates)[0][0]


def update_copy(_: None, policy: TrainState[Any], steps: Steps, sample: Any) -> tuple[Any, Report]:
    rows, noise, rate = sample
    view, action = jax.tree.map(lambda x: x[rows], (steps.now, steps.transition.action))
    view = view._replace(belief=view.belief + noise)

    def loss(parameters: Any) -> Any:
        return jnp.mean(jax.vmap(copy_loss, (None, 0, 0))(parameters, view, action))

    return policy.stepped(jax.grad(loss)(policy.parameters), rate), {}
