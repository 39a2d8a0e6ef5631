"""The public way to make a task family."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from quickstudy.core.protocols import TaskFamily
from quickstudy.core.teams import Mode
from quickstudy.envs.families import make_family
from quickstudy.envs.tasks.conditions import read_conditions
from quickstudy.envs.tasks.distributions import Distribution
from quickstudy.envs.tasks.recipe import OnEnd, OnFailure, Recipe
from quickstudy.sampling.jax_setup import set_up_jax


def tasks(
    env: Any,
    *,
    vary: Mapping[str, Distribution | str] | None = None,
    vary_ood: Mapping[str, Distribution | str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    horizon: int | None = None,
    reset_seed: int | None = None,
    setter: Callable[[Any, Mapping[str, Any]], None] | None = None,
    reveal_task: bool = False,
    multi_agent: Mode | None = None,
    discount_rate: float | None = None,
    conditions: str | os.PathLike[str] | None = None,
    on_failure: OnFailure = "stop",
    allow_no_effect: bool = False,
    hide_reward: bool = False,
    sensor_noise: float | Sequence[float] | Distribution | str | None = None,
    action_delay: int | Distribution | str | None = None,
    redraw_every: int | None = None,
    drift: int | None = None,
    on_end: OnEnd | None = None,
) -> TaskFamily:
    """A task family from a name, a class or a function that makes an environment.

    Each key of `vary` is a constructor argument, an attribute, a path inside either, or
    `reset.KEY`. `conditions` is a CSV file with a column for each key. With `setter`, the drawn
    values go to setter(env, values) instead. With `reveal_task`, observations
    are dicts of the environment's "observation" and the "task", whose values are vectors. With
    `hide_reward`, training uses the reward and the controller does without it.
    """
    set_up_jax()
    usual, ood = cast(Any, vary or {}), cast(Any, vary_ood or {})  # a Recipe reads the text form
    arguments = dict(env_args or {})
    settings = (horizon, reset_seed, setter, None, reveal_task, multi_agent, discount_rate)
    table = read_conditions(conditions)
    guards = (on_failure, allow_no_effect, hide_reward)
    real_plant: tuple[Any, Any, Any, Any] = (sensor_noise, action_delay, redraw_every, drift)
    recipe = Recipe(env, arguments, usual, ood, *settings, table, *guards, *real_plant, on_end)
    return make_family(recipe.pinned())
