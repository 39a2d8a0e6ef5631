"""An actor's memory as one float32 vector, in which all zeros stand for the initial memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from quickstudy.core.errors import InputError

_HALF = np.int32(1 << 16)  # float32 holds each half of an int32 exactly


class PackedMemory:
    """The first entry is 1 once the actor has acted."""

    def __init__(self, initial: Any) -> None:
        leaves, self._structure = jax.tree.flatten(initial)
        self._initial = [jnp.asarray(leaf) for leaf in leaves]
        for leaf in self._initial:
            if leaf.dtype not in (np.float32, np.int32, bool):
                raise InputError(
                    f"This actor cannot be exported: its memory holds {leaf.dtype}. Keep only "
                    "float32, int32 and bool there."
                )
        self.size = 1 + sum(map(_width, self._initial))

    def pack(self, memory: Any) -> Float[Array, " packed"]:
        parts = [jnp.ones(1, np.float32)]
        for leaf, like in zip(jax.tree.leaves(memory), self._initial, strict=True):
            flat = jnp.asarray(leaf, like.dtype).reshape(math.prod(like.shape))
            is_whole = like.dtype == np.int32
            parts += [jax.lax.div(flat, _HALF), jax.lax.rem(flat, _HALF)] if is_whole else [flat]
        return jnp.concatenate(parts, dtype=np.float32)

    def unpack(self, packed: Float[Array, " packed"]) -> tuple[Any, Bool[Array, ""]]:
        """The memory, and whether it is the initial one."""
        is_new, leaves, start = packed[0] == 0, [], 1
        for like in self._initial:
            flat = packed[start : start + _width(like)].astype(like.dtype)
            if like.dtype == np.int32:
                flat = flat[: like.size] * _HALF + flat[like.size :]
            leaves.append(jnp.where(is_new, like, flat.reshape(like.shape)))
            start += _width(like)
        return jax.tree.unflatten(self._structure, leaves), is_new


def _width(leaf: Shaped[Array, "..."]) -> int:
    return leaf.size * (2 if leaf.dtype == np.int32 else 1)
