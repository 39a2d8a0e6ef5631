"""Collect from a vector environment, whose lanes cannot pause and need not reset one by one.

So whole episodes are played in rounds, which all lanes begin together.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.family import Family
from quickstudy.core.types import Rollout, Step
from quickstudy.pools.native import KEPT_BATCHES
from quickstudy.pools.records import record_dtype
from quickstudy.pools.vector import VectorPool
from quickstudy.sampling.batched_actor import initial_memory, same_layout, take_apart
from quickstudy.sampling.host_rows import Row, RowActor, held_for, rollout_of
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.waves import Wave


class VectorBackend:
    stopped_at: Any = None  # it cannot be copied

    def __init__(self, family: Family, max_envs: int, usage: Usage) -> None:
        self._family, self._max_envs, self._usage = family, max_envs, usage
        self._record = record_dtype(family.spec, ())
        self._pools: dict[int, VectorPool] = {}
        self._stream: tuple[VectorPool, Any] | None = None  # and the actor's memory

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
                pool.begin(np.ones(len(tasks), bool), np.zeros(len(tasks), np.float32))
        actor = RowActor(form, arrays, held_streams, self._record, self._usage)
        if request.quota is not None:
            return _whole_episodes(pool, actor, memory, request, wave)

        steps, rows, first_memory = [pool.last], list[Row](), memory
        for number in range(request.rows):
            row, memory = actor.act(memory, pool.last, number)
            steps.append(pool.step(row[0], goes_on=True))
            rows.append(row)
        self._stream = pool, memory
        return rollout_of(wave, _stacked(steps), rows, first_memory)

    def _pool_of(self, lanes: int) -> VectorPool:
        if lanes not in self._pools:
            if len(self._pools) == KEPT_BATCHES:
                self._pools.popitem()
            self._pools[lanes] = VectorPool(self._family, lanes)
        return self._pools[lanes]


def _whole_episodes(
    pool: VectorPool, actor: RowActor, memory: Any, request: Request, wave: Wave
) -> Rollout:
    """A lane that has ended idles until the next round, and keeps its memory and last reward."""
    tasks, slots = np.indices(wave.shape)
    is_real = (tasks < wave.real_tasks) & (slots < wave.real_slots)
    left, rewards = request.rows * is_real.ravel(), np.zeros(is_real.size, np.float32)
    rounds, first_memory, number = list[Rollout](), memory, 0
    while len(rounds) < (request.quota or 0) and left.any():
        pool.begin(left > 0, rewards)
        steps, rows, kept = [pool.last], list[Row](), memory
        while (playing := pool.last.active).any():
            row, memory = actor.act(memory, pool.last, number)
            steps.append(after := pool.step(row[0], goes_on=False))
            rows.append(row)
            left, number = left - playing, number + 1
            after.active[left <= 0] = False
            if request.quota != 1 and (ended := playing & ~after.active).any():
                rewards = np.where(ended, after.reward, rewards)
                kept = _chosen(ended.reshape(wave.shape), memory, kept)
        actor.finish(steps[-1])
        rounds.append(rollout_of(wave, _stacked(steps), rows, None))
        memory = kept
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
