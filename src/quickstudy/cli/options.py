"""The groups of flags that several commands share."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, get_args

import jax

from quickstudy.cli.parser import Parser, key_values, number
from quickstudy.core import watchdog
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_cores
from quickstudy.core.options import flag
from quickstudy.core.teams import Mode
from quickstudy.plants.conditions import read_conditions
from quickstudy.plants.distributions import parse_distribution, parse_literal
from quickstudy.plants.recipe import REAL_PLANT, OnEnd, OnFailure, Recipe
from quickstudy.proof.baselines.baseline import Baseline, baselines_of
from quickstudy.runs.agent import Agent, load, reopen_algorithm_class, reopen_family
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.config import Budget, Config, Inputs
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.layout import LAYOUT_SETTINGS, TIMEOUT_CONFLICT, Layout

# The flags that name an environment and say what varies.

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


# What the commands that take a RUN share.


class OpenRun(NamedTuple):
    agent: Agent
    family: Family
    layout: Layout


def add_run_options(parser: Parser, *, checkpoint: bool = True) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder")
    if checkpoint:
        text = "best (the default), last, or an iteration that --keep-every kept"
        parser.add_argument("--checkpoint", metavar="NAME", help=text)
    parser.add_argument("--env", metavar="ENV", help="in place of the run's own environment")
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    add_environment_options(parser)


def run_folder(given: Mapping[str, Any]) -> RunFolder:
    if "run" not in given:
        raise InputError("Name a run folder, as in runs/pendulum.")
    return RunFolder(given["run"])


def open_run(given: Mapping[str, Any]) -> OpenRun:
    folder, trusted = run_folder(given), "trust" in given
    config, recipe = folder.read_config(), typed_recipe(given)
    layout = typed_layout(config, given)
    if "workers" not in given and layout.workers and not layout.ray:
        # It may have been trained on a larger machine.
        layout = dataclasses.replace(layout, workers=min(layout.workers, usable_cores()))
    return OpenRun(open_agent(given), reopen_family(config, folder.name, recipe, trusted), layout)


def open_agent(given: Mapping[str, Any]) -> Agent:
    folder = run_folder(given)
    cls = reopen_algorithm_class(folder.read_config(), folder.name, "trust" in given)
    return load(folder.name, checkpoint=given.get("checkpoint", "best"), algorithm=cls)


def typed_layout(config: Config, given: Mapping[str, Any]) -> Layout:
    typed = {name: given[name] for name in LAYOUT_SETTINGS if name in given}
    return claimed(config.layout.relaunched(**typed), Budget(minutes=given.get("minutes")).minutes)


# The flags that ask for more proof: a user's own controller, limits, and a long run.


def add_proof_options(parser: Parser, run_for: str = "") -> None:
    group = parser.add_argument_group("proof")
    for name, metavar, text in (
        ("--baseline", "FILE.py:NAME", "your own controller: a function from an observation to an "
         "action, or a class with act(observation)"),
        ("--baseline-arg", "KEY=VALUE", "an argument of it; a distribution such as "
         "loguniform(0.1,10) is tuned, on training tasks"),
        ("--limit", "BOUND", 'count the episodes that break it, as in "obs[2]>=-1" or '
         '"info.overshoot<=0.1"'),
    ):  # fmt: skip
        group.add_argument(name, action="append", metavar=metavar, help=f"{text}; repeatable")
    text = f"also run one episode of so many steps on each task, past the time limit{run_for}"
    group.add_argument("--run-for", type=number, metavar="N", help=text)


def typed_baselines(given: Mapping[str, Any]) -> list[Baseline]:
    """A config file may give a table of arguments."""
    arguments, named = given.get("baseline_arg", ()), listed_baselines(given)
    if not isinstance(arguments, Mapping):
        arguments = key_values("--baseline-arg", _as_list(arguments))
    baselines = baselines_of(named, arguments)
    for each in named:
        trust.remember(trust.baseline_code(each))
    return baselines


def listed_baselines(given: Mapping[str, Any]) -> list[str]:
    return list(map(str, _as_list(given.get("baseline", ()))))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


# The flags for demonstrations, and for a policy or skills to start from.


def add_columns(parser: Any) -> None:
    text = "your own names, as in obs=x,speed action=force reward=score episode=run"
    parser.add_argument("--columns", nargs="+", action="extend", metavar="ROLE=NAMES", help=text)


def add_input_options(parser: Parser, *, init: bool = True) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument("--demos", metavar="FILE", help="demonstrations, for bc and mcpo")
    add_columns(group)
    group.add_argument("--skills", metavar="RUN", help="the skills that manager picks among")
    if init:
        text = "start ppo, trpo, a2c or mcpo from this run's policy"
        group.add_argument("--init", metavar="RUN", help=text)
        text = "with --init: explore with --initial-std, and not with that policy's spread"
        group.add_argument("--reset-std", action="store_true", help=text)


def typed_columns(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """A config file may give a table."""
    given = settings.get("columns") or ()
    if not isinstance(given, Mapping):
        return (
            key_values("--columns", given if isinstance(given, list | tuple) else [given]) or None
        )
    return {role: list(map(str, x)) if isinstance(x, list) else str(x) for role, x in given.items()}


def typed_out(settings: Mapping[str, Any]) -> str | None:
    """An empty one is most likely a shell variable that was never set."""
    if settings.get("out") == "":
        raise InputError("--out is empty. Name a folder, or leave it out.")
    return settings.get("out")


def typed_inputs(settings: Mapping[str, Any]) -> Inputs:
    for name in ("demos", "init", "skills"):
        if not isinstance(settings.get(name, ""), str):
            raise InputError(f"--{name} must be a path, not {settings[name]!r}.")
    others = {name: settings[name] for name in ("init", "reset_std", "skills") if name in settings}
    return Inputs(settings.get("demos"), typed_columns(settings), **others)
