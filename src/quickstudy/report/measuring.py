"""Evaluate a run for its report. No other part of a report runs the agent."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family
from quickstudy.core.tasks import Task
from quickstudy.core.types import Traits
from quickstudy.learning.registry import capabilities_of
from quickstudy.plants.conditions import Conditions
from quickstudy.plants.recipe import recipe_of
from quickstudy.proof.evaluate import beside_baselines
from quickstudy.proof.held_out import DetailedEvaluation, EvalOptions, detailed_evaluation
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.sampling.layout import Layout

_TRAINING_EXAMPLES = 1000


class Measured(NamedTuple):
    main: DetailedEvaluation  # with its comparison to random play, unless it is of skills
    ood: DetailedEvaluation | None
    trails: Any  # the paths of a built-in family, or None
    training_tasks: list[Task]  # a sample, which shows their range
    iteration: int  # of the checkpoint
    labels: frozenset[str]  # keys that are only a task's id, and so are not plotted
    traits: Traits
    table: Conditions | None  # of measured units


def measure(
    agent: Agent,
    family: Family,
    trained_on: Family | None,
    options: EvalOptions,
    layout: Layout,
    on_progress: Callable[[float], None] | None = None,
    baselines: Sequence[Baseline] = (),
) -> Measured:
    """`trained_on` differs from `family` if the user has changed the environment's options."""
    trails = extension("Trails")(family) if family.is_builtin else None
    is_rewarded, ood = not capabilities_of(type(agent.algorithm)).learns_skills, None
    hooks = on_progress, trails and trails.keep
    main = beside_baselines(
        agent, family, options, layout, baselines, *hooks, with_random=is_rewarded
    )
    if is_rewarded and main.summary.split in ("train", "test") and _has_ood(family):
        beyond = dataclasses.replace(options, split="ood")
        ood = detailed_evaluation(agent, family, beyond, layout, on_progress)
    examples = []
    if trained_on is not None and trained_on.varies:
        examples = trained_on.sample(np.random.default_rng(0), _TRAINING_EXAMPLES, "train")
    iteration, labels = agent._checkpoint.progress.iteration, family.label_keys
    traits, table = family.traits, recipe_of(family).conditions
    return Measured(main, ood, trails, examples, iteration, labels, traits, table)


def _has_ood(family: Family) -> bool:
    try:
        family.sample(np.random.default_rng(0), 1, "ood")
    except InputError:
        return False
    return True
