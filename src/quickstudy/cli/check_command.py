"""`quickstudy check`."""

import textwrap
from collections.abc import Sequence

from quickstudy.cli.options import ENV_HELP, add_environment_options, claimed, typed_recipe
from quickstudy.cli.parser import Parser, as_json
from quickstudy.core.errors import shell_word
from quickstudy.plants.checks.check import check
from quickstudy.plants.families import make_family
from quickstudy.plants.keys.parameters import listed
from quickstudy.runs.storage import trust
from quickstudy.sampling.layout import Layout


def run(arguments: Sequence[str]) -> str:
    parser = Parser("check", "ENV [options]")
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    add_environment_options(parser)
    given = parser.parse(arguments)
    if "env" not in given:
        parser.error("Name an environment, as in: check sim.py:Crane.")

    recipe, layout = typed_recipe(given).pinned(), claimed(Layout.of(given))
    report = check(make_family(recipe), layout)
    trust.remember(trust.environment_code(recipe))
    if "json" in given:
        return as_json(report)
    lines = []
    for finding in report["findings"]:
        lines.append(_line(finding["ok"], finding["topic"], finding["message"]))
        for name, key in report["keys"].items() if finding["topic"] == "tasks" else ():
            effect = "It has an effect." if key["effect"] else "It has no effect."
            lines.append(_line(key["effect"], "key", f"{name}: {key['route']}. {effect}"))
    if parameters := report["parameters"]:
        fractions = (name for name, value in parameters.items() if isinstance(value, float))
        name = next((name for name in fractions if parameters[name]), "KEY")
        example = shell_word(f"{name}=scale(0.7,1.3)")
        lines.append(f"To vary a number by ±30%, give --vary {example}.{listed(parameters)}")
    verdict = "is fit for training" if report["fit"] else "runs, but see the warnings above"
    return "\n".join([*lines, f"{report['env']} {verdict}."])


def _line(ok: bool, topic: str, message: str) -> str:
    return textwrap.fill(
        f"{'ok' if ok else 'warning':9}{topic:12}{message}",
        width=100,
        subsequent_indent=" " * 21,
        break_on_hyphens=False,
        break_long_words=False,
    )
