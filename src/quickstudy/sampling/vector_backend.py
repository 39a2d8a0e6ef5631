"""Collect from a vector environment, whose lanes cannot pause and need not reset one by one.

So whole episodes are played in rounds, which all lanes begin together.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.errors import RunError
from quickstudy.core.family import Family
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import Rollout, Task
from quickstudy.pools.native import KEPT_BATCHES
from quickstudy.pools.records import as_step, copy_records, record_dtype
from quickstudy.sampling.batched_actor import initial_memory, same_layout, take_apart
from quickstudy.sampling.host_rows import Row, RowActor, held_for, rollout_of
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.waves import Wave


class VectorBackend:
    stopped_at: Any = None  # it cannot be copied

    def __init__(self, family: Family, max_envs: int, usage: Usage) -> None:
        self._family, self._max_envs, self._usage = family, max_envs, usage
        self._pools: dict[int, _Pool] = {}
        self._stream: tuple[_Pool, Any] | None = None  # and the actor's memory

    def collect(self, request: Request) -> Rollout:
        (waves,) = request.waves(1, self._max_envs)
        return assemble(request, [(wave, self._run(request, wave)) for wave in waves])

    def close(self) -> None:
        self._pools.clear()
        self._stream = None

    def _run(self, request: Request, wave: Wave) -> Rollout:
        form, arrays = take_apart(request.actor, len(request.tasks))
        arrays, streams = form.for_tasks(arrays, wave.tasks), wave.take(request.streams)
        *arrays, held_streams = held_for(request.rows, [*arrays, streams])
        memory = initial_memory(form, arrays, held_streams)
        if request.resume and self._stream is not None:
            pool, last_memory = self._stream
            memory = last_memory if same_layout(memory, last_memory) else memory
        else:
            pool = self._pool_of(len(wave.tasks) * len(wave.slots))
            tasks = [request.tasks[task] for task in wave.tasks for _ in wave.slots]
            pool.assign(tasks, streams[..., 4].ravel())
            if request.quota is None:
                pool.begin(np.ones(len(tasks), bool), 0)
        actor = RowActor(form, arrays, held_streams, pool.records, self._usage)
        if request.quota is not None:
            return _whole_episodes(pool, actor, memory, request, wave)

        steps, rows, first_memory = [copy_records(pool.records)], list[Row](), memory
        for row in range(request.rows):
            action, memory, extras = actor.act(memory, steps[-1], row)
            steps.append(pool.step(action, goes_on=True))
            rows.append((action, jax.tree.map(np.asarray, extras)))
        self._stream = pool, memory
        return rollout_of(wave, steps, rows, first_memory)

    def _pool_of(self, lanes: int) -> "_Pool":
        if lanes not in self._pools:
            if len(self._pools) == KEPT_BATCHES:
                self._pools.popitem()
            self._pools[lanes] = _Pool(self._family, lanes)
        return self._pools[lanes]


def _whole_episodes(
    pool: "_Pool", actor: RowActor, memory: Any, request: Request, wave: Wave
) -> Rollout:
    """A lane that has ended idles until the next round, and keeps its memory and last reward."""
    tasks, slots = np.indices(wave.shape)
    is_real = (tasks < wave.real_tasks) & (slots < wave.real_slots)
    left, rewards = request.rows * is_real.ravel(), np.zeros(is_real.size, np.float32)
    rounds, first_memory, row = list[Rollout](), memory, 0
    while len(rounds) < (request.quota or 0) and left.any():
        pool.begin(left > 0, rewards)
        steps, rows, kept = [copy_records(pool.records)], list[Row](), memory
        while (playing := steps[-1]["active"]).any():
            action, memory, extras = actor.act(memory, steps[-1], row)
            steps.append(after := pool.step(action, goes_on=False))
            rows.append((action, jax.tree.map(np.asarray, extras)))
            left, row = left - playing, row + 1
            after["active"] = pool.records["active"] = after["active"] & (left > 0)
            if request.quota != 1 and (ended := playing & ~after["active"]).any():
                rewards[ended] = after["reward"][ended]
                kept = _chosen(ended.reshape(wave.shape), memory, kept)
        actor.finish(steps[-1])
        rounds.append(rollout_of(wave, steps, rows, None))
        memory = kept
    if len(rounds) > 1:
        rounds = [_without_gaps(rounds, request.rows)]
    return rounds[0]._replace(memory=first_memory)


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


class _Pool:
    """The lanes, with their latest step as records."""

    def __init__(self, family: Family, lanes: int) -> None:
        self._name, self._spec, self._batch = family.name, family.spec, family.open_batch(lanes, 1)
        self._spends_a_row = family.plain.autoreset == "NextStep"
        self._resets_alone = family.plain.autoreset == "Disabled"
        self.records = np.zeros(lanes, record_dtype(family.spec, ()))
        self._out, self._all = as_step(self.records), np.arange(lanes)

    def assign(self, tasks: list[Task], seeds: np.ndarray) -> None:
        self._tasks, self._seeds = tasks, seeds.astype(np.uint64)
        self._batch.assign(tasks)

    def begin(self, active: np.ndarray, rewards: Any) -> None:
        out, self._row, self._started_at = self._out, 0, np.zeros(len(active), int)
        out.terminated[:] = out.truncated[:] = False
        out.active[:], out.first[:], out.reward[:] = active, active, rewards
        self._start(self._all)
        self._check_finite(out.obs, "an observation")

    def step(self, actions: np.ndarray, goes_on: bool) -> np.ndarray:
        """In a row that the simulator spends on a lane's reset, that lane is not active."""
        out, self._row = self._out, self._row + 1
        self._batch.advance(self._all, self._spec.action.legal(actions.reshape(len(out.obs), -1)))
        result = self._batch.outcome()
        out.obs[:] = out.final_obs[:] = result.obs
        out.reward[:], out.success[:] = result.reward, result.success
        out.terminated[:], out.truncated[:] = result.terminated, result.truncated
        ended = out.terminated | out.truncated
        starting = ~out.active if self._spends_a_row else ended
        if self._row - self._started_at.min() >= self._spec.horizon:
            is_due = (self._row - self._started_at >= self._spec.horizon) & out.active
            if (is_due & ~ended).any():  # at our limit, of which the simulator knows nothing
                is_due |= not self._resets_alone
                starting = ended = ended | is_due
            out.truncated[:] |= is_due & ~out.terminated

        if not goes_on:
            out.active[:] &= ~ended
            out.first[:] = False
            starting = ended & self._resets_alone  # or else it would refuse the next step
        else:
            starting = ended if ended.all() else starting
            out.first[:], out.active[:] = starting, starting | ~ended
        self._check_finite(out.final_obs, "an observation")
        self._check_finite(out.reward, "a reward")
        if (lanes := starting.nonzero()[0]).size and (goes_on or out.active.any()):
            self._start(lanes)
        return copy_records(self.records)

    def _start(self, lanes: np.ndarray) -> None:
        self._seeds += np.uint64(0x9E3779B97F4A7C15)  # a Weyl sequence, so that no seed recurs
        self._out.obs[lanes] = self._batch.reset(lanes, self._seeds[lanes])[lanes]
        self._started_at[lanes] = self._row

    def _check_finite(self, values: np.ndarray, what: str) -> None:
        if np.count_nonzero(finite := np.isfinite(values)) < finite.size:
            lane = np.argwhere(~finite)[0, 0]
            place = f"at step {self._row - self._started_at[lane]} on"
            raise RunError(
                f"{self._name} {place} {describe_task(self._tasks[lane])} gave {what} with NaN or "
                "infinity."
            )
