"""What `play` needs of an environment, and the frames that it keeps of an episode."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from quickstudy.core.errors import InputError, install_line

INSTALL = install_line("play")
USE_EVAL = "To see how it does, use quickstudy eval or quickstudy report."
PANEL_SIDE = 400  # pixels
USUAL_FPS = 20.0
MOST_FRAMES = 512
MOST_BYTES = 200 << 20  # of all reels together

Point = Sequence[float] | np.ndarray


class Sketch(NamedTuple):
    """A 2-D map of one step. It is drawn later, once a scale for all episodes is known."""

    bodies: Sequence[Point]  # each leaves a trail
    spots: Sequence[tuple[Point, float, str]] = ()  # centre, radius and kind
    walls: Sequence[tuple[Point, Point]] = ()  # opposite corners
    area: tuple[Point, Point] = ((-0.5, -0.5), (0.5, 0.5))  # always in view

    def places(self) -> list[Point]:
        return [*self.bodies, *self.area, *(spot[0] for spot in self.spots)]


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
    """The environment cannot render, whatever is installed."""


def undrawable(name: str, cause: str, fix: str) -> Undrawable:
    return Undrawable(f"{name} cannot be drawn: {cause}. {fix}")


def checked_picture(name: str, picture: Any) -> np.ndarray:
    """What `render` returned, as uint8 of [height, width, 3]."""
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


class CompressedImage(NamedTuple):
    size: tuple[int, int]
    data: bytes

    def image(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, zlib.decompress(self.data))


class Frame(NamedTuple):
    step: int
    total: float  # the return so far
    view: CompressedImage | Sketch


class Reel:
    """An episode's frames, one every `stride` steps. When it is full, the stride doubles."""

    def __init__(self, label: str, side: int, most_bytes: int) -> None:
        self.label, self.side, self.stride = label, side, 1
        self.frames: list[Frame] = []
        self._most_bytes = most_bytes

    def add(self, step: int, total: float, view: np.ndarray | Sketch) -> None:
        size = sum(len(x.view.data) for x in self.frames if isinstance(x.view, CompressedImage))
        if len(self.frames) >= MOST_FRAMES or size > self._most_bytes:
            self.stride *= 2
            self.frames = [frame for frame in self.frames if frame.step % self.stride == 0]
        stored = view if isinstance(view, Sketch) else self._compressed(view)
        self.frames.append(Frame(step, total, stored))

    def _compressed(self, picture: np.ndarray) -> CompressedImage:
        height, width, _ = picture.shape
        scale = self.side / max(height, width)
        size = (max(round(width * scale), 1), max(round(height * scale), 1))
        # A grid world's few pixels stay sharp.
        method = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC
        image = Image.fromarray(picture).resize(size, method)
        return CompressedImage(size, zlib.compress(image.tobytes(), 1))
