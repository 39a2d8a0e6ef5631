"""The flags for demonstrations, and for a policy or skills to start from."""

from collections.abc import Mapping
from typing import Any

from quickstudy.cli.parser import Parser, key_values
from quickstudy.core.errors import InputError
from quickstudy.storage.inputs import Inputs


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
