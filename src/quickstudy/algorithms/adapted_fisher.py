"""Fisher-vector products for TRPO, where the KL is measured after some gradient steps.

With θ′(θ) the adapted parameters and P = ∂θ′/∂θ, the KL's Hessian in θ is exactly the mean over
tasks of PᵀFP, with F the Fisher matrix at θ′: the third derivative is multiplied by ∇KL = 0. Each
step θ − α⊙g gives P a factor I − αH, with H the Hessian of its loss, and moves θ′ by −g for each
unit of a learned α.

Differentiating the KL twice gives the same products. This is here for speed alone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from quickstudy.algorithms.rounds import Batch, Round, reinforce
from quickstudy.nets.curvature import Fisher, Hessian
from quickstudy.nets.policy import Policy
from quickstudy.ops.flat import FlatLayout, flatten
from quickstudy.ops.masked import spread_sample
from quickstudy.ops.task_groups import group_tasks, join_tasks, map_groups, task_mean

_FEWEST_ROWS = 128


def fisher_vector_product(
    rounds: list[Round], rates: float | Policy, first_order: bool, fraction: float
) -> Callable[[np.ndarray], np.ndarray]:
    """v ↦ mean PᵀFP v, estimated on a `fraction` of the rows.

    `rounds` are a support for each REINFORCE step, then the query. A vector holds the policy's
    parameters, and then the `rates` if they are learned, which is if they are shaped like it.
    """
    rows = rounds[0].batch.rows
    kept = min(rows, max(math.ceil(fraction * rows), _FEWEST_ROWS))
    # The policies and gradients came from all rows, so a sample is still taken at the true θ′.
    tasks = [(each.policy, _sample_rows(each.batch, kept), each.gradient) for each in rounds]

    policy = jax.tree.map(lambda x: x[0], rounds[0].policy)
    parameters, layout = flatten((policy, rates if isinstance(rates, Policy) else None))
    steps = _Steps(rates, layout, first_order)
    factors = map_groups(_factors, (steps,), group_tasks((tasks,), kept))
    return lambda vector: task_mean(
        join_tasks(map_groups(_product, (steps, vector.astype(parameters.dtype)), factors))
    )


class _Steps(eqx.Module):
    """What all tasks share."""

    rates: float | Policy
    layout: FlatLayout = eqx.field(static=True)
    first_order: bool = eqx.field(static=True)


class _Factors(NamedTuple):
    """Of one task's PᵀFP."""

    steps: list[tuple[Policy, Hessian | None]]  # g and H; a first-order step has no H
    fisher: Fisher


def _factors(shared: _Steps, rounds: list[tuple[Policy, Batch, Policy]]) -> _Factors:
    *supports, (adapted, query, _) = rounds
    steps = []
    for policy, support, gradient in supports:
        loss = jax.tree_util.Partial(reinforce, batch=support)
        hessian = None if shared.first_order else Hessian.at(policy, support.obs, loss)
        steps.append((gradient, hessian))
    valid = query.valid.astype(query.advantage.dtype)
    return _Factors(steps, Fisher.at(adapted, query.obs, valid / valid.sum()))


def _product(
    steps: _Steps,
    vector: Float[Array, " parameters"],
    along: list[tuple[Policy, Hessian | None]],
    fisher: Fisher,
) -> Float[Array, " parameters"]:
    change, rate_change = steps.layout.unflatten(vector)
    rates = jax.tree.broadcast(steps.rates, change)
    for gradient, hessian in along:  # P
        if hessian is not None:
            change = _minus(change, _times(rates, hessian.times(change)))
        if rate_change is not None:
            change = _minus(change, _times(rate_change, gradient))

    pulled = fisher.times(change)

    pulled_rates = jax.tree.map(jnp.zeros_like, rate_change)
    for gradient, hessian in reversed(along):  # Pᵀ
        if pulled_rates is not None:
            pulled_rates = _minus(pulled_rates, _times(pulled, gradient))
        if hessian is not None:
            pulled = _minus(pulled, hessian.times(_times(rates, pulled)))
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((pulled, pulled_rates))])


_minus, _times = partial(jax.tree.map, jnp.subtract), partial(jax.tree.map, jnp.multiply)


def _sample_rows(batch: Batch, count: int) -> Batch:
    if count == batch.rows:
        return batch
    rows, valid = spread_sample(batch.valid, count)
    tasks = np.arange(len(rows))[:, None]
    return Batch(*(field[tasks, rows] for field in batch))._replace(valid=valid)
