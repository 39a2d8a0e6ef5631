"""Fisher-vector products for TRPO, where the KL is measured after some gradient steps.

With θ′(θ) the adapted parameters and P = ∂θ′/∂θ, the KL's Hessian in θ is exactly the mean over
tasks of PᵀFP, with F the Fisher matrix at θ′: the third derivative is multiplied by ∇KL = 0. Each
step θ − α⊙g gives P a factor I − αH, with H the Hessian of its loss, and moves θ′ by −g for each
unit of a learned α.

Conjugate gradient spends nearly all of a MAML iteration on these products. Automatic
differentiation gives the same ones (the tests check that), but written out by layers they need a
quarter fewer large matrix products, in layouts that a CPU is fast at.

For layer l with input h, output z = hW + b and δ = ∂loss/∂z, a change (V, c) of the parameters is
pushed forward as dz = dh W + h V + c, and a derivative is pulled back the usual way. The Hessian
adds two terms to that (Pearlmutter 1994): the activation's curvature, δ⊙(f″/f′)⊙dz, and the
product of two changes, ⟨δ, dh V⟩.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from quickstudy.learning.arrays import FlatLayout, flatten, spread_sample
from quickstudy.learning.distributions import Distribution, kl_by_row
from quickstudy.learning.policy import Policy
from quickstudy.methods.meta.rounds import Round
from quickstudy.methods.policy_gradient import Batch, reinforce
from quickstudy.methods.task_groups import group_tasks, join_tasks, map_groups, task_mean

# With inputs this few, the second layer's ⟨δ, dh V⟩ is summed over the rows once, in advance.
_NARROW_INPUT = 16
_FEWEST_ROWS = 128  # on which a task's curvature is estimated

Loss = Callable[[Distribution], Float[Array, ""]]
Head = tuple[Float[Array, "rows outputs"], Any]  # the network's outputs, and `log_std`


class _Pass(NamedTuple):
    """A forward pass over rows."""

    policy: Policy
    inputs: list[Float[Array, "rows _width"]]  # of each layer
    inputs_t: list[Float[Array, "_width rows"]]  # all but the last, for faster sums over rows
    outputs: Float[Array, "rows outputs"]
    masks: Float[Array, "rows flags"] | None  # of the allowed actions

    def distributions(
        self, outputs: Float[Array, "rows outputs"], log_std: Float[Array, " action"] | None
    ) -> Distribution:
        return jax.vmap(self.policy.distribution, (0, None, 0))(outputs, log_std, self.masks)

    def head_gradient(self, loss: Loss, head: Head) -> Head:
        return jax.grad(lambda head: loss(self.distributions(*head)))(head)

    def head_hessian_times(self, loss: Loss, change: Head) -> Head:
        head = (self.outputs, self.policy.log_std)
        return jax.jvp(partial(self.head_gradient, loss), (head,), (change,))[1]

    def slope(self, layer: int) -> Float[Array, "rows _width"]:
        """The derivative of the activation that gives this layer's input."""
        return self.policy.network.slope_at(self.inputs[layer])

    def push(self, change: Policy) -> list[Float[Array, "rows _width"]]:
        """dz of every layer."""
        dz: list[Array] = []
        for layer, weight in enumerate(self.policy.network.weights):
            direct = self.inputs[layer] @ change.network.weights[layer]
            direct += change.network.biases[layer][None]
            dz.append(direct + (dz[-1] * self.slope(layer)) @ weight if layer else direct)
        return dz

    def pull(
        self, error: Float[Array, "rows outputs"], extra: Callable[[int], Any] = lambda layer: 0
    ) -> tuple[list[Array], list[Array]]:
        """The weights' and biases' gradients. `extra(l)` joins the error at layer l's output."""
        weights: list[Array] = []
        biases: list[Array] = []
        for layer, weight in reversed(list(enumerate(self.policy.network.weights))):
            if layer < len(self.inputs_t):
                weights.insert(0, self.inputs_t[layer] @ error)
            else:
                weights.insert(0, _sum_over_rows(self.inputs[layer], error))
            biases.insert(0, error.sum(axis=0))
            if layer:
                error = (error @ weight.T) * self.slope(layer) + extra(layer - 1)
        return weights, biases


class Hessian(NamedTuple):
    """The Hessian of `loss` of the policy's distributions on the rows `obs`."""

    forward: _Pass
    loss: Loss  # a `Partial`, if this is to leave a compiled call
    bends: list[Float[Array, "rows _width"]]  # δ⊙(f″/f′) of each hidden layer
    deltas: dict[int, Float[Array, "rows _width"]]  # where ⟨δ, dh V⟩ is summed anew for each vector
    coupling: Float[Array, "inputs+1 first_width second_width"] | None

    @classmethod
    def at(cls, policy: Policy, obs: Float[Array, "rows inputs"], loss: Loss) -> "Hessian":
        forward = _forward(policy, obs)
        deltas = [forward.head_gradient(loss, (forward.outputs, policy.log_std))[0]]
        for layer, weight in reversed(list(enumerate(policy.network.weights))[1:]):
            deltas.insert(0, (deltas[0] @ weight.T) * forward.slope(layer))

        network, hidden = policy.network, zip(deltas[:-1], forward.inputs[1:], strict=True)
        bends = [delta * network.bend_at(h) for delta, h in hidden]
        by_rows, coupling = dict(list(enumerate(deltas))[1:]), None
        features = forward.inputs[0]
        if len(deltas) > 2 and features.shape[1] <= _NARROW_INPUT:
            with_bias = jnp.pad(features.T, ((0, 1), (0, 0)), constant_values=1)
            slopes = network.slope_at(forward.inputs_t[1])
            coupling = (with_bias[:, None] * slopes[None]) @ by_rows.pop(1)
        return cls(forward, loss, bends, by_rows, coupling)

    def times(self, change: Policy) -> Policy:
        forward, changed = self.forward, change.network.weights
        dz = forward.push(change)
        error, log_std = forward.head_hessian_times(self.loss, (dz[-1], change.log_std))

        def second_order(layer: int) -> Float[Array, "rows _width"]:
            term = self.bends[layer] * dz[layer]
            if layer + 1 in self.deltas:
                term += (self.deltas[layer + 1] @ changed[layer + 1].T) * forward.slope(layer + 1)
            return term

        weights, biases = forward.pull(error, second_order)
        for layer, delta in self.deltas.items():
            weights[layer] += _sum_over_rows(dz[layer - 1] * forward.slope(layer), delta)
        if self.coupling is not None:
            first = jnp.concatenate([changed[0], change.network.biases[0][None]])
            weights[1] += jnp.sum(self.coupling * first[:, :, None], axis=0)
            pulled = jnp.sum(self.coupling * changed[1][None], axis=2)
            weights[0], biases[0] = weights[0] + pulled[:-1], biases[0] + pulled[-1]
        return _like(change, weights, biases, log_std)


class Fisher(NamedTuple):
    """The Hessian of the KL from the policy, summed over the rows `obs` with `row_weights`."""

    forward: _Pass
    row_weights: Float[Array, " rows"]

    @classmethod
    def at(
        cls, policy: Policy, obs: Float[Array, "rows inputs"], row_weights: Float[Array, " rows"]
    ) -> "Fisher":
        return cls(_forward(policy, obs), row_weights)

    def times(self, change: Policy) -> Policy:
        forward = self.forward
        here = forward.distributions(forward.outputs, forward.policy.log_std)

        def kl(other: Distribution) -> Array:
            return jnp.sum(self.row_weights * kl_by_row(here, other))

        # The KL's gradient is zero here, so the network's own curvature drops out.
        error, log_std = forward.head_hessian_times(kl, (forward.push(change)[-1], change.log_std))
        return _like(change, *forward.pull(error), log_std)


def _forward(policy: Policy, obs: Float[Array, "rows inputs"]) -> _Pass:
    features, masks = policy.split(obs)
    *inputs, outputs = jax.vmap(policy.network.activations)(features)
    return _Pass(policy, inputs, [each.T for each in inputs[:-1]], outputs, masks)


def _sum_over_rows(
    inputs: Float[Array, "rows inputs"], errors: Float[Array, "rows outputs"]
) -> Float[Array, "inputs outputs"]:
    """inputsᵀ errors. With few outputs this order is several times faster; the barrier keeps it."""
    return jax.lax.optimization_barrier(errors.T @ inputs).T


def _like(policy: Policy, weights: list[Array], biases: list[Array], log_std: Any) -> Policy:
    return jax.tree.unflatten(
        jax.tree.structure(policy), jax.tree.leaves((weights, biases, log_std))
    )


def fisher_vector_product(
    rounds: list[Round], rates: float | Policy, first_order: bool, fraction: float
) -> Callable[[np.ndarray], np.ndarray]:
    """v ↦ mean PᵀFP v, estimated on a `fraction` of the rows.

    `rounds` are a support for each REINFORCE step, then the query. A vector holds the policy's
    parameters, and then the `rates` if those are learned, and so a `Policy` too.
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
    """The factors of one task's PᵀFP."""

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
