"""Reasons to refuse a run before any work is done."""

from collections.abc import Collection
from typing import Any

from quickstudy.core.errors import InputError, listed
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_memory
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.core.spaces import Box, Space, without_bounds
from quickstudy.core.teams import Team
from quickstudy.core.types import Spec
from quickstudy.learning.registry import builtin_name, builtins_that, capabilities_of
from quickstudy.plants.checks.effects import needs_bounds, unbounded_columns


def require_suitable(name: str, algorithm: Algorithm[Any], family: Family) -> None:
    team, can = family.team, capabilities_of(type(algorithm))
    if misfit := can.misfit(*family.spaces, team):
        others = builtins_that(lambda other: not other.misfit(*family.spaces, team))
        raise InputError(
            f"{name} does not suit {family.name}: it {misfit}. Use one of {', '.join(others)}."
        )
    if team is not None and team.timing == "events" and team.discount_rate is None:
        raise InputError(
            f"{family.name}'s decisions take varying time. Give --discount-rate R, where 1/R is "
            "how far ahead in simulated time its agents should look."
        )
    if can.squashes and lacks_bounds(family):
        raise needs_bounds(family, f"{name} would keep them within ±1")
    # Any horizon will do, and finding the true one could take a while.
    adapts = algorithm.plan(Spec(*family.spaces, horizon=1)).stages > 0
    if adapts and not family.varies:
        raise InputError(
            f"{name} learns to adapt across tasks, and {family.name} has only one. Say what "
            'varies, as in --vary "KEY=uniform(1,5)" for a constructor argument or an attribute, '
            "or give the environment sample_tasks and set_task methods. For one task, use ppo."
        )
    if adapts:
        require_can_hide_reward(name, algorithm, family)
    if adapts and family.reveals_task:
        raise InputError(
            f"{name} learns to find out the task, so --reveal-task would defeat it. Use that with "
            "a method that does not adapt, such as ppo."
        )


def lacks_bounds(family: Family) -> bool:
    """Whether an action may need to go beyond ±1 in a policy's units."""
    if family.is_builtin:  # built-in families clip within ±1, unless told to scale
        return family.recipe.env_args.get("action_scale", 1) > 1
    seats = [family.spaces[1]] if family.team is None else [x.action for x in family.team.seats]
    return any(map(unbounded_columns, seats))


def require_can_hide_reward(name: str, algorithm: Algorithm[Any], family: Family) -> None:
    """Only for an algorithm that adapts, since the others never give their actor a reward."""
    if asks_to_hide_reward(family) and not capabilities_of(type(algorithm)).hides_reward:
        able = listed(builtins_that(lambda other: other.hides_reward))
        raise InputError(f"{name} adapts by the reward, so it takes no --hide-reward. Use {able}.")


def asks_to_hide_reward(family: Family) -> bool:
    return family.recipe.hide_reward


def require_memory(needed_bytes: float, what: str, advice: str) -> None:
    if needed_bytes > usable_memory():
        raise InputError(
            f"{what} would need about {needed_bytes / 2**30:,.1f} GiB of memory, and this machine "
            f"has {usable_memory() / 2**30:.1f}. {advice}"
        )


def require_same_spaces(trained: Spec, family: Family) -> None:
    teams = (trained.team, family.team)
    if len({_seating(team) for team in teams}) > 1:
        then, here = (_described(team) for team in teams)
        raise InputError(
            f"The agent was trained on {then}, but {family.name} has {here}. Use an environment "
            "with the same agents, and the same --multi-agent and --discount-rate."
        )
    if trained.team is not None:  # `_seating` has compared the spaces
        return
    observation, action = family.spaces
    was: Space
    now: Space
    # The bounds of observations are never used, so another simulator may declare others.
    if without_bounds(observation) != without_bounds(trained.observation):
        part, was, now = "observations", trained.observation, observation
    elif action != trained.action:
        part, was, now = "actions", trained.action, action
    else:
        return
    raise InputError(
        f"The agent was trained with {part} in {was}, but {family.name}'s are in {now}. Use an "
        "environment with the same spaces."
    )


def _seating(team: Team | None) -> Any:
    if team is None:
        return None
    return team.mode, tuple((x.name, without_bounds(x.observation), x.action) for x in team.agents)


def _described(team: Team | None) -> str:
    return "one agent" if team is None else f"timed steps and {team}" if team.solo else str(team)


def refuse_ignored(chosen: Collection[str], algorithm: Algorithm[Any], family: Family) -> None:
    """Refuse an option that was chosen, and that this environment would leave without effect."""
    name, team, reasons = builtin_name(type(algorithm)), family.team, {}
    if name is None:  # a user's own options may mean anything
        return
    if capabilities_of(type(algorithm)).misfit(*family.spaces, team):
        return  # that has a refusal of its own
    if team is not None and team.discount_rate is not None:
        reasons["gamma"] = f"{family.name} is discounted by --discount-rate"
    actions = [family.spaces[1]] if team is None else [seat.action for seat in team.seats]
    if not any(isinstance(each, Box) for each in actions):
        reasons |= dict.fromkeys(("initial_std", "min_std"), f"{family.name} has discrete actions")
    if not algorithm.plan(Spec(*family.spaces, horizon=1)).rewarded:
        unrewarded = f"{name} does not choose its best checkpoint by the return"
        reasons |= dict.fromkeys(("validate_every", "validation_tasks"), unrewarded)
    for option in reasons.keys() & chosen:
        raise InputError(f"{reasons[option]}, so it takes no {flag(option)}.")
