"""Draw sketches of a plane, all at one scale."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from quickstudy.play.scene import Point, Sketch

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
