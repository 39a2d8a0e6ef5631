"""`demos record`: play a run's episodes, and write them as npz, as CSV or as a Minari dataset."""

import csv
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.files import draft_of
from quickstudy.core.masks import unmasked
from quickstudy.core.spaces import Box, Group, Space
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Rollout, Spec
from quickstudy.extras.demos.episodes import (
    TASK_KEY,
    Demonstrations,
    Episode,
    ending_flags,
    from_extra,
    mark_of,
    members,
    observation_bytes,
    on_task,
    require_within_limit,
)
from quickstudy.extras.demos.fitting import raw_observations
from quickstudy.extras.demos.npz_file import VERSION, VERSION_KEY
from quickstudy.proof.held_out import EvalOptions, choose_tasks
from quickstudy.runs.agent import Agent, agent_for
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for

_BATCH_VALUES = 1 << 24  # observation values in one collection

# A writer's episodes all have rewards, an ending and a final observation.
Writer = Callable[[Path, Sequence[Episode], Spec], None]


def require_writable(name: str) -> Path:
    path = Path(name).expanduser().absolute()  # a simulator may change directory
    writer_for(path)
    if path.exists():
        raise InputError(f"{name} exists, and is never overwritten. Give a new name with --out.")
    return path


def play_episodes(
    agent: Agent, family: Family, layout: Layout, options: EvalOptions
) -> Demonstrations:
    """Play `options.tasks` episodes, repeating tasks only if there are too few."""
    agent = agent_for(agent, family)
    if family.spec.team is not None:
        raise InputError(
            "Demonstrations are of one agent and of equal steps, so a multi-agent or event-driven "
            "run cannot be recorded."
        )
    count, spec = options.tasks or 1, unmasked(family.spec)
    batch = min(count, math.ceil(_BATCH_VALUES / (spec.horizon * spec.observation.size)), 1024)
    actor = agent._method.actor(agent.state, options.deterministic)
    episodes: list[Episode] = []
    size = 0
    with sampler_for(family, layout) as sampler:
        tasks, split = choose_tasks(agent, sampler, options, quiet=True)
        if split == "test" and options.split is None:  # test tasks are kept for scoring a clone
            tasks, _ = choose_tasks(agent, sampler, replace(options, split="train"))
        for start in range(0, count, batch):
            chosen = [tasks[number % len(tasks)] for number in range(start, start + batch)]
            key = run_key(options.seed, "record", start)
            played = list(_rollout_episodes(sampler.episodes(actor, chosen, key, slots=1), spec))
            episodes += map(on_task, played[: count - start], map(task_id, chosen))
            size += observation_bytes(played)
            require_within_limit("That recording", 2 * size * count / (start + batch))
    return Demonstrations(family.name, "", episodes)


def write_episodes(path: Path, episodes: list[Episode], spec: Spec) -> None:
    """The file is written whole or not at all."""
    try:
        with draft_of(path) as draft:
            writer_for(path)(draft, episodes, unmasked(spec))
            require_within_limit("That recording", draft.stat().st_size)
            draft.rename(require_writable(str(path)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def _rollout_episodes(rollout: Rollout, spec: Spec) -> Iterator[Episode]:
    for task, valid in enumerate(rollout.valid[:, 0]):
        own = jax.tree.map(lambda x: x[task, 0][valid], rollout._replace(memory=None))  # noqa: B023
        obs = raw_observations(spec.observation, np.concatenate([own.obs, own.final_obs[-1:]]))
        yield Episode(obs, spec.action.legal(own.action), own.reward, bool(own.terminated[-1]))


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
    parts = [(x.actions, x.rewards, *ending_flags(x)) for x in episodes]
    names = ("actions", "rewards", "terminations", "truncations")
    arrays |= dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    marks = np.array([mark_of(x) for x in episodes], "S")
    arrays[TASK_KEY] = np.repeat(marks, [len(x.actions) for x in episodes])
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _write_csv(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    """An episode's last row holds only the observation that it ended on."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        for number, episode in enumerate(episodes):
            obs = _cells(*members(episode.observations).values())
            flags = (x.astype(int) for x in ending_flags(episode))
            rest = _cells(episode.actions, np.asarray(episode.rewards), *flags)
            if not number:
                counts = {"obs": len(obs[0]), "action": len(rest[0]) - 3}
                names = [f"{role}_{i}" for role, count in counts.items() for i in range(count)]
                ends = ("reward", "terminated", "truncated", TASK_KEY)
                writer.writerow(["episode", "step", *names, *ends])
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
            terminations=ending_flags(each)[0].tolist(),
            truncations=ending_flags(each)[1].tolist(),
        )
        for number, each in enumerate(episodes)
    )
    storage.update_episode_metadata([{TASK_KEY: mark_of(each)} for each in episodes])


def _cells(*arrays: np.ndarray) -> list[list[str]]:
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
