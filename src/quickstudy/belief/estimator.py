"""The estimator: from the steps so far to a posterior over the task, and a one-step prediction.

A network encodes each step as evidence: a value and a weight for each of some channels. The memory
is the sum of that evidence, with slow forgetting. A second network reads the posterior off the
sums, and a third predicts the next step from it.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.networks import Features
from quickstudy.belief.tuning import TUNING
from quickstudy.core.task_space import TaskSpace, spans
from quickstudy.core.types import AnyArray
from quickstudy.learning.distributions import Gaussian
from quickstudy.learning.features import action_feature_size
from quickstudy.learning.layers import MLP

Sums = Float[AnyArray, "2 channels"]  # of weight × value, and of weight
Rows = Float[Array, "rows 2 channels"]
Flags = Bool[AnyArray, " rows"]
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_IS_VALUE = np.array([[True], [False]])


class EvidenceMemory(eqx.Module):
    encoder: MLP

    def __init__(self, inputs: int, width: int, channels: int, *, key: PRNGKeyArray) -> None:
        self.encoder = MLP([inputs, width, width, 2 * channels], "relu", output_scale=1, key=key)

    def initial_state(self) -> Sums:
        return np.zeros((2, len(self.encoder.biases[-1]) // 2), np.float32)

    def encode(self, inputs: Float[Array, " inputs"]) -> Sums:
        """One step's evidence. It does not depend on the sums, so all steps can go at once."""
        outputs = self.encoder(inputs).reshape(2, -1)
        return jax.nn.softplus(outputs[1:]) * jnp.where(_IS_VALUE, outputs, 1)


def accumulate(sums: Sums, evidence: Sums, begins: Bool[AnyArray, ""]) -> Sums:
    """The sums after one more step. If that `begins` a new task, they are cleared first."""
    return jnp.where(begins, 0, (1 - _forgetting(evidence)) * sums) + evidence


def running_sums(start: Sums, evidence: Rows, begins: Flags) -> tuple[Rows, Rows]:
    """The sums before each step, and after it."""
    after = jax.lax.scan(lambda sums, x: (accumulate(sums, *x),) * 2, start, (evidence, begins))[1]
    return jnp.where(begins[:, None, None], 0, jnp.concatenate([start[None], after[:-1]])), after


def sums_to_learn_from(
    evidence: Rows, begins: Flags, before: Rows, after: Rows, repeats: bool, jump_period: int
) -> Rows:
    """The sums before each step, with some trials given a past that a controller will meet.

    A step's evidence does not depend on the sums, so any past can be put before it.

    - If `repeats`, every other trial follows itself, as a second episode does.
    - Every so many trials have another trial's sums from some step on, as after a jump of θ.
    """
    if not (repeats or jump_period):
        return before
    rows, trial = jnp.arange(len(after)), jnp.cumsum(begins)
    first = jax.lax.cummax(jnp.where(begins, rows, 0))
    last = jax.lax.cummin(jnp.where(jnp.append(begins[1:], True), rows, len(rows)), reverse=True)
    is_repeat = repeats & (trial % 2 == 1)
    has_jump = bool(jump_period) & (trial % max(jump_period, 1) == 0)
    share = trial * _GOLDEN_RATIO % 1  # spread evenly, as the trials' order is random already
    restart = first + has_jump * (share * (last - first)).astype(int)
    past = after[jnp.where(has_jump, (rows + len(rows) // 2) % len(rows), last)]
    restarts = rows == restart
    evidence += restarts[:, None, None] * (1 - jax.vmap(_forgetting)(evidence)) * past
    again = jnp.roll(running_sums(jnp.zeros_like(after[0]), evidence, restarts)[1], 1, axis=0)
    return jnp.where(((is_repeat | has_jump) & (rows > restart))[:, None, None], again, before)


def sums_after_rest(sums: Sums, evidence: Rows, begins: Flags, steps: Float[Array, ""]) -> Sums:
    """The sums after `steps` repeats of the mean `evidence`, up to where a new task begins."""
    is_same_task = (jnp.cumsum(begins) == 0)[:, None, None]
    shares = is_same_task / jnp.maximum(is_same_task.sum(), 1)
    rates = (shares * jax.vmap(_forgetting)(evidence)).sum(axis=0) + 1e-9
    forgotten = -jnp.expm1(steps * jnp.log1p(-rates))
    return (1 - forgotten) * sums + forgotten / rates * (shares * evidence).sum(axis=0)


def _summary(sums: Sums) -> Float[Array, " 2*channels"]:
    """Each channel's weighted mean, shrunk toward zero, and the logarithm of its total weight."""
    return jnp.concatenate([sums[0] / (1 + sums[1]), jnp.log1p(sums[1]) / 3])


def _forgetting(evidence: Sums) -> Float[Array, "1 channels"]:
    """The share of each channel's sums that a step erases. Without new evidence it is zero."""
    rates = np.geomspace(*TUNING.forgetting_rates, evidence.shape[1], dtype=np.float32)[None]
    return rates * evidence[1:] / (evidence[1:] + TUNING.half_forgetting_weight)


class Posterior(NamedTuple):
    """A Gaussian over the standardized quantities, and a categorical for each category."""

    mean: Float[AnyArray, "*rows numbers"]
    std: Float[AnyArray, "*rows numbers"]
    log_probs: Float[AnyArray, "*rows flags"]

    def vector(self) -> Float[Array, " belief"]:
        """The policy's input. It is laid out like a task's vector, followed by the spreads."""
        return jnp.concatenate([self.mean, jnp.exp(self.log_probs), self.std])

    def tempered(self, trust: "Trust", space: TaskSpace, xp: Any = jnp) -> "Posterior":
        """Calibrated: the prior times the likelihood to a power, with a floor on the spread."""
        numbers, flags = trust.power[..., : space.numbers], trust.power[..., space.numbers :]
        variance = 1 / (1 + numbers * xp.maximum(self.std**-2 - 1, 0))
        mean = variance * numbers * self.mean / self.std**2
        std = xp.sqrt(variance + (1 - variance) * trust.floor[..., : space.numbers] ** 2)
        prior = _log_prior(space)
        return Posterior(
            mean, std, _log_softmax(prior + flags * (self.log_probs - prior), space, xp)
        )


class Trust(NamedTuple):
    """The parameters of `Posterior.tempered`. Each is laid out like a task's vector."""

    power: Float[AnyArray, "*rows task"]
    floor: Float[AnyArray, "*rows task"]


class Transition(NamedTuple):
    situation: Float[AnyArray, "*rows situation"]
    action: Float[AnyArray, "*rows action"]  # that was applied, as features
    outcome: Float[AnyArray, "*rows outcome"]
    ended: Bool[AnyArray, "*rows"]

    @property
    def inputs(self) -> Float[Array, "*rows inputs"]:
        """Of `EvidenceMemory.encode`."""
        parts = [self.situation, self.action, self.outcome, self.ended[..., None]]
        return jnp.concatenate(parts, axis=-1, dtype=np.float32)


class Estimator(eqx.Module):
    memory: EvidenceMemory
    head: MLP
    predictor: MLP | None  # a distilled student has none
    space: TaskSpace | None = eqx.field(static=True)  # None if a task is no vector of numbers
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
        return TUNING.latent_size if self.space is None else self.space.numbers

    @property
    def flags(self) -> int:
        return 0 if self.space is None else self.space.size - self.space.numbers

    @property
    def belief_size(self) -> int:
        return 2 * self.numbers + self.flags

    def posterior(self, sums: Sums) -> Posterior:
        """Outputs of zero give the prior."""
        mean, raw, logits = jnp.split(self.head(_summary(sums)), [self.numbers, 2 * self.numbers])
        if self.space is not None:
            logits = _log_softmax(logits + _log_prior(self.space), self.space, jnp)
        return Posterior(mean, jnp.exp(0.2 - 5.2 * jax.nn.sigmoid(raw - 3.2)), logits)

    def prediction_errors(self, posterior: Posterior, step: Transition) -> Gaussian:
        """The outcome minus its prediction, with the spread that the predictor expected."""
        assert self.predictor is not None
        familiar = jnp.clip(posterior.mean, -TUNING.familiar_stds, TUNING.familiar_stds)
        belief = posterior._replace(mean=familiar).vector()
        outputs = self.predictor(jnp.concatenate([step.situation, step.action, belief]))
        mean, raw = jnp.split(outputs, 2)
        return Gaussian(step.outcome - mean, 5 * jax.nn.sigmoid(raw + 1.4) - 4)

    def observed(self, step: Transition) -> Bool[Array, " outcome"]:
        """Which entries of the outcome the actor was shown."""
        changes = jnp.broadcast_to(~step.ended, len(step.outcome) - 2)
        return jnp.concatenate([changes, np.full(2, not self.hides_reward)])


def _log_prior(space: TaskSpace) -> Float[np.ndarray, " flags"]:
    return np.log([share for each in space.categories for share in each.shares], dtype=np.float32)


def _log_softmax(logits: Any, space: TaskSpace, xp: Any) -> Any:
    """Within each category."""
    parts = [logits[..., :0]]
    for span in spans(space.categories):
        own = logits[..., span] - logits[..., span].max(axis=-1, keepdims=True)
        parts.append(own - xp.log(xp.exp(own).sum(axis=-1, keepdims=True)))
    return xp.concatenate(parts, axis=-1)
