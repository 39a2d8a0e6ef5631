"""Write a montage as a GIF or an MP4, whole or not at all."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from quickstudy.core.errors import InputError, RunError
from quickstudy.play.montage import HOLD_SECONDS, Montage
from quickstudy.play.scene import INSTALL, require_module


def checked_destination(name: str) -> Path:
    """Find out what would stop the writing, before any work is done."""
    path = Path(name).expanduser().absolute()  # a simulator may change directory
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--video takes a name that ends in .gif or .mp4, not {name!r}.")
    if path.suffix.lower() == ".mp4":
        _ffmpeg()
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{name} is not a file. Give another --video.")
        with _draft_folder(next(folder for folder in path.parents if folder.exists())):
            return path
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Give another --video.") from error


def write_video(montage: Montage, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(path.parent) as folder:
            draft = folder / f"video{path.suffix.lower()}"
            _WRITERS[draft.suffix](montage, draft)
            draft.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as folder:
        yield Path(folder)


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
            said = " ".join(log.read(300).decode(errors="replace").split())
            raise OSError(f"ffmpeg ended with exit code {ffmpeg.returncode} ({said})")


def _ffmpeg() -> str:
    try:
        return require_module("imageio_ffmpeg", "An MP4").get_ffmpeg_exe()
    except RuntimeError as error:
        raise InputError(f"An MP4 needs ffmpeg. Install it, or write a .gif. {INSTALL}") from error


_WRITERS = {".gif": _write_gif, ".mp4": _write_mp4}
