"""Rebuild a run's algorithm and environment for a command, running only code that is trusted."""

from dataclasses import replace
from typing import Any

from quickstudy.algorithms.registry import algorithm_class
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family
from quickstudy.core.types import Traits
from quickstudy.envs.families import make_family
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.storage import trust
from quickstudy.storage.config import Config


def reopen_algorithm_class(config: Config, run: str, trusted: bool) -> Any:
    """The user's own class that the run names, or None if there is none to import."""
    code = trust.algorithm_code(config.algorithm, config.algorithm_import_path, config.options)
    trust.require_trust(code, run, trusted)
    return None if code is None else algorithm_class(code.name, code.import_path)


def reopen_family(config: Config, run: str, given: Recipe, trusted: bool) -> Family:
    """The run's environment, with the options in `given` laid over the recorded ones."""
    recorded, given = config.recipe, given.pinned()
    if given.env is None:
        if recorded.env is None:
            raise InputError(
                f"{run} was made from Python objects, which a run cannot hold. Name its "
                f"environment ({config.env_name}) with --env, as in --env sim.py:Crane."
            )
        task = config.adaptation.task if config.adaptation else None
        trust.require_trust(trust.environment_code(recorded, task), run, trusted)
        family = make_family(recorded.overlaid(given))
    else:
        family = _other_simulator(recorded, given)
    is_same = family.name == config.env_name
    family.recall(config.spec.horizon, config.traits if is_same else Traits())
    return family


def _other_simulator(recorded: Recipe, given: Recipe) -> Family:
    try:
        return make_family(recorded.overlaid(given))
    except InputError as refusal:
        # Another simulator need not take the first one's arguments.
        try:
            family = make_family(replace(given, on_end=given.on_end or recorded.on_end))
        except InputError:
            raise refusal from None
        warn(f"The run's own environment options are left out: {refusal}")
        return family
