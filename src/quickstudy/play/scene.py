"""What `play` needs of an environment, whichever back end it trains on."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from quickstudy.core.errors import InputError, import_extra, install_line

INSTALL = install_line("play")
NO_FIX = "To see how it does, use quickstudy eval or quickstudy report."
PANEL_SIDE = 400  # pixels
USUAL_FPS = 20.0

Point = Sequence[float] | np.ndarray


class Sketch(NamedTuple):
    """A moment on a plane. It is drawn later, once the scale that suits all episodes is known."""

    bodies: Sequence[Point]  # each leaves a trail
    spots: Sequence[tuple[Point, float, str]] = ()  # a place, a radius and a kind
    walls: Sequence[tuple[Point, Point]] = ()  # opposite corners
    area: tuple[Point, Point] = ((-0.5, -0.5), (0.5, 0.5))  # the least that is shown


class Scene(Protocol):
    """One environment on one task, which can be drawn."""

    def reset(self, seed: int) -> Any:
        """The raw observation."""

    def step(self, action: Any) -> tuple[Any, float, bool]:
        """For a legal action: the raw observation, the reward, and whether the episode is over."""

    def draw(self) -> np.ndarray | Sketch: ...

    def fps(self) -> float:
        """Steps in a second."""

    def close(self) -> None: ...


class Undrawable(InputError):
    """The environment has no pictures to give, whatever is installed."""


def undrawable(name: str, cause: str, fix: str) -> Undrawable:
    return Undrawable(f"{name} cannot be drawn: {cause}. {fix}")


def checked_picture(name: str, picture: Any) -> np.ndarray:
    """As [height, width, 3] of uint8."""
    array = np.asarray(picture if hasattr(picture, "__array__") else ())
    if array.ndim == 2:
        array = array[..., None]
    is_image = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.dtype.kind in "uif"
    if not (is_image and array.size):
        found = f"shape {picture.shape}" if hasattr(picture, "shape") else type(picture).__name__
        fix = "Have it return an RGB array of shape (height, width, 3)."
        raise undrawable(name, f"its render gave {found}", fix)
    if array.dtype.kind == "f":
        array = np.nan_to_num(array) * (255 if np.max(array) <= 1 else 1)
    rgb = np.broadcast_to(array[..., :3], (*array.shape[:2], 3))
    return np.ascontiguousarray(np.clip(rgb, 0, 255), np.uint8)


def require_module(module: str, purpose: str) -> Any:
    return import_extra(module, "play", f"{purpose} needs the play extra")
