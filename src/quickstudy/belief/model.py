"""A learned model of the plant, and the rollouts that are imagined with it.

The model predicts one step from the history, the action and the true task θ. What it failed to
predict at a recorded step is that step's innovation: noise, a disturbance, a new set-point, or its
own error. An imagined rollout adds the innovations back, so under the recorded actions it is the
real episode. Nothing random needs a model, and the model's bias fades as the policy settles
(after Heess et al. 2015).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quickstudy.belief.constraints import Prices
from quickstudy.belief.networks import ActionScale, DeterministicPolicy, Features
from quickstudy.belief.trials import Response, Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.specifications import Envelope
from quickstudy.core.types import AnyArray
from quickstudy.learning.layers import MLP
from quickstudy.sampling.jax_setup import quick_jit

_LARGEST_INPUT = 30  # in standard deviations; an imagined runaway stops there
_RARE = -4  # the logit of a termination, before training


class Outcome(NamedTuple):
    """Of a step. The rewards are `compressed`."""

    reward: Float[Array, "*rows"]  # if the episode goes on
    last_reward: Float[Array, "*rows"]  # if it terminates
    termination_logit: Float[Array, "*rows"]


class PlantModel(eqx.Module):
    dynamics: MLP
    gate: Float[AnyArray, "task width"]  # conditions mostly scale a response, as a gain does
    linear: Float[AnyArray, "inputs obs"]
    outcomes: MLP
    scale: ActionScale
    limits: tuple[MLP, Float[AnyArray, "inputs limits"]] | None  # a network and a linear map

    def __init__(self, features: Features, task_size: int, *, key: PRNGKeyArray) -> None:
        keys, size, width = jax.random.split(key), len(features.shown), TUNING.model_width
        inputs = features.history_size + features.action_space.size + task_size
        self.dynamics = MLP([inputs, width, width, size], "relu", output_scale=0.1, key=keys[0])
        self.gate = np.zeros((task_size, width), np.float32)
        self.linear = np.zeros((inputs, size), np.float32)
        sizes = [size + features.history_size + task_size, width, width, len(Outcome._fields)]
        self.outcomes = MLP(sizes, "relu", output_scale=0.3, key=keys[1])
        self.scale, self.limits = ActionScale.whole(features), None
        if count := len(features.specifications.soft_limits):
            key = jax.random.fold_in(key, 1)
            mlp = MLP([sizes[0], width // 2, count], "relu", output_scale=0.1, key=key)
            self.limits = mlp, np.zeros((sizes[0], count), np.float32)

    def change(self, history: Array, action: Array, task: Array) -> Float[Array, " obs"]:
        """Of the observation, standardized."""
        x = jnp.concatenate([self.scale.within(history), self.scale.scaled(action), task])
        (w1, w2, w3), (b1, b2, b3) = self.dynamics.weights, self.dynamics.biases
        hidden = _smooth_relu(x @ w1 + b1) * (1 + task @ self.gate)
        return _smooth_relu(hidden @ w2 + b2) @ w3 + b3 + x @ self.linear

    def outcome(self, before: Array, after: Array, task: Array) -> Outcome:
        """From the histories around a step. The later one holds the action."""
        usual, last, logit = self.outcomes(self._around(before, after, task))
        return Outcome(usual, last, logit + _RARE)

    def reward_errors(
        self,
        before: Array,
        after: Array,
        reward: Array,
        task: Array,
        offsets: Float[Array, "_ task"],
    ) -> Float[Array, " _"]:
        """Of `outcome`'s reward, for many tasks near one. They share most of the first layer."""
        (w1, w2, w3), (b1, b2, b3) = self.outcomes.weights, self.outcomes.biases
        shared = self._around(before, after, task) @ w1 + b1
        hidden = jax.nn.relu(shared[None] + offsets @ w1[-len(task) :])
        predicted = jax.nn.relu(hidden @ w2 + b2[None]) @ w3[:, 0] + b3[0]
        return jnp.abs(predicted - compressed(reward))

    def margin(self, before: Array, after: Array, task: Array) -> Float[Array, " limits"]:
        """From each limit, in the unit of `Prices`."""
        assert self.limits is not None
        (mlp, linear), x = self.limits, self._around(before, after, task)
        return mlp(x) + x @ linear

    def _around(self, before: Array, after: Array, task: Array) -> Array:
        return jnp.concatenate([before[: self.linear.shape[1]], self.scale.within(after), task])


def _smooth_relu(x: Array) -> Array:
    """The policy learns from the model's slopes, so they must be smooth. This one is cheap."""
    return 0.5 * (x + jnp.sqrt(x * x + 0.25))


def compressed(reward: Array) -> Array:
    return TUNING.reward_knee * jnp.arcsinh(reward / TUNING.reward_knee)


def expanded(output: Array) -> Array:
    return TUNING.reward_knee * jnp.sinh(jnp.clip(output / TUNING.reward_knee, -12, 12))


class World(NamedTuple):
    """All that imagining needs: a fixed model, and the replayed steps with their innovations."""

    model: PlantModel
    response: Response
    action: Float[Array, "rows action"]
    task: Float[Array, "rows task"]
    belief: Float[Array, "rows belief"]
    # The next history is [history, action, change] @ matrix + offset + innovation.
    matrix: Float[Array, "_ history"]
    offset: Float[Array, " history"]
    innovation: Float[Array, "rows history"]
    # The policy would exploit predictions far beyond what the plant has ever done.
    change_bounds: tuple[Float[Array, " obs"], Float[Array, " obs"]]
    best_reward: Float[Array, ""]
    can_terminate: Bool[Array, ""]
    margin_innovation: Float[Array, "rows limits"] | None
    prices: Prices | None
    last: tuple[Array, Array] | None  # as in `Steps`


@quick_jit
def world_of(model: PlantModel, features: Features, steps: Steps, prices: Prices | None) -> World:
    response, action = steps.response, steps.transition.action
    assert response is not None
    task = true_task(steps)
    predicted = jax.vmap(model.change)(response.before, action, task)
    inputs = jnp.concatenate([response.before, action, predicted], axis=-1)

    def advanced(x: Array) -> Array:
        ends = [features.history_size, features.history_size + action.shape[1]]
        return features.advanced(*jnp.split(x, ends))

    missed = None
    if steps.margin is not None:
        missed = steps.margin - jax.vmap(model.margin)(response.before, response.after, task)
    origin = jnp.zeros(inputs.shape[1])
    matrix, offset = jax.jacfwd(advanced)(origin).T, advanced(origin)
    return World(
        model,
        response,
        action,
        task,
        steps.now.belief,
        matrix,
        offset,
        innovation=response.after - (inputs @ matrix + offset[None]),
        change_bounds=(1.5 * response.change.min(0) - 0.5, 1.5 * response.change.max(0) + 0.5),
        best_reward=jnp.where(response.terminated, -jnp.inf, response.reward).max() + 0.05,
        can_terminate=response.terminated.any(),
        margin_innovation=missed,
        prices=prices,
        last=steps.last,
    )


def true_task(steps: Steps) -> Float[Array, "rows task"]:
    """An oracle has θ as its belief. If a task is no vector, the belief stands in for it."""
    return steps.task if steps.task.shape[1] else steps.now.belief


class Windows(NamedTuple):
    """The recorded stretches along which rollouts are imagined."""

    rows: Int[AnyArray, "steps rollouts"]  # past an episode's end, its last row is repeated
    is_recorded: Bool[AnyArray, "steps rollouts"]  # false past that end
    counts: Bool[AnyArray, "steps rollouts"]  # false past a time limit that a clock shows
    belief_noise: Float[AnyArray, "rollouts numbers"]  # in units of the belief's spread
    action_noise: Float[AnyArray, "steps rollouts action"]
    is_late: Bool[AnyArray, "steps rollouts"] | None = None  # the plant gets the action before


class Imagined(NamedTuple):
    before: Float[Array, "steps rollouts history"]
    after: Float[Array, "steps rollouts history"]
    belief: Float[Array, "steps rollouts belief"]
    demand: Float[Array, "steps rollouts action"]  # the policy's action, before its limits
    action: Float[Array, "steps rollouts action"]  # within them
    recorded: Float[Array, "steps rollouts action"]
    scale: Float[Array, " action"]
    reward: Float[Array, "steps rollouts"]  # expected, in typical rewards
    weight: Float[Array, "steps rollouts"]  # by the chance of reaching the step, and by the stakes
    limit_cost: Float[Array, "steps rollouts"] | None


def imagined(
    policy: DeterministicPolicy,
    world: World,
    windows: Windows,
    nudges: Float[Array, "steps rollouts action"],
    tame: Callable[[Array], Array],
    envelope: Envelope | None = None,
) -> Imagined:
    """The beliefs are replayed too, so the estimator is outside the loop.

    `nudges` are added to the policy's demands. `tame` is applied to the history at each step.
    """
    rows, model, noise = windows.rows, world.model, windows.belief_noise
    task, belief, start = world.task[rows], world.belief[rows], world.response.before[rows[0]]
    if numbers := noise.shape[1]:  # the means lead a belief, and the spreads end it
        belief = belief.at[..., :numbers].add(noise[None] * belief[..., -numbers:])
    offsets = world.offset[None, None] + world.innovation[rows] * windows.is_recorded[..., None]

    @jax.vmap
    def step(carry: tuple[Array, Any, Any], row: tuple[Any, ...]) -> tuple[Any, tuple[Array, ...]]:
        (history, last, sent), (task, belief, offset, noise, nudge, is_late) = carry, row
        demand = policy(history, belief).unclipped + nudge
        window = envelope.window(*last, jnp) if envelope else (-1, 1)  # type: ignore[call-arg]
        action = saturated(demand + noise * model.scale.size, *window)
        arrived = action if is_late is None else jnp.where(is_late, sent, action)
        change = jnp.clip(model.change(history, arrived, task), *world.change_bounds)
        after = jnp.concatenate([history, action, change]) @ world.matrix + offset
        after = jnp.clip(after, -_LARGEST_INPUT, _LARGEST_INPUT)
        last = last and (action, jnp.asarray(True))
        return (after, last, action), (after, demand, saturated(demand, *window))

    by_step = (task, belief, offsets, jnp.asarray(windows.action_noise), nudges, windows.is_late)
    first = start, jax.tree.map(lambda x: x[rows[0]], world.last), world.action[rows[0]]
    after, demand, action = jax.lax.scan(
        lambda x, row: step((tame(x[0]), *x[1:]), row), first, by_step
    )[1]
    before = jnp.concatenate([start[None], after[:-1]])

    outcome = jax.vmap(jax.vmap(model.outcome))(before, after, task)
    ends = jax.nn.sigmoid(outcome.termination_logit) * world.can_terminate
    usual = jnp.minimum(expanded(outcome.reward), world.best_reward)
    # Few steps teach the last reward, so its slopes are not to be trusted.
    last = jax.lax.stop_gradient(expanded(outcome.last_reward))
    # A loss is charged by the hazard, which unlike the chance still has a slope beyond the brink.
    hazard = jax.nn.softplus(outcome.termination_logit) * world.can_terminate
    reward = world.response.zero[0] + (1 - ends) * usual + jnp.where(last < 0, hazard, ends) * last
    survival = jnp.cumprod(jnp.concatenate([jnp.ones_like(ends[:1]), 1 - ends[:-1]]), axis=0)
    stakes = jax.lax.stop_gradient(jnp.abs(usual).mean(axis=0, keepdims=True))
    weight = survival * windows.counts / (1 + stakes / TUNING.half_weight_stakes)
    cost = None
    if world.prices is not None and world.margin_innovation is not None:
        margin = jax.vmap(jax.vmap(model.margin))(before, after, task)
        cost = world.prices.cost(margin + world.margin_innovation[rows])
    actions = demand, action, world.action[rows], model.scale.size
    return Imagined(before, after, belief, *actions, reward, weight, cost)


def saturated(demand: Array, low: Any = -1, high: Any = 1) -> Array:
    """Clipped to the action's limits. Beyond them, only a gradient that leads back gets through.

    One that leads on would wind the policy's gains up without end.
    """
    action = jnp.clip(demand, low, high)
    return action + _leak(demand - action)


@jax.custom_vjp
def _leak(excess: Array) -> Array:
    return jnp.zeros_like(excess)


def _leak_gradient(excess: Array, gradient: Array) -> tuple[Array]:
    return (TUNING.saturated_slope * gradient * (gradient * excess > 0),)


_leak.defvjp(lambda excess: (jnp.zeros_like(excess), excess), _leak_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def tamed(decay: float, history: Float[Array, "rollouts history"]) -> Array:
    """The identity. Its gradient decays, and is clipped for each rollout."""
    return history


def _tamed_gradient(decay: float, _: Any, gradient: Array) -> tuple[Array]:
    sizes = jnp.sqrt((gradient**2).sum(axis=-1, keepdims=True) + 1e-20)
    is_live = sizes > 1e-9
    usual = jnp.exp((jnp.log(sizes) * is_live).sum() / jnp.maximum(is_live.sum(), 1))
    return (decay * gradient * jnp.minimum(1, TUNING.gradient_clip * usual / sizes),)


tamed.defvjp(lambda decay, history: (history, None), _tamed_gradient)
