"""A feed-forward stochastic policy for any supported action space."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.masks import Span, flag_span
from quickstudy.core.spaces import Box, without_mask
from quickstudy.core.types import Metrics, Spec
from quickstudy.nets.distributions import Categorical, Distribution, Gaussian, mask_grid
from quickstudy.nets.mlp import MLP, Activation
from quickstudy.nets.normalizer import Normalizer


def layer_sizes(spec: Spec, hidden_sizes: Sequence[int]) -> tuple[int, ...]:
    action = spec.action
    outputs = action.size if isinstance(action, Box) else len(action.counts) * max(action.counts)
    return without_mask(spec.observation).size, *hidden_sizes, outputs


def observed(
    normalizer: Normalizer, obs: Float[Array, "*batch obs"]
) -> Float[Array, "*batch features"]:
    """Flat observations, less a mask that came apart from them."""
    return obs[..., : len(normalizer.mean)]


def policy_inputs(
    normalizer: Normalizer, obs: Float[Array, "*batch obs"], mask_span: Span | None
) -> Float[Array, "*batch inputs"]:
    """What a policy is called on: normalized observations, and then any mask as it was given."""
    inputs = normalizer(observed(normalizer, obs))
    if mask_span is None:
        return inputs
    return jnp.concatenate([inputs, obs[..., slice(*mask_span)]], axis=-1)


class Policy(eqx.Module):
    """Gaussian with a state-independent spread for a Box, and otherwise categorical."""

    network: MLP
    log_std: Float[Array, " action"] | None
    counts: tuple[int, ...] | None = eqx.field(static=True)
    min_log_std: float = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)  # in the flat observation

    def __init__(
        self,
        spec: Spec,
        hidden_sizes: Sequence[int],
        activation: Activation,
        *,
        initial_std: float = 1.0,
        min_std: float = 1e-6,
        inputs: int | None = None,
        output_scale: float = 0.1,
        key: PRNGKeyArray,
    ) -> None:
        """`inputs` is the width of what it is given, if that is not the observation."""
        observation_size, *sizes = layer_sizes(spec, hidden_sizes)
        sizes = [inputs or observation_size, *sizes]
        self.network = MLP(sizes, activation, output_scale=output_scale, key=key)
        self.min_log_std = math.log(min_std)
        self.mask_span = flag_span(spec.observation, spec.action)
        if isinstance(spec.action, Box):
            self.counts = None
            self.log_std = jax.device_put(np.full(spec.action.size, math.log(initial_std), "f4"))
        else:
            self.counts, self.log_std = spec.action.counts, None

    def __call__(self, inputs: Float[Array, " inputs"]) -> Distribution:
        features, mask = self.split(inputs)
        return self.from_outputs(self.network(features), mask)

    def split(
        self, inputs: Float[Array, "*batch inputs"]
    ) -> tuple[Float[Array, "*batch features"], Float[Array, "*batch flags"] | None]:
        """`policy_inputs`, as the network's part and the mask."""
        if self.mask_span is None:
            return inputs, None
        flags = self.mask_span[1] - self.mask_span[0]
        return inputs[..., :-flags], inputs[..., -flags:]

    def from_outputs(
        self, outputs: Float[Array, " outputs"], mask: Float[Array, " flags"] | None = None
    ) -> Distribution:
        return self.distribution(outputs, self.log_std, mask)

    def distribution(
        self,
        outputs: Float[Array, " outputs"],
        log_std: Float[Array, " action"] | None,
        mask: Float[Array, " flags"] | None = None,
    ) -> Distribution:
        if log_std is not None:
            # Not `maximum`, which halves the gradient of a parameter that sits on the floor.
            return Gaussian(
                outputs, jnp.where(log_std >= self.min_log_std, log_std, self.min_log_std)
            )
        assert self.counts is not None
        found = Categorical.from_logits(outputs, self.counts)
        if mask is None or self.mask_span is None:
            return found
        return found.masked(mask_grid(mask, self.counts))

    def std_metrics(self) -> Metrics:
        if self.log_std is None:
            return {}
        return {"action_std": float(np.exp(np.asarray(self.log_std)).mean())}

    def with_std_floor(self) -> "Policy":
        """The same policy with its spread parameter kept on the floor, where it can still rise."""
        if self.log_std is None:
            return self
        floored = np.maximum(np.asarray(self.log_std), np.float32(self.min_log_std))
        return eqx.tree_at(lambda policy: policy.log_std, self, floored)
