"""A film's panels side by side, in a window or as a GIF or an MP4."""

import contextlib
import math
import os
import subprocess
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from quickstudy.core.errors import InputError, RunError, import_extra
from quickstudy.core.files import draft_of
from quickstudy.extras.play.episodes import Film
from quickstudy.extras.play.mujoco_scene import has_display
from quickstudy.extras.play.scene import INSTALL, CompressedImage, Point, Reel, Sketch

HOLD_SECONDS = 2  # on the last picture

_GAP, _TITLE_HEIGHT, _CAPTION_HEIGHT = 8, 30, 42  # pixels
_NARROWEST = 300
_SLOWEST_FPS, _FASTEST_FPS = 10, 50  # a GIF can show no more
_HEADLESS_DRIVERS = ("dummy", "offscreen", "evdev")  # SDL silently falls back on these

_SUPERSAMPLING = 2  # Pillow does not antialias, so maps are drawn larger and shrunk
_GROUND, _WALL = "#e8ebef", "#59616e"
_SPOTS = {"goal": "#7ccf9a", "good": "#7ccf9a", "bad": "#e5604d", "spent": "#b4b9c2"}
_BODIES = (("#1f5fbf", "#8fb2e6"), ("#b86a00", "#e8c08a"), ("#7b3fb0", "#c4a6dd"))  # body, trail


class Montage:
    """A film's video frames. An episode that ends early stays on its last frame."""

    def __init__(self, film: Film) -> None:
        self._title, self._reels = film.title, film.reels
        stride = max(reel.stride for reel in film.reels)
        last = max(reel.frames[-1].step for reel in film.reels)
        self._steps = [*range(0, last, stride), last]
        # Play in real time, unless dropped frames would take the rate below _SLOWEST_FPS.
        real = film.steps_per_second
        self.fps = min(max(real / stride, min(real, _SLOWEST_FPS), 1), _FASTEST_FPS)

        views = [frame.view for reel in film.reels for frame in reel.frames]
        side, sketches = film.reels[0].side, [x for x in views if isinstance(x, Sketch)]
        self._map = _Map(sketches, side) if sketches else None
        sizes = [x.size if isinstance(x, CompressedImage) else (side, side) for x in views]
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
        if isinstance(now.view, CompressedImage):
            picture = now.view.image()
        else:
            assert self._map is not None
            picture = self._map.picture([x.view for x in so_far if isinstance(x.view, Sketch)])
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


class _Map:
    """Draws sketches to one scale, in a square that contains them all."""

    def __init__(self, sketches: Sequence[Sketch], side: int) -> None:
        places = np.array([x for each in sketches for x in each.places()])
        low, high = places.min(axis=0), places.max(axis=0)
        self._side, self._centre = side * _SUPERSAMPLING, (low + high) / 2
        self._scale = self._side / (1.12 * (high - low).max())

    def picture(self, history: Sequence[Sketch]) -> Image.Image:
        """The last sketch, with the trails that led to it."""
        now, unit = history[-1], self._side / 400
        image = Image.new("RGB", (self._side,) * 2, _GROUND)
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
        return image.reduce(_SUPERSAMPLING)

    def _disc(self, pen: ImageDraw.ImageDraw, place: Point, radius: float, colour: str) -> None:
        (centre,) = self._pixels([place])
        pen.ellipse([*(centre - radius), *(centre + radius)], colour)

    def _pixels(self, places: Sequence[Point]) -> np.ndarray:
        return self._side / 2 + (np.array(places) - self._centre) * [self._scale, -self._scale]


def checked_destination(name: str) -> Path:
    """Check the format, the encoder and the folder before any episode is played."""
    path = Path(name).expanduser().absolute()  # a simulator may change directory
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--video takes a name that ends in .gif or .mp4, not {name!r}.")
    if path.suffix.lower() == ".mp4":
        _ffmpeg()
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{name} is not a file. Give another --video.")
        with draft_of(next(x for x in path.parents if x.exists()) / path.name):
            return path
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Give another --video.") from error


def write_video(montage: Montage, path: Path) -> None:
    try:
        with draft_of(path) as draft:
            _WRITERS[path.suffix.lower()](montage, draft)
            draft.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def _write_gif(montage: Montage, path: Path) -> None:
    frames = (picture.quantize(255, Image.Quantize.FASTOCTREE) for picture in montage)
    durations = [10 * round(100 / montage.fps)] * (len(montage) - 1) + [1000 * HOLD_SECONDS]
    next(frames).save(
        path, save_all=True, append_images=frames, duration=durations, loop=0, optimize=False
    )


def _write_mp4(montage: Montage, path: Path) -> None:
    """imageio's own writer ignores ffmpeg's exit status, so it would miss a full disk."""
    source = "-f rawvideo -pix_fmt rgb24 -s {}x{} -r {:.3f} -i -".format(*montage.size, montage.fps)
    output = f"-vf tpad=stop_mode=clone:stop_duration={HOLD_SECONDS} -pix_fmt yuv420p -crf 20"
    command = [_ffmpeg(), "-loglevel", "error", *source.split(), *output.split(), str(path)]
    with tempfile.TemporaryFile() as log:
        ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        with contextlib.suppress(BrokenPipeError), ffmpeg:
            assert ffmpeg.stdin is not None
            for picture in montage:
                ffmpeg.stdin.write(picture.tobytes())
        if ffmpeg.wait():
            log.seek(0)
            cause = " ".join(os.fsdecode(log.read(300)).split())
            raise OSError(f"ffmpeg ended with exit code {ffmpeg.returncode} ({cause})")


def _ffmpeg() -> str:
    try:
        return import_extra(
            "imageio_ffmpeg", "play", "An MP4 needs the play extra"
        ).get_ffmpeg_exe()
    except RuntimeError as error:
        raise InputError(f"An MP4 needs ffmpeg. Install it, or write a .gif. {INSTALL}") from error


_WRITERS = {".gif": _write_gif, ".mp4": _write_mp4}


def require_display() -> Any:
    """Import pygame, and check that it can open a window."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # keep our handlers of Ctrl-C and SIGTERM
    pygame = import_extra("pygame", "play", "A window needs the play extra")
    chosen, detail = os.environ.get("SDL_VIDEODRIVER"), ""
    if chosen or has_display():
        try:
            pygame.display.init()
            if chosen or pygame.display.get_driver() not in _HEADLESS_DRIVERS:
                return pygame
        except pygame.error as error:
            detail = f" ({error})"
    raise InputError(
        f"There is no display to open a window on{detail}. Write a file with --video FILE.gif or "
        "FILE.mp4, or get a display: ssh -X, or a virtual one from Xvfb (apt install xvfb)."
    )


def show(montage: Montage, loop: bool) -> None:
    """Space pauses, R starts again, and Escape closes."""
    pygame = require_display()
    try:
        screen, clock = pygame.display.set_mode(montage.size), pygame.time.Clock()
        pygame.display.set_caption("quickstudy play (Space: pause, R: again, Esc: close)")
        length, number, paused = len(montage) + round(HOLD_SECONDS * montage.fps), 0, False
        while loop or number < length:
            for event in pygame.event.get():
                key = event.key if event.type == pygame.KEYDOWN else None
                if event.type == pygame.QUIT or key == pygame.K_ESCAPE:
                    return
                paused ^= key == pygame.K_SPACE
                number *= key != pygame.K_r
            picture = montage.picture(min(number % length, len(montage) - 1))
            screen.blit(pygame.image.frombuffer(picture.tobytes(), montage.size, "RGB"), (0, 0))
            pygame.display.flip()
            clock.tick(montage.fps)
            number += not paused
    finally:
        pygame.display.quit()
