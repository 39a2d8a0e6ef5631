"""`--skills`: what a manager takes from a run of skills."""

from typing import Any

from quickstudy.agents.agent import Agent
from quickstudy.algorithms.actor_critic import on_policy
from quickstudy.algorithms.registry import capabilities_of
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import without_mask


def skill_settings(source: Agent) -> dict[str, Any]:
    skills: Any = source.algorithm
    if not capabilities_of(type(skills)).learns_skills:
        raise InputError(
            f"--skills names a run of {source._config.algorithm}. Give one that `quickstudy train "
            "skills` wrote."
        )
    shared = {name: getattr(skills, name) for name in ("num_skills", "initial_std", "min_std")}
    network = {"skill_sizes": skills.hidden_sizes, "skill_activation": skills.activation}
    return {**shared, **network, "skill_body": source.state.body.columns}


def frozen_skills(source: Agent, family: Family) -> Actor:
    """The task may add to the observation, after the columns that the skills were trained on."""
    (observation, action), trained = family.spaces, source.spec
    if action != trained.action or without_mask(observation).size <= max(
        source.state.body.columns, default=-1
    ):
        raise InputError(
            f"The skills were trained with observations {trained.observation} and actions "
            f"{trained.action}, but {family.name} has {observation} and {action}. It needs the "
            "same actions, and the body's observations in the same columns."
        )
    return on_policy.actor(source.state.trpo)
