"""Refuse an option that was chosen, and that this environment would leave without effect."""

from collections.abc import Collection
from typing import Any

from quickstudy.algorithms.registry import builtin_name, capabilities_of
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.core.spaces import Box
from quickstudy.core.types import Spec


def refuse_ignored(chosen: Collection[str], algorithm: Algorithm[Any], family: Family) -> None:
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
