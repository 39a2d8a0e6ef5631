"""Collect from a vector environment, whose lanes cannot pause and need not reset one by one.

So whole episodes are played in rounds, which all lanes begin together.
"""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.randomness import keyed_bits
from quickstudy.core.tasks import Task
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout, Step
from quickstudy.sampling.bank import describe_place, record_dtype, require_finite
from quickstudy.sampling.native import KEPT_BATCHES
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.rows import RowActor
from quickstudy.sampling.waves import Wave


class VectorPool:
    """A row of such a simulator may take under 100 µs, so each NumPy call here counts."""

    last: Step

    def __init__(self, family: Family, lanes: int) -> None:
        self._name, self._spec, self._batch = family.name, family.spec, family.open_batch(lanes, 1)
        self._spends_a_row = family.plain.autoreset == "NextStep"
        self._resets_alone = family.plain.autoreset == "Disabled"
        self._all, self._none = np.arange(lanes), np.zeros(lanes, bool)
        self._has_masks = flag_span(*family.spaces) is not None
        self._no_success = np.full(lanes, NO_SUCCESS_FLAG, np.int8)

    def assign(self, tasks: list[Task], seeds: np.ndarray) -> None:
        self._tasks, self._seeds, self._resets = tasks, seeds.astype(np.uint64), 0
        self._batch.assign(tasks)

    def begin(self, active: np.ndarray, rewards: np.ndarray) -> None:
        self._row, self._started_at = 0, np.zeros(len(active), int)
        self._first_due = self._spec.horizon  # no lane is at our limit before this row
        obs, none = self._reset(self._all), self._none
        self.last = Step(obs, obs, rewards, none, none, active, active, self._no_success, {})

    def step(self, actions: np.ndarray, goes_on: bool) -> Step:
        """In a row that the simulator spends on a lane's reset, that lane is not active."""
        self._row, was_active = self._row + 1, self.last.active
        acting = np.flatnonzero(was_active) if self._has_masks else self._all
        self._batch.advance(acting, self._spec.action.legal(actions))
        final_obs, reward, terminated, _, truncated, success = self._batch.outcome()
        require_finite(final_obs, "an observation", self._place)
        require_finite(reward, "a reward", self._place)
        ended = terminated | truncated
        starting = ~was_active if self._spends_a_row else ended
        if self._row >= self._first_due:
            self._first_due = int(self._started_at.min()) + self._spec.horizon
            is_due = (self._row - self._started_at >= self._spec.horizon) & was_active
            if (is_due & ~ended).any():  # at our limit, of which the simulator knows nothing
                is_due |= not self._resets_alone
                starting = ended = ended | is_due
            truncated = truncated | (is_due & ~terminated)

        if goes_on:
            starting = first = ended if np.count_nonzero(ended) == len(ended) else starting
            active = starting | ~ended
        else:
            first, active = self._none, was_active & ~ended
            # A simulator with autoreset disabled refuses to step a lane that has ended.
            starting = ended & (self._resets_alone and active.any())
        obs, count = final_obs, np.count_nonzero(starting)
        if count:
            self._started_at[starting] = self._row
            if count == len(starting) or not self._spends_a_row:
                obs = np.where(starting[:, None], self._reset(np.flatnonzero(starting)), obs)
        success = success.astype(np.int8) if isinstance(success, np.ndarray) else self._no_success
        self.last = Step(obs, final_obs, reward, terminated, truncated, first, active, success, {})
        return self.last

    def _reset(self, lanes: np.ndarray) -> np.ndarray:
        self._resets += 1
        obs = self._batch.reset(lanes, keyed_bits(self._seeds[lanes], np.array([self._resets])))
        require_finite(obs, "an observation", self._place)
        return obs

    def _place(self, lane: int) -> str:
        return describe_place(self._name, self._row - self._started_at[lane], self._tasks[lane])


class VectorBackend:
    stopped_at: Any = None  # a vector environment cannot be copied

    def __init__(self, family: Family, max_envs: int, usage: Usage) -> None:
        self._max_envs, self._usage = max_envs, usage
        self._record = record_dtype(family.spec, ())
        self._pool_of = lru_cache(KEPT_BATCHES)(partial(VectorPool, family))
        self._stream: tuple[VectorPool, Any] | None = None  # and the actor's memory

    def collect(self, request: Request) -> Rollout:
        (waves,) = request.waves(1, self._max_envs)
        return assemble(request, [(wave, self._run(request, wave)) for wave in waves])

    def close(self) -> None:
        self._pool_of.cache_clear()
        self._stream = None

    def _run(self, request: Request, wave: Wave) -> Rollout:
        actor = RowActor(request, wave, self._record, self._usage)
        if request.resume and self._stream is not None:
            pool, memory = self._stream
            actor.go_on_from(memory)
        else:
            pool = self._pool_of(len(wave.tasks) * len(wave.slots))
            tasks = [request.tasks[task] for task in wave.tasks for _ in wave.slots]
            pool.assign(tasks, wave.take(request.streams)[..., 4].ravel())
            if request.quota is None:
                pool.begin(np.ones(len(tasks), bool), np.zeros(len(tasks), np.float32))
        if request.quota is not None:
            return _whole_episodes(pool, actor, request, wave)

        steps = [pool.last]
        for _ in range(request.rows):
            steps.append(pool.step(actor.act(pool.last), goes_on=True))
        self._stream = pool, actor.memory
        return actor.rollout(_stacked(steps), pool.last)


def _whole_episodes(pool: VectorPool, actor: RowActor, request: Request, wave: Wave) -> Rollout:
    """A lane that has ended idles until the next round, and keeps its memory and last reward."""
    tasks, slots = np.indices(wave.shape)
    is_real = (tasks < wave.real_tasks) & (slots < wave.real_slots)
    left, rewards = request.rows * is_real.ravel(), np.zeros(is_real.size, np.float32)
    rounds, first_memory = list[Rollout](), actor.memory
    while len(rounds) < (request.quota or 0) and left.any():
        pool.begin(left > 0, rewards)
        steps, kept = [pool.last], actor.memory
        while (playing := pool.last.active).any():
            steps.append(after := pool.step(actor.act(pool.last), goes_on=False))
            left = left - playing
            after.active[left <= 0] = False
            if request.quota != 1 and (ended := playing & ~after.active).any():
                rewards = np.where(ended, after.reward, rewards)
                kept = _chosen(ended.reshape(wave.shape), actor.memory, kept)
        rounds.append(actor.rollout(_stacked(steps), steps[-1])._replace(memory=None))
        actor.memory = kept
    if len(rounds) > 1:
        rounds = [_without_gaps(rounds, request.rows)]
    return rounds[0]._replace(memory=first_memory)


def _stacked(steps: list[Step]) -> Step:
    *fields, _ = zip(*steps, strict=True)
    return Step._make([*(np.array(field).swapaxes(0, 1) for field in fields), {}])


@jax.jit
@jax.vmap
@jax.vmap
def _chosen(is_new: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(is_new, a, b), new, old)


def _without_gaps(rounds: list[Rollout], rows: int) -> Rollout:
    joined = jax.tree.map(lambda *each: np.concatenate(each, axis=2), *rounds)
    order = np.argsort(~joined.valid, axis=2, kind="stable")[..., :rows]
    tasks, slots = np.indices(order.shape[:2])[..., None]
    return jax.tree.map(lambda x: x[tasks, slots, order], joined)
