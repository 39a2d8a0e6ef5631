"""Unpack an FMU once, into the cache, where every instance and process finds it.

The folder is named by the file's content. No process owns it, so a killed one leaves nothing over.
The cache may lie among the user's own files, so every name that we write or delete has our prefix.
"""

import contextlib
import hashlib
import re
import shutil
import time
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from quickstudy.core.errors import InputError
from quickstudy.core.machine import cache_folder

DESCRIPTION = "modelDescription.xml"
_MOST_BYTES = 8 * 2**30
_KEPT_SECONDS = 30 * 24 * 3600
_UNPACKED = re.compile(r"quickstudy-[0-9a-f]{32}")


def unpacked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        cache = cache_folder("fmus")
        folder, partial = cache / f"quickstudy-{digest}", cache / "quickstudy-partial"
        with FileLock(cache / "quickstudy-lock", mode=0o600):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
                _forget_unused(cache, partial)
                try:
                    partial.mkdir(mode=0o700)
                    _extract(path, partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
            folder.touch()
    except OSError as error:
        raise InputError(
            f"Cannot unpack {path} into the cache: {str(error).rstrip('.')}. Set "
            "QUICKSTUDY_CACHE_DIR to a folder of your own that has room."
        ) from error
    return folder


def _extract(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            for entry in entries:
                entry.filename = entry.filename.replace("\\", "/")  # as some Windows tools write
            _check(path, entries)
            for entry in entries:
                written = Path(archive.extract(entry, folder))
                if entry.external_attr >> 16 & 0o100:  # some FMUs start a program that they carry
                    written.chmod(0o700)
    # RuntimeError is zipfile's word for a password, or a compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not an FMU ({error}). Copy or export it again."
        ) from error


def _check(path: Path, entries: list[zipfile.ZipInfo]) -> None:
    names = [entry.filename for entry in entries]
    for name in names:
        if ".." in name.split("/") or re.match("/|[A-Za-z]:", name):
            raise InputError(
                f"{path} holds {name!r}, which would be written outside its folder. Do not use "
                "this file: export the FMU again."
            )
    if DESCRIPTION not in names:
        raise InputError(
            f"{path} is not an FMU: it has no {DESCRIPTION} at its top. Export it again, or if you "
            "zipped it yourself, zip the folder's content and not the folder."
        )
    if sum(entry.file_size for entry in entries) > _MOST_BYTES:
        raise InputError(
            f"{path} unpacks to more than {_MOST_BYTES >> 30} GiB. Export it with fewer resources."
        )


def _forget_unused(cache: Path, partial: Path) -> None:
    """Each export of a model is another folder."""
    for folder in [each for each in cache.iterdir() if _UNPACKED.fullmatch(each.name)]:
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                # Renamed first, so that half a folder is never taken for a whole one.
                shutil.rmtree(folder.rename(partial))
