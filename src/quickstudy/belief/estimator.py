"""From the steps so far to a posterior over the task, and from that to what happens next."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.networks import Features
from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray
from quickstudy.learning.distributions import Gaussian
from quickstudy.learning.features import action_feature_size
from quickstudy.learning.layers import MLP, Memory

# A memory that adds up evidence, and slowly forgets it.

# The most that the first and the last channel forget in a step. That keeps the sums bounded for
# ever, and lets them follow a plant that changes.
_RATES = (0.2, 0.002)
_HALF_WEIGHT = 0.3  # of a step that makes it forget half of that

Sums = Float[AnyArray, "2 channels"]  # of weight × value, and of weight
Rows = Float[Array, "rows 2 channels"]
Flags = Bool[AnyArray, " rows"]
_IS_VALUE = np.array([[True], [False]])


class Evidence(NamedTuple):
    inputs: Float[Array, "*rows inputs"]
    begins: Bool[AnyArray, "*rows"]  # a new task, so the sums are cleared first


class EvidenceMemory(Memory[Sums]):
    """Each step gives every channel a value and a weight. The output is the sums themselves."""

    encoder: MLP

    def __init__(self, inputs: int, width: int, channels: int, *, key: PRNGKeyArray) -> None:
        self.encoder = MLP([inputs, width, width, 2 * channels], "relu", output_scale=1, key=key)

    def initial_state(self) -> Sums:
        return np.zeros((2, len(self.encoder.biases[-1]) // 2), np.float32)

    def step(self, state: Sums, x: Evidence) -> tuple[Sums, Sums]:
        return _added(state, (self.terms(x.inputs), x.begins))

    def sequence(self, state: Sums, xs: Evidence) -> tuple[Sums, Float[Array, "rows 2 channels"]]:
        """No term depends on the sums, so the network takes all steps at once."""
        return jax.lax.scan(_added, state, (jax.vmap(self.terms)(xs.inputs), xs.begins))

    def terms(self, inputs: Float[Array, " inputs"]) -> Sums:
        """What a step adds."""
        outputs = self.encoder(inputs).reshape(2, -1)
        return jax.nn.softplus(outputs[1:]) * jnp.where(_IS_VALUE, outputs, 1)


def running_sums(start: Sums, terms: Rows, begins: Flags) -> tuple[Rows, Rows]:
    """The sums before each step, and after it."""
    after = jax.lax.scan(_added, start, (terms, begins))[1]
    return jnp.where(begins[:, None, None], 0, jnp.concatenate([start[None], after[:-1]])), after


def twice(terms: Rows, begins: Flags, after: Rows) -> Rows:
    """The sums `after` each step, had each task's steps all been taken in once before."""
    rows, is_last = len(after), jnp.append(begins[1:], True)
    ends = after[jax.lax.cummin(jnp.where(is_last, jnp.arange(rows), rows), reverse=True)]
    terms += begins[:, None, None] * (1 - jax.vmap(_forgotten)(terms)) * ends
    return running_sums(jnp.zeros_like(after[0]), terms, begins)[1]


def lingered(sums: Sums, terms: Rows, begins: Flags, steps: Float[Array, ""]) -> Sums:
    """After so many more steps, each like the mean of those given that are of this task."""
    is_own = (jnp.cumsum(begins) == 0)[:, None, None]
    shares = is_own / jnp.maximum(is_own.sum(), 1)
    rates = (shares * jax.vmap(_forgotten)(terms)).sum(axis=0) + 1e-9
    gone = -jnp.expm1(steps * jnp.log1p(-rates))
    return (1 - gone) * sums + gone / rates * (shares * terms).sum(axis=0)


def summary(sums: Sums) -> Float[Array, " 2*channels"]:
    """The weighted means, which begin at zero, and how much stands behind each."""
    return jnp.concatenate([sums[0] / (1 + sums[1]), jnp.log1p(sums[1]) / 3])


def _forgotten(terms: Sums) -> Float[Array, "1 channels"]:
    """A channel forgets only as new evidence comes. Or else a plant at rest, which shows nothing,
    would lose what is known of it, and burst out of control."""
    rates = np.geomspace(*_RATES, terms.shape[1], dtype=np.float32)[None]
    return rates * terms[1:] / (terms[1:] + _HALF_WEIGHT)


def _added(sums: Sums, step: tuple[Sums, Bool[Array, ""]]) -> tuple[Sums, Sums]:
    terms, begins = step
    sums = jnp.where(begins, 0, (1 - _forgotten(terms)) * sums) + terms
    return sums, sums


# From the steps so far to a posterior over the task, and from that to what happens next.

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
