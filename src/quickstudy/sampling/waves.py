"""Divide K × E slots among shards, and each shard's share into waves that fit its pool."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np


class Wave(NamedTuple):
    """A block of slots that run together. All waves of a collection have one shape, so that one
    compiled call serves them; an index repeats where a wave has room to spare."""

    tasks: np.ndarray
    slots: np.ndarray
    real_tasks: int
    real_slots: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tasks), len(self.slots)

    def take(self, array: np.ndarray) -> np.ndarray:
        """This wave's part of an array [K, E, ...]."""
        return array[self.tasks[:, None], self.slots]

    def put(self, whole: np.ndarray, part: np.ndarray) -> None:
        """Write this wave's `part` [k, e, ...] into `whole` [K, E, ...]."""
        task, slot, tasks, slots = self.tasks[0], self.slots[0], self.real_tasks, self.real_slots
        whole[task : task + tasks, slot : slot + slots] = part[:tasks, :slots]


def plan_waves(tasks: int, slots: int, shards: int, max_envs: int) -> list[list[Wave]]:
    """The waves of each shard that has work, with at most `max_envs` slots live in all."""
    shards = min(shards, max_envs)
    # Keep a task's slots together where that balances as well.
    task_parts = min(
        range(min(shards, tasks), 0, -1),
        key=lambda parts: ceil(tasks / parts) * ceil(slots / (shards // parts)),
    )
    slot_parts = min(shards // task_parts, slots)
    envs_each = max_envs // (task_parts * slot_parts)

    # Wide in tasks first: an instance then keeps its task from wave to wave, with no rebuild.
    wave_tasks = _even_size(ceil(tasks / task_parts), envs_each)
    wave_slots = _even_size(ceil(slots / slot_parts), envs_each // wave_tasks)
    return [
        [
            Wave(task_block, slot_block, real_tasks, real_slots)
            for task_block, real_tasks in _blocks(task_share, wave_tasks)
            for slot_block, real_slots in _blocks(slot_share, wave_slots)
        ]
        for task_share in np.array_split(np.arange(tasks), task_parts)
        for slot_share in np.array_split(np.arange(slots), slot_parts)
    ]


@lru_cache(maxsize=8)  # a stream asks at every collection, which may be a single step
def plan_shares(tasks: int, slots: int, shards: int) -> list[Wave]:
    """Each shard's whole share, as one block."""
    return [share for (share,) in plan_waves(tasks, slots, shards, tasks * slots * shards)]


def _even_size(count: int, largest: int) -> int:
    return ceil(count / ceil(count / largest))


def _blocks(indices: np.ndarray, size: int) -> list[tuple[np.ndarray, int]]:
    blocks = [indices[start : start + size] for start in range(0, len(indices), size)]
    return [(np.pad(block, (0, size - len(block)), "edge"), len(block)) for block in blocks]
