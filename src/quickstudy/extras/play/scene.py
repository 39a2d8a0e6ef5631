"""What `play` needs of an environment, whichever back end it trains on."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageDraw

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


# The frames of one episode, in bounded memory.

MOST_FRAMES = 512
MOST_BYTES = 200 << 20  # of all reels together


class Packed(NamedTuple):
    size: tuple[int, int]
    data: bytes

    def image(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, zlib.decompress(self.data))


class Frame(NamedTuple):
    step: int
    total: float  # the return so far
    view: Packed | Sketch


class Reel:
    """It holds a frame every `stride` steps. When full it drops every second, and doubles that."""

    def __init__(self, label: str, side: int, most_bytes: int) -> None:
        self.label, self.side, self.stride = label, side, 1
        self.frames: list[Frame] = []
        self._most_bytes = most_bytes

    def add(self, step: int, total: float, view: np.ndarray | Sketch) -> None:
        held = sum(len(x.view.data) for x in self.frames if isinstance(x.view, Packed))
        if len(self.frames) >= MOST_FRAMES or held > self._most_bytes:
            self.stride *= 2
            self.frames = [frame for frame in self.frames if frame.step % self.stride == 0]
        kept = view if isinstance(view, Sketch) else self._packed(view)
        self.frames.append(Frame(step, total, kept))

    def _packed(self, picture: np.ndarray) -> Packed:
        height, width, _ = picture.shape
        scale = self.side / max(height, width)
        size = (max(round(width * scale), 1), max(round(height * scale), 1))
        # A grid world's few pixels stay sharp.
        method = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC
        image = Image.fromarray(picture).resize(size, method)
        return Packed(size, zlib.compress(image.tobytes(), 1))


# Draw sketches of a plane, all at one scale.

_FINENESS = 2  # Pillow does not smooth edges, so it draws larger and shrinks
_GROUND, _WALL = "#e8ebef", "#59616e"
_SPOTS = {"goal": "#7ccf9a", "good": "#7ccf9a", "bad": "#e5604d", "spent": "#b4b9c2"}
_BODIES = (("#1f5fbf", "#8fb2e6"), ("#b86a00", "#e8c08a"), ("#7b3fb0", "#c4a6dd"))  # and trails


class Plane:
    """The square that holds all that these sketches show."""

    def __init__(self, sketches: Sequence[Sketch], side: int) -> None:
        places = np.array(
            [
                x
                for each in sketches
                for x in (*each.bodies, *each.area, *(s[0] for s in each.spots))
            ]
        )
        low, high = places.min(axis=0), places.max(axis=0)
        self._side, self._centre = side * _FINENESS, (low + high) / 2
        self._scale = self._side / (1.12 * (high - low).max())

    def picture(self, history: Sequence[Sketch]) -> Image.Image:
        """The last of them, with the trails that led to it."""
        image, now, unit = (
            Image.new("RGB", (self._side,) * 2, _GROUND),
            history[-1],
            self._side / 400,
        )
        pen = ImageDraw.Draw(image)
        for corners in now.walls:
            pen.rectangle(np.sort(self._pixels(corners), axis=0).ravel().tolist(), _WALL)
        for place, radius, kind in now.spots:
            self._disc(pen, place, max(radius * self._scale, 9 * unit), _SPOTS[kind])
        for number, place in enumerate(now.bodies):
            colour, faint = _BODIES[number % len(_BODIES)]
            trail = [each.bodies[number] for each in history]
            pen.line(self._pixels(trail).ravel().tolist(), faint, round(2 * unit))
            self._disc(pen, trail[0], 3 * unit, _WALL)
            self._disc(pen, place, 5.5 * unit, colour)
        return image.reduce(_FINENESS)

    def _disc(self, pen: ImageDraw.ImageDraw, place: Point, radius: float, colour: str) -> None:
        (centre,) = self._pixels([place])
        pen.ellipse([*(centre - radius), *(centre + radius)], colour)

    def _pixels(self, places: Sequence[Point]) -> np.ndarray:
        return self._side / 2 + (np.array(places) - self._centre) * [self._scale, -self._scale]
