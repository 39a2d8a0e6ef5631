"""`belief`'s losses.

The policy has a loss on each route, so a new aim for the controller goes into both. On the model
route it is an entry in the `terms` of `imagined_loss`. On the critic route, a cost of the action is
an entry in the `terms` of `soft_policy_loss`, but a cost of what the plant did goes into the reward
in `critic_route.learned`, as replayed data has no gradient. Weights are in `tuning.Tuning`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quickstudy.belief.estimator import Estimator, Sums, running_sums, sums_after_rest
from quickstudy.belief.model import Imagined, PlantModel, compressed, saturated, true_task
from quickstudy.belief.networks import SAC, Critic, DeterministicPolicy, SoftPolicy, value_of
from quickstudy.belief.settings import Settings
from quickstudy.belief.trials import Steps, View
from quickstudy.belief.tuning import TUNING
from quickstudy.core.types import AnyArray
from quickstudy.learning.distributions import Gaussian
from quickstudy.learning.updates import Report

# The model route


def imagined_loss(rollouts: Imagined, smoothness: float) -> tuple[Float[Array, ""], Report]:
    """The policy's: minus the imagined reward, and the costs of how it uses the actuator."""
    scale, actions = rollouts.scale[None, None], rollouts.action
    moves = jnp.diff(actions, axis=0) / scale
    strays = jnp.abs(actions - rollouts.recorded) / scale - TUNING.trusted_distance
    excess = (rollouts.demand - jax.lax.stop_gradient(actions)) / scale
    terms = {
        "imagined_cost": -(rollouts.weight * rollouts.reward).mean(),
        "movement": smoothness * TUNING.movement_cost * _effort(moves).sum() / max(moves.size, 1),
        "windup": TUNING.windup_cost * (excess**2).mean(),
        "straying": TUNING.straying_cost * (jax.nn.relu(strays) ** 2 * (scale < 1)).mean(),
    }
    if rollouts.limit_cost is not None:
        terms["limit_cost"] = (rollouts.weight * rollouts.limit_cost).mean()
    return jnp.asarray(sum(terms.values())), terms


def model_loss(
    model: PlantModel, batch: Steps, lasso: float = 0.0
) -> tuple[Float[Array, ""], Report]:
    """Absolute errors, so that what cannot be foreseen, as a new set-point, is ignored."""
    seen, task = batch.response, true_task(batch)
    assert seen is not None
    change = jax.vmap(model.change)(seen.before, batch.transition.action, task)
    usual, last, logit = jax.vmap(model.outcome)(seen.before, seen.after, task)
    surprise = jax.nn.softplus(logit) - seen.terminated * logit
    reward = jnp.where(seen.terminated, last, usual)
    terms = {
        "model_loss": _absolute(change - seen.change).mean(),
        "reward_loss": _absolute(reward - compressed(seen.reward)).mean(),
        "termination_loss": TUNING.termination_weight * surprise.mean(),
    }
    if batch.margin is not None:
        margin = jax.vmap(model.margin)(seen.before, seen.after, task)
        terms["margin_loss"] = _absolute(margin - batch.margin).mean()
    if lasso:
        terms["input_lasso"] = (
            lasso * jnp.sqrt((model.outcomes.weights[0] ** 2).sum(1) + 1e-8).sum()
        )
    return jnp.asarray(sum(terms.values())), terms


def _effort(move: Array) -> Array:
    """Concave, so that answering noise at rest costs much, and a decisive move little more."""
    size = jnp.sqrt(move**2 + TUNING.small_move**2)
    return TUNING.large_move * jnp.log1p(size / TUNING.large_move)


def _absolute(x: Array) -> Array:
    """With its corner rounded, so that small errors settle."""
    return jnp.sqrt(x**2 + 1e-4)


# The critic route


def soft_policy_loss(
    policy: SoftPolicy, sac: SAC, step: Steps, noise: Float[Array, " action"], settings: Settings
) -> tuple[Float[Array, ""], Report]:
    """Of one step: SAC's loss, and the cost of a different action at the next step (CAPS)."""
    decay = TUNING.saturation_cost_updates / (1 + sac.policy.steps)
    saturation_cost = jnp.clip(decay, TUNING.min_saturation_cost, 1)
    action, log_prob, mode = policy.drawn(step.now.inputs, step.now.mask, noise, saturation_cost)
    allowed = _allowed(action, step.now)
    value = _critic_outputs(sac.critics.parameters, step.now, step.task, allowed).min()
    next_mode = policy.drawn(step.next.inputs, step.next.mask, noise)[2]
    movement = jnp.mean((next_mode - mode) ** 2) * (step.discount > 0)
    # The temperature follows how much the choice of action matters, so it is the costs' unit.
    temperature = jnp.exp(sac.log_temperature.parameters)
    least = settings.defaults.min_smoothing_scale
    terms = {
        "entropy": temperature * log_prob,
        "movement": movement * (settings.smoothness * jnp.maximum(temperature, least)),
        "value": -value,
    }
    excess_entropy = -log_prob - policy.target_entropy(step.now.mask)
    report = {"value": value, "entropy": -log_prob, "excess_entropy": excess_entropy}
    return jnp.asarray(sum(terms.values())), report


def critic_loss(
    critics: tuple[Critic, ...], sac: SAC, step: Steps, noise: Float[Array, " action"]
) -> Float[Array, ""]:
    """The Bellman error of one step. It has no entropy bonus, as the deployed policy has none.

    The error is between values, so that their mean is learned, and is divided by the slope to bring
    it to the output's units. An error between outputs (Pohlen et al. 2018) underrates rare losses.
    """
    action = sac.policy.parameters.drawn(step.next.inputs, step.next.mask, noise)[0]
    action = _allowed(action, step.next)
    outputs = _critic_outputs(sac.target_critics, step.next, step.task, action)
    # The minimum of two logarithms would lower the value by a factor, which compounds and undoes γ.
    next_value = value_of(outputs.mean())[0] - (outputs.mean() - outputs.min())
    target = jax.lax.stop_gradient(step.reward + step.discount * next_value)
    values, slopes = value_of(_critic_outputs(critics, step.now, step.task, step.transition.action))
    errors = jnp.abs(values - target) / jax.lax.stop_gradient(slopes)
    clipped = jnp.minimum(errors, TUNING.huber_threshold)
    return jnp.mean(clipped * (2 * errors - clipped))


def _allowed(action: Array, view: View) -> Array:
    """The critics know nothing of actions that the limits never let through."""
    return saturated(action, *view.window) if view.window else action


def _critic_outputs(
    critics: tuple[Critic, ...], view: View, task: AnyArray, action: AnyArray
) -> Float[Array, " critics"]:
    return jnp.stack([critic(jnp.concatenate([view.inputs, task]), action) for critic in critics])


# Starting from a baseline


def copy_loss(
    policy: DeterministicPolicy | SoftPolicy, view: View, action: Float[Array, " features"]
) -> Float[Array, ""]:
    """Of one step: how far the policy is from the teacher's action."""
    if isinstance(policy, DeterministicPolicy):
        own = saturated(policy(view.situation, view.belief).unclipped)
        return _absolute((own - action) / jax.lax.stop_gradient(policy.scale.size)).mean()
    own = policy.drawn(view.inputs, view.mask, jnp.zeros(policy.space.size))[2]
    return _absolute(own - action).mean()


# The estimator


def estimator_loss(
    estimator: Estimator,
    batch: Steps,
    rests: Float[Array, " windows"],
    noise: Float[Array, "rows numbers"],
) -> tuple[Float[Array, ""], Report]:
    """Of windows of consecutive steps. `batch` has every window's first step, then every second.

    Each window starts from the evidence before it, and from `rests` steps of simulated rest.
    """

    @partial(jax.vmap, in_axes=(0, 0, 1, 1), out_axes=1)
    def sums_before(start: Sums, rest: Float[Array, ""], evidence: Array, begins: Array) -> Array:
        source = slice(TUNING.rest_source_steps)
        start = sums_after_rest(start, evidence[source], begins[source], rest)
        return running_sums(start, evidence, begins)[0]

    assert batch.sums is not None
    # The networks take all rows as one batch, which XLA multiplies faster than a batch of batches.
    evidence = jax.vmap(estimator.memory.encode)(batch.transition.inputs)
    windows = (x.reshape(-1, len(rests), *x.shape[1:]) for x in (evidence, batch.begins))
    sums = sums_before(batch.sums[: len(rests)], rests, *windows).reshape(evidence.shape)
    by_step = jax.vmap(partial(_estimator_terms, estimator))(sums, batch, noise)
    report = jax.tree.map(jnp.mean, by_step)
    terms = {**report, "closed_channels": closed_channel_loss(evidence)}
    return jnp.asarray(sum(terms.values())), report


def _estimator_terms(estimator: Estimator, sums: Sums, step: Steps, noise: AnyArray) -> Report:
    """The terms of one step, which are also logged under these names.

    They are −log p(θ | the evidence before the step), and −log p(its outcome | the belief), which
    serves `unfamiliar`. With no θ, the prediction trains the belief, as in a variational
    autoencoder.
    """
    posterior, task, transition = estimator.posterior(sums), step.task, step.transition
    mean, log_std, numbers = posterior.mean, jnp.log(posterior.std), estimator.numbers
    if estimator.space is None:
        prior = Gaussian(jnp.zeros(numbers), jnp.zeros(numbers))
        estimate = TUNING.latent_kl_weight * Gaussian(mean, log_std).kl(prior)
        posterior = posterior._replace(mean=mean + posterior.std * noise)
    else:
        estimate = _beta_nll(Gaussian(task[:numbers] - mean, log_std)).sum()
        estimate -= task[numbers:] @ posterior.log_probs
        posterior = jax.lax.stop_gradient(posterior)
    errors = estimator.prediction_errors(posterior, transition)
    prediction = _beta_nll(errors) * estimator.observed(transition)
    return {"estimate_loss": estimate, "prediction_loss": prediction.mean()}


def closed_channel_loss(evidence: Float[Array, "rows 2 channels"]) -> Float[Array, ""]:
    """Pushes open each channel that gives hardly any step a weight."""
    log_weights = jnp.log(evidence[:, 1].mean(axis=0) + 1e-20)
    return jnp.mean(jax.nn.relu(math.log(TUNING.min_evidence_weight) - log_weights) ** 2)


def _beta_nll(error: Gaussian) -> Float[Array, " entries"]:
    """Weighted by the spread, or hard keys would get little gradient (Seitzer et al. 2022)."""
    nll = error.log_std + 0.5 * (error.mean * jnp.exp(-error.log_std)) ** 2
    return jax.lax.stop_gradient(jnp.exp(error.log_std)) * nll
