"""Between a batch of sequences and its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax


def as_rows(tree: Any) -> Any:
    """[N, T, ...] to [N × T, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def unroll(step: Callable[[Any, Any], Any], hidden: Any, rows: Any) -> tuple[Any, Any]:
    """Run `step` along sequences of `rows` [N, T], from `hidden` [N]. Outputs are [N × T]."""
    if hidden is None:
        return jax.vmap(lambda row: step(None, row))(as_rows(rows))
    # Recomputing a step is faster than storing its activations, which fall out of the cache.
    step = jax.checkpoint(partial(step), prevent_cse=False)
    hidden, outputs = jax.vmap(lambda *sequence: jax.lax.scan(step, *sequence))(hidden, rows)
    return hidden, as_rows(outputs)
