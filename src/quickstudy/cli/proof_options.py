"""The flags that ask for more proof: a user's own controller, limits, and a long run."""

from collections.abc import Mapping
from typing import Any

from quickstudy.cli.parser import Parser, key_values, number
from quickstudy.evaluation.baselines.naming import Baseline, baselines_of
from quickstudy.storage import trust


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
