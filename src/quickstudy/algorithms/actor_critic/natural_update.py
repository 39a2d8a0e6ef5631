"""TRPO's iteration, apart from the choice of the step, which MCPO makes in its own way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from quickstudy.algorithms.actor_critic import stream
from quickstudy.algorithms.actor_critic.learner import Batch, critic_loss, distributions, fit_critic
from quickstudy.algorithms.actor_critic.stream import State, StreamOptions
from quickstudy.algorithms.options import PolicyOptions, TrustRegionOptions
from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Array, Key, Metrics
from quickstudy.nets.distributions import Distribution, kl_by_row, log_prob_by_row
from quickstudy.ops.descent import TrainState, minibatch_order
from quickstudy.ops.flat import FlatLayout, flatten
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.surrogates import importance_ratios, surrogate
from quickstudy.ops.task_groups import in_background
from quickstudy.ops.trust_region import Surrogate

_CRITIC_RATE = 1e-3
_CRITIC_MINIBATCH = 256
_FEWEST_CURVATURE_ROWS = 128

# From the surrogate around a policy to the next policy's parameters.
Step = Callable[[Surrogate, FlatLayout], tuple[np.ndarray, Metrics]]


@dataclass(frozen=True, kw_only=True)
class NaturalOptions(TrustRegionOptions, PolicyOptions):
    cg_damping: float = with_default(TrustRegionOptions, "cg_damping", 0.1)
    curvature_fraction: float = with_default(TrustRegionOptions, "curvature_fraction", 0.25)
    critic_optimizer: Literal["adam", "lbfgs"] = option("adam", "what fits the critic")
    epochs: int = option(10, "the critic's passes over each batch", at_least=1, at_most=1000)
    learning_rate: float | None = option(None, f"Adam's (default: {_CRITIC_RATE})", above=0)
    weight_decay: float = option(1e-5, "penalty on the critic's squared weights", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate and self.critic_optimizer == "lbfgs":
            raise InputError("--learning-rate needs --critic-optimizer adam: L-BFGS has none.")


@dataclass(frozen=True, kw_only=True)
class NaturalStreamOptions(NaturalOptions, StreamOptions):
    pass


def iterate(
    options: NaturalStreamOptions, state: State, collect: Collect, key: Key, step: Step
) -> tuple[State, Metrics]:
    sample_key, critic_key, curvature_key = jax.random.split(key, 3)
    tasks = stream.current_tasks(state, collect, stream.plan(options, collect.spec), key)
    rollout = stream.sample(options, state, collect, tasks, sample_key)
    learned, batch = stream.batch_of(options, state, rollout)
    batch, learner = jax.device_put(stream.single_rows(batch)), learned.learner

    fitting = in_background(_fit_critic, options, learner.critic, batch, critic_key)
    problem, layout = surrogate_at(options, learner.policy.parameters, batch, curvature_key)
    vector, step_metrics = step(problem, layout)
    critic, report = fitting.result()
    policy = learner.policy._replace(parameters=layout.unflatten(vector))

    learned = learned._replace(
        learner=learner._replace(policy=policy, critic=critic).with_std_floor()
    )
    state, metrics = stream.finish_iteration(options, state, learned, rollout, collect.spec)
    return state, metrics | step_metrics | {"value_loss": float(report["value_loss"])}


def surrogate_at(
    options: NaturalOptions, tower: Any, batch: Batch, key: Key
) -> tuple[Surrogate, FlatLayout]:
    vector, layout = flatten(tower)
    (loss, old), gradient = _loss_and_gradient(layout, vector, batch)
    rows = len(batch.valid)
    kept = max(math.ceil(options.curvature_fraction * rows), _FEWEST_CURVATURE_ROWS)
    sample = minibatch_order(key, rows, rows, 1)[0, :kept]

    def curvature_product(direction: np.ndarray) -> np.ndarray:
        direction = direction.astype(vector.dtype)
        return np.asarray(_fisher_product(layout, vector, direction, batch, sample), np.float64)

    def loss_and_kl(candidate: np.ndarray) -> tuple[float, float]:
        loss, kl = _loss_and_kl(layout, candidate, batch, old)
        return float(loss), float(kl)

    gradient = np.asarray(gradient)
    return Surrogate(vector, float(loss), gradient, curvature_product, loss_and_kl), layout


def _fit_critic(
    options: NaturalOptions, critic: TrainState[Any], batch: Batch, key: Key
) -> tuple[TrainState[Any], Any]:
    weight_decay = np.float32(options.weight_decay)
    if options.critic_optimizer == "adam":
        order = minibatch_order(key, len(batch.valid), _CRITIC_MINIBATCH, options.epochs)
        rate, no_limit = np.array([options.learning_rate or _CRITIC_RATE, np.inf], np.float32)
        return fit_critic(critic, batch, order, rate, no_limit, weight_decay)

    from scipy.optimize import minimize  # slow to import

    start, layout = flatten(critic.parameters)

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _critic_loss(layout, vector.astype(start.dtype), batch, weight_decay)
        return float(value), np.asarray(gradient, np.float64)

    fit = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": options.epochs})
    fitted = layout.unflatten(fit.x.astype(start.dtype))
    return critic._replace(parameters=fitted), {"value_loss": fit.fun}


def _loss(layout: FlatLayout, vector: Array, batch: Batch) -> tuple[Array, Distribution]:
    current, rows = distributions(layout.unflatten(vector), batch), batch.rows()
    ratios = importance_ratios(log_prob_by_row(current, rows.action), rows.log_prob, rows.valid)
    return surrogate(ratios, rows.advantage, rows.valid), current


_loss_and_gradient = jax.jit(jax.value_and_grad(_loss, 1, has_aux=True), static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _loss_and_kl(
    layout: FlatLayout, vector: Array, batch: Batch, old: Distribution
) -> tuple[Array, Array]:
    loss, current = _loss(layout, vector, batch)
    return loss, masked_mean(kl_by_row(old, current), batch.rows().valid)


@partial(jax.jit, static_argnums=0)
def _fisher_product(
    layout: FlatLayout, vector: Array, direction: Array, batch: Batch, sample: Array
) -> Array:
    """The Fisher matrix is the Hessian of the KL where the two policies are the same."""
    batch = jax.tree.map(lambda x: x[sample], batch)
    old = distributions(layout.unflatten(vector), batch)

    def kl(candidate: Array) -> Array:
        current = distributions(layout.unflatten(candidate), batch)
        return masked_mean(kl_by_row(old, current), batch.rows().valid)

    return jax.jvp(jax.grad(kl), (vector,), (direction,))[1]


@partial(jax.jit, static_argnums=0)
@partial(jax.value_and_grad, argnums=1)
def _critic_loss(layout: FlatLayout, vector: Array, batch: Batch, weight_decay: Array) -> Array:
    return critic_loss(layout.unflatten(vector), batch, weight_decay)[0]
