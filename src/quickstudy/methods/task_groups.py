"""Run a function of one task over many, on all cores.

XLA spreads a single small matrix product over cores poorly, and a batch of all tasks falls out of
the cache. So tasks go in small groups, each one compiled call, and threads share the groups out.
Results keep their order, so they do not depend on timing.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from quickstudy.core.machine import usable_cores

T = TypeVar("T")

_ROWS_PER_GROUP = 2048

_threads = ThreadPoolExecutor(usable_cores(), thread_name_prefix="quickstudy")


def in_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """A compiled call releases the GIL, so it can run beside the caller's own work."""
    return _threads.submit(lambda: jax.block_until_ready(function(*arguments)))


def map_tasks(
    function: Callable[..., Any], shared: tuple[Any, ...], tasks: tuple[Any, ...], rows: int
) -> Any:
    """A compiled `vmap` of function(*shared, *task) over the leading axis of `tasks`.

    `rows` is the number of steps of a task, which sets the size of a group. Compilation is cached
    by the identity of `function`, so do not pass a new closure.
    """
    return join_tasks(map_groups(function, shared, group_tasks(tasks, rows)))


def task_mean(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.mean(axis=0, dtype=np.float64), tree)


def copy_for_tasks(tree: Any, tasks: int) -> Any:
    return jax.tree.map(lambda x: np.broadcast_to(x, (tasks, *x.shape)), tree)


def group_tasks(tree: Any, rows_per_task: int) -> list[Any]:
    """Split the leading axis into equal groups, so that one compilation serves them all."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = [np.asarray(leaf) for leaf in leaves]
    tasks = len(leaves[0])
    largest = min(tasks, max(1, _ROWS_PER_GROUP // rows_per_task))
    size = next(size for size in range(largest, 0, -1) if tasks % size == 0)
    return [
        jax.tree.unflatten(structure, [leaf[start : start + size] for leaf in leaves])
        for start in range(0, tasks, size)
    ]


def join_tasks(groups: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *groups)


def map_groups(
    function: Callable[..., Any], shared: tuple[Any, ...], groups: list[Any]
) -> list[Any]:
    """`map_tasks` for tasks that are in groups already, and stay so."""

    def call(group: Any) -> Any:
        return jax.block_until_ready(_on_group(function, shared, group))

    return [call(groups[0])] if len(groups) == 1 else list(_threads.map(call, groups))


@partial(jax.jit, static_argnums=0)
def _on_group(function: Callable[..., Any], shared: tuple[Any, ...], group: Any) -> Any:
    if len(jax.tree.leaves(group)[0]) > 1:
        return jax.vmap(partial(function, *shared))(*group)
    # Under `vmap`, even over one task, XLA fuses less.
    result = function(*shared, *jax.tree.map(lambda leaf: leaf[0], group))
    return jax.tree.map(lambda leaf: leaf[None], result)
