"""A benchmark's goals, as plain data. Meta-World needs a reset for each, so they are cached."""

import contextlib
import json
import pickle
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, install_line, suggestion
from quickstudy.core.machine import cache_folder
from quickstudy.core.types import Task

PREFIX = "metaworld/"
NAMES = ("metaworld/ML1/CLASS", "metaworld/ML10", "metaworld/ML45")

Goals = dict[str, list[Task]]  # by class


def import_metaworld(name: str) -> Any:
    try:
        import metaworld
    except ImportError as error:
        raise InputError(
            f"{name} needs Meta-World ({error}). It pins MuJoCo 3.3, so give it a virtual "
            f"environment of its own. {install_line('metaworld')}"
        ) from error
    return metaworld


def benchmark_goals(name: str, seed: int) -> dict[str, Goals]:
    """Those of `train` and of `test`."""
    benchmark, *arguments = _parts(name)
    label = "-".join([metadata.version("metaworld"), benchmark, *arguments, str(seed)])
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return _as_goals(json.loads((cache_folder("metaworld") / f"{label}.json").read_text()))
    positions = _build(getattr(import_metaworld(name), benchmark)(*arguments, seed=seed))
    with contextlib.suppress(OSError):  # a full disk only makes the next start slower
        folder = cache_folder("metaworld")
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(positions, file)
        Path(file.name).replace(folder / f"{label}.json")
    return _as_goals(positions)


def _parts(name: str) -> list[str]:
    classes = import_metaworld(name).ML1.ENV_NAMES
    known = [*NAMES[1:], *(f"{PREFIX}ML1/{each}" for each in classes)]
    if name not in known:
        raise InputError(
            f"There is no benchmark {name!r}.{suggestion(name, known)} There are "
            f"{', '.join(NAMES)}, where CLASS is one such as reach-v3."
        )
    return name.split("/")[1:]


def _build(benchmark: Any) -> dict[str, dict[str, list[list[float]]]]:
    """From the benchmark itself, because the id Meta-World/ML1-train serves the test goals."""
    positions: dict[str, dict[str, list[list[float]]]] = {"train": {}, "test": {}}
    for split, by_class in positions.items():
        for task in getattr(benchmark, f"{split}_tasks"):
            drawn = pickle.loads(task.data)["rand_vec"]  # which this process has just pickled
            by_class.setdefault(task.env_name, []).append(drawn.tolist())
    return positions


def _as_goals(positions: Any) -> dict[str, Goals]:
    return {
        split: {
            name: [
                {"name": name, "goal": goal, "positions": np.array(vector, float)}
                for goal, vector in enumerate(vectors)
            ]
            for name, vectors in positions[split].items()
        }
        for split in ("train", "test")
    }
