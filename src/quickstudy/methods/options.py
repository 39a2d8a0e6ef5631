"""The options that several methods share, and the defaults that scale with the environment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, option, unchosen
from quickstudy.core.protocols import Collect
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.types import Rollout, Spec
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.layers import Activation
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    hidden_sizes: tuple[int, ...] = option((64, 64), "widths of the hidden layers", at_least=1)
    activation: Activation = option("tanh", "of the hidden layers")
    normalize_observations: bool = option(True, "standardize them by running statistics")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class PolicyShape(NetworkOptions):
    initial_std: float = option(1.0, "spread of continuous actions; the bounds are ±1", above=0)
    min_std: float = option(0.01, "floor of that spread", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_std >= self.initial_std:
            raise InputError(f"--initial-std must be above --min-std, which is {self.min_std}.")


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(PolicyShape):
    """The options of every policy-gradient method."""

    gamma: float = option(0.99, "discount", at_least=0, at_most=1)
    gae_lambda: float = option(0.95, "GAE's λ", at_least=0, at_most=1)


class NonAdapting:
    def adapt(self, state: Any, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray) -> Any:
        return state


def updated_normalizer(
    options: NetworkOptions,
    normalizer: Normalizer,
    layout: ObservationLayout | None,
    *rollouts: Rollout,
) -> Normalizer:
    """The normalizer after these rollouts' observations, unless normalizing is off.

    A network without a `layout` takes the observation as one vector, pixels too.
    """
    for rollout in rollouts if options.normalize_observations else ():
        obs = layout.vector(rollout.obs, np) if layout else rollout.obs[..., : len(normalizer.mean)]
        normalizer = normalizer.updated(obs, rollout.valid)
    return normalizer


def make_policy(
    options: PolicyShape,
    spec: Spec,
    key: PRNGKeyArray,
    inputs: int | None = None,
    scale: float = 0.1,
) -> Policy:
    return Policy(
        spec,
        options.hidden_sizes,
        options.activation,
        initial_std=options.initial_std,
        min_std=options.min_std,
        inputs=inputs,
        output_scale=scale,
        key=key,
    )


# The defaults that scale with the horizon and the sizes.

_SMALL = 10  # the size of the observation plus that of the action


def _discount(options: Any, spec: Spec) -> float:
    """Distant rewards are mostly noise. But below 0.95, late payoffs (as of inventory) are lost."""
    if spec.horizon == 1:  # a bandit pays for exploring only in later episodes
        return 0.99
    return round(min(max(1 - 3 / spec.horizon, 0.95), 0.99), 3)


def _spread(options: Any, spec: Spec) -> float:
    """The norm of the exploration noise is the same for any number of actuators."""
    action = spec.action if spec.team is None else spec.team.seats[0].action
    size = action.size if isinstance(action, Box) else 1
    return float(min(max(round(size**-0.5, 2), 2 * options.min_std), 1))


def _is_small(spec: Spec) -> bool:
    return spec.observation.size + spec.action.size <= _SMALL


def _widths(options: Any, spec: Spec) -> tuple[int, ...]:
    return (128, 128) if _is_small(spec) else (256, 256)


def _batch_size(options: Any, spec: Spec) -> int:
    return 128 if _is_small(spec) else 256


def _target_rate(options: Any, spec: Spec) -> float:
    return 0.02 if _is_small(spec) else 0.005


def _relu(options: Any, spec: Spec) -> Activation:
    return "relu"


DISCOUNT = unchosen(0.99, _discount, "1 - 3/horizon, from 0.95 to 0.99")
SPREAD = unchosen(1.0, _spread, "1 over the square root of the action's size")
WIDTHS: tuple[int, ...] = unchosen(
    (256, 256), _widths, f"256 256; 128 128 for up to {_SMALL} inputs and actions"
)
BATCH_SIZE = unchosen(256, _batch_size, f"256; 128 for up to {_SMALL} inputs and actions")
TARGET_RATE = unchosen(0.005, _target_rate, f"0.005; 0.02 for up to {_SMALL} inputs and actions")
# Unchosen, so that opening a stored run takes that run's activation, which weights do not show.
RELU: Activation = unchosen("relu", _relu, "relu")
