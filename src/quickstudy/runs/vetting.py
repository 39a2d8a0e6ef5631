"""Try a task family out, and say what would spoil a run on it."""

from typing import Literal

import numpy as np

from quickstudy.core.protocols import TaskFamily
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Task
from quickstudy.envs.builtin import FAMILIES
from quickstudy.envs.field_tasks import FieldTasks
from quickstudy.envs.host_family import HostFamily
from quickstudy.envs.instance import OWN_TASK
from quickstudy.envs.revealed import unrevealed
from quickstudy.envs.survey import Survey, survey
from quickstudy.nets.actors import RandomActor
from quickstudy.pools.isolated import call_isolated
from quickstudy.runs.keys import run_key
from quickstudy.sampling.layout import Layout, can_use_workers
from quickstudy.sampling.sampler import Sampler

Topic = Literal["seeding", "episodes", "tasks"]


def vet(family: TaskFamily, layout: Layout) -> list[tuple[Topic, str]]:
    """Warnings, by topic. An environment that cannot be used at all raises."""
    family = unrevealed(family)
    if isinstance(family, FieldTasks):
        return [("tasks", problem) for problem in _field_problems(family)]
    if not isinstance(family, HostFamily):  # Meta-World, which our tests cover
        return []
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
            problem = _inert(key)
        problems.append(("tasks", problem))
    return problems


def _field_problems(family: FieldTasks) -> list[str]:
    rng, varied = np.random.default_rng(0), {**family.variation.ood, **family.variation.usual}
    drawn = list({task_id(task): task for task in family.sample(rng, 64, "train")}.values())
    if family.varies and len(drawn) == 1:
        return [f"The tasks of {family.name} do not differ: 64 draws all gave the same one."]
    if family.name in FAMILIES and not varied:  # our tests cover these, which saves a compilation
        return []

    key, actor = run_key(0, "evaluate"), RandomActor(family.spec)
    with Sampler(family) as sampler:

        def differ(tasks: list[Task]) -> bool:
            rollouts = (sampler.episodes(actor, [task], key, slots=16) for task in tasks[:8])
            return len({each.final_obs.tobytes() + each.reward.tobytes() for each in rollouts}) > 1

        if family.own_fields and not differ(drawn):
            return [
                f"The tasks of {family.name} do not differ: they had no effect on any observation "
                "or reward in trial episodes. Check that reset and step use the task."
            ]
        return [
            _inert(name)
            for name, each in varied.items()
            if not differ([{**drawn[0], name: np.asarray(each.sample(rng))} for _ in range(8)])
        ]


def _inert(key: str) -> str:
    return (
        f"Tasks do not differ in {key}: varying it had no effect on any observation or reward in "
        "trial episodes. Values derived from it may be stale, or reset may overwrite it."
    )
