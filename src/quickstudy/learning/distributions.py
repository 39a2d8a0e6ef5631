"""Action distributions, written for one observation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

# Finite, because infinity times a probability of zero is NaN.
_IMPOSSIBLE = -1e30


class Gaussian(NamedTuple):
    """With a diagonal covariance."""

    mean: Float[Array, " action"]
    log_std: Float[Array, " action"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, " action"]:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Float[Array, " action"]:
        return self.mean

    def log_prob(self, action: Float[Array, " action"]) -> Float[Array, ""]:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * z**2 + self.log_std + 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Float[Array, ""]:
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e))

    def kl(self, other: "Gaussian") -> Float[Array, ""]:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + z**2) - log_ratio)


class SquashedGaussian(NamedTuple):
    """tanh of a Gaussian."""

    mean: Float[Array, "*batch action"]
    log_std: Float[Array, "*batch action"]

    @classmethod
    def of(cls, outputs: Float[Array, "*batch 2*action"]) -> "SquashedGaussian":
        """The standard deviation is squashed to between e⁻⁵ and e, and starts near 0.7."""
        mean, raw = jnp.split(outputs, 2, axis=-1)
        return cls(mean, 6 * jax.nn.sigmoid(raw + 1.2) - 5)

    def with_noise(
        self, noise: Float[Array, "*batch action"], saturation_cost: Float[Array, ""] | float = 1.0
    ) -> tuple[Float[Array, "*batch action"], Float[Array, "*batch"]]:
        """The reparameterized sample for this standard normal noise, and its log-density.

        `saturation_cost` weighs tanh's log-Jacobian term, which grows large near ±1.
        """
        x = self.mean + jnp.exp(self.log_std) * noise
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # of tanh, without overflow
        log_density = -0.5 * (noise**2 + math.log(2 * math.pi)) - self.log_std
        return jnp.tanh(x), jnp.sum(log_density - saturation_cost * log_slope, axis=-1)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        return jnp.tanh(Gaussian(*self).sample(key))

    def mode(self) -> Float[Array, "*batch action"]:
        """tanh of the Gaussian's mode."""
        return jnp.tanh(self.mean)


class Categorical(NamedTuple):
    """One independent choice for each part of an action."""

    log_probs: Float[Array, "parts choices"]  # padded to the largest part

    @classmethod
    def from_logits(
        cls, logits: Float[Array, " parts*choices"], counts: tuple[int, ...]
    ) -> "Categorical":
        """`logits` has max(counts) entries for each part, of which part i uses counts[i]."""
        exists = np.arange(max(counts)) < np.array(counts)[:, None]
        padded = jnp.where(exists, logits.reshape(exists.shape), _IMPOSSIBLE)
        return cls(jax.nn.log_softmax(padded))

    def masked(self, mask: Bool[Array, "parts choices"]) -> "Categorical":
        return Categorical(jax.nn.log_softmax(jnp.where(mask, self.log_probs, _IMPOSSIBLE)))

    def sample(self, key: PRNGKeyArray) -> Int[Array, " parts"]:
        return jax.random.categorical(key, self.log_probs).astype(jnp.int32)

    def mode(self) -> Int[Array, " parts"]:
        return jnp.argmax(self.log_probs, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Int[Array, " parts"]) -> Float[Array, ""]:
        chosen = jax.nn.one_hot(action, self.log_probs.shape[-1], dtype=bool)
        return jnp.sum(jnp.where(chosen, self.log_probs, 0))

    def entropy(self) -> Float[Array, ""]:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs)

    def kl(self, other: "Categorical") -> Float[Array, ""]:
        """KL(self ‖ other)."""
        return jnp.sum(jnp.exp(self.log_probs) * (self.log_probs - other.log_probs))


Distribution = Gaussian | Categorical


def log_prob_by_row(
    distributions: Distribution, actions: Shaped[Array, "rows action"]
) -> Float[Array, " rows"]:
    return jax.vmap(lambda each, action: each.log_prob(action))(distributions, actions)


def entropy_by_row(distributions: Distribution) -> Float[Array, " rows"]:
    return jax.vmap(lambda each: each.entropy())(distributions)


def mask_grid(
    mask: Shaped[Array, " flags"], counts: tuple[int, ...]
) -> Bool[Array, "parts choices"]:
    """A flat action mask, padded to the shape of a Categorical's `log_probs`."""
    exists = np.arange(max(counts)) < np.array(counts)[:, None]
    return (mask > 0)[exists.cumsum().reshape(exists.shape) - 1] & exists


def choose(
    distribution: Distribution,
    key: PRNGKeyArray,
    deterministic: bool,
    mask: Bool[Array, "parts choices"] | None,
) -> tuple[Shaped[Array, " action"], Float[Array, ""]]:
    """An action and its log-probability."""
    if mask is not None and isinstance(distribution, Categorical):
        distribution = distribution.masked(mask)
    action = distribution.mode() if deterministic else distribution.sample(key)
    return action, distribution.log_prob(action)


def kl_by_row(old: Distribution, new: Distribution) -> Float[Array, " rows"]:
    return jax.vmap(lambda first, second: first.kl(second))(old, new)
