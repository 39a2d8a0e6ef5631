"""A pytree of arrays as one vector. Unlike `ravel_pytree`'s, the way back is hashable."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from quickstudy.core.types import AnyArray


class FlatLayout(NamedTuple):
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def unflatten(self, vector: Float[AnyArray, " parameters"]) -> Any:
        leaves, start = [], 0
        for shape in self.shapes:
            leaves.append(vector[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return self.structure.unflatten(leaves)


def flatten(tree: Any) -> tuple[np.ndarray, FlatLayout]:
    leaves, structure = jax.tree.flatten(tree)
    vector = np.concatenate([np.asarray(leaf).ravel() for leaf in leaves])
    return vector, FlatLayout(structure, tuple(leaf.shape for leaf in leaves))
