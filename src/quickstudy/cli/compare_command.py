"""`quickstudy compare`."""

import contextlib
import dataclasses
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quickstudy.algorithms.registry import algorithm_class, make_algorithm, option_aliases
from quickstudy.cli.environment_options import (
    ENV_HELP,
    add_environment_options,
    claimed,
    typed_recipe,
)
from quickstudy.cli.ignored_options import refuse_ignored
from quickstudy.cli.input_options import add_input_options, typed_inputs, typed_out
from quickstudy.cli.parser import Parser, as_json, field_names, key_values, number, take_options
from quickstudy.cli.progress import training_progress
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.options import checked_value, flag, option_types
from quickstudy.core.types import Spec
from quickstudy.core.user_code import pin_reference
from quickstudy.envs.families import make_family
from quickstudy.envs.tasks.distributions import parse_literal
from quickstudy.envs.tasks.recipe import Recipe
from quickstudy.evaluation.held_out import EvalOptions
from quickstudy.experiments.comparison import CSV_FILE, Entrant, compare
from quickstudy.experiments.comparison_results import Role
from quickstudy.experiments.presets import preset_settings
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.run_keys import checked_seed
from quickstudy.storage.budget import Budget
from quickstudy.storage.config import RunOptions
from quickstudy.storage.folder import COMPARISON_FILE, RunFolder, default_folder
from quickstudy.training.loop import Callback
from quickstudy.training.starting_point import agent_of, with_skills
from quickstudy.training.warm_start import network_settings, require_spread_used

_CONTROL, _ORACLE = "ppo", "oracle"
_MOST_SEEDS = 1000


def run(arguments: Sequence[str]) -> str:
    parser = _parser()
    given = parser.parse(arguments)
    if "env" not in given or "steps" not in given:
        example = "compare maml,rl2 navigation --steps 2e6"
        parser.error(f"Name algorithms, an environment and a budget, as in: {example}.")
    if "reveal_task" in given:
        raise InputError("The oracle is already told the task. Leave --reveal-task out.")
    budget, options = Budget(steps=given["steps"]), take_options(EvalOptions, given)
    count = checked_value("seeds", given.get("seeds", 3), int, at_least=1, at_most=_MOST_SEEDS)
    seeds = range(checked_seed(options.seed), options.seed + count)

    claimed(take_options(Layout, given))
    recipe = typed_recipe(given).pinned()
    family = make_family(recipe)
    entrants = _entrants(given, recipe, family)
    folder = RunFolder(typed_out(given) or default_folder("compare", recipe.label))

    @contextlib.contextmanager
    def watch(title: str) -> Iterator[Callback]:
        print(f"Training {title}", file=sys.stderr)
        with training_progress(budget) as report:
            yield report

    try:
        assert budget.steps is not None
        result = compare(entrants, family, folder, seeds, budget.steps, options, watch)
    except KeyboardInterrupt as interrupt:
        if (folder.path / COMPARISON_FILE).exists():
            out = "" if "out" in given else f" with --out {folder.name}"
            interrupt.add_note(f"The runs are saved. To go on, repeat the command{out}.")
        raise
    if "json" in given:
        return as_json({**result.to_dict(), "folder": folder.name})
    return f"{result}\nThe runs and {CSV_FILE} are in {folder.name}"


def _parser() -> Parser:
    parser = Parser("compare", "ALGORITHM,ALGORITHM,... ENV --steps N [options]")
    text = "names, or file.py:Class, with commas between them"
    parser.add_argument("algorithms", nargs="?", metavar="ALGORITHMS", help=text)
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--steps", type=number, metavar="N", help="of training, for every run")
    parser.add_argument("--seeds", type=number, metavar="N", help="runs of each (default: 3)")
    text = "the first run's, and that of the test tasks (default: 0)"
    parser.add_argument("--seed", type=number, metavar="N", help=text)
    text = "a new folder, or a comparison to go on with (default: under runs/)"
    parser.add_argument("--out", metavar="DIR", help=text)
    text = "an option of one algorithm, as in maml.inner-lr=0.5; repeatable"
    parser.add_argument("--set", action="append", metavar="NAME.OPTION=VALUE", help=text)
    text = "leave out the control that is told the task"
    parser.add_argument("--no-oracle", action="store_true", help=text)
    parser.add_options("evaluation", EvalOptions, skip={"seed"})
    add_input_options(parser, init=False)
    add_environment_options(parser)
    return parser


def _entrants(given: Mapping[str, Any], recipe: Recipe, family: Family) -> list[Entrant]:
    typed = [word.strip() for word in given["algorithms"].split(",") if word.strip()]
    references = {_folder_name(word): pin_reference(word) for word in typed}
    # Each needs a folder of its own, also where letter case does not count.
    folders = {name.lower() for name in references if name.lower() != _CONTROL or name in typed}
    if not typed or len(folders - {_ORACLE, "random"}) < len(typed):
        raise InputError(
            f"Name each algorithm once, as in maml,rl2, not {given['algorithms']!r}. The controls "
            f"are added for you, so no class may be called random, {_CONTROL} or {_ORACLE}."
        )
    roles: dict[str, Role] = {}
    if family.varies:
        references.setdefault(_CONTROL, (_CONTROL, None))
        roles[_CONTROL] = "non-adapting"
        if "no_oracle" not in given and family.team is None:
            references[_ORACLE], roles[_ORACLE] = (_CONTROL, None), "oracle"

    changes, entrants = _changes(given.get("set", ()), list(references)), []
    if _ORACLE in changes:  # it is the same control, apart from what it is told
        changes[_ORACLE] = changes[_CONTROL] | changes[_ORACLE]
    for name, reference in references.items():
        cls = algorithm_class(*reference)
        chosen = {key: given[key] for key in field_names(Layout) if key in given}
        own = _read(name, reference[0], cls, changes[name])
        preset = preset_settings(reference[0], recipe.env, recipe.env_args, chosen | own)
        if "num_envs" in chosen and hasattr(cls, "num_envs"):  # a cap must not widen its batch
            usual = preset.get("num_envs", cls.num_envs)
            chosen["num_envs"] = min(take_options(Layout, given).num_envs or 1, usual)
        shape = network_settings(agent_of(own["init"])) if "init" in own else {}
        settings = {**preset, **shape, **chosen, **own}
        algorithm = make_algorithm(cls, {k: settings[k] for k in field_names(cls) if k in settings})
        told = name == _ORACLE
        own_family = make_family(dataclasses.replace(recipe, reveal_task=True)) if told else family
        options = (take_options(RunOptions, settings), take_options(Layout, settings))
        role = roles.get(name, "method")
        imitates = algorithm.plan(Spec(*family.spaces, horizon=1)).demonstrations
        wanted = ("demos", "columns") if imitates else ("skills",) if name == "manager" else ()
        inputs = typed_inputs({**{key: given[key] for key in wanted if key in given}, **own})
        if inputs.init is not None:
            require_spread_used(own, inputs.reset_std)
        algorithm = with_skills(algorithm, inputs)
        refuse_ignored(own, algorithm, family)
        entrants.append(Entrant(name, role, algorithm, reference, own_family, *options, inputs))
    if typed_inputs(given).demos is not None and not any(x.inputs.demos for x in entrants):
        raise InputError("None of these algorithms learns from --demos. Add bc or mcpo.")
    if "skills" in given and "manager" not in references:
        raise InputError("None of these algorithms takes --skills. Add manager.")
    return sorted(entrants, key=lambda entrant: entrant.role != "method")


def _folder_name(algorithm: str) -> str:
    return re.sub(r"[^\w-]+", "-", algorithm.rpartition(":")[2])


def _changes(pairs: Sequence[str], names: list[str]) -> dict[str, dict[str, str]]:
    changes: dict[str, dict[str, str]] = {name: {} for name in names}
    for key, text in key_values("--set", pairs).items():
        owner, _, setting = key.rpartition(".")
        if (name := _folder_name(owner)) not in names:
            raise InputError(
                f"--set {key} must begin with one of {', '.join(names)} and a dot, as in "
                f"{names[0]}.gamma=0.9.{suggestion(owner, names)}"
            )
        changes[name][setting.removeprefix("--").replace("-", "_")] = text
    return changes


def _read(name: str, algorithm: str, cls: type, texts: Mapping[str, str]) -> dict[str, Any]:
    kinds = option_types(cls) | option_types(RunOptions) | option_types(Layout)
    kinds |= {"init": str, "reset_std": bool}
    values: dict[str, Any] = {}
    for written, text in texts.items():
        key = option_aliases(algorithm).get(written, written)
        if key in (*field_names(Budget), "seed", "out"):
            raise InputError(f"--set cannot give {flag(key)}. All share --steps, --seed and --out.")
        if key not in kinds:
            offer = suggestion(flag(key), map(flag, kinds))
            raise InputError(f"--set cannot give {name} {flag(key)}: it has no such option.{offer}")
        if typing.get_origin(kinds[key]) is tuple:
            items = re.findall(r"[^\s,\[\]()]+", text)
            values[key] = [_value(item, typing.get_args(kinds[key])[0]) for item in items]
        else:
            values[key] = _value(text, kinds[key])
    return values


def _value(text: str, kind: Any) -> Any:
    return text if kind is str else parse_literal(text)
