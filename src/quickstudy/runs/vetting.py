"""Try a task family out, and say what would spoil a run on it."""

from typing import Literal

import numpy as np

from quickstudy.core.protocols import TaskFamily
from quickstudy.core.tasks import task_id
from quickstudy.envs.builtin import FAMILIES
from quickstudy.envs.host_family import HostFamily
from quickstudy.envs.instance import OWN_TASK
from quickstudy.envs.survey import Survey, survey
from quickstudy.nets.actors import RandomActor
from quickstudy.pools.isolated import call_isolated
from quickstudy.runs.keys import run_key
from quickstudy.sampling.layout import Layout, can_use_workers
from quickstudy.sampling.sampler import Sampler

Topic = Literal["seeding", "episodes", "tasks"]


def vet(family: TaskFamily, layout: Layout) -> list[tuple[Topic, str]]:
    """Warnings, by topic. An environment that cannot be used at all raises."""
    if not isinstance(family, HostFamily):
        return [("tasks", problem) for problem in _compiled_problems(family)]
    side_by_side = layout.num_envs is None or layout.num_envs > (layout.workers or 1)
    if layout.workers != 0 and can_use_workers(family):
        found = call_isolated(survey, family, side_by_side, timeout=layout.worker_timeout)
    else:
        found = survey(family, side_by_side)
    family.known_horizon, family.known_cost = found.horizon.steps, found.cost
    return _host_problems(family, found)


def _host_problems(family: HostFamily, found: Survey) -> list[tuple[Topic, str]]:
    problems: list[tuple[Topic, str]] = []
    if found.horizon.guessed:
        problem = (
            f"{family.name} declares no step limit, so episodes are cut at {found.horizon.steps} "
            "steps, twice the longest trial episode. Set your own with --horizon N."
        )
        problems.append(("episodes", problem))
    if not found.reproducible:
        problem = (
            f"{family.name} gave different episodes for the same seed and actions, so runs will "
            "not repeat, and whether its tasks differ cannot be checked. Call "
            "super().reset(seed=seed), and draw from self.np_random."
        )
        problems.append(("seeding", problem))
    for key in found.inert_keys:
        if key == OWN_TASK and family.blueprint.own_tasks:
            problem = (
                f"The tasks of {family.name}.sample_tasks do not differ: they had no effect on "
                "any observation or reward in trial episodes. Check reset_task or set_task."
            )
        else:
            problem = (
                f"Tasks do not differ in {key}: varying it had no effect on any observation or "
                "reward in trial episodes. If it is an attribute, values derived from it may be "
                "stale, or reset may overwrite it."
            )
        problems.append(("tasks", problem))
    return problems


def _compiled_problems(family: TaskFamily) -> list[str]:
    drawn = {task_id(task): task for task in family.sample(np.random.default_rng(0), 64, "train")}
    if len(drawn) == 1:
        return [f"The tasks of {family.name} do not differ: 64 draws all gave the same one."]
    if family.name in FAMILIES:  # our tests cover these, which saves a compilation
        return []
    key, actor = run_key(0, "evaluate"), RandomActor(family.spec)
    with Sampler(family) as sampler:
        rollouts = [sampler.episodes(actor, [t], key, slots=16) for t in list(drawn.values())[:8]]
    if len({rollout.final_obs.tobytes() + rollout.reward.tobytes() for rollout in rollouts}) > 1:
        return []
    return [
        f"The tasks of {family.name} do not differ: they had no effect on any observation or "
        "reward in trial episodes. Check that reset and step use the task."
    ]
