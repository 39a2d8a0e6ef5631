"""Options that several families of methods share."""

from dataclasses import dataclass

from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, option
from quickstudy.core.types import Key, Spec
from quickstudy.nets.mlp import Activation
from quickstudy.nets.policy import Policy


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    hidden_sizes: tuple[int, ...] = option((64, 64), "widths of the hidden layers", at_least=1)
    activation: Activation = option("tanh", "of the hidden layers")
    normalize_observations: bool = option(True, "standardize them by running statistics")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class RewardOptions(NetworkOptions):
    gamma: float = option(0.99, "discount", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class GaussianOptions(NetworkOptions):
    initial_std: float = option(1.0, "spread of continuous actions; the bounds are ±1", above=0)
    min_std: float = option(0.01, "floor of that spread", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_std >= self.initial_std:
            raise InputError(f"--initial-std must be above --min-std, which is {self.min_std}.")


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(GaussianOptions, RewardOptions):
    gae_lambda: float = option(0.95, "GAE's λ", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class TrustRegionOptions:
    max_kl: float = option(0.01, "the trust region: the largest mean KL of a step", above=0)
    cg_steps: int = option(10, "conjugate-gradient steps", at_least=1, at_most=1000)
    cg_damping: float = option(0.01, "added to the curvature's diagonal", at_least=0)
    curvature_fraction: float = option(
        0.1, "share of the steps on which the curvature is estimated", above=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class AdamOptions:
    learning_rate: float = option(1e-3, "Adam's, at the start", above=0)
    entropy_weight: float = option(0.0, "bonus for random actions, at the start", at_least=0)
    max_grad_norm: float = option(0.5, "a longer gradient is scaled down to this", above=0)
    anneal_iterations: int = option(
        500, "iterations over which the rate and the bonus fall to a twentieth", at_least=1
    )


def make_policy(
    options: GaussianOptions, spec: Spec, key: Key, inputs: int | None = None, scale: float = 0.1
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
