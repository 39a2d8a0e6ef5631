"""The frames of one episode, in bounded memory."""

import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from quickstudy.play.scene import Sketch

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
