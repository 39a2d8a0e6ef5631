"""Write episodes as npz, as CSV or as a Minari dataset."""

import csv
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import Box, Group, Space
from quickstudy.core.types import Spec
from quickstudy.extras.demos.episodes import KEY, Episode, from_extra, mark_of, members
from quickstudy.extras.demos.npz_file import VERSION, VERSION_KEY

# The episodes are whole: each has its rewards, its ending and its last observation.
Writer = Callable[[Path, Sequence[Episode], Spec], None]


def writer_for(path: Path) -> Writer:
    suffix = path.suffix.lower()
    if not suffix:
        for module in ("minari", "h5py"):
            from_extra(module, "Writing a Minari dataset")
        return _write_minari
    if suffix not in (".npz", ".csv", ".tsv"):
        raise InputError(
            f"Cannot write {suffix} files. End --out in .npz, .csv or .tsv, or for a Minari "
            "dataset give a folder's name without a dot."
        )
    return _write_npz if suffix == ".npz" else _write_csv


def _write_npz(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    arrays: dict[str, Any] = {VERSION_KEY: VERSION}
    for key in members(episodes[0].observations):
        seen = [members(each.observations)[key] for each in episodes]
        own = f"/{key}" if isinstance(spec.observation, Group) else ""
        arrays[f"observations{own}"] = np.concatenate([x[:-1] for x in seen])
        arrays[f"next_observations{own}"] = np.concatenate([x[1:] for x in seen])
    parts = [(x.actions, x.rewards, *_endings(x)) for x in episodes]
    names = ("actions", "rewards", "terminations", "truncations")
    arrays |= dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    marks = np.array([mark_of(x) for x in episodes], "S")
    arrays[KEY] = np.repeat(marks, [len(x.actions) for x in episodes])
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _write_csv(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    """An episode's last row holds only the observation that it ended on."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        for number, episode in enumerate(episodes):
            obs = _texts(*members(episode.observations).values())
            flags = (x.astype(int) for x in _endings(episode))
            rest = _texts(episode.actions, np.asarray(episode.rewards), *flags)
            if not number:
                counts = {"obs": len(obs[0]), "action": len(rest[0]) - 3}
                names = [f"{role}_{i}" for role, count in counts.items() for i in range(count)]
                writer.writerow(
                    ["episode", "step", *names, "reward", "terminated", "truncated", KEY]
                )
            rows = enumerate(zip(obs, [*rest, [""] * len(rest[0])], strict=True))
            mark = mark_of(episode)
            writer.writerows([number, step, *seen, *taken, mark] for step, (seen, taken) in rows)


def _write_minari(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    path = path.absolute()  # Minari fails on a relative one
    path.mkdir()
    both = map(_gymnasium_space, (spec.observation, spec.action))
    storage = MinariStorage.new(path / "data", *both, data_format="hdf5", jpeg_encoding=False)
    storage.update_metadata({"dataset_id": path.name, "minari_version": metadata.version("minari")})
    storage.update_episodes(
        EpisodeBuffer(
            id=number,
            observations=_nested(spec.observation, members(each.observations)),
            actions=each.actions,
            rewards=np.asarray(each.rewards).tolist(),
            terminations=_endings(each)[0].tolist(),
            truncations=_endings(each)[1].tolist(),
        )
        for number, each in enumerate(episodes)
    )
    storage.update_episode_metadata([{KEY: mark_of(each)} for each in episodes])


def _endings(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    last = np.arange(len(episode.actions)) == len(episode.actions) - 1
    return last & bool(episode.terminated), last & (not episode.terminated)


def _texts(*arrays: np.ndarray) -> list[list[str]]:
    """NumPy gives the shortest text that reads back as the same float32."""
    return np.hstack([x.reshape(len(x), -1).astype(str) for x in arrays]).tolist()


def _nested(space: Space, by_path: Mapping[str, np.ndarray], path: str = "") -> Any:
    if not isinstance(space, Group):
        return by_path[path[:-1]]
    pairs = zip(space.keys or range(len(space.members)), space.members, strict=True)
    parts = {str(key): _nested(member, by_path, f"{path}{key}/") for key, member in pairs}
    return parts if space.keys else tuple(parts.values())


def _gymnasium_space(space: Space) -> Any:
    if isinstance(space, Group):
        parts = list(map(_gymnasium_space, space.members))
        if space.keys is None:
            return spaces.Tuple(parts)
        return spaces.Dict(list(zip(map(str, space.keys), parts, strict=True)))
    if isinstance(space, Box):
        low, high = (np.resize(x, space.shape).astype(space.dtype) for x in (space.low, space.high))
        return spaces.Box(low, high, space.shape, np.dtype(space.dtype).type)
    if space.kind == "Discrete":
        return spaces.Discrete(space.counts[0], start=space.starts[0])
    if space.kind == "MultiBinary":
        return spaces.MultiBinary(space.size if len(space.shape) == 1 else space.shape)
    counts, starts = (np.reshape(x, space.shape) for x in (space.counts, space.starts))
    return spaces.MultiDiscrete(counts, start=starts)
