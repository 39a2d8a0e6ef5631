"""Where a collection by rows has stopped, as arrays that a checkpoint or a message can hold."""

from typing import Any

import jax
import jax.numpy as jnp

from quickstudy.sampling.batched_actor import same_layout

Stop = dict[str, list[Any]]  # the arrays of the "slots", and of the actor's "memory"


def plain_arrays(tree: Any) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def filled(fresh: Any, arrays: list[Any]) -> Any:
    """`fresh` with these arrays for its own, unless they are another actor's or environment's."""
    if not same_layout(plain_arrays(fresh), arrays):
        return fresh
    leaves, structure = jax.tree.flatten(fresh)
    restored = [
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, restored)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
