"""The outer loss, its gradient and the curvature of its constraint, all through adaptation.

With θ′(θ) the adapted parameters and P = ∂θ′/∂θ, the meta-gradient is the mean over tasks of
Pᵀ∇J(θ′). The constraint is the KL *after* adaptation. Its Hessian is exactly the mean of PᵀFP,
with F the Fisher matrix at θ′, because the third derivative is multiplied by ∇KL = 0. Each inner
step contributes a factor I − αH to P, with H the Hessian of its loss.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.algorithms.meta.inner_loop import descend, inner_loss, scaled
from quickstudy.algorithms.rounds import Batch, ratios, reinforce
from quickstudy.core.types import Array
from quickstudy.nets.curvature import Fisher, Hessian
from quickstudy.nets.distributions import Distribution, kl_by_row, log_prob_by_row
from quickstudy.nets.policy import Policy
from quickstudy.ops.flat import FlatLayout
from quickstudy.ops.masked import masked_mean, spread_sample
from quickstudy.ops.surrogates import surrogate
from quickstudy.ops.task_groups import group_tasks, mean_over_tasks, per_task

_FEWEST_CURVATURE_ROWS = 128


class Trial(NamedTuple):
    """One task's data."""

    supports: tuple[Batch, ...]  # a round for each inner step
    gradients: tuple[Policy, ...]  # that those steps followed
    query: Batch
    credit: Array | None = None  # E-MAML: the advantage of having sampled these supports


class Learner(eqx.Module):
    """The meta-parameters as one vector: the policy, and Meta-SGD's rates."""

    vector: Array
    layout: FlatLayout = eqx.field(static=True)
    inner_lr: float = eqx.field(static=True)
    first_order: bool = eqx.field(static=True)

    def at(self, vector: Array) -> "Learner":
        return Learner(vector, self.layout, self.inner_lr, self.first_order)

    def policy_and_rates(self) -> tuple[Policy, Any]:
        policy, rates = self.layout.unflatten(self.vector)
        return policy, self.inner_lr if rates is None else rates

    def outer_loss(self, trial: Trial) -> tuple[Array, Distribution]:
        """Redo the inner steps, differentiably. Also gives the distributions on the query rows."""
        policy, rates = self.policy_and_rates()
        loss = jnp.zeros((), self.vector.dtype)
        for support in trial.supports:
            if trial.credit is not None:
                log_probs = log_prob_by_row(jax.vmap(policy)(support.obs), support.action)
                loss -= trial.credit * masked_mean(log_probs, support.valid)
            gradient = jax.grad(inner_loss)(policy, support)
            if self.first_order:
                gradient = jax.lax.stop_gradient(gradient)
            policy = descend(policy, rates, gradient)
        query = trial.query
        adapted = jax.vmap(policy)(query.obs)
        return loss + surrogate(ratios(adapted, query), query.advantage, query.valid), adapted


class MetaObjective:
    """The loss, KL and curvature around one learner, as means over the tasks."""

    def __init__(self, learner: Learner, trials: Trial, curvature_fraction: float) -> None:
        rows = trials.query.valid.shape[1]
        self._learner, self._groups = learner, group_tasks(trials, rows)
        losses, gradients, self._old = zip(*_loss_and_gradient(learner, self._groups), strict=True)
        self.loss = float(mean_over_tasks(losses))
        self.gradient = mean_over_tasks(gradients)

        kept = min(rows, max(math.ceil(curvature_fraction * rows), _FEWEST_CURVATURE_ROWS))
        if kept < rows:
            supports = tuple(_sample_rows(support, kept) for support in trials.supports)
            trials = trials._replace(supports=supports, query=_sample_rows(trials.query, kept))
        self._curvatures = _curvatures(learner, group_tasks(trials, kept))

    def curvature_product(self, vector: np.ndarray) -> np.ndarray:
        vector = vector.astype(self._learner.vector.dtype)
        return mean_over_tasks(_curvature_product((self._learner, vector), self._curvatures))

    def loss_and_kl(self, vector: np.ndarray) -> tuple[float, float]:
        """At other meta-parameters, which adapt anew on the stored rounds."""
        groups = list(zip(self._groups, self._old, strict=True))
        loss, kl = mean_over_tasks(_loss_and_kl(self._learner.at(vector), groups))
        return float(loss), float(kl)


@per_task
def _loss_and_gradient(learner: Learner, trial: Trial) -> tuple[Array, Array, Distribution]:
    def loss(vector: Array) -> tuple[Array, Distribution]:
        return learner.at(vector).outer_loss(trial)

    (value, adapted), gradient = jax.value_and_grad(loss, has_aux=True)(learner.vector)
    return value, gradient, adapted


@per_task
def _loss_and_kl(learner: Learner, task: tuple[Trial, Distribution]) -> Array:
    trial, old = task
    loss, adapted = learner.outer_loss(trial)
    kl = masked_mean(kl_by_row(old, adapted), trial.query.valid)
    return jnp.stack([loss, kl])


_Curvatures = tuple[list[tuple[Policy, Hessian | None]], Fisher]


@per_task
def _curvatures(learner: Learner, trial: Trial) -> _Curvatures:
    """The steps follow the stored gradients, so a sample of the rows still lands on the true θ′."""
    policy, rates = learner.policy_and_rates()
    steps: list[tuple[Policy, Hessian | None]] = []
    for support, gradient in zip(trial.supports, trial.gradients, strict=True):
        loss = partial(reinforce, batch=support)
        steps.append(
            (gradient, None if learner.first_order else Hessian.at(policy, support.obs, loss))
        )
        policy = descend(policy, rates, gradient)
    valid = trial.query.valid.astype(learner.vector.dtype)
    return steps, Fisher.at(policy, trial.query.obs, valid / valid.sum())


@per_task
def _curvature_product(shared: tuple[Learner, Array], curvatures: _Curvatures) -> Array:
    (learner, vector), (steps, fisher) = shared, curvatures
    _, rates = learner.policy_and_rates()
    change, rate_change = learner.layout.unflatten(vector)
    for gradient, hessian in steps:  # P
        if hessian is not None:
            change = descend(change, rates, hessian.times(change))
        if rate_change is not None:
            change = descend(change, rate_change, gradient)

    pulled = fisher.times(change)

    pulled_rates = jax.tree.map(jnp.zeros_like, rate_change)
    for gradient, hessian in reversed(steps):  # Pᵀ
        if pulled_rates is not None:
            pulled_rates = descend(pulled_rates, pulled, gradient)
        if hessian is not None:
            pulled = descend(pulled, 1, hessian.times(scaled(rates, pulled)))
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((pulled, pulled_rates))])


def _sample_rows(batch: Batch, count: int) -> Batch:
    rows, valid = spread_sample(batch.valid, count)
    tasks = np.arange(len(rows))[:, None]
    return Batch(*(field[tasks, rows] for field in batch))._replace(valid=valid)
