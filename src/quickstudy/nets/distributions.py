"""Action distributions, written for one observation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Finite, because infinity times a probability of zero is NaN.
_IMPOSSIBLE = -1e30


class Gaussian(NamedTuple):
    """Independent components, [D]."""

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * z**2 + self.log_std + 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Array:
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e))

    def kl(self, other: "Gaussian") -> Array:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + z**2) - log_ratio)


class SquashedGaussian(NamedTuple):
    """tanh of a Gaussian, [..., D]."""

    mean: Array
    log_std: Array

    @classmethod
    def of(cls, outputs: Array) -> "SquashedGaussian":
        """The spread is kept between e⁻⁵ and e, smoothly, and starts near 0.7."""
        mean, raw = jnp.split(outputs, 2, axis=-1)
        return cls(mean, 6 * jax.nn.sigmoid(raw + 1.2) - 5)

    def with_noise(self, noise: Array) -> tuple[Array, Array]:
        """The action that this standard normal noise gives, and its log-density."""
        x = self.mean + jnp.exp(self.log_std) * noise
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # of tanh, without overflow
        log_density = -0.5 * (noise**2 + math.log(2 * math.pi)) - self.log_std
        return jnp.tanh(x), jnp.sum(log_density - log_slope, axis=-1)

    def sample(self, key: Array) -> Array:
        return jnp.tanh(Gaussian(*self).sample(key))

    def mode(self) -> Array:
        """Of the Gaussian, squashed."""
        return jnp.tanh(self.mean)


class Categorical(NamedTuple):
    """One independent choice for each part of an action, [parts, most choices]."""

    log_probs: Array

    @classmethod
    def from_logits(cls, logits: Array, counts: tuple[int, ...]) -> "Categorical":
        """`logits` has max(counts) entries for each part, of which part i uses counts[i]."""
        exists = np.arange(max(counts)) < np.array(counts)[:, None]
        padded = jnp.where(exists, logits.reshape(exists.shape), _IMPOSSIBLE)
        return cls(jax.nn.log_softmax(padded))

    def masked(self, mask: Array) -> "Categorical":
        """`mask` has a flag for each choice of each part, [parts, most choices]."""
        return Categorical(jax.nn.log_softmax(jnp.where(mask, self.log_probs, _IMPOSSIBLE)))

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.log_probs).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self.log_probs, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.log_probs.shape[-1], dtype=bool)
        return jnp.sum(jnp.where(chosen, self.log_probs, 0))

    def entropy(self) -> Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs)

    def kl(self, other: "Categorical") -> Array:
        """KL(self ‖ other)."""
        return jnp.sum(jnp.exp(self.log_probs) * (self.log_probs - other.log_probs))


Distribution = Gaussian | Categorical


def log_prob_by_row(distributions: Distribution, actions: Array) -> Array:
    return jax.vmap(lambda each, action: each.log_prob(action))(distributions, actions)


def entropy_by_row(distributions: Distribution) -> Array:
    return jax.vmap(lambda each: each.entropy())(distributions)


def mask_grid(mask: Array, counts: tuple[int, ...]) -> Array:
    """From the parts' flags one after another, to the shape of a Categorical."""
    exists = np.arange(max(counts)) < np.array(counts)[:, None]
    return (mask > 0)[exists.cumsum().reshape(exists.shape) - 1] & exists


def choose(
    distribution: Distribution, key: Array, deterministic: bool, mask: Array | None
) -> tuple[Array, Array]:
    """An action and its log-probability. `mask` is a grid."""
    if mask is not None and isinstance(distribution, Categorical):
        distribution = distribution.masked(mask)
    action = distribution.mode() if deterministic else distribution.sample(key)
    return action, distribution.log_prob(action)


def kl_by_row(old: Distribution, new: Distribution) -> Array:
    return jax.vmap(lambda first, second: first.kl(second))(old, new)
