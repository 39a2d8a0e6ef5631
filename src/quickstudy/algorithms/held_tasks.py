"""Tasks for environments that run on from one collection to the next."""

import math

import jax

from quickstudy.core.protocols import Collect
from quickstudy.core.types import Array, Key, Task
from quickstudy.ops.host_random import stored_key


def task_turn(collect: Collect, rows: int, collections: Array) -> int:
    """New tasks restart the episodes, so each draw is held for at least a whole one."""
    return int(collections) // math.ceil(collect.spec.horizon / rows)


def tasks_of_turn(collect: Collect, count: int, seed: Array, turn: int, like: Key) -> list[Task]:
    return collect.draw(count, jax.random.fold_in(stored_key(seed, like), turn))
