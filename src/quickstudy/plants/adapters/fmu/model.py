"""Load an FMU: unpack it into the cache, and read its model description once in each process.

The unpacked folder is named by the file's hash, and all processes share it. The cache may lie among
the user's own files, so every name that we write or delete there has our prefix.
"""

import contextlib
import functools
import hashlib
import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from quickstudy.core.errors import InputError, import_extra
from quickstudy.core.machine import cache_folder
from quickstudy.plants.adapters.fmu.variables import Variable, read_variables

DESCRIPTION = "modelDescription.xml"
_MOST_BYTES = 8 * 2**30
_KEPT_SECONDS = 30 * 24 * 3600
_UNPACKED = re.compile(r"quickstudy-[0-9a-f]{32}")
_EXPORT = "Export it again as an FMI 2 or 3 FMU, for co-simulation or model exchange."


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    folder: Path
    description: Any  # FMPy's
    variables: Mapping[str, Variable]

    @property
    def is_fmi2(self) -> bool:
        return self.description.fmiVersion == "2.0"

    @property
    def has_solver(self) -> bool:
        """It is for co-simulation. One for model exchange has only its equations."""
        return self.description.coSimulation is not None

    @property
    def interface(self) -> Any:
        return self.description.coSimulation or self.description.modelExchange

    @property
    def is_python(self) -> bool:
        return (self.description.generationTool or "").startswith("PythonFMU")

    def default(self, name: str) -> float | None:
        """A setting of the default experiment."""
        value = getattr(self.description.defaultExperiment, name, None)
        return None if value is None else float(value)


def load_model(path: Path) -> Model:
    """This runs none of the FMU's code."""
    import_extra("fmpy", "fmu", f"{path.name} needs FMPy")
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Export or build the FMU, and give its path in `fmu`; a "
            "relative one starts at the file that defines the class."
        )
    status = path.stat()
    return _load(path, (status.st_mtime_ns, status.st_size))


@functools.cache
def _load(path: Path, mtime_and_size: tuple[int, int]) -> Model:
    import fmpy

    folder = unpacked(path)
    try:
        # Many FMUs that run well break some rule of the schema.
        description = fmpy.read_model_description(folder, validate=False)
        is_fmi1 = description.fmiVersion == "1.0"
        variables = {} if is_fmi1 else read_variables(description, folder / DESCRIPTION)
    except Exception as error:  # FMPy raises no narrower kind
        raise InputError(f"Cannot read the {DESCRIPTION} in {path}: {error}\n{_EXPORT}") from error
    if is_fmi1:
        raise InputError(f"{path} is an FMI 1 FMU. {_EXPORT}")
    model = Model(path, folder, description, variables)
    if model.interface is None:
        raise InputError(f"{path} is for scheduled execution only. {_EXPORT}")
    _check_binary(model)
    return model


def _check_binary(model: Model) -> None:
    import fmpy

    platform = fmpy.platform if model.is_fmi2 else fmpy.platform_tuple
    name = model.interface.modelIdentifier + fmpy.sharedLibraryExtension
    binaries = model.folder / "binaries"
    if not (binaries / platform / name).is_file():
        others = sorted({file.parent.name for file in binaries.glob("*/*")} - {platform})
        has_sources = any((model.folder / "sources").glob("*.c"))
        raise InputError(
            f"{model.path} has no binary for this platform (binaries/{platform}/{name})"
            + (f", only for {', '.join(others)}" if others else "")
            + f". Export it again for {platform}"
            + (f", or build its sources: fmpy compile {model.path}" if has_sources else ".")
        )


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
                shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
                _delete_unused(cache, partial)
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
    """`fmpy.extract` would refuse backslashes, and drop the permission to execute."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            for entry in entries:
                entry.filename = entry.filename.replace("\\", "/")  # as some Windows tools write
            _check_entries(path, entries)
            for entry in entries:
                written = Path(archive.extract(entry, folder))
                if entry.external_attr >> 16 & 0o100:  # some FMUs run a program that they carry
                    written.chmod(0o700)
    # zipfile raises RuntimeError for a password, or for a compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not an FMU ({error}). Copy or export it again."
        ) from error


def _check_entries(path: Path, entries: list[zipfile.ZipInfo]) -> None:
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


def _delete_unused(cache: Path, partial: Path) -> None:
    """Delete old folders, since each new export of a model adds one."""
    for folder in [each for each in cache.iterdir() if _UNPACKED.fullmatch(each.name)]:
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                # Renamed first, so that half a folder is never taken for a whole one.
                shutil.rmtree(folder.rename(partial))
