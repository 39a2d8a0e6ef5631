"""Gain and delay margins, measured by playing. They are no proof of stability."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.errors import Hang, RunError
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Specifications
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, InfoShapes, Percept, Rollout
from quickstudy.proof.limits import fails
from quickstudy.proof.scores import GainMargin, Margins
from quickstudy.proof.tracking import span_ends, wanted_and_measured
from quickstudy.sampling.batched_actor import Info, Player, PythonActor
from quickstudy.sampling.request import task_streams
from quickstudy.sampling.sampler import Sampler

GAINS, DELAYS = (1.3, 2.0, 3.0), (1, 2, 3, 5, 8)  # each gain is also tried as a divisor
MOST_TASKS = 20
_WORSE = 0.05  # the rise in the late error that loses the plant, as a share of the span


def margins(
    actor: Any,
    sampler: Sampler,
    specifications: Specifications,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
) -> Margins | None:
    """It holds the plant if no more episodes fail, and each tracked column ends about as near."""
    family, space = sampler.family, sampler.spec.action
    if not (specifications.tracked and isinstance(space, Box)):
        return None
    idle = Specifications().safe_action(space)
    streams = task_streams(key, range(len(tasks)), 1)

    def played(gain: float, delay: int) -> Rollout:
        kind = _DetunedBaseline if isinstance(actor, PythonActor) else _Detuned
        own: Any = kind(actor, idle, np.array(gain, np.float32), np.array(delay, np.int32))
        return sampler._on_streams(own, tasks, streams)

    def losses(rollout: Rollout) -> np.ndarray:
        rows = rollout.valid
        is_late = rows & (
            np.arange(rows.shape[-1]) >= 0.75 * (rows.sum(axis=-1, keepdims=True) - 1)
        )
        pairs = (wanted_and_measured(each, rollout) for each in specifications.tracked)
        trips = fails(rollout.terminated, family, rollout, rows, family.spec.horizon).sum()
        return np.array([trips, *(np.abs(a - b)[is_late].mean() for a, b in pairs)])

    usual = played(1, 0)
    spans = [np.ptp(span_ends(each, usual, usual.valid)) for each in specifications.tracked]
    allowed = losses(usual) + _WORSE * np.array([0, *spans])

    def holds(gain: float = 1, delay: int = 0) -> bool:
        try:
            return bool((losses(played(gain, delay)) <= allowed).all())
        except Hang:
            raise
        except RunError:  # a plant that runs away may break its simulator
            return False

    low = min(itertools.takewhile(holds, (1 / x for x in GAINS)), default=1.0)
    high = max(itertools.takewhile(holds, GAINS), default=1.0)
    delay = max(itertools.takewhile(lambda steps: holds(delay=steps), DELAYS), default=0)
    return Margins(GainMargin(low, high), delay)


class _Detuned(eqx.Module):
    """The plant gets the actor's action late, and scaled about `idle`. The actor is not told."""

    actor: Any
    idle: AnyArray
    gain: AnyArray
    delay: AnyArray

    def initial_memory(self) -> Any:
        return self.actor.initial_memory(), jnp.zeros((DELAYS[-1] + 1, len(self.idle)))

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> Any:
        action, own, _ = self.actor.act(memory[0], percept, key)
        sent = jnp.concatenate(
            [action[None], jnp.where(percept.first, action[None], memory[1][:-1])]
        )
        return self.idle + self.gain * (sent[self.delay] - self.idle), (own, sent), {}


@dataclass(frozen=True, eq=False)
class _DetunedBaseline(PythonActor):
    actor: PythonActor
    idle: np.ndarray
    gain: np.ndarray
    delay: np.ndarray

    @property
    def info_shapes(self) -> InfoShapes:
        return self.actor.info_shapes

    def player(self, seed: int = 0) -> Player:
        return _DetunedPlayer(self)


class _DetunedPlayer:
    def __init__(self, how: _DetunedBaseline) -> None:
        self._how, self._player = how, how.actor.player()

    def act(self, obs: np.ndarray, first: bool, info: Info) -> np.ndarray:
        how, action = self._how, self._player.act(obs, first, info)
        if first:
            self._sent = deque([action] * int(how.delay))
        self._sent.append(action)
        return how.idle + how.gain * (self._sent.popleft() - how.idle)

    def observe(self, reward: float, done: bool) -> None:
        self._player.observe(reward, done)
