"""A policy and its critic, and the sequences that both learn from.

They share no layers, so neither loss needs weighing against the other and both can be fitted at
once. The critic works in standardized units, so the scale of the rewards changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.options import option
from quickstudy.core.spaces import flat_dtype
from quickstudy.core.types import AnyArray, Spec
from quickstudy.learning.arrays import as_rows, masked_mean, standardize, unroll
from quickstudy.learning.distributions import Distribution
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import ValueHead, layer_sizes
from quickstudy.learning.updates import TrainState, descend
from quickstudy.methods.options import PolicyOptions, PolicyShape, make_policy
from quickstudy.methods.policy_gradient import Batch

_FLOAT32_RESOLUTION = 1e-6


@dataclass(frozen=True, kw_only=True)
class AdamOptions(PolicyOptions):
    """The optimizer's options in A2C, PPO and RL²."""

    learning_rate: float = option(1e-3, "Adam's, at the start", above=0)
    entropy_weight: float = option(0.0, "bonus for random actions, at the start", at_least=0)
    max_grad_norm: float = option(0.5, "a longer gradient is scaled down to this", above=0)
    anneal_iterations: int = option(
        500, "iterations over which the rate and the bonus fall to a twentieth", at_least=1
    )


class Learner(NamedTuple):
    policy: TrainState[Any]  # each a Network or a TrialNetwork
    critic: TrainState[Any]
    returns: Normalizer  # the critic predicts returns that are standardized by these

    @classmethod
    def new(
        cls, options: PolicyShape, spec: Spec, make_network: Callable[..., Any], key: PRNGKeyArray
    ) -> "Learner":
        """`make_network(make_head, key=...)` puts a network under a head."""

        def policy_head(inputs: int, key: PRNGKeyArray) -> Any:
            # With a last layer of zeros the first policy ignores its inputs. So they can be
            # normalized afterwards, by the statistics of the batch that it sampled.
            return make_policy(options, spec, key, inputs, scale=0)

        def critic_head(inputs: int, key: PRNGKeyArray) -> Any:
            return ValueHead(inputs, options.hidden_sizes, options.activation, key=key)

        pairs = zip((policy_head, critic_head), jax.random.split(key), strict=True)
        policy, critic = (TrainState.of(make_network(head, key=key)) for head, key in pairs)
        return cls(policy, critic, Normalizer.empty(1))

    def in_reward_units(self, values: Float[AnyArray, " rows"]) -> Float[AnyArray, " rows"]:
        return self.returns.mean[0] + self.returns.std()[0] * values

    def with_policy(self, network: Any) -> "Learner":
        return self._replace(policy=self.policy._replace(parameters=with_std_floor(network)))


def with_std_floor(network: Any) -> Any:
    if network.head.log_std is None:
        return network
    return eqx.tree_at(lambda each: each.head, network, network.head.with_std_floor())


class Sequences(NamedTuple):
    """N sequences of T rows."""

    inputs: Any  # as the networks' `step` takes them
    policy_hidden: Float[AnyArray, "N memory"] | None  # before each sequence's first row
    critic_hidden: Float[AnyArray, "N memory"] | None
    action: Shaped[AnyArray, "N T action"]
    log_prob: Float[AnyArray, "N T"]  # when it was sampled
    valid: Bool[AnyArray, "N T"]
    advantage: Float[AnyArray, "N T"]
    target: Float[AnyArray, "N T"]  # of the critic

    def rows(self) -> Batch:
        """As [N × T], the shape that a network's outputs have."""
        return as_rows(Batch(None, self.action, self.log_prob, self.advantage, self.valid))


def in_standard_units(
    learner: Learner, batch: Sequences, *, centred: bool = True
) -> tuple[Learner, Sequences]:
    """Update the statistics of the returns, and standardize the critic's targets by them.

    Advantages are standardized over the whole batch or, if not `centred`, only rescaled.
    """
    returns = learner.returns.updated(batch.target, batch.valid)
    advantage, target = _rescaled(returns, batch.advantage, batch.target, batch.valid, centred)
    return learner._replace(returns=returns), batch._replace(advantage=advantage, target=target)


def distributions(policy: Any, batch: Sequences) -> Distribution:
    return unroll(policy.step, batch.policy_hidden, batch.inputs)[1]


def critic_loss(
    critic: Any, batch: Sequences, weight_decay: Float[AnyArray, ""] | None = None
) -> tuple[Float[Array, ""], Any]:
    values = unroll(critic.step, batch.critic_hidden, batch.inputs)[1]
    loss = error = masked_mean((values - batch.target.ravel()) ** 2, batch.valid.ravel())
    if weight_decay is not None:
        loss += weight_decay * sum(jnp.sum(x**2) for x in jax.tree.leaves(critic) if x.ndim > 1)
    return loss, {"value_loss": error}


@jax.jit
def fit_critic(
    critic: TrainState[Any],
    batch: Sequences,
    order: Int[AnyArray, "steps minibatch"],
    rate: Float[AnyArray, ""],
    max_grad_norm: Float[AnyArray, ""],
    weight_decay: Float[AnyArray, ""] | None = None,
) -> tuple[TrainState[Any], dict[str, Array]]:
    loss = partial(critic_loss, weight_decay=weight_decay)
    return descend(loss, critic, batch, order, rate, max_grad_norm)


def memory_bytes(
    options: PolicyShape, spec: Spec, rows: int, memory_size: int = 0, copies: int = 6
) -> int:
    """For a batch of `rows`, with the activations of a pass over all of them. `copies` of the raw
    observations are alive at the peak, as benchmarks/memory.py measures it."""
    obs_size, *widths = layer_sizes(spec, options.hidden_sizes)
    stored = copies * obs_size * np.dtype(flat_dtype(spec.observation)).itemsize
    sizes = [obs_size + memory_size, *widths]
    parameters = sum(a * b for a, b in pairwise(sizes)) + 3 * memory_size * sizes[0]
    return rows * (stored + 8 * obs_size + 16 * (sum(widths) + memory_size + 8)) + 64 * parameters


@partial(jax.jit, static_argnums=4)
def _rescaled(
    returns: Normalizer,
    advantage: Float[AnyArray, "N T"],
    target: Float[AnyArray, "N T"],
    valid: Bool[AnyArray, "N T"],
    centred: bool,
) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
    mean, std = returns.mean[0], returns.std()[0]
    noise_floor = _FLOAT32_RESOLUTION * masked_mean(jnp.abs(target), valid)
    advantage = standardize(advantage, valid, noise_floor) if centred else advantage / std
    return advantage, (target - mean) / std
