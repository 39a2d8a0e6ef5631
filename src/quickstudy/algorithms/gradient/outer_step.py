"""The TRPO step through adaptation, which MAML and Meta-SGD share.

With θ′(θ) the adapted parameters and P = ∂θ′/∂θ, the meta-gradient is the mean over tasks of
Pᵀ∇J(θ′). The constraint is the KL *after* adaptation. Its Hessian is exactly the mean of PᵀFP,
with F the Fisher matrix at θ′, because the third derivative is multiplied by ∇KL = 0.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.algorithms.gradient.inner_loop import (
    Batch,
    InnerOptions,
    Round,
    State,
    descend,
    inner_loss,
)
from quickstudy.core.options import option
from quickstudy.core.types import Array, Metrics
from quickstudy.nets.policy import Distribution, Policy
from quickstudy.ops.flat import FlatLayout, flatten
from quickstudy.ops.masked import masked_mean, spread_sample
from quickstudy.ops.task_groups import group_tasks, mean_over_tasks, per_task
from quickstudy.ops.trust_region import trust_region_step

_FEWEST_CURVATURE_ROWS = 128


@dataclass(frozen=True, kw_only=True)
class OuterOptions(InnerOptions):
    first_order: bool = option(False, "treat the inner gradient as a constant")
    max_kl: float = option(0.01, "trust region, on the adapted policies", above=0)
    cg_steps: int = option(10, "conjugate-gradient steps", at_least=1, at_most=1000)
    cg_damping: float = option(1e-5, "added to the curvature's diagonal", at_least=0)
    curvature_fraction: float = option(
        0.1, "share of the steps on which the curvature is estimated", above=0, at_most=1
    )


class Trial(NamedTuple):
    """One task's data."""

    supports: tuple[Batch, ...]  # a round for each inner step
    query: Batch
    gradients: tuple[Policy, ...] | None = None  # of the whole rounds, where these are samples


class Learner(eqx.Module):
    """The meta-parameters as one vector: the policy, and Meta-SGD's rates."""

    vector: Array
    layout: FlatLayout = eqx.field(static=True)
    inner_lr: float = eqx.field(static=True)
    first_order: bool = eqx.field(static=True)

    def at(self, vector: Array) -> "Learner":
        return Learner(vector, self.layout, self.inner_lr, self.first_order)

    def after_adapting(self, trial: Trial) -> Distribution:
        """Redo the inner steps, differentiably, and give the distributions on the query rows."""
        policy, rates = self.layout.unflatten(self.vector)
        for step, support in enumerate(trial.supports):
            gradient = jax.grad(inner_loss)(policy, support)
            if trial.gradients is not None:
                # Keep the sample's derivative, but land where the whole round did.
                gradient = jax.tree.map(_with_value, gradient, trial.gradients[step])
            if self.first_order:
                gradient = jax.lax.stop_gradient(gradient)
            policy = descend(policy, self.inner_lr if rates is None else rates, gradient)
        return jax.vmap(policy)(trial.query.obs)


class MetaObjective:
    """The loss, KL and curvature around one learner, as means over the tasks."""

    def __init__(self, learner: Learner, trials: Trial, curvature_fraction: float) -> None:
        rows = trials.query.valid.shape[1]
        self._learner = learner
        self._groups = group_tasks(trials._replace(gradients=None), rows)
        losses, gradients, self._old = zip(*_loss_and_gradient(learner, self._groups), strict=True)
        self.loss = float(mean_over_tasks(losses))
        self.gradient = mean_over_tasks(gradients)

        kept = min(rows, max(math.ceil(curvature_fraction * rows), _FEWEST_CURVATURE_ROWS))
        if kept < rows:
            supports = tuple(_sample_rows(support, kept) for support in trials.supports)
            trials = Trial(supports, _sample_rows(trials.query, kept), trials.gradients)
        self._linearized = _linearize(learner, group_tasks(trials, kept))

    def curvature_product(self, vector: np.ndarray) -> np.ndarray:
        vector = vector.astype(self._learner.vector.dtype)
        return mean_over_tasks(_curvature_product(vector, self._linearized))

    def loss_and_kl(self, vector: np.ndarray) -> tuple[float, float]:
        """At other meta-parameters, which adapt anew on the stored rounds."""
        groups = list(zip(self._groups, self._old, strict=True))
        loss, kl = mean_over_tasks(_loss_and_kl(self._learner.at(vector), groups))
        return float(loss), float(kl)


def outer_step(options: OuterOptions, state: State, rounds: list[Round]) -> tuple[State, Metrics]:
    *supports, query = rounds
    trials = Trial(
        tuple(support.batch for support in supports),
        query.batch,
        tuple(support.gradient for support in supports if support.gradient is not None),
    )
    vector, layout = flatten((state.policy, state.rates))
    learner = Learner(vector, layout, options.inner_lr, options.first_order)
    objective = MetaObjective(learner, trials, options.curvature_fraction)
    step = trust_region_step(
        vector,
        objective.loss,
        objective.gradient,
        objective.curvature_product,
        objective.loss_and_kl,
        max_kl=options.max_kl,
        cg_steps=options.cg_steps,
        damping=options.cg_damping,
    )
    policy, rates = layout.unflatten(step.parameters)
    metrics = {"kl": step.kl, "step_fraction": step.fraction}
    return state._replace(policy=policy.with_std_floor(), rates=rates), metrics


def _surrogate(adapted: Distribution, query: Batch) -> Array:
    log_probs = jax.vmap(lambda each, action: each.log_prob(action))(adapted, query.action)
    log_ratios = jnp.where(query.valid, log_probs - query.log_prob, 0)
    return -masked_mean(jnp.exp(log_ratios) * query.advantage, query.valid)


@per_task
def _loss_and_gradient(learner: Learner, trial: Trial) -> tuple[Array, Array, Distribution]:
    def loss(vector: Array) -> tuple[Array, Distribution]:
        adapted = learner.at(vector).after_adapting(trial)
        return _surrogate(adapted, trial.query), adapted

    (value, adapted), gradient = jax.value_and_grad(loss, has_aux=True)(learner.vector)
    return value, gradient, adapted


@per_task
def _loss_and_kl(learner: Learner, task: tuple[Trial, Distribution]) -> Array:
    trial, old = task
    adapted = learner.after_adapting(trial)
    kl = masked_mean(jax.vmap(lambda old, new: old.kl(new))(old, adapted), trial.query.valid)
    return jnp.stack([_surrogate(adapted, trial.query), kl])


@per_task
def _linearize(learner: Learner, trial: Trial) -> tuple[Any, Distribution, Array]:
    """Done once, so that a conjugate-gradient step repeats no forward pass."""
    adapted, jacobian = jax.linearize(
        lambda vector: learner.at(vector).after_adapting(trial), learner.vector
    )
    valid = trial.query.valid.astype(learner.vector.dtype)
    return jacobian, adapted, valid / valid.sum()


@per_task
def _curvature_product(vector: Array, task: tuple[Any, Distribution, Array]) -> Array:
    jacobian, adapted, weights = task

    def weighted_fisher(each: Any, change: Any, weight: Array) -> Any:
        return jax.tree.map(lambda x: weight * x, each.fisher_product(change))

    pulled = jax.vmap(weighted_fisher)(adapted, jacobian(vector), weights)
    return jax.linear_transpose(jacobian, vector)(pulled)[0]


def _with_value(differentiable: Array, value: Array) -> Array:
    return value + (differentiable - jax.lax.stop_gradient(differentiable))


def _sample_rows(batch: Batch, count: int) -> Batch:
    rows, valid = spread_sample(batch.valid, count)
    tasks = np.arange(len(rows))[:, None]
    return Batch(*(field[tasks, rows] for field in batch))._replace(valid=valid)
