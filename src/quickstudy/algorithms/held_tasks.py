"""Tasks for environments that run on from one collection to the next."""

import math

import jax
from jaxtyping import Int, PRNGKeyArray, UInt

from quickstudy.core.protocols import Collect
from quickstudy.core.types import AnyArray, Task
from quickstudy.ops.host_random import stored_key


def task_turn(collect: Collect, rows: int, collections: Int[AnyArray, ""]) -> int:
    """New tasks restart the episodes, so each draw is held for at least a whole one."""
    return int(collections) // math.ceil(collect.spec.horizon / rows)


def tasks_of_turn(
    collect: Collect, count: int, seed: UInt[AnyArray, " words"], turn: int, like: PRNGKeyArray
) -> list[Task]:
    return collect.draw(count, jax.random.fold_in(stored_key(seed, like), turn))
