"""One Minari episode, from its arrays by path, whichever storage held them."""

import io
import math
import re

import numpy as np

from quickstudy.extras.demos.episodes import (
    Episode,
    chosen_members,
    from_extra,
    no_plain_actions,
    require_within_limit,
)
from quickstudy.extras.demos.roles import Columns

_JPEG_START = b"\xff\xd8\xff"


def minari_episode(
    name: str, arrays: dict[str, np.ndarray], columns: Columns, image_sizes: list[int]
) -> Episode:
    """`image_sizes` gathers the bytes of the dataset's decoded images."""
    if "actions" not in arrays:
        raise no_plain_actions(name)
    members = {
        re.sub(r"(^|/)_index_", r"\1", path.partition("/")[2]): values
        for path, values in arrays.items()
        if path.partition("/")[0] == "observations"
    }
    chosen = chosen_members(name, members, columns)
    decoded = {key: _decoded(name, x, image_sizes) for key, x in chosen.items()}
    terminated = bool(arrays["terminations"].reshape(-1)[-1])
    return Episode(decoded.get("", decoded), arrays["actions"], arrays["rewards"], terminated)


def _decoded(name: str, values: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Minari stores images as JPEG: rows of bytes, which may be of one length."""
    is_bytes = values.dtype.kind == "O" or (values.dtype == np.uint8 and values.ndim == 2)
    if not is_bytes or not all(bytes(row[:3]) == _JPEG_START for row in values):
        return values
    pillow, frames = from_extra("PIL.Image", f"{name} has JPEG images, which"), []
    for row in values:
        with pillow.open(io.BytesIO(bytes(row)), formats=["JPEG"]) as image:
            sizes[:] = [sum(sizes) + math.prod(image.size) * len(image.getbands())]
            require_within_limit(name, sizes[0])
            frames.append(np.asarray(image))
    return np.stack(frames)
