"""What cloning and MCPO share: how a policy is set beside demonstrated steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from quickstudy.core.masks import all_allowed
from quickstudy.core.protocols import Collect
from quickstudy.core.types import AnyArray, Steps
from quickstudy.learning.distributions import Distribution, Gaussian
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.normalizer import Normalizer


def demonstrations(collect: Collect) -> Steps:
    steps: Steps = collect.demonstrations  # type: ignore[attr-defined]
    # A run may have saved them before its environment had masks.
    return steps._replace(obs=all_allowed(collect.spec.observation, steps.obs))


def settled_normalizer(layout: ObservationLayout, obs: np.ndarray) -> Normalizer:
    found = Normalizer.empty(layout.vector_size).updated(layout.vector(obs, np), np.ones(len(obs)))
    return found.settled()


def expected_actions(distributions: Distribution) -> Float[Array, "rows width"]:
    """The means, or for discrete actions the probabilities."""
    if isinstance(distributions, Gaussian):
        return distributions.mean
    return jnp.exp(distributions.log_probs).reshape(len(distributions.log_probs), -1)


def demonstrated_actions(
    distributions: Distribution, actions: Shaped[AnyArray, "rows action"]
) -> Float[Array, "rows width"]:
    """In the form of `expected_actions`."""
    if isinstance(distributions, Gaussian):
        return actions
    return jax.nn.one_hot(actions, distributions.log_probs.shape[-1]).reshape(len(actions), -1)


def errors(
    distributions: Distribution, actions: Shaped[AnyArray, "rows action"]
) -> Float[Array, "rows width"]:
    return expected_actions(distributions) - demonstrated_actions(distributions, actions)


# Maximum mean discrepancy (Gretton et al. 2012) between two sets of (state, action) pairs.

_FEW_COLUMNS = 3  # up to here, explicit differences are also faster than a matrix product


def squared_mmd(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    other_actions: Float[Array, "n action"],
) -> Float[Array, ""]:
    """Both sets have the same states.

    The kernel is Gaussian with σ = 1. Its diagonals are kept, so with one draw the result is
    never negative, and is zero for equal sets. Only `actions` have a gradient.
    """
    states, others = jax.lax.stop_gradient((states, other_actions))
    centre = others.mean(axis=0, keepdims=True)
    return _of_centred(states - states.mean(axis=0)[None], actions - centre[None], others - centre)


@jax.custom_jvp
def _of_centred(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    others: Float[Array, "n action"],
) -> Float[Array, ""]:
    return _with_gradient(states, actions, others)[0]


@_of_centred.defjvp
def _derivative(inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value, gradient = _with_gradient(*inputs)
    return value, jnp.sum(gradient * tangents[1])


def _with_gradient(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    others: Float[Array, "n action"],
) -> tuple[Float[Array, ""], Float[Array, "draws n action"]]:
    """Written out, as autodiff would keep an [n, n] array of differences for each column."""
    near, draws = _kernel(states, states), len(actions)
    # Each draw meets the next, which is linear in the draws and does not penalize their spread.
    pairs = list(zip(actions, jnp.roll(actions, -1, axis=0), strict=True))
    own = [near * _kernel(a, b) for a, b in pairs]
    cross = [near * _kernel(a, others) for a in actions]
    terms = sum(x - 2 * y for x, y in zip(own, cross, strict=True)) / draws

    def pull(weights: Array, points: Array, towards: Array) -> Array:
        return weights @ towards - points * weights.sum(axis=1, keepdims=True)

    gradients = []
    for i, (a, following) in enumerate(pairs):
        ahead = pull(own[i], a, following)
        behind = ahead if draws == 1 else pull(own[i - 1].T, a, actions[i - 1])
        gradients.append(ahead + behind - 2 * pull(cross[i], a, others))
    value = jnp.mean(terms + near * _kernel(others, others))
    return value, jnp.stack(gradients) / (draws * near.size)


def _kernel(
    first: Float[Array, "n columns"], second: Float[Array, "n columns"]
) -> Float[Array, "n n"]:
    if 0 < first.shape[1] <= _FEW_COLUMNS:
        columns = zip(first.T, second.T, strict=True)
        return jnp.exp(-0.5 * sum((x[:, None] - y[None]) ** 2 for x, y in columns))
    # The expanded square rounds badly far from the centre. There, little but the diagonal is left
    # of the kernel, so that is computed exactly.
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)[None]
    expanded = jnp.minimum(first @ second.T - 0.5 * squares, 0)
    paired = -0.5 * ((first - second) ** 2).sum(axis=1, keepdims=True)
    return jnp.exp(jnp.where(jnp.eye(len(first), dtype=bool), paired, expanded))
