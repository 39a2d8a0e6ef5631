"""From the steps so far to a posterior over the task, and from that to what happens next."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray
from quickstudy.nets.distributions import Gaussian
from quickstudy.nets.evidence import Evidence, EvidenceMemory, Sums, summary
from quickstudy.nets.features import action_feature_size
from quickstudy.nets.mlp import MLP
from quickstudy.nets.situation import Features

LATENTS = 8  # stand for a task that is no vector of numbers
_FAMILIAR = 2.5  # standard deviations of a quantity, beyond which training has met few tasks


class Posterior(NamedTuple):
    """A Gaussian over the standardized quantities, and a categorical for each category."""

    mean: Float[AnyArray, "*rows numbers"]
    std: Float[AnyArray, "*rows numbers"]
    log_probs: Float[AnyArray, "*rows flags"]

    def vector(self) -> Float[Array, " belief"]:
        """It begins like a task's vector."""
        return jnp.concatenate([self.mean, jnp.exp(self.log_probs), self.std])

    def tempered(self, trust: "Trust", space: TaskSpace, xp: Any = jnp) -> "Posterior":
        """The prior times the evidence to a power, with an error that no evidence removes."""
        numbers, flags = trust.power[..., : space.numbers], trust.power[..., space.numbers :]
        variance = 1 / (1 + numbers * xp.maximum(self.std**-2 - 1, 0))
        mean = variance * numbers * self.mean / self.std**2
        std = xp.sqrt(variance + (1 - variance) * trust.floor[..., : space.numbers] ** 2)
        prior = _log_shares(space)
        return Posterior(
            mean, std, _normalized(prior + flags * (self.log_probs - prior), space, xp)
        )


class Trust(NamedTuple):
    """How far to believe a posterior. Each is laid out like a task's vector."""

    power: Float[AnyArray, "*rows task"]
    floor: Float[AnyArray, "*rows task"]


class Transition(NamedTuple):
    situation: Float[AnyArray, "*rows situation"]
    action: Float[AnyArray, "*rows action"]  # as features
    outcome: Float[AnyArray, "*rows outcome"]
    ended: Bool[AnyArray, "*rows"]

    def evidence(self, begins: Bool[AnyArray, "*rows"]) -> Evidence:
        parts = [self.situation, self.action, self.outcome, self.ended[..., None]]
        return Evidence(jnp.concatenate(parts, axis=-1, dtype=np.float32), begins)


class Estimator(eqx.Module):
    memory: EvidenceMemory
    head: MLP
    predictor: MLP | None
    space: TaskSpace | None = eqx.field(static=True)
    hides_reward: bool = eqx.field(static=True)

    def __init__(
        self,
        features: Features,
        space: TaskSpace | None,
        width: int = 64,
        channels: int = 32,
        *,
        predicts: bool = True,
        key: PRNGKeyArray,
    ) -> None:
        self.space, self.hides_reward, keys = space, features.hides_reward, jax.random.split(key, 3)
        given = features.situation_size + action_feature_size(features.action_space)
        self.memory = EvidenceMemory(
            given + features.outcome_size + 1, width, channels, key=keys[0]
        )
        self.head = MLP(
            [2 * channels, width, self.belief_size], "relu", output_scale=0.1, key=keys[1]
        )
        sizes = [given + self.belief_size, width, width, 2 * features.outcome_size]
        self.predictor = MLP(sizes, "relu", output_scale=0.1, key=keys[2]) if predicts else None

    @property
    def numbers(self) -> int:
        return LATENTS if self.space is None else self.space.numbers

    @property
    def flags(self) -> int:
        return 0 if self.space is None else self.space.size - self.space.numbers

    @property
    def belief_size(self) -> int:
        return 2 * self.numbers + self.flags

    def posterior(self, sums: Sums) -> Posterior:
        """Outputs of zero give the prior."""
        mean, raw, logits = jnp.split(self.head(summary(sums)), [self.numbers, 2 * self.numbers])
        if self.space is not None:
            logits = _normalized(logits + _log_shares(self.space), self.space, jnp)
        return Posterior(mean, jnp.exp(0.2 - 5.2 * jax.nn.sigmoid(raw - 3.2)), logits)

    def errors(self, posterior: Posterior, step: Transition) -> Gaussian:
        """Of predicting the step's outcome, with the spread that it expected them to have.

        It may explain an outcome only by a task like those that it was trained on.
        """
        assert self.predictor is not None
        belief = posterior._replace(mean=jnp.clip(posterior.mean, -_FAMILIAR, _FAMILIAR)).vector()
        outputs = self.predictor(jnp.concatenate([step.situation, step.action, belief]))
        mean, raw = jnp.split(outputs, 2)
        return Gaussian(step.outcome - mean, 5 * jax.nn.sigmoid(raw + 1.4) - 4)

    def observed(self, step: Transition) -> Bool[Array, " outcome"]:
        """Which entries of the outcome the actor was shown."""
        changes = jnp.broadcast_to(~step.ended, len(step.outcome) - 2)
        return jnp.concatenate([changes, np.full(2, not self.hides_reward)])


def _log_shares(space: TaskSpace) -> Float[np.ndarray, " flags"]:
    return np.log([share for each in space.categories for share in each.shares], dtype=np.float32)


def _normalized(logits: Any, space: TaskSpace, xp: Any) -> Any:
    """log softmax within each category."""
    parts = [logits[..., :0]]
    for span in spans(space.categories):
        own = logits[..., span] - logits[..., span].max(axis=-1, keepdims=True)
        parts.append(own - xp.log(xp.exp(own).sum(axis=-1, keepdims=True)))
    return xp.concatenate(parts, axis=-1)
