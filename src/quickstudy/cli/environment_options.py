"""The flags that name an environment and say what varies."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

import jax

from quickstudy.cli.parser import Parser, key_values, number
from quickstudy.core import watchdog
from quickstudy.core.errors import InputError
from quickstudy.core.options import flag
from quickstudy.core.teams import Mode
from quickstudy.envs.tasks.conditions import read_conditions
from quickstudy.envs.tasks.distributions import parse_distribution, parse_literal
from quickstudy.envs.tasks.recipe import REAL_PLANT, OnEnd, OnFailure, Recipe
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout

ENV_HELP = (
    "a built-in family, a Gymnasium or PettingZoo id, metaworld/ML10, file.py:Class or "
    "module:factory"
)


def add_environment_options(
    parser: Parser, skip: Collection[str] = (), *, sampling: bool = True
) -> None:
    group = parser.add_argument_group("environment")
    for name, metavar, text in (
        ("--env-arg", "KEY=VALUE", "a fixed value, for any key that --vary takes"),
        ("--vary", "KEY=DIST", "a constructor argument, an attribute, a path inside either, or "
         "reset.KEY, to draw for each task from uniform(a,b), loguniform(a,b), normal(m,s), "
         "choice(a,b,...) or scale(a,b), which multiplies its own value"),
        ("--vary-ood", "KEY=DIST", "the same, for the ood split"),
    ):  # fmt: skip
        group.add_argument(name, action="append", metavar=metavar, help=f"{text}; repeatable")
    text = "measured units: a CSV file with a row for each, and a column for each key"
    group.add_argument("--conditions", metavar="FILE", help=text)
    text = "train although an action, or every key, had no effect in trial episodes"
    group.add_argument("--allow-no-effect", action="store_true", help=text)
    text = "what an exception or NaN from step does: stop the run (the default), or end the episode"
    group.add_argument("--on-failure", metavar="|".join(get_args(OnFailure)), help=text)
    text = "what terminated means; a failure is charged the worst reward for each step that is left"
    group.add_argument("--on-end", metavar="|".join(get_args(OnEnd)), help=text)
    group.add_argument("--horizon", type=number, metavar="N", help="most steps in an episode")
    group.add_argument(
        "--reset-seed", type=number, metavar="N", help="start every episode from the same state"
    )
    group.add_argument(
        "--reveal-task", action="store_true", help="add the task's values to each observation"
    )
    text = "never give the controller the reward; training still uses it"
    group.add_argument("--hide-reward", action="store_true", help=text)
    for name, metavar, text in (
        ("--sensor-noise", "X", "the standard deviation of noise on the observation, in its own "
         "units: a number, a list with one for each column, or a distribution"),
        ("--action-delay", "N", "steps until an action reaches the plant, or a distribution"),
        ("--redraw-every", "N", "inside an episode, the conditions jump to a new draw so often"),
        ("--drift", "N", "inside an episode, they glide to a new draw over so many steps"),
    ):  # fmt: skip
        group.add_argument(name, type=number, metavar=metavar, help=text)
    text = "one joint policy, one that all share (the default, where spaces agree), or one each"
    group.add_argument("--multi-agent", metavar="|".join(get_args(Mode)), help=text)
    text = "discount by exp(-R × elapsed time), in place of --gamma"
    group.add_argument("--discount-rate", type=number, metavar="R", help=text)
    if sampling:
        group = parser.add_options("sampling", Layout)
        if "num_envs" not in skip:
            text = "most environments alive at once (default: by their cost)"
            group.add_argument("--num-envs", type=number, metavar="N", help=text)


def claimed(layout: Layout, minutes: float | None = None) -> Layout:
    """Call this before JAX computes anything: its first array takes most of a GPU's memory.

    Its timeout then holds for the rest of the command.
    """
    if layout.conflicts:
        raise InputError(TIMEOUT_CONFLICT)
    if layout.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    watchdog.patience.set(watchdog.Patience().within(None, minutes))
    watchdog.patience.set(watchdog.patience.get().within(layout.timeout, None))
    return layout


def typed_recipe(given: Mapping[str, Any]) -> Recipe:
    """What the flags say. `env` is None if they name no environment."""

    def pairs(name: str, read: Any) -> dict[str, Any]:
        values = key_values(flag(name), given.get(name, ()))
        return {key: read(text) for key, text in values.items()}

    return Recipe(
        env=given.get("env"),
        env_args=pairs("env_arg", parse_literal),
        vary=pairs("vary", parse_distribution),
        vary_ood=pairs("vary_ood", parse_distribution),
        horizon=given.get("horizon"),
        reset_seed=given.get("reset_seed"),
        reveal_task="reveal_task" in given,
        multi_agent=given.get("multi_agent"),
        discount_rate=given.get("discount_rate"),
        conditions=read_conditions(given.get("conditions")),
        on_failure=given.get("on_failure"),
        on_end=given.get("on_end"),
        allow_no_effect="allow_no_effect" in given,
        hide_reward="hide_reward" in given,
        **{name: given.get(name) for name in REAL_PLANT},
    )
