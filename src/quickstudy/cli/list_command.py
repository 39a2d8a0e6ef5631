"""`quickstudy list`."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from quickstudy.cli.parser import Parser, as_json, as_typed
from quickstudy.core.options import flag
from quickstudy.extras import meta_world
from quickstudy.learning.registry import ALGORITHMS
from quickstudy.methods.presets import PRESETS
from quickstudy.plants.names import ALIASES, FAMILIES


def run(arguments: Sequence[str]) -> str:
    given = Parser("list", "[--json]").parse(arguments)
    aliases = {name: [a for a, (of, _) in ALIASES.items() if of == name] for name in FAMILIES}
    if "json" in given:
        algorithms = [{"name": name, "summary": each.summary} for name, each in ALGORITHMS.items()]
        environments = [
            {"name": name, "summary": each.summary, "aliases": aliases[name]}
            for name, each in FAMILIES.items()
        ]
        presets = [preset._asdict() for preset in PRESETS]
        return as_json({"algorithms": algorithms, "environments": environments, "presets": presets})

    lines = ["Algorithms", *(f"  {name:12}{each.summary}" for name, each in ALGORITHMS.items())]
    lines += ["", "Built-in environments, with their --env-arg keys"]
    for name, each in FAMILIES.items():
        lines += [f"  {name:12}{each.summary}"]
        lines += [f"  {'':12}also {', '.join(aliases[name])}"] * bool(aliases[name])
    lines += [f"  With extras: {', '.join(meta_world.NAMES)}, gymnax/ID", "", "Presets"]
    for preset in PRESETS:
        flags = textwrap.wrap(_flags(preset.settings), 94, break_on_hyphens=False)
        lines += [f"  {preset.name}", *(f"      {line}" for line in flags)]
    return "\n".join(lines)


def _flags(settings: Mapping[str, Any]) -> str:
    return " ".join(
        flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{flag(name)} {as_typed(value)}"
        for name, value in settings.items()
    )
