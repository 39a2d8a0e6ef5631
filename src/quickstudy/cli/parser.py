"""Argument parsing: flags from option dataclasses, and one-line errors."""

import argparse
import contextlib
import dataclasses
import json
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn

from quickstudy.cli import COMMANDS
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.options import Unchosen, flag, flagged_fields, option_types


class HelpWanted(Exception):
    """Raised for --help, with the help text, in place of argparse's exit."""


class Parser(argparse.ArgumentParser):
    """A command's parser. `parse` gives no defaults, so that --config and presets can fill in."""

    def __init__(self, command: str, usage: str, *, prints_json: bool = True) -> None:
        summary = COMMANDS[command.split()[0]]
        super().__init__(
            prog=f"quickstudy {command}",
            usage=f"quickstudy {command} {usage}",
            description=summary[0].upper() + summary[1:] + ".",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.subject = command
        if prints_json:
            self.add_argument("--json", action="store_true", help="print one JSON document")

    def add_options(
        self, title: str, options: type, skip: Collection[str] = (), *, negatable: bool = True
    ) -> Any:
        """A group with a flag for each field of a dataclass. `negatable` adds each --no-FLAG."""
        group, kinds = self.add_argument_group(title), option_types(options)
        for name, field in flagged_fields(options).items():
            if name in skip:
                continue
            if flag(name) in self._option_string_actions:
                raise InputError(f"{title} cannot use the name {name}: the command has it.")
            text, keywords = field.metadata.get("help", ""), _argparse_keywords(kinds[field.name])
            if kinds[field.name] is bool and not negatable:
                keywords = {"action": "store_true"}
            elif isinstance(field.default, Unchosen):
                text += f" (default: {field.default.help})"
            elif field.default not in (None, (), dataclasses.MISSING):
                text += f" (default: {as_typed(field.default)})"
            if "read" in field.metadata:
                keywords["action"] = "append"
            if metavar := field.metadata.get("metavar"):
                keywords["metavar"] = metavar
            group.add_argument(flag(name), help=text.replace("%", "%%"), **keywords)
        return group

    def add_aliases(self, aliases: Mapping[str, str]) -> None:
        group = self.add_argument_group("other names")
        for alias, name in aliases.items():
            if (action := self._option_string_actions.get(flag(name))) is None:
                self.error(f"{self.subject}'s alias {alias} is for {flag(name)}, which it lacks.")
            keywords: dict[str, Any] = {"type": action.type, "metavar": action.metavar}
            group.add_argument(flag(alias), dest=name, help=f"is {flag(name)}", **keywords)

    def hide(self, names: Iterable[str]) -> None:
        """Leave flags out of the help. They still parse, so that the command can refuse them."""
        for name in names:
            self._option_string_actions[flag(name)].help = argparse.SUPPRESS

    def flags(self) -> list[str]:
        """The flags' names, as `parse` gives them."""
        return [action.dest for action in self._actions]

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_intermixed_args(arguments)
        for word in unknown:
            name = word.partition("=")[0]
            if name.startswith("--"):
                flags = self._option_string_actions.items()
                offer = suggestion(name, (k for k, x in flags if x.help != argparse.SUPPRESS))
                self.error(f"{self.subject} has no option {name}.{offer}")
        if unknown:
            self.error(f"Unexpected {unknown[0]!r}. Usage: {self.usage}.")
        return {name: value for name, value in vars(given).items() if value != argparse.SUPPRESS}

    def error(self, message: str) -> NoReturn:
        ending = "" if message.endswith((".", "?")) else "."
        raise InputError(f"{message}{ending} See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> NoReturn:
        raise HelpWanted(self.format_help().rstrip())


def key_values(option: str, pairs: Iterable[Any]) -> dict[str, str]:
    """Split KEY=VALUE texts into a dict. `option` names the flag in an error."""
    values: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in str(pair).partition("="))
        if not (key and equals):
            raise InputError(f"{option} takes KEY=VALUE, not {pair!r}.")
        if key in values:
            raise InputError(f"{option} gives {key} twice. Keep one.")
        values[key] = value
    return values


def as_typed(value: Any) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def number(text: str) -> Any:
    """An int or a float. Other text is passed on, for the option's own check to refuse."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _argparse_keywords(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is tuple:
        return {**_argparse_keywords(typing.get_args(kind)[0]), "nargs": "*"}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "|".join(map(str, typing.get_args(kind)))}
    if kind in (int, float):
        return {"type": number, "metavar": "N" if kind is int else "X"}
    return {"metavar": "TEXT"}
