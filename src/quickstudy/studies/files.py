"""A study's result files, which are replaced atomically, and its record of the time used."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from quickstudy.core.activity import Interrupts
from quickstudy.core.errors import InputError, warn
from quickstudy.core.files import read_json, write_atomically, writing
from quickstudy.proof.comparison_results import CSV_FILE
from quickstudy.proof.findings import FINDINGS_FILE
from quickstudy.runs.storage.folder import COMPARISON_FILE, STUDY_FILE, RunFolder

REPORT_FILE = "report.html"
EXPORTS = (("controller.c", "controller.h"), ("controller.onnx",))

_CHECKSUMS = "checksums.json"
_FILES = (*EXPORTS[0], *EXPORTS[1], COMPARISON_FILE, CSV_FILE, FINDINGS_FILE, REPORT_FILE)
_UNFINISHED, _FINISHED, _EDITED = ".results-unfinished", ".results-finished", "edited"


def read_seconds(folder: RunFolder) -> float:
    """What earlier commands have used of the study's minutes."""
    file = folder.path / STUDY_FILE
    recorded = read_json(file) if file.exists() else {"seconds": 0}
    if not (isinstance(recorded, dict) and isinstance(recorded.get("seconds"), int | float)):
        raise InputError(f"{file} is damaged: it lacks its seconds. Delete it.")
    return recorded["seconds"]


def write_seconds(folder: RunFolder, seconds: float) -> None:
    text = json.dumps({"format_version": 1, "seconds": seconds})
    write_atomically(folder.path / STUDY_FILE, f"{text}\n".encode())


@contextmanager
def staged(folder: RunFolder) -> Iterator[RunFolder]:
    """A staging folder for new results. They replace the old ones unless the block raises."""
    stage = RunFolder(folder.path / _UNFINISHED)
    with writing(stage.path):
        shutil.rmtree(stage.path, ignore_errors=True)
        stage.path.mkdir()
    try:
        yield stage
        write_atomically(stage.path / _CHECKSUMS, json.dumps(_checksums(stage.path)).encode())
        with Interrupts() as interrupts, interrupts.held(), writing(folder.path):
            _keep_edited(folder, stage.path)
            stage.path.rename(folder.path / _FINISHED)
            finish_replacing(folder)
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)


def finish_replacing(folder: RunFolder) -> None:
    """Move the staged results into place. This also completes a move that a kill interrupted."""
    if not (finished := folder.path / _FINISHED).exists():
        return
    if (finished / _CHECKSUMS).exists():
        new = read_json(finished / _CHECKSUMS)
        for name in (*_FILES, _CHECKSUMS):
            if (finished / name).exists():
                (finished / name).replace(folder.path / name)
            elif name not in new:
                (folder.path / name).unlink(missing_ok=True)
    finished.rmdir()


def _keep_edited(folder: RunFolder, stage: Path) -> None:
    """Copy all old results aside if one was edited, since a C file needs its own header."""
    record, now, new = folder.path / _CHECKSUMS, _checksums(folder.path), _checksums(stage)
    written = read_json(record) if record.exists() else {}
    written = written if isinstance(written, dict) else {}
    if edited := [k for k, x in now.items() if x not in (written.get(k), new.get(k))]:
        places = (Path(_EDITED, str(number)) for number in count(1))
        place = next(each for each in places if not (folder.path / each).exists())
        (folder.path / place).mkdir(parents=True)
        for name in now:
            shutil.copy2(folder.path / name, folder.path / place)
        cause = f"{edited[0]} was changed" if written else "There were results already"
        warn(f"{cause}, so the earlier results are kept in {Path(folder.name, place)}.")


def _checksums(folder: Path) -> dict[str, str]:
    files = [folder / name for name in _FILES if (folder / name).is_file()]
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
