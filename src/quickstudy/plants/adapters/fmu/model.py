"""What an FMU says of itself, read once in each process."""

import contextlib
import functools
import hashlib
import math
import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from filelock import FileLock

from quickstudy.core.errors import InputError, install_line
from quickstudy.core.machine import cache_folder
from quickstudy.plants.adapters.fmu.variables import Variable

# Unpack an FMU once, into the cache, where every instance and process finds it.
# The folder is named by the file's content. No process owns it, so a killed one leaves nothing
# over. The cache may lie among the user's own files, so every name that we write or delete has our
# prefix.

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


# What an FMU says of itself, read once in each process.

_DTYPES = {"Real": "float64", "Integer": "int32", "Boolean": "bool", "String": "object"}
_EXPORT = "Export it again as an FMI 2 or 3 co-simulation FMU."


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
    def is_python(self) -> bool:
        return (self.description.generationTool or "").startswith("PythonFMU")

    def default(self, name: str) -> float | None:
        """A setting of its default experiment."""
        value = getattr(self.description.defaultExperiment, name, None)
        return None if value is None else float(value)


def load_model(path: Path) -> Model:
    """This runs none of the FMU's code."""
    try:
        import fmpy  # noqa: F401
    except ImportError as error:
        raise InputError(f"{path.name} needs FMPy ({error}). {install_line('fmu')}") from error
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Export or build the FMU, and give its path in `fmu`; a "
            "relative one starts at the file that defines the class."
        )
    status = path.stat()
    return _load(path, (status.st_mtime_ns, status.st_size))


@functools.cache
def _load(path: Path, edition: tuple[int, int]) -> Model:
    import fmpy

    folder = unpacked(path)
    try:
        # Many FMUs that run well break some rule of the schema.
        description = fmpy.read_model_description(folder, validate=False)
        variables = {} if description.fmiVersion == "1.0" else _variables(description, folder)
    except Exception as error:  # FMPy raises no narrower kind
        raise InputError(f"Cannot read the {DESCRIPTION} in {path}: {error}\n{_EXPORT}") from error
    if description.fmiVersion == "1.0":
        raise InputError(f"{path} is an FMI 1 FMU. {_EXPORT}")
    if description.coSimulation is None:
        kind = "model exchange" if description.modelExchange else "scheduled execution"
        raise InputError(f"{path} is for {kind} only, so it has no solver. {_EXPORT}")
    model = Model(path, folder, description, variables)
    _check_binary(model)
    return model


def _check_binary(model: Model) -> None:
    import fmpy

    platform = fmpy.platform if model.is_fmi2 else fmpy.platform_tuple
    name = model.description.coSimulation.modelIdentifier + fmpy.sharedLibraryExtension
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


def _variables(description: Any, folder: Path) -> dict[str, Variable]:
    is_fmi2 = description.fmiVersion == "2.0"
    states = {unknown.variable.derivative for unknown in description.derivatives}
    # FMPy leaves out the bounds of FMI 3's unsigned integers.
    elements = (
        () if is_fmi2 else ElementTree.parse(folder / DESCRIPTION).findall("ModelVariables/*")
    )
    written = {int(element.attrib["valueReference"]): element for element in elements}

    @functools.cache
    def convert(found: Any) -> Variable:
        kind, declared = found.type, found.declaredType
        if kind == "Enumeration":
            kind = "Integer" if is_fmi2 else "Int64"
        dtype = np.dtype(_DTYPES.get(kind, kind.lower()))
        own = written.get(found.valueReference, {"min": found.min, "max": found.max})
        low, high = (own.get(end) or getattr(declared, end, None) for end in ("min", "max"))
        # An approximate start is only the solver's first guess, unless it is a state's.
        counts = found.initial == "exact" or (found.initial == "approx" and found in states)
        return Variable(
            name=found.name,
            kind=kind,
            reference=found.valueReference,
            dtype=dtype,
            causality=found.causality,
            tunable=found.variability == "tunable",
            has_start=counts and found.variability != "constant" and found.start is not None,
            start=None if found.start is None else _parsed(found.start, dtype),
            low=float(low or -math.inf),
            high=float(high or math.inf),
            items={item.name: int(item.value) for item in getattr(declared, "items", ())},
            dimensions=tuple(
                convert(each.variable) if each.start is None else each.start
                for each in found.dimensions
            ),
        )

    usable = (each for each in description.modelVariables if each.type not in ("Binary", "Clock"))
    return {each.name: convert(each) for each in usable}


def _parsed(text: str, dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind == "O":
        return np.array([text], dtype)
    if dtype.kind == "b":
        return np.array([word in ("true", "1") for word in text.lower().split()])
    return np.array(text.split()).astype(dtype)
