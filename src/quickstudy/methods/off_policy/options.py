"""The options that SAC, TD3, DDPG and DQN share."""

from dataclasses import dataclass

from jaxtyping import PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, option
from quickstudy.core.types import Spec
from quickstudy.learning.layers import Activation
from quickstudy.methods.off_policy import hindsight
from quickstudy.methods.off_policy.actors import FeedForward
from quickstudy.methods.options import BATCH_SIZE, DISCOUNT, TARGET_RATE, WIDTHS

HINDSIGHT_GOALS = 4


@dataclass(frozen=True, kw_only=True)
class OffPolicyOptions:
    hidden_sizes: tuple[int, ...] = option(WIDTHS, "widths of the hidden layers", at_least=1)
    activation: Activation = option("relu", "of the hidden layers")
    normalize_observations: bool = option(True, "standardize them by running statistics")
    gamma: float = option(DISCOUNT, "discount", at_least=0, at_most=1)
    learning_rate: float = option(1e-3, "Adam's", above=0)
    batch_size: int = option(BATCH_SIZE, "replayed steps in an update", at_least=1)
    buffer_size: int = option(1_000_000, "the most steps that are kept for replay", at_least=1)
    updates_per_step: float = option(
        1.0, "updates for each environment step", above=0, at_most=1000
    )
    target_rate: float = option(
        TARGET_RATE, "share of the way that a target network moves in an update", above=0, at_most=1
    )
    reward_scale: float | None = option(
        None, "factor on rewards (default: what brings the warm-up's down to about 1)", above=0
    )
    num_envs: int = option(4, "environments that run side by side", at_least=1, at_most=100_000)
    warmup_steps: int = option(1000, "steps of random actions before any update", at_least=0)
    update_every: int = option(40, "steps, of all environments, between updates", at_least=1)
    overlap: bool = option(True, "collect while it updates, with the policy from before that")
    iteration_steps: int = option(1000, "steps in an iteration", at_least=1)
    her: bool = option(False, "also replay steps with goals that were reached (hindsight)")
    her_strategy: hindsight.Strategy | None = option(
        None, "which of its episode's goals a step gets (default: future)"
    )
    her_goals: float | None = option(
        None, f"relabelled steps for each real one (default: {HINDSIGHT_GOALS})", above=0
    )

    def __post_init__(self) -> None:
        check_options(self)
        if (self.her_strategy or self.her_goals) and not self.her:
            raise InputError("--her-strategy and --her-goals need --her.")
        if self.buffer_size < self.num_envs:
            raise InputError(f"--buffer-size must be at least --num-envs, {self.num_envs}.")

    def network(self, spec: Spec, extra: int, outputs: int, key: PRNGKeyArray) -> FeedForward:
        """A policy or a critic, of the observation and `extra` more inputs."""
        sizes = [*self.hidden_sizes, outputs]
        return FeedForward(spec.observation, extra, sizes, self.activation, key=key)
