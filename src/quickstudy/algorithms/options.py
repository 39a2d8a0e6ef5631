"""Options that several families of methods share."""

from dataclasses import dataclass
from typing import Protocol

from jaxtyping import PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, option
from quickstudy.core.types import Spec
from quickstudy.nets.mlp import Activation
from quickstudy.nets.policy import Policy


class PolicyShape(Protocol):
    """The options that a policy is made from."""

    @property
    def hidden_sizes(self) -> tuple[int, ...]: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def initial_std(self) -> float: ...
    @property
    def min_std(self) -> float: ...


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    hidden_sizes: tuple[int, ...] = option((64, 64), "widths of the hidden layers", at_least=1)
    activation: Activation = option("tanh", "of the hidden layers")
    normalize_observations: bool = option(True, "standardize them by running statistics")
    gamma: float = option(0.99, "discount", at_least=0, at_most=1)
    initial_std: float = option(1.0, "spread of continuous actions; the bounds are ±1", above=0)
    min_std: float = option(0.01, "floor of that spread", above=0)
    gae_lambda: float = option(0.95, "GAE's λ", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        check_policy_options(self)


def check_policy_options(options: PolicyShape) -> None:
    check_options(options)
    if options.min_std >= options.initial_std:
        raise InputError(f"--initial-std must be above --min-std, which is {options.min_std}.")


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
