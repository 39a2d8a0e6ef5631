"""Reading and writing at indices.

JAX applies each operation to the elements' own flat positions, which gives a table for indices of
zero. Other indices only shift that table, so one flat Gather or Scatter serves for every form.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from quickstudy.export.primitives import Operation, Rule


def _positions(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _past_the_end(x: Any) -> np.int32:
    return np.int32(math.prod(x.shape))


def _window_positions(
    shape: Sequence[int], numbers: lax.GatherDimensionNumbers, sizes: Sequence[int], starts: Any
) -> tuple[Any, Any]:
    """The flat positions that a gather reads, with its windows moved inside, and which were."""
    table = lax.gather(_positions(shape), np.zeros(starts.shape, np.int32), numbers, tuple(sizes))
    shift, inside = jnp.zeros(starts.shape[:-1], np.int32), jnp.ones(starts.shape[:-1], bool)
    for place, axis in enumerate(numbers.start_index_map):
        start = starts[..., place].astype(np.int32)
        moved = jnp.clip(start, 0, shape[axis] - sizes[axis])
        shift, inside = shift + moved * math.prod(shape[axis + 1 :]), inside & (moved == start)
    batch_axes = [axis for axis in range(table.ndim) if axis not in numbers.offset_dims]
    shift, inside = (lax.broadcast_in_dim(x, table.shape, batch_axes) for x in (shift, inside))
    return table + shift, inside


def _block_positions(shape: Sequence[int], sizes: Sequence[int], *starts: Any) -> Any:
    axes = tuple(range(len(shape)))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return _window_positions(shape, numbers, sizes, jnp.stack(starts))[0]


def _read(op: Operation, x: Any, positions: Any) -> str:
    return op.graph.node("Gather", op.graph.reshape(x, [math.prod(x.shape)]), positions)


def _write(op: Operation, x: Any, positions: Any, updates: Any, reduction: str = "none") -> str:
    """A position just past the end drops its update."""
    graph = op.graph
    spare = op.traced(lambda x: jnp.append(x, jnp.zeros(1, x.dtype)), x)
    flat = op.traced(lambda *arrays: [each.ravel() for each in arrays], positions, updates)
    written = graph.node("ScatterElements", spare, *flat, reduction=reduction)
    return graph.reshape(graph.node("Slice", written, [0], [-1], [0]), op.shape)


def _gather(op: Operation, x: Any, starts: Any) -> str:
    window = op.params["dimension_numbers"], op.params["slice_sizes"]
    positions, inside = op.traced(partial(_window_positions, x.shape, *window), starts)
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _read(op, x, positions)
    filled = op.traced(jnp.append, x, np.array(op.params["fill_value"], x.dtype))
    return _read(op, filled, op.traced(jnp.where, inside, positions, _past_the_end(x)))


def _scatter(reduction: str, op: Operation, x: Any, starts: Any, updates: Any) -> str:
    window_axes, inserted, start_map, *batching = op.params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(window_axes, inserted, start_map, *batching)
    window = iter(updates.shape[axis] for axis in window_axes)
    sizes = [1 if a in (*inserted, *batching[0]) else next(window) for a in range(len(x.shape))]
    positions, inside = op.traced(partial(_window_positions, x.shape, numbers, sizes), starts)
    if op.params["mode"] != lax.GatherScatterMode.CLIP:
        positions = op.traced(jnp.where, inside, positions, _past_the_end(x))
    return _write(op, x, positions, updates, reduction)


def _dynamic_slice(op: Operation, x: Any, *starts: Any) -> str:
    return _read(op, x, op.traced(partial(_block_positions, x.shape, op.shape), *starts))


def _dynamic_update(op: Operation, x: Any, update: Any, *starts: Any) -> str:
    positions = op.traced(partial(_block_positions, x.shape, update.shape), *starts)
    return _write(op, x, positions, update)


def _pad(op: Operation, x: Any, value: Any) -> str:
    table = lax.pad(_positions(x.shape), np.int32(-1), op.params["padding_config"])
    return _read(op, op.traced(jnp.append, x, value), table)


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "pad": _pad,
    "rev": lambda op, x: _read(op, x, np.flip(_positions(x.shape), op.params["dimensions"])),
    "scatter": partial(_scatter, "none"),
    **{f"scatter-{kind}": partial(_scatter, kind) for kind in ("add", "mul", "min", "max")},
}
