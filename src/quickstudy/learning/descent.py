"""Adam with a clipped gradient, over minibatches, and the schedule of its rate."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.types import AnyArray
from quickstudy.learning.arrays import host_rng

Parameters = TypeVar("Parameters")

_LOWEST_SHARE = 0.05
# Adam's β₂. The usual 0.999 averages squared gradients over about 1,000 steps, which is longer
# than some whole runs, and in RL their size drifts as the policy changes. This takes about 100.
_BETA_2 = 0.99


class TrainState(NamedTuple, Generic[Parameters]):
    """Parameters with Adam's state for them."""

    parameters: Parameters
    adam: Any

    @staticmethod
    def of(parameters: Parameters) -> "TrainState[Parameters]":
        shapes = jax.eval_shape(_optimizer(math.inf).init, parameters)
        return TrainState(parameters, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    @property
    def steps(self) -> Int[AnyArray, ""]:
        return self.adam[-1].count

    def stepped(
        self,
        gradient: Parameters,
        rate: Float[AnyArray, ""],
        max_grad_norm: Float[AnyArray, ""] = math.inf,
    ) -> "TrainState[Parameters]":
        direction, adam = _optimizer(max_grad_norm).update(gradient, self.adam)
        return TrainState(jax.tree.map(lambda x, d: x - rate * d, self.parameters, direction), adam)


adam_step = jax.jit(TrainState.stepped)


def _optimizer(max_grad_norm: Float[AnyArray, ""]) -> Any:
    import optax  # slow to load, and every run imports this module

    # As one vector, an update is a few operations and not a few for each array.
    unclipped = max_grad_norm is math.inf
    clipped = optax.identity() if unclipped else optax.clip_by_global_norm(max_grad_norm)
    return optax.flatten(optax.chain(clipped, optax.scale_by_adam(b2=_BETA_2)))


def annealed(iteration: Int[AnyArray, ""], length: int) -> float:
    """The share of its first value that a schedule has left. The floor lets a run be extended."""
    return max(1 - int(iteration) / length, _LOWEST_SHARE)


def minibatch_order(key: PRNGKeyArray, items: int, size: int, epochs: int) -> np.ndarray:
    """Indices [steps, about `size`]. The few items left over differ from epoch to epoch."""
    rng = host_rng(key)
    count = max(items // size, 1)
    shuffled = rng.permuted(np.tile(np.arange(items, dtype=np.int32), (epochs, 1)), axis=1)
    return shuffled[:, : items - items % count].reshape(epochs * count, -1)


def descend(
    loss: Callable[[Parameters, Any], tuple[Float[Array, ""], dict[str, Array]]],
    train_state: TrainState[Parameters],
    batch: Any,
    order: Int[AnyArray, "steps minibatch"],
    rate: Float[AnyArray, ""],
    max_grad_norm: Float[AnyArray, ""],
) -> tuple[TrainState[Parameters], dict[str, Array]]:
    """One step on each minibatch of `order`. Also gives the means of what `loss` reports."""

    def step(train_state: TrainState[Parameters], indices: Int[AnyArray, " minibatch"]) -> Any:
        minibatch = jax.tree.map(lambda x: x[indices], batch)
        gradient, report = jax.grad(loss, has_aux=True)(train_state.parameters, minibatch)
        return train_state.stepped(gradient, rate, max_grad_norm), report

    train_state, reports = jax.lax.scan(step, train_state, order)
    return train_state, {name: values.mean() for name, values in reports.items()}
