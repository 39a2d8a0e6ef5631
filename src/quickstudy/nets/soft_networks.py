"""SAC's policy and critic, in one form for continuous and for discrete actions."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.spaces import ActionSpace, Box
from quickstudy.nets.distributions import Categorical, SquashedGaussian, mask_grid
from quickstudy.nets.features import action_feature_size
from quickstudy.nets.mlp import MLP

_DISCRETE_ENTROPY = 0.3  # as a share of the most that the allowed choices can have


class SoftPolicy(eqx.Module):
    mlp: MLP
    space: ActionSpace = eqx.field(static=True)

    def __init__(
        self, inputs: int, sizes: Sequence[int], space: ActionSpace, *, key: PRNGKeyArray
    ) -> None:
        outputs = (
            2 * space.size if isinstance(space, Box) else len(space.counts) * max(space.counts)
        )
        self.mlp = MLP([inputs, *sizes, outputs], "relu", output_scale=0.1, key=key)
        self.space = space

    def __call__(
        self, inputs: Float[Array, " inputs"], mask: Float[Array, " flags"] | None
    ) -> SquashedGaussian | Categorical:
        if isinstance(self.space, Box):
            return SquashedGaussian.of(self.mlp(inputs))
        found = Categorical.from_logits(self.mlp(inputs), self.space.counts)
        return found if mask is None else found.masked(mask_grid(mask, self.space.counts))

    def drawn(
        self,
        inputs: Float[Array, " inputs"],
        mask: Float[Array, " flags"] | None,
        noise: Float[Array, " action"],
        edge_cost: Float[Array, ""] | float = 1.0,
    ) -> tuple[Float[Array, " action"], Float[Array, ""], Float[Array, " action"]]:
        """An action's features and log-probability, and the features of the usual action.

        A critic is linear in discrete actions' features, so those are exact means and no draw.
        """
        distribution = self(inputs, mask)
        if isinstance(distribution, SquashedGaussian):
            return *distribution.with_noise(noise, edge_cost), distribution.mode()
        assert not isinstance(self.space, Box)
        parts = zip(jnp.exp(distribution.log_probs), self.space.counts, strict=True)
        mean = jnp.concatenate([shares[:count] - 1 / count for shares, count in parts])
        return mean, -distribution.entropy(), mean

    def target_entropy(self, mask: Float[Array, " flags"] | None) -> Any:
        if isinstance(self.space, Box):
            return -float(self.space.size)
        allowed: Any = np.array(self.space.counts)
        if mask is not None:
            allowed = jnp.maximum(mask_grid(mask, self.space.counts).sum(axis=1), 1)
        return _DISCRETE_ENTROPY * jnp.log(allowed).sum()


class Critic(eqx.Module):
    """Its hidden layers are normalized, which keeps values sane over many updates on few steps."""

    mlp: MLP
    is_discrete: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, sizes: Sequence[int], space: ActionSpace, *, key: PRNGKeyArray
    ) -> None:
        self.is_discrete, actions = not isinstance(space, Box), action_feature_size(space)
        sizes = [inputs, *sizes, 1 + actions] if self.is_discrete else [inputs + actions, *sizes, 1]
        self.mlp = MLP(sizes, "relu", output_scale=0.1, key=key)

    def __call__(
        self, inputs: Float[Array, " inputs"], action: Float[Array, " action"]
    ) -> Float[Array, ""]:
        x = inputs if self.is_discrete else jnp.concatenate([inputs, action])
        for weight, bias in zip(self.mlp.weights[:-1], self.mlp.biases[:-1], strict=True):
            x = x @ weight + bias
            x = jax.nn.relu(x * jax.lax.rsqrt(jnp.mean(x**2) + 1e-5))
        outputs = x @ self.mlp.weights[-1] + self.mlp.biases[-1]
        return outputs[0] + outputs[1:] @ action if self.is_discrete else outputs[0]
