"""Trust-region policy optimization (Schulman et al. 2015, arXiv 1502.05477).

θ ← argmin −mean(π_θ / π_old · A)  such that  mean KL(π_old ‖ π_θ) < δ
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option
from quickstudy.core.protocols import Collect
from quickstudy.core.types import AnyArray, Metrics, Rollout, Spec
from quickstudy.learning.arrays import FlatLayout, flatten
from quickstudy.learning.distributions import Distribution
from quickstudy.learning.updates import TrainState, minibatch_order
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import Sequences, critic_loss, distributions, fit_critic
from quickstudy.methods.on_policy import OnPolicy, State
from quickstudy.methods.options import PolicyOptions
from quickstudy.methods.policy_gradient import importance_weighted, mean_kl
from quickstudy.methods.task_groups import in_thread
from quickstudy.methods.trust_region import Surrogate, TrustRegionOptions, trust_region_step

_CRITIC_RATE = 1e-3
_CRITIC_MINIBATCH = 256
_FEWEST_CURVATURE_ROWS = 128

# From the surrogate around a policy to the next policy.
Step = Callable[[Surrogate, FlatLayout], tuple[np.ndarray, Metrics]]


@dataclass(frozen=True, kw_only=True)
class TRPOOptions(TrustRegionOptions, PolicyOptions):
    """TRPO's options, which MCPO, skills and manager share."""

    critic_optimizer: Literal["adam", "lbfgs"] = option("adam", "what fits the critic")
    epochs: int = option(10, "the critic's passes over each batch", at_least=1, at_most=1000)
    learning_rate: float | None = option(None, f"Adam's (default: {_CRITIC_RATE})", above=0)
    weight_decay: float = option(1e-5, "penalty on the critic's squared weights", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate and self.critic_optimizer == "lbfgs":
            raise InputError("--learning-rate needs --critic-optimizer adam: L-BFGS has none.")


@dataclass(frozen=True, kw_only=True)
class TRPO(TRPOOptions, OnPolicy):
    """Takes one natural-gradient step on each batch. It does not adapt."""

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return update(self, state, sample(self, state, collect, key), collect.spec, key)


def sample(
    options: on_policy.Options, state: State, collect: Collect, key: PRNGKeyArray
) -> Rollout:
    tasks = on_policy.current_tasks(state, collect, on_policy.plan(options, collect.spec), key)
    return on_policy.sample(options, state, collect, tasks, sampling_key(key))


def sampling_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The part of an iteration's key that `update` leaves unused."""
    return jax.random.split(key, 3)[0]


def policy_loss(
    layout: FlatLayout, vector: Float[AnyArray, " parameters"], batch: Sequences
) -> tuple[Float[Array, ""], Distribution]:
    """The surrogate of equation 14, and the distributions that it came from."""
    current = distributions(layout.unflatten(vector), batch)
    return importance_weighted(current, batch.rows()), current


def update(
    options: TRPOOptions,
    state: State,
    rollout: Rollout,
    spec: Spec,
    key: PRNGKeyArray,
    own_step: Step | None = None,
) -> tuple[State, Metrics]:
    """Step the policy, and meanwhile fit the critic. MCPO takes its `own_step`."""
    _, critic_key, curvature_key = jax.random.split(key, 3)
    learned, batch = on_policy.batch_of(options, state, rollout)
    batch, learner = jax.device_put(on_policy.single_rows(batch)), learned.learner

    fitting = in_thread(_fit_critic, options, learner.critic, batch, critic_key)
    problem, layout = surrogate_at(options, learner.policy.parameters, batch, curvature_key)
    if own_step is None:
        step = trust_region_step(options, problem)
        vector, step_metrics = step.parameters, step.metrics
    else:
        vector, step_metrics = own_step(problem, layout)
    critic, report = fitting.result()

    learner = learner._replace(critic=critic).with_policy(layout.unflatten(vector))
    learned = learned._replace(learner=learner)
    state, metrics = on_policy.finish_iteration(options, state, learned, rollout, spec)
    return state, metrics | step_metrics | {"value_loss": float(report["value_loss"])}


def surrogate_at(
    options: TRPOOptions, network: Any, batch: Sequences, key: PRNGKeyArray
) -> tuple[Surrogate, FlatLayout]:
    vector, layout = flatten(network)
    (loss, old), gradient = _loss_and_gradient(layout, vector, batch)
    rows = len(batch.valid)
    kept = max(math.ceil(options.curvature_fraction * rows), _FEWEST_CURVATURE_ROWS)
    subset = minibatch_order(key, rows, rows, 1)[0, :kept]

    def curvature_product(direction: np.ndarray) -> np.ndarray:
        direction = direction.astype(vector.dtype)
        return np.asarray(_fisher_product(layout, vector, direction, batch, subset), np.float64)

    def loss_and_kl(candidate: np.ndarray) -> tuple[float, float]:
        loss, kl = _loss_and_kl(layout, candidate, batch, old)
        return float(loss), float(kl)

    gradient = np.asarray(gradient)
    return Surrogate(vector, float(loss), gradient, curvature_product, loss_and_kl), layout


def _fit_critic(
    options: TRPOOptions, critic: TrainState[Any], batch: Sequences, key: PRNGKeyArray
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


_loss_and_gradient = jax.jit(jax.value_and_grad(policy_loss, 1, has_aux=True), static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _loss_and_kl(
    layout: FlatLayout, vector: Float[AnyArray, " parameters"], batch: Sequences, old: Distribution
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    loss, current = policy_loss(layout, vector, batch)
    return loss, mean_kl(old, current, batch.rows())


@partial(jax.jit, static_argnums=0)
def _fisher_product(
    layout: FlatLayout,
    vector: Float[AnyArray, " parameters"],
    direction: Float[AnyArray, " parameters"],
    batch: Sequences,
    subset: Int[Array, " kept"],
) -> Float[Array, " parameters"]:
    """The Fisher matrix is the Hessian of the KL where the two policies are the same."""
    batch = jax.tree.map(lambda x: x[subset], batch)
    old = distributions(layout.unflatten(vector), batch)

    def kl(candidate: Float[AnyArray, " parameters"]) -> Float[Array, ""]:
        return mean_kl(old, distributions(layout.unflatten(candidate), batch), batch.rows())

    return jax.jvp(jax.grad(kl), (vector,), (direction,))[1]


@partial(jax.jit, static_argnums=0)
@partial(jax.value_and_grad, argnums=1)
def _critic_loss(
    layout: FlatLayout,
    vector: Float[AnyArray, " parameters"],
    batch: Sequences,
    weight_decay: Float[AnyArray, ""],
) -> Float[Array, ""]:
    return critic_loss(layout.unflatten(vector), batch, weight_decay)[0]
