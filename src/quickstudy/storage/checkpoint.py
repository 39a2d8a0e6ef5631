"""A checkpoint: one safetensors file, with the counters as JSON in its header."""

import dataclasses
import json
from collections.abc import Container, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.nets.normalizer import Normalizer
from quickstudy.storage.array_files import read_arrays, write_arrays
from quickstudy.storage.budget import Progress
from quickstudy.storage.config import FORMAT_VERSION

_SEEN_TASKS = "seen_tasks"
_FORMAT = "format"  # an array that checkpoints have had since format 3
_STREAM = "stream/"

# Parts of an array's path in format 1, and what format 2 calls them.
_RENAMED = {
    "/eyes/": "/encoder/",
    "/tally/": "/statistics/",
    "/tallies/": "/statistics/",
    "/trainee/": "/policy/",
    "/stream/": "/trpo/",
    "/learned/": "/trpo/",
    "/soft/": "/sac/",
    "/parameters/gru/": "/parameters/memory/gru/",
    "/parameters/write_": "/parameters/memory/write_",
    "/parameters/query": "/parameters/memory/query",
    "/parameters/read": "/parameters/memory/read",
}


class Checkpoint(NamedTuple):
    state: Any
    progress: Progress
    seen_tasks: np.ndarray  # the ids of training tasks
    stream: Mapping[str, np.ndarray] = MappingProxyType({})  # the sampler's snapshot


def require_finite(state: Any, doing: str) -> None:
    for name, array in _named_arrays(state).items():
        if not np.isfinite(array).all():
            raise RunError(
                f"{doing} put NaN or infinity in {name}, so that step was dropped. Lower the "
                "learning rates, or scale the environment's rewards and observations down."
            )


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays = {**_named_arrays(checkpoint.state), _SEEN_TASKS: checkpoint.seen_tasks}
    arrays |= {_STREAM + name: x for name, x in checkpoint.stream.items()}
    arrays[_FORMAT] = np.array(FORMAT_VERSION)
    write_arrays(path, arrays, json.dumps(dataclasses.asdict(checkpoint.progress)))


def load_checkpoint(path: Path, template: Any) -> Checkpoint:
    """`template` is a fresh state, which gives the structure."""

    def damaged(problem: object) -> InputError:
        return InputError(
            f"{path} is damaged: {problem}. Restore it from a copy, or choose another with "
            "--checkpoint."
        )

    try:
        arrays, text = read_arrays(path)
        progress = Progress(**json.loads(text))
        seen_tasks = arrays.pop(_SEEN_TASKS)
    except KeyError as error:
        raise damaged(f"it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise damaged(error) from error

    has_format = arrays.pop(_FORMAT, None) is not None
    streamed = [name for name in arrays if name.startswith(_STREAM)]
    stream = {name.removeprefix(_STREAM): arrays.pop(name) for name in streamed}
    expected = {name: x.shape for name, x in _named_arrays(template).items()}
    arrays = {_migrated(name, expected): x for name, x in arrays.items()}
    found = {name: x.shape for name, x in arrays.items()}
    if found != expected:
        name = min(name for name, _ in found.items() ^ expected.items())
        raise InputError(
            f"{path} does not fit the run's config.json: {name} has shape {found.get(name)}, and "
            f"the options give {expected.get(name)}. Undo any edit to config.json, or to the "
            "`init` of an algorithm of your own."
        )
    state = jax.tree.map_with_path(
        lambda place, leaf: arrays[_name(place)] if eqx.is_array(leaf) else leaf, template
    )
    return Checkpoint(state if has_format else _reading_all(state), progress, seen_tasks, stream)


def _reading_all(state: Any) -> Any:
    """Before format 3 a controller read its constant columns too, and it must act as it did."""

    def is_normalizer(node: Any) -> bool:
        return isinstance(node, Normalizer)

    def migrated(node: Any) -> Any:
        return node.with_no_column_constant() if is_normalizer(node) else node

    return jax.tree.map(migrated, state, is_leaf=is_normalizer)


def _migrated(name: str, expected: Container[str]) -> str:
    """The state decides which renamings apply, as a user's own fields may have the old names.

    The run's format version could not: a resumed run has checkpoints of both formats.
    """
    names = [name]
    for old, new in _RENAMED.items():
        names += [each.replace(old, new) for each in names if old in each]
    return next((each for each in names if each in expected), name)


def _named_arrays(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {_name(place): leaf for place, leaf in leaves if eqx.is_array(leaf)}


def _name(place: Any) -> str:
    return "state/" + jax.tree_util.keystr(place, simple=True, separator="/")
