"""Observations and actions in the form that a network takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from quickstudy.core.spaces import (
    ActionSpace,
    Box,
    Space,
    flat_parts,
    is_image,
    mask_span,
    without_mask,
)
from quickstudy.core.types import AnyArray
from quickstudy.learning.normalizer import Normalizer

Image = Shaped[AnyArray, "*rows height width channels"]


class Observation(NamedTuple):
    """A flat observation in its parts."""

    vector: Float[Array, "*rows vector"]  # normalized
    images: tuple[Image, ...]
    first: Bool[AnyArray, "*rows"]  # begins an episode; may be None for a feed-forward network
    mask: Float[AnyArray, "*rows choices"]  # of the allowed actions, or None


@dataclass(frozen=True)
class ObservationLayout:
    """Where each part lies in the flat observation. Its methods take any leading axes."""

    vector_spans: tuple[tuple[int, int], ...]
    image_starts: tuple[tuple[int, tuple[int, ...]], ...]  # each image's offset and shape
    mask_span: tuple[int, int] | None

    @classmethod
    def of(cls, space: Space) -> "ObservationLayout":
        spans, images, start = [], [], 0
        for part in flat_parts(without_mask(space)):
            if is_image(part):
                images.append((start, part.shape))
            else:
                spans.append((start, start + part.size))
            start += part.size
        return cls(tuple(spans) if images else ((0, start),), tuple(images), mask_span(space))

    @property
    def vector_size(self) -> int:
        return sum(stop - start for start, stop in self.vector_spans)

    def vector(
        self, obs: Shaped[AnyArray, "*rows obs"], xp: Any = jnp
    ) -> Float[AnyArray, "*rows vector"]:
        parts = [obs[..., start:stop] for start, stop in self.vector_spans or ((0, 0),)]
        return xp.concatenate(parts, axis=-1).astype(np.float32)

    def images(self, obs: Shaped[AnyArray, "*rows obs"]) -> tuple[Image, ...]:
        images = []
        for start, shape in self.image_starts:
            pixels = obs[..., start : start + np.prod(shape)].reshape(*obs.shape[:-1], *shape)
            if len(shape) == 2:
                pixels = pixels[..., None]
            elif shape[0] < min(shape[1:]):  # channels first
                pixels = pixels.swapaxes(-3, -2).swapaxes(-2, -1)
            images.append(pixels)
        return tuple(images)

    def read(
        self,
        obs: Shaped[AnyArray, "*rows obs"],
        normalizer: Normalizer,
        first: Bool[AnyArray, "*rows"] | None = None,
    ) -> Observation:
        mask = self.mask_span and obs[..., slice(*self.mask_span)]
        return Observation(normalizer(self.vector(obs)), self.images(obs), first, mask)


def action_features(
    space: ActionSpace, action: Shaped[AnyArray, "*rows action"]
) -> Float[Array, "*rows features"]:
    """Actions [..., parts] as a network's input: clipped to the bounds, or centred one-hots."""
    if isinstance(space, Box):
        low, high = (np.broadcast_to(x, action.shape) for x in space.policy_bounds)
        return jnp.clip(action, low, high)
    parts = enumerate(space.counts)
    one_hots = [jax.nn.one_hot(action[..., part], count) - 1 / count for part, count in parts]
    return jnp.concatenate(one_hots, axis=-1)


def action_feature_size(space: ActionSpace) -> int:
    return space.size if isinstance(space, Box) else sum(space.counts)
