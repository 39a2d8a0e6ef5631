"""What cloning and MCPO share: how a policy is set beside demonstrated steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from quickstudy.core.masks import all_allowed
from quickstudy.core.protocols import Collect
from quickstudy.core.types import AnyArray, Steps
from quickstudy.nets.distributions import Distribution, Gaussian
from quickstudy.nets.features import ObservationLayout
from quickstudy.nets.normalizer import Normalizer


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
