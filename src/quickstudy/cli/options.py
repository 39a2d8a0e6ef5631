"""The groups of flags that several commands share: `add_*` declares one, and `typed_*` reads it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from quickstudy.cli.parser import Parser, key_values, number
from quickstudy.core import watchdog
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_cores
from quickstudy.core.options import flag, flagged_fields
from quickstudy.core.specifications import RISK
from quickstudy.plants.conditions import read_conditions
from quickstudy.plants.distributions import is_literal, parse_literal
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.agent import Agent, load, reopen_algorithm_class, reopen_family
from quickstudy.runs.baselines.baseline import Baseline, baselines_of
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.config import Budget, Config, Inputs
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.layout import LAYOUT_SETTINGS, TIMEOUT_CONFLICT, Layout

ENV_HELP = (
    "a built-in family, a Gymnasium or PettingZoo id, metaworld/ML10, file.py:Class or "
    "module:factory"
)


def add_environment_options(
    parser: Parser, skip: Collection[str] = (), *, sampling: bool = True
) -> None:
    parser.add_options("environment", Recipe, negatable=False)
    if sampling:
        group = parser.add_options("sampling", Layout)
        if "num_envs" not in skip:
            text = "most environments alive at once (default: by their cost)"
            group.add_argument("--num-envs", type=number, metavar="N", help=text)


def claimed(layout: Layout, minutes: float | None = None) -> Layout:
    """Apply the layout's device and timeout to the rest of the command.

    Call this before JAX computes anything: its first array takes most of a GPU's memory.
    """
    if layout.conflicts:
        raise InputError(TIMEOUT_CONFLICT)
    if layout.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    watchdog.patience.set(watchdog.Patience().within(None, minutes))
    watchdog.patience.set(watchdog.patience.get().within(layout.timeout, None))
    return layout


def typed_recipe(given: Mapping[str, Any], where: str = "") -> Recipe:
    """The recipe that flags or a TOML file give. `where` names the file in an error."""
    values: dict[str, Any] = {}
    for name, field in flagged_fields(Recipe).items():
        if name in given:
            read, value = field.metadata.get("read"), given[name]
            values[field.name] = _keyed(where + flag(name), value, read) if read else value
    values["conditions"] = read_conditions(given.get("conditions"))
    return Recipe(given.get("env"), **values)


def _keyed(option: str, given: Any, read: Callable[[str], Any] = str) -> dict[str, Any]:
    """A dict from KEY=VALUE texts, whose values `read` parses, or from a TOML table."""
    if not is_literal(given):
        raise InputError(f"{option} holds a date. Put it in quotes.")
    if isinstance(given, dict):
        return given
    return {key: read(text) for key, text in key_values(option, as_list(given)).items()}


def add_task_option(parser: Parser, text: str) -> None:
    parser.add_argument("--task", nargs="+", action="extend", metavar="KEY=VALUE", help=text)


def typed_task(given: Mapping[str, Any]) -> dict[str, Any]:
    return _keyed("--task", given.get("task", ()), parse_literal)


class OpenRun(NamedTuple):
    agent: Agent
    family: Family
    layout: Layout


def add_run_options(parser: Parser, *, checkpoint: bool = True, environment: bool = True) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder")
    if checkpoint:
        text = "best (the default), last, or an iteration that --keep-every kept"
        parser.add_argument("--checkpoint", metavar="NAME", help=text)
    text = "in place of the run's own environment"
    parser.add_argument(
        "--env", metavar="ENV", help=text if environment else f"to distil on, {text}"
    )
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    if environment:
        add_environment_options(parser)


def run_folder(given: Mapping[str, Any]) -> RunFolder:
    if "run" not in given:
        raise InputError("Name a run folder, as in runs/pendulum.")
    return RunFolder(given["run"])


def open_run(given: Mapping[str, Any]) -> OpenRun:
    """A stored run's agent, environment and layout, with the typed flags laid over them."""
    folder, trusted = run_folder(given), "trust" in given
    config, recipe = folder.read_config(), typed_recipe(given)
    layout = typed_layout(config, given)
    if "workers" not in given and layout.workers and not layout.ray:
        # The run may have been trained on a machine with more cores.
        layout = dataclasses.replace(layout, workers=min(layout.workers, usable_cores()))
    return OpenRun(open_agent(given), reopen_family(config, folder.name, recipe, trusted), layout)


def open_agent(given: Mapping[str, Any]) -> Agent:
    folder = run_folder(given)
    cls = reopen_algorithm_class(folder.read_config(), folder.name, "trust" in given)
    return load(folder.name, checkpoint=given.get("checkpoint", "best"), algorithm=cls)


def typed_layout(config: Config, given: Mapping[str, Any]) -> Layout:
    typed = {name: given[name] for name in LAYOUT_SETTINGS if name in given}
    return claimed(config.layout.relaunched(**typed), Budget(minutes=given.get("minutes")).minutes)


def add_proof_options(parser: Parser, run_for: str = "") -> None:
    group = parser.add_argument_group("proof")
    for name, metavar, text in (
        ("--baseline", "FILE.py:NAME", "your own controller: a function from an observation to an "
         "action, or a class with act(observation)"),
        ("--baseline-arg", "KEY=VALUE", "an argument of it; a distribution such as "
         "loguniform(0.1,10) is tuned, on training tasks"),
    ):  # fmt: skip
        group.add_argument(name, action="append", metavar=metavar, help=f"{text}; repeatable")
    text = f"also run one episode of so many steps on each task, past the time limit{run_for}"
    group.add_argument("--run-for", type=number, metavar="N", help=text)
    add_specifications(parser)


def add_specifications(parser: Parser) -> None:
    group = parser.add_argument_group("specifications")
    for name, metavar, text in (
        ("--track", "COLUMN=SET-POINT", "this column should follow that one, or that number"),
        ("--limit", "BOUND", 'as in "level<=2", "action[0]>=-1" or "info.overshoot<=0.1"'),
        ("--max-rate", "ACTION=X", "the furthest that the action may move in a step"),
        ("--safe-action", "ACTION=X", "to give on unusable inputs (default: the nearest to zero)"),
    ):
        group.add_argument(name, action="append", metavar=metavar, help=f"{text}; repeatable")
    text = f"the share of episodes that may break a limit (default: {RISK})"
    group.add_argument("--risk", type=number, metavar="X", help=text)


def typed_baselines(given: Mapping[str, Any]) -> list[Baseline]:
    named = listed_baselines(given)
    baselines = baselines_of(named, _keyed("--baseline-arg", given.get("baseline_arg", ())))
    for each in named:
        trust.remember(trust.baseline_code(each))
    return baselines


def listed_baselines(given: Mapping[str, Any]) -> list[str]:
    return list(map(str, as_list(given.get("baseline", ()))))


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def add_columns(parser: Any) -> None:
    text = "your own names, as in obs=x,speed action=force reward=score episode=run"
    parser.add_argument("--columns", nargs="+", action="extend", metavar="ROLE=NAMES", help=text)


def add_log_options(parser: Parser) -> None:
    text = "a log's name for one of the simulator's columns, as in T1=TIC101.PV; repeatable"
    parser.add_argument("--column", action="append", metavar="NAME=LOGGED", help=text)
    text = "a log's column of time, or none (default: found by its name)"
    parser.add_argument("--time", metavar="NAME", help=text)


def typed_column(settings: Mapping[str, Any]) -> dict[str, Any]:
    return _keyed("--column", settings.get("column", ()))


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
        text = "start belief from your own controller"
        group.add_argument("--baseline", metavar="FILE.py:NAME", help=text)
        text = "an argument of it, or a distribution to pick one from; repeatable"
        group.add_argument("--baseline-arg", action="append", metavar="KEY=VALUE", help=text)


def typed_columns(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    given = _keyed("--columns", settings.get("columns") or ())
    names = {k: list(map(str, x)) if isinstance(x, list) else str(x) for k, x in given.items()}
    return names or None


def typed_out(settings: Mapping[str, Any]) -> str | None:
    """An empty --out is most likely a shell variable that was never set."""
    if settings.get("out") == "":
        raise InputError("--out is empty. Name a folder, or leave it out.")
    return settings.get("out")


def typed_inputs(settings: Mapping[str, Any]) -> Inputs:
    for name in ("demos", "init", "skills", "baseline"):
        if not isinstance(settings.get(name, ""), str):
            raise InputError(f"--{name} must be a path, not {settings[name]!r}.")
    names = ("init", "reset_std", "skills", "baseline")
    others = {name: settings[name] for name in names if name in settings}
    others["baseline_arg"] = _keyed("--baseline-arg", settings.get("baseline_arg", ())) or None
    return Inputs(settings.get("demos"), typed_columns(settings), **others)
