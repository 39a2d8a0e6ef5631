"""`quickstudy check`."""

import textwrap
from collections.abc import Sequence

from quickstudy.cli.environment_options import (
    ENV_HELP,
    add_environment_options,
    claimed,
    typed_recipe,
)
from quickstudy.cli.parser import Parser, as_json, take_options
from quickstudy.envs.families import make_family
from quickstudy.runs import trust
from quickstudy.runs.check import check
from quickstudy.sampling.layout import Layout


def run(arguments: Sequence[str]) -> str:
    parser = Parser("check", "ENV [options]")
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    add_environment_options(parser)
    given = parser.parse(arguments)
    if "env" not in given:
        parser.error("Name an environment, as in: check sim.py:Crane.")

    recipe, layout = typed_recipe(given).pinned(), claimed(take_options(Layout, given))
    report = check(make_family(recipe), layout)
    trust.remember(trust.environment_code(recipe))
    if "json" in given:
        return as_json(report)
    lines = [
        textwrap.fill(
            f"{'ok' if finding['ok'] else 'warning':9}{finding['topic']:12}{finding['message']}",
            width=100,
            subsequent_indent=" " * 21,
            break_on_hyphens=False,
        )
        for finding in report["findings"]
    ]
    verdict = "is fit for training" if report["fit"] else "runs, but see the warnings above"
    return "\n".join([*lines, f"{report['env']} {verdict}."])
