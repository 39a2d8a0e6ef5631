"""`quickstudy compare`."""

import contextlib
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quickstudy.cli.options import (
    ENV_HELP,
    add_environment_options,
    add_input_options,
    add_proof_options,
    claimed,
    typed_baselines,
    typed_inputs,
    typed_out,
    typed_recipe,
)
from quickstudy.cli.parser import Parser, as_json, key_values, number
from quickstudy.cli.progress import announce, repeatable, training_progress
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.options import checked_value, field_names, flag, option_types, take_options
from quickstudy.learning.registry import algorithm_class, option_aliases
from quickstudy.plants.checks.refusals import refuse_ignored
from quickstudy.plants.distributions import parse_literal
from quickstudy.plants.families import make_family
from quickstudy.proof.comparison_results import CSV_FILE
from quickstudy.proof.held_out import EvalOptions
from quickstudy.runs.loop import Callback
from quickstudy.runs.storage.config import Budget, RunOptions
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder, default_folder
from quickstudy.sampling.layout import LAYOUT_SETTINGS, Layout
from quickstudy.sampling.request import checked_seed
from quickstudy.studies.comparison import compare
from quickstudy.studies.entrants import Entrant, Reference, entrants_of, folder_name, line_up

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

    claimed(Layout.of(given))
    recipe = typed_recipe(given).pinned()
    family = make_family(recipe)
    folder = RunFolder(typed_out(given) or default_folder("compare", recipe.label))
    entrants, baselines = _entrants(given, family, folder), typed_baselines(given)

    @contextlib.contextmanager
    def watch(title: str, preset: str | None) -> Iterator[Callback]:
        announce(title, preset)
        with training_progress(budget) as report:
            yield report

    assert budget.steps is not None
    with repeatable(folder, COMPARISON_FILE, "out" in given):
        result = compare(entrants, family, folder, seeds, budget.steps, options, watch, baselines)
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
    add_proof_options(parser)
    add_input_options(parser, init=False)
    add_environment_options(parser)
    return parser


def _entrants(given: Mapping[str, Any], family: Family, folder: RunFolder) -> list[Entrant]:
    lineup = line_up(given["algorithms"], family, oracle="no_oracle" not in given)
    texts = _changes(given.get("set", ()), list(lineup))
    changes = {name: _settings(name, each.reference, texts[name]) for name, each in lineup.items()}
    # Here a baseline is a rival, and no method starts from it.
    inputs = typed_inputs({name: x for name, x in given.items() if not name.startswith("baseline")})
    entrants = entrants_of(lineup, changes, family, Layout.of(given), inputs, folder)
    for each in entrants:
        refuse_ignored(changes[each.name], each.settings.algorithm, family)
    return entrants


def _changes(pairs: Sequence[str], names: list[str]) -> dict[str, dict[str, str]]:
    changes: dict[str, dict[str, str]] = {name: {} for name in names}
    for key, text in key_values("--set", pairs).items():
        owner, _, setting = key.rpartition(".")
        if (name := folder_name(owner)) not in names:
            raise InputError(
                f"--set {key} must begin with one of {', '.join(names)} and a dot, as in "
                f"{names[0]}.gamma=0.9.{suggestion(owner, names)}"
            )
        changes[name][setting.removeprefix("--").replace("-", "_")] = text
    return changes


def _settings(name: str, reference: Reference, texts: Mapping[str, str]) -> dict[str, Any]:
    cls = algorithm_class(*reference)
    kinds = option_types(cls) | option_types(RunOptions)
    kinds |= dict(zip(LAYOUT_SETTINGS, option_types(Layout).values(), strict=True))
    kinds |= {"init": str, "reset_std": bool}
    values: dict[str, Any] = {}
    for written, text in texts.items():
        key = option_aliases(cls).get(written, written)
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
