"""`quickstudy demos inspect` and `quickstudy demos record`."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from quickstudy.cli.options import (
    add_columns,
    add_environment_options,
    add_run_options,
    open_run,
    typed_columns,
    typed_recipe,
)
from quickstudy.cli.parser import HelpWanted, Parser, as_json, number
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.options import checked_value, flag, take_options
from quickstudy.extras.demos.fitting import fitted_episodes
from quickstudy.extras.demos.reading import read_demonstrations
from quickstudy.extras.demos.recording import play_episodes, require_writable, write_episodes
from quickstudy.plants.families import make_family
from quickstudy.proof.held_out import EvalOptions, TestSplit

_USAGES = {"inspect": "FILE [--env ENV]", "record": "RUN --episodes N --out FILE"}


def run(arguments: Sequence[str]) -> str:
    action, *rest = arguments or ["--help"]
    if action in ("-h", "--help"):
        raise HelpWanted("\n".join(f"usage: quickstudy demos {k} {x}" for k, x in _USAGES.items()))
    if action not in _USAGES:
        raise InputError(
            f"demos takes inspect or record, not {action!r}.{suggestion(action, _USAGES)}"
        )
    parser = Parser(
        f"demos {action}", f"{_USAGES[action]} [options]", prints_json=action == "inspect"
    )
    return (_inspect if action == "inspect" else _record)(parser, rest)


def _inspect(parser: Parser, arguments: Sequence[str]) -> str:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a file or a folder")
    parser.add_argument("--env", metavar="ENV", help="also check that it fits this environment")
    add_columns(parser)
    add_environment_options(parser, sampling=False)
    given = parser.parse(arguments)
    if "file" not in given:
        parser.error("Name a file or a folder of demonstrations.")
    if "env" not in given and (ignored := given.keys() - {"file", "columns", "json"}):
        parser.error(f"{flag(min(ignored))} needs --env.")

    family = make_family(typed_recipe(given).pinned()) if "env" in given else None
    horizon = None if family is None else family.spec.horizon
    found = read_demonstrations(given["file"], typed_columns(given), horizon)
    summary = found.summary()
    if family is not None:
        fitted_episodes(found, *family.spaces)
        summary["fits"] = family.name
    return as_json(summary) if "json" in given else _described(summary)


def _record(parser: Parser, arguments: Sequence[str]) -> str:
    parser.add_argument("--episodes", type=number, metavar="N", help="(default: 10)")
    text = "a new .npz, .csv or .tsv file, or without a suffix a Minari dataset's folder"
    parser.add_argument("--out", metavar="FILE", help=text)
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions")
    text = "which tasks (default: train, or an adapted run's own)"
    parser.add_argument("--split", metavar="|".join(get_args(TestSplit)), help=text)
    skipped = {"tasks", "stages", "episodes", "deterministic", "split"}
    parser.add_options("tasks", EvalOptions, skip=skipped)
    add_run_options(parser)
    given = parser.parse(arguments)
    if not given.get("out"):
        parser.error("Say where the episodes go, with --out FILE.")

    count = checked_value("episodes", given.pop("episodes", 10), int, at_least=1, at_most=10**6)
    path = require_writable(given["out"])
    options = take_options(EvalOptions, {"deterministic": False} | given | {"tasks": count})
    agent, family, layout = open_run(given)
    played = play_episodes(agent, family, layout, options)
    write_episodes(path, played.episodes, family.spec)
    return f"Wrote {given['out']}\n{_described(played.summary())}"


def _described(summary: Mapping[str, Any]) -> str:
    returns = "none recorded"
    if summary["mean_return"] is not None:
        returns = "{mean_return:.2f} on average, from {min_return:.2f} to {max_return:.2f}"
    lines = {
        "format": summary["format"],
        "episodes": f"{summary['episodes']:,}",
        "steps": "{steps:,}, from {shortest:,} to {longest:,} in an episode".format(**summary),
        "observations": f"shape {summary['observation_shape']}",
        "actions": f"shape {summary['action_shape']}",
        "returns": returns.format(**summary),
        "fits": summary.get("fits"),
    }
    return "\n".join(f"{name:14}{text}" for name, text in lines.items() if text)
