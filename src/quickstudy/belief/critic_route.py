"""The critic route: SAC (Haarnoja et al. 2018), for discrete actions, gaits and far rewards.

The critics see the belief and θ: on θ alone they would be biased for a policy that acts on history
(Baisero and Amato 2022). The policy is kept smooth as in CAPS (Mysore et al. 2021).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from quickstudy.belief.listed import jittered, task_spacing
from quickstudy.belief.losses import critic_loss, soft_policy_loss
from quickstudy.belief.networks import SAC, Critic, Features, SoftPolicy
from quickstudy.belief.settings import Round, Settings
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.types import AnyArray
from quickstudy.learning.updates import Report, TrainState, learn, polyak


def initial(
    features: Features, beliefs: int, task_size: int, sizes: Sequence[int], keys: list[PRNGKeyArray]
) -> SAC:
    policy_key, *critic_keys = keys
    inputs, space = features.situation_size + beliefs, features.action_space
    policy = SoftPolicy(inputs, sizes, space, key=policy_key)
    critics = tuple(Critic(inputs + task_size, sizes, space, key=each) for each in critic_keys)
    log_temperature = TrainState.of(np.array(math.log(TUNING.initial_temperature), np.float32))
    return SAC(TrainState.of(policy), policy, TrainState.of(critics), critics, log_temperature)


def learned(
    settings: Settings, sac: SAC, round: Round, rng: np.random.Generator, check: Callable[[], None]
) -> tuple[SAC, list[Report]]:
    task_noise, block = task_spacing(round.trials, round.numbers), TUNING.updates_per_call

    def samples() -> Any:
        check()
        shape = (block, settings.batch_size)
        noise = rng.standard_normal((*shape, 2, round.features.action_space.size), np.float32)
        jitter = task_noise * rng.standard_normal((*shape, round.numbers), np.float32)
        return rng.choice(round.rows, shape, p=round.chances), noise, jitter

    steps, window = round.steps._replace(response=None, last=None), None
    actions = np.asarray(steps.transition.action)
    if round.prices is not None and steps.margin is not None:
        cost = settings.reward_unit * round.prices.cost(steps.margin)
        steps = steps._replace(reward=steps.reward - cost)
    if settings.envelope and round.steps.last:
        lasts = [np.asarray(x) for x in round.steps.last], (actions, np.ones(len(actions), bool))
        window = np.array([settings.envelope.window(x, has[:, None]) for x, has in lasts], "f4")
    if round.reach is not None:
        window = None if window is None else round.reach.inward(window)
        own = np.clip(round.reach.inward(actions), -2, 2)
        steps = steps._replace(transition=steps.transition._replace(action=own))
    if window is not None:
        now, after = (x._replace(window=tuple(y)) for x, y in zip(steps[:2], window, strict=True))
        steps = steps._replace(now=now, next=after)
    shared = steps, look_ahead(round._replace(steps=steps), settings.defaults.target_steps)
    return learn(update_sac, settings, sac, shared, samples, block, round.updates, is_heavy=True)


class Ahead(NamedTuple):
    """For each step, a stretch that begins with it. The critics' target is bootstrapped there."""

    last: Int[AnyArray, " rows"]
    reward: Float[AnyArray, " rows"]  # discounted, and summed
    discount: Float[AnyArray, " rows"]


def look_ahead(round: Round, length: int) -> Ahead:
    """Several real rewards carry a fall back to its cause in fewer updates."""
    rewards, discounts = np.asarray(round.steps.reward), np.asarray(round.steps.discount)
    ahead, ends = Ahead(np.arange(len(rewards)), rewards, discounts), round.episode_ends()
    for _ in range(1, length):
        goes_on = ahead.last < ends
        last = ahead.last + goes_on
        reward = ahead.reward + goes_on * ahead.discount * rewards[last]
        ahead = Ahead(last, reward, ahead.discount * np.where(goes_on, discounts[last], 1))
    return ahead


def update_sac(
    settings: Settings, sac: SAC, shared: tuple[Steps, Ahead], sample: Any
) -> tuple[SAC, Report]:
    """A step of the critics, then of the policy, then of the temperature."""
    (rows, noise, jitter), (steps, ahead) = sample, shared
    batch, rate = jax.tree.map(lambda x: x[rows], steps), settings.learning_rate
    views = batch.now, batch.next, jax.tree.map(lambda x: x[ahead.last[rows]], steps.next)
    now, after, later = (x._replace(belief=jittered(x.belief, jitter)) for x in views)
    batch = batch._replace(now=now, next=after, task=jittered(batch.task, jitter))

    stretch = batch._replace(next=later, reward=ahead.reward[rows], discount=ahead.discount[rows])
    loss = partial(_batch_mean, critic_loss, (None, None, 0, 0))
    error, gradient = jax.value_and_grad(loss)(sac.critics.parameters, sac, stretch, noise[:, 0])
    sac = sac._replace(critics=sac.critics.stepped(gradient, rate))

    # The policy's gradient is the less noisy one, and half the batch saves a quarter of the time.
    half = jax.tree.map(lambda x: x[::2], (batch, noise[:, 1]))
    loss = partial(_batch_mean, soft_policy_loss, (None, None, 0, 0, None))
    gradient, report = jax.grad(loss, has_aux=True)(sac.policy.parameters, sac, *half, settings)
    policy = sac.policy.stepped(gradient, rate)

    tuned = sac.log_temperature.stepped(report.pop("excess_entropy"), rate)
    log_temperature = jnp.maximum(tuned.parameters, math.log(settings.defaults.min_temperature))
    sac = SAC(
        policy,
        polyak(sac.average_policy, policy.parameters, TUNING.average_rate),
        sac.critics,
        polyak(sac.target_critics, sac.critics.parameters, TUNING.target_rate),
        tuned._replace(parameters=log_temperature),
    )
    return sac, {"critic_loss": error, "temperature": jnp.exp(log_temperature), **report}


def _batch_mean(loss: Callable[..., Any], axes: tuple[int | None, ...], *arguments: Any) -> Any:
    return jax.tree.map(jnp.mean, jax.vmap(loss, axes)(*arguments))
