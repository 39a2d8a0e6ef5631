"""Play a run's episodes and write them to a file."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.masks import unmasked
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Rollout, Spec
from quickstudy.extras.demos.episodes import (
    Demonstrations,
    Episode,
    members,
    on_task,
    require_within_limit,
)
from quickstudy.extras.demos.fitting import raw_observations
from quickstudy.extras.demos.writing import writer_for
from quickstudy.proof.held_out import EvalOptions, choose_tasks
from quickstudy.runs.agent import Agent, agent_for
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for

_BATCH_VALUES = 1 << 24


def require_writable(name: str) -> Path:
    path = Path(name).expanduser().absolute()  # a simulator may change directory
    writer_for(path)
    if path.exists():
        raise InputError(f"{name} exists, and is never overwritten. Give a new name with --out.")
    return path


def play_episodes(
    agent: Agent, family: Family, layout: Layout, options: EvalOptions
) -> Demonstrations:
    """`options.tasks` episodes, each on a task of its own as far as there are enough."""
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
        if split == "test" and options.split is None:  # those are kept for scoring a clone
            tasks, _ = choose_tasks(agent, sampler, replace(options, split="train"))
        for start in range(0, count, batch):
            chosen = [tasks[number % len(tasks)] for number in range(start, start + batch)]
            key = run_key(options.seed, "record", start)
            played = list(_episodes(sampler.episodes(actor, chosen, key, slots=1), spec))
            episodes += map(on_task, played[: count - start], map(task_id, chosen))
            size += sum(x.nbytes for each in played for x in members(each.observations).values())
            require_within_limit("That recording", 2 * size * count / (start + batch))
    return Demonstrations(family.name, "", episodes)


def write_episodes(path: Path, episodes: list[Episode], spec: Spec) -> None:
    """Whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            partial = Path(folder, path.name)
            writer_for(path)(partial, episodes, unmasked(spec))
            require_within_limit("That recording", partial.stat().st_size)
            partial.rename(require_writable(str(path)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def _episodes(rollout: Rollout, spec: Spec) -> Iterator[Episode]:
    for task, valid in enumerate(rollout.valid[:, 0]):
        own = jax.tree.map(lambda x: x[task, 0][valid], rollout._replace(memory=None))  # noqa: B023
        obs = raw_observations(spec.observation, np.concatenate([own.obs, own.final_obs[-1:]]))
        yield Episode(obs, spec.action.legal(own.action), own.reward, bool(own.terminated[-1]))
