"""`quickstudy train`. A flag beats `--config`, which beats the preset, which beats the default."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from quickstudy.cli.config_file import (
    RECIPE_KEYS,
    ConfigFile,
    read_config_file,
    with_known_settings,
)
from quickstudy.cli.options import (
    ENV_HELP,
    add_environment_options,
    add_input_options,
    add_specifications,
    claimed,
    typed_inputs,
    typed_out,
    typed_recipe,
)
from quickstudy.cli.parser import Parser
from quickstudy.cli.progress import require_one_budget, train_and_report
from quickstudy.core.errors import InputError
from quickstudy.core.options import field_names
from quickstudy.core.specifications import Specified
from quickstudy.core.user_code import pin_reference
from quickstudy.learning.registry import ALGORITHMS, algorithm_class, option_aliases
from quickstudy.plants.checks.refusals import refuse_ignored
from quickstudy.plants.families import make_family
from quickstudy.runs.configure import configure
from quickstudy.runs.run import prepare_run
from quickstudy.runs.settings import layered, require_spread_used
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.config import Budget, Inputs, RunOptions
from quickstudy.runs.storage.folder import RunFolder, default_folder
from quickstudy.sampling.layout import LAYOUT_SETTINGS


def run(arguments: Sequence[str]) -> str:
    # The algorithm decides which flags there are, so its name and --config are read first.
    file, trusted = _config_file(arguments), "--trust" in arguments
    name, import_path = _algorithm_name(arguments, file, trusted)
    cls = algorithm_class(name, import_path) if name else None
    parser = _parser(name, cls)
    given = parser.parse(arguments)

    typed = typed_recipe(given).pinned()
    recipe = file.recipe.overlaid(typed)
    if cls is None or recipe.env is None or pin_reference(given.get("algorithm", name))[0] != name:
        parser.error("Name an algorithm and an environment, as in: train maml navigation.")
    if typed.env is None:
        trust.require_trust(trust.environment_code(file.recipe), file.path, trusted)
    file = with_known_settings(file, name, _known_settings(cls), option_aliases(cls))
    if file.options:
        file = _without_outdated(file, given)

    require_one_budget(given)
    chosen = layered(file.settings, given)
    explicit = given if file.options else chosen  # a run also records its defaults
    inputs = typed_inputs(chosen)
    if "baseline" not in given:
        trust.require_trust(trust.baseline_code(inputs.baseline), file.path, trusted)
    require_spread_used(explicit, inputs)
    settings = configure((name, import_path), recipe, chosen, inputs)
    if file.options and file.algorithm == name:  # keep the name of the run's own preset
        settings = settings._replace(preset=file.preset)
    claimed(settings.layout, chosen.get("minutes") and settings.budget.minutes)
    folder = RunFolder(typed_out(chosen) or default_folder(name, recipe.label))
    folder.require_unused()

    family = make_family(recipe)
    refuse_ignored(explicit, settings.algorithm, family)
    return train_and_report(prepare_run(settings, family, folder), "json" in given)


def _without_outdated(run: ConfigFile, given: Mapping[str, Any]) -> ConfigFile:
    """Drop the stored settings that depend on one which a typed flag replaces."""
    outdated = {"workers"} if "ray" in given else set()  # with --ray, --workers counts shards
    if "worker_timeout" in given and run.settings.get("workers") == 0:
        outdated.add("workers")
    if given.get("workers") == 0:
        outdated.add("worker_timeout")
    if "demos" in given and Inputs(given["demos"]).recordable().demos != run.settings.get("demos"):
        outdated.add("columns")
    if "baseline" in given:
        outdated.add("baseline_arg")
    return run._replace(settings={k: x for k, x in run.settings.items() if k not in outdated})


def _parser(name: str, cls: type | None) -> Parser:
    parser = Parser("train", "ALGORITHM ENV [options]")
    algorithms = f"{', '.join(ALGORITHMS)}, or file.py:Class; name it to see its options here"
    algorithms = f"start with belief for a simulator of your own. There are {algorithms}"
    parser.add_argument("algorithm", nargs="?", metavar="ALGORITHM", help=algorithms)
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--out", metavar="DIR", help="a new run folder (default: under runs/)")
    parser.add_argument("--config", metavar="FILE", help="TOML, or a run's config.json")
    parser.add_argument("--trust", action="store_true", help="run the code that --config names")
    parser.add_options("budget (default: the preset's, or at most 5 minutes)", Budget)
    parser.add_options("run", RunOptions)
    add_input_options(parser)
    # If the algorithm has a num_envs option, that flag also sets the layout's.
    add_environment_options(parser, skip={"num_envs"} & set(field_names(cls) if cls else ()))
    if cls is not None:
        parser.subject = name
        remark = " (a preset changes some defaults; see `quickstudy list`)" * (name in ALGORITHMS)
        parser.add_options(name + remark, cls)
        parser.add_aliases(option_aliases(cls))
        if issubclass(cls, Specified):
            add_specifications(parser)
    return parser


def _config_file(arguments: Sequence[str]) -> ConfigFile:
    words = [part for word in arguments for part in word.split("=", 1)]
    paths = [after for word, after in pairwise(words) if word == "--config"]
    if len(paths) > 1:
        raise InputError("--config is given twice. Keep one.")
    return read_config_file(paths[0]) if paths else ConfigFile()


def _algorithm_name(
    arguments: Sequence[str], file: ConfigFile, trusted: bool
) -> tuple[str, str | None]:
    if arguments and not arguments[0].startswith("-"):
        return pin_reference(arguments[0])
    for before, word in pairwise(arguments):
        if word in ALGORITHMS and before not in ("--out", "--config"):
            return word, None
    if file.algorithm is None:
        return "", None
    code = trust.algorithm_code(file.algorithm, file.algorithm_import_path, file.options)
    trust.require_trust(code, file.path, trusted)
    return file.algorithm, file.algorithm_import_path


def _known_settings(cls: type) -> list[str]:
    groups = (cls, RunOptions, Budget, Inputs)
    fields = (key for group in groups for key in field_names(group))
    return [*fields, *LAYOUT_SETTINGS, *RECIPE_KEYS, "out"]
