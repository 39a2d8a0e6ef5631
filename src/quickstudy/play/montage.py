"""A film's panels side by side, with their captions: the pictures that a viewer sees."""

import math
from bisect import bisect_right
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont

from quickstudy.play.episodes import Film
from quickstudy.play.reel import Packed, Reel
from quickstudy.play.scene import Sketch
from quickstudy.play.sketching import Plane

HOLD_SECONDS = 2  # on the last picture

_GAP, _TITLE_HEIGHT, _CAPTION_HEIGHT = 8, 30, 42  # pixels
_NARROWEST = 300
_SLOWEST_FPS, _FASTEST_FPS = 10, 50  # a GIF can show no more


class Montage:
    """An episode that ends before the others stays on its last frame."""

    def __init__(self, film: Film) -> None:
        self._title, self._reels = film.title, film.reels
        stride = max(reel.stride for reel in film.reels)
        last = max(reel.frames[-1].step for reel in film.reels)
        self._steps = [*range(0, last, stride), last]
        # In real time, unless so many frames were dropped that this would be a slide show.
        real = film.steps_per_second
        self.fps = min(max(real / stride, min(real, _SLOWEST_FPS), 1), _FASTEST_FPS)

        views = [frame.view for reel in film.reels for frame in reel.frames]
        side, sketches = film.reels[0].side, [x for x in views if isinstance(x, Sketch)]
        self._plane = Plane(sketches, side) if sketches else None
        sizes = [x.size if isinstance(x, Packed) else (side, side) for x in views]
        width, height = map(max, zip(*sizes, strict=True))
        self._cell = max(width, min(side, _NARROWEST)) + _GAP, height + _CAPTION_HEIGHT + _GAP
        count = len(film.reels)
        rows = math.isqrt(count)
        self._columns = math.ceil(count / rows)
        size = (_GAP + self._columns * self._cell[0], _TITLE_HEIGHT + rows * self._cell[1])
        self.size = (size[0] + size[0] % 2, size[1] + size[1] % 2)  # H.264 needs even sides
        self._font = ImageFont.load_default(15)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Image.Image]:
        return map(self.picture, range(len(self)))

    def picture(self, number: int) -> Image.Image:
        canvas = Image.new("RGB", self.size, "white")
        self._write(canvas, self._title, (_GAP, _GAP), self.size[0], "#59616e")
        for index, reel in enumerate(self._reels):
            row, column = divmod(index, self._columns)
            corner = (_GAP + column * self._cell[0], _TITLE_HEIGHT + row * self._cell[1])
            self._panel(canvas, reel, self._steps[number], *corner)
        return canvas

    def _panel(self, canvas: Image.Image, reel: Reel, step: int, left: int, top: int) -> None:
        so_far = reel.frames[: bisect_right(reel.frames, step, key=lambda frame: frame.step)]
        now = so_far[-1]
        if isinstance(now.view, Packed):
            picture = now.view.image()
        else:
            assert self._plane is not None
            picture = self._plane.picture([x.view for x in so_far if isinstance(x.view, Sketch)])
        canvas.paste(picture, (left, top + _CAPTION_HEIGHT))
        score = f"return {now.total:,.2f}, step {now.step:,}"
        self._write(canvas, reel.label, (left, top), self._cell[0], "black")
        self._write(canvas, score, (left, top + _CAPTION_HEIGHT // 2), self._cell[0], "#59616e")

    def _write(
        self, canvas: Image.Image, text: str, place: tuple[int, int], room: int, colour: str
    ) -> None:
        if (length := self._font.getlength(text)) > room - 2 * _GAP:
            text = text[: int(len(text) * (room - 2 * _GAP) / length) - 4] + "..."
        ImageDraw.Draw(canvas).text(place, text, colour, self._font)
